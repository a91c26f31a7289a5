import { X509Certificate } from 'node:crypto';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { SERVICE_NAMES } from '../../kube/service-names.ts';
import type { Log } from '../../telemetry.ts';
import { certificatesIn, type KeyPair, readSavedPair, saver } from './key-pair.ts';

export interface LocalCa {
  /** PEM, also in `ca.crt`. */
  readonly ca: string;
  readonly serving: KeyPair;
}

export function covers(certificate: X509Certificate, addresses: readonly string[]): boolean {
  return addresses.every((address) => certificate.checkIP(address));
}

/** The CA in `dir` and the certificate that it signed. They last until an address comes that the CA does not permit. */
export async function openLocalCa(dir: string, addresses: readonly string[], log: Log): Promise<LocalCa> {
  const file = join(dir, 'local.pem');
  let pair = readSavedPair(file, log);
  if (!pair || !isWhole(pair) || !covers(new X509Certificate(pair.cert), addresses)) {
    const { make } = await import('./make.ts');
    const names = [...addresses, ...SERVICE_NAMES];
    // Node.js rejects a common name with a dot in it under name constraints.
    const { pem, key } = await make({ make: 'chain', commonName: 'outpost', organizations: [], names });
    if (pair) log.warn({ addresses }, 'replaced the local CA; restart the pods that were using the hub');
    else log.info({ addresses }, 'made the local CA');
    pair = { cert: pem, key };
    await saver(file, log)(pem + key);
  }
  const [cert, ca] = certificatesIn(pair.cert).map(String) as [string, string];
  const caFile = join(dir, 'ca.crt');
  if ((await readFile(caFile, 'utf8').catch(() => '')) !== ca) await saver(caFile, log)(ca);
  return { ca, serving: { cert, key: pair.key } };
}

function isWhole({ cert }: KeyPair): boolean {
  const [leaf, ca] = certificatesIn(cert);
  return Boolean(ca?.verify(ca.publicKey) && leaf?.verify(ca.publicKey));
}
