import { existsSync } from 'node:fs';
import { chmod, copyFile, mkdir } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { output } from '../src/install/systemd.ts';
import { fetchPackages, OWN_ARCHITECTURE } from './conda.ts';

/** Reads and changes programs of any architecture without running them. */
export type Patchelf = (...args: string[]) => Promise<string>;

export async function openPatchelf(work: string): Promise<Patchelf> {
  const dir = join(work, 'patchelf');
  if (!existsSync(dir)) await fetchPackages(dir, OWN_ARCHITECTURE, ['patchelf']);
  return async (...args) => (await output(join(dir, 'bin/patchelf'), ...args)).trim();
}

/** The libraries in `dir` that these files need, directly or through each other. */
export async function librariesOf(files: readonly string[], dir: string, patchelf: Patchelf): Promise<string[]> {
  const found = new Set(files);
  for (const file of found) {
    for (const name of (await patchelf('--print-needed', file)).split('\n')) {
      if (name && existsSync(join(dir, name))) found.add(join(dir, name));
    }
  }
  return [...found].slice(files.length);
}

/** Copies each under its own name, and for a link what it leads to. */
export async function copyPrograms(files: readonly string[], dir: string): Promise<void> {
  await mkdir(dir, { recursive: true });
  for (const file of files) {
    await copyFile(file, join(dir, basename(file)));
    await chmod(join(dir, basename(file)), 0o755);
  }
}
