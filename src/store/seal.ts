import { createCipheriv, createDecipheriv, createHmac, hkdfSync, randomBytes } from 'node:crypto';

const CIPHER = 'aes-256-gcm';
const IV_BYTES = 12;
const TAG_BYTES = 16;

export class DamageError extends Error {
  override readonly name = 'DamageError';
}

/** Encrypts and authenticates values. Each is bound to its place, so one found elsewhere counts as damaged. */
export class Seal {
  readonly #key: Buffer;
  readonly #namingKey: Buffer;

  constructor(secret: Buffer) {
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

  open(place: string, sealed: Uint8Array): Buffer {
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
