import { execFile } from 'node:child_process';
import { createRequire } from 'node:module';
import { promisify } from 'node:util';

export interface Subject {
  readonly commonName: string;
  readonly organizations: readonly string[];
  /** IP addresses and DNS names. */
  readonly names?: readonly string[];
}

/** A CSR, or a server certificate followed by the new CA that signed it. */
export interface Order extends Subject {
  readonly make: 'csr' | 'chain';
  /** PEM of an earlier CA. The chain then ends with a certificate in which the new CA vouches for that one. */
  readonly crossSign?: string;
}

export interface Made {
  readonly pem: string;
  readonly key: string;
}

/** Makes a key and what was ordered for it, in a process of its own: the X.509 library would keep 19 MB for good. */
export async function make(order: Order): Promise<Made> {
  const maker = createRequire(import.meta.url).resolve('#pki-maker');
  const { stdout } = await promisify(execFile)(process.execPath, [maker, JSON.stringify(order)]);
  return JSON.parse(stdout);
}
