import { randomBytes } from 'node:crypto';
import { existsSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { renameDurablySync, syncDirectorySync, writeAtomicallySync } from '../base/atomic-file.ts';
import type { StoreOptions } from './protocol.ts';
import { Seal } from './seal.ts';
import { tpmSecret } from './tpm.ts';

const MIN_KEY_BYTES = 32;
const SALT_BYTES = 32;

/** Sealed by the TPM, in the operator's own file, or in a plain file beside the cache. */
export type KeyKind = 'tpm' | 'file' | 'plain';

export interface Key {
  readonly secret: Buffer;
  /** What its file held, where the TPM has sealed it. */
  readonly sealed?: Buffer;
}

/** A plain key counts first, since a version that knows no other may have made it. */
export function keyKind(options: StoreOptions): KeyKind {
  const { plain, sealed } = filesOf(options);
  if (options.keyFile) return 'file';
  return existsSync(sealed) && !existsSync(plain) ? 'tpm' : 'plain';
}

/** Makes a plain key where there is none, but never in place of one that the TPM fails to unseal. */
export function loadKey(options: StoreOptions): Key {
  const { keyFile, guest } = options;
  const files = filesOf(options);
  if (keyKind(options) === 'tpm') return unseal(files.sealed);
  const path = keyFile ?? files.plain;
  if (!keyFile && !guest && (!existsSync(path) || readSecret(path).length < MIN_KEY_BYTES)) {
    writeSecret(path, newSecret());
  }
  const secret = readSecret(path);
  if (secret.length < MIN_KEY_BYTES) {
    throw new Error(`the key in ${path} is shorter than ${MIN_KEY_BYTES} bytes; make one with: openssl rand -hex 32`);
  }
  return { secret };
}

/** Writes the hub's own key again where its file has lost it, which only the next start would show. */
export function restoreKey(options: StoreOptions, { secret, sealed }: Key): boolean {
  const files = filesOf(options);
  if (options.guest || keyKind(options) !== 'plain') return false;
  if (existsSync(files.plain) && readSecret(files.plain).equals(secret)) return false;
  if (sealed && !existsSync(files.plain)) writeAtomicallySync(files.sealed, sealed, { directoryMode: 0o700 });
  else writeSecret(files.plain, secret);
  return true;
}

/** Has the TPM seal the plain key, or a new one where there is none. A power cut leaves one form or the other. */
export function sealKey(options: StoreOptions): void {
  const files = filesOf(options);
  const secret = existsSync(files.plain) ? loadKey(options).secret : newSecret();
  const salt = randomBytes(SALT_BYTES);
  const sealed = Buffer.concat([salt, new Seal(tpmSecret(salt)).close('key', secret)]);
  // Nothing changes before the TPM has shown that it gives the key back.
  unseal(files.sealed, sealed);
  writeAtomicallySync(files.sealed, sealed, { directoryMode: 0o700 });
  if (!existsSync(files.plain)) return;
  renameDurablySync(files.plain, files.retired);
  wipeRetiredKey(options);
}

/** Also for the next install, where a power cut has come between the sealing and this. */
export function wipeRetiredKey(options: StoreOptions): void {
  const { retired } = filesOf(options);
  if (!existsSync(retired)) return;
  writeFileSync(retired, Buffer.alloc(statSync(retired).size), { flag: 'r+', flush: true });
  rmSync(retired);
}

/** Puts the plain key back, for a version that knows no other. */
export function unsealKey(options: StoreOptions): void {
  const files = filesOf(options);
  if (keyKind(options) !== 'tpm') return;
  writeSecret(files.plain, unseal(files.sealed).secret);
  rmSync(files.sealed);
  syncDirectorySync(options.directory);
}

/** Its error is not damage, which would have the cache set aside: the TPM may work again. */
function unseal(path: string, sealed: Buffer = readFileSync(path)): Key {
  try {
    const seal = new Seal(tpmSecret(sealed.subarray(0, SALT_BYTES)));
    return { secret: seal.open('key', sealed.subarray(SALT_BYTES)), sealed };
  } catch (error) {
    const fix = `if the TPM was cleared or replaced, remove ${path} and run \`outpost install\``;
    throw new Error(`the TPM does not unseal the cache's key (${(error as Error).message}); ${fix}`);
  }
}

function filesOf({ directory }: StoreOptions): { plain: string; sealed: string; retired: string } {
  return { plain: join(directory, 'key'), sealed: join(directory, 'key.tpm'), retired: join(directory, 'key.old') };
}

function newSecret(): Buffer {
  return Buffer.from(randomBytes(32).toString('hex'));
}

function writeSecret(path: string, secret: Buffer): void {
  writeAtomicallySync(path, Buffer.concat([secret, Buffer.from('\n')]), { directoryMode: 0o700 });
}

/** Saving the file again with a BOM or another line ending must not make it another key. */
function readSecret(path: string): Buffer {
  return Buffer.from(readFileSync(path, 'latin1').replace(/^\xEF\xBB\xBF|[\r\n]+$/g, ''), 'latin1');
}
