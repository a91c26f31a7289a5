import { createCipheriv, createDecipheriv, createHmac, hkdfSync, randomBytes } from 'node:crypto';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { writeAtomicallySync } from '../../base/atomic-file.ts';
import type { StoreOptions } from './protocol.ts';

const CIPHER = 'aes-256-gcm';
const IV_BYTES = 12;
const TAG_BYTES = 16;
const MIN_KEY_BYTES = 32;

export class DamageError extends Error {
  override readonly name = 'DamageError';
}

/** Encrypts and authenticates values. Each is bound to its place, so one found elsewhere counts as damaged. */
export class Seal {
  readonly #key: Buffer;
  readonly #namingKey: Buffer;

  constructor(readonly secret: Buffer) {
    const keys = Buffer.from(hkdfSync('sha256', secret, '', 'kube-outpost store', 64));
    this.#key = keys.subarray(0, 32);
    this.#namingKey = keys.subarray(32);
  }

  /** A row's name that gives away nothing of what it stands for. */
  name(text: string): string {
    return createHmac('sha256', this.#namingKey).update(text).digest().toString('base64url', 0, 18);
  }

  close(place: string, plain: Buffer): Buffer {
    const iv = randomBytes(IV_BYTES);
    const cipher = createCipheriv(CIPHER, this.#key, iv).setAAD(Buffer.from(place));
    return Buffer.concat([iv, cipher.update(plain), cipher.final(), cipher.getAuthTag()]);
  }

  open(place: string, sealed: Buffer): Buffer {
    try {
      const decipher = createDecipheriv(CIPHER, this.#key, sealed.subarray(0, IV_BYTES), { authTagLength: TAG_BYTES });
      decipher.setAAD(Buffer.from(place)).setAuthTag(sealed.subarray(-TAG_BYTES));
      const plain = decipher.update(sealed.subarray(IV_BYTES, -TAG_BYTES));
      decipher.final();
      return plain;
    } catch (cause) {
      throw new DamageError('a record fails its check', { cause });
    }
  }
}

export function loadSeal({ directory, keyFile, guest }: StoreOptions): Seal {
  const path = keyFile ?? join(directory, 'key');
  if (!keyFile && !guest && (!existsSync(path) || readSecret(path).length < MIN_KEY_BYTES)) {
    writeSecret(path, Buffer.from(randomBytes(32).toString('hex')));
  }
  const secret = readSecret(path);
  if (secret.length < MIN_KEY_BYTES) {
    throw new Error(`the key in ${path} is shorter than ${MIN_KEY_BYTES} bytes; make one with: openssl rand -hex 32`);
  }
  return new Seal(secret);
}

/** Writes the hub's own key again where its file has lost it, which only the next start would show. */
export function restoreKey({ directory, keyFile, guest }: StoreOptions, { secret }: Seal): boolean {
  const path = join(directory, 'key');
  if (keyFile || guest || (existsSync(path) && readSecret(path).equals(secret))) return false;
  writeSecret(path, secret);
  return true;
}

function writeSecret(path: string, secret: Buffer): void {
  writeAtomicallySync(path, Buffer.concat([secret, Buffer.from('\n')]), { directoryMode: 0o700 });
}

/** Saving the file again with a BOM or another line ending must not make it another key. */
function readSecret(path: string): Buffer {
  return Buffer.from(readFileSync(path, 'latin1').replace(/^\xEF\xBB\xBF|[\r\n]+$/g, ''), 'latin1');
}
