/**
 * File changes that a loss of power leaves either undone or whole, and that are on disk once the call returns.
 * A new name is durable only after its directory has been synced, which the `atomically` package does not do.
 */
import { closeSync, fsyncSync, mkdirSync, openSync, renameSync, writeFileSync } from 'node:fs';
import { mkdir, open, rename, writeFile } from 'node:fs/promises';
import { dirname, resolve } from 'node:path';

export interface Modes {
  /** Of the file. By default only its owner can read it. */
  readonly mode?: number;
  /** Of the directories that have to be made. */
  readonly directoryMode?: number;
}

/** Creates or replaces a file, and makes its directory if need be. Calls for one path must not overlap. */
export async function writeAtomically(path: string, data: string | Buffer, modes: Modes = {}): Promise<void> {
  await makeDirectory(dirname(path), modes.directoryMode);
  await writeFile(`${path}.new`, data, { mode: modes.mode ?? 0o600, flush: true });
  await renameDurably(`${path}.new`, path);
}

/** Within one directory. What `from` holds must be on disk already. */
export async function renameDurably(from: string, to: string): Promise<void> {
  await rename(from, to);
  await syncDirectory(dirname(to));
}

export async function makeDirectory(path: string, mode?: number): Promise<void> {
  for (const parent of parentsOfNew(path, await mkdir(path, { recursive: true, mode }))) await syncDirectory(parent);
}

/** Makes the names that were added to the directory, or removed from it, durable. */
export async function syncDirectory(path: string): Promise<void> {
  const directory = await open(path, 'r');
  await directory.sync().finally(() => directory.close());
}

// The same four for the store's thread, which blocks by design.

export function writeAtomicallySync(path: string, data: string | Buffer, modes: Modes = {}): void {
  makeDirectorySync(dirname(path), modes.directoryMode);
  writeFileSync(`${path}.new`, data, { mode: modes.mode ?? 0o600, flush: true });
  renameDurablySync(`${path}.new`, path);
}

export function renameDurablySync(from: string, to: string): void {
  renameSync(from, to);
  syncDirectorySync(dirname(to));
}

export function makeDirectorySync(path: string, mode?: number): void {
  for (const parent of parentsOfNew(path, mkdirSync(path, { recursive: true, mode }))) syncDirectorySync(parent);
}

export function syncDirectorySync(path: string): void {
  const directory = openSync(path, 'r');
  try {
    fsyncSync(directory);
  } finally {
    closeSync(directory);
  }
}

/** The directories that gained a name when those from `first` down to `path` were made. */
function parentsOfNew(path: string, first: string | undefined): string[] {
  const parents: string[] = [];
  for (let made = resolve(path); first && made.startsWith(resolve(first)); made = dirname(made)) {
    parents.push(dirname(made));
  }
  return parents;
}
