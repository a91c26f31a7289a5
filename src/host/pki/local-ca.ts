import { X509Certificate } from 'node:crypto';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { type Log, SILENT } from '../../base/telemetry.ts';
import { SERVICE_NAMES } from '../../kube/objects.ts';
import { certificatesIn, type KeyPair, readSavedPair, saver } from './key-pair.ts';

const FILE = 'local.pem';
/** Node.js rejects a common name with a dot in it under name constraints. */
export const COMMON_NAME = 'outpost';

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
  const file = join(dir, FILE);
  let pair = readSavedPair(file, log);
  if (!pair || !isWhole(pair) || !covers(new X509Certificate(pair.cert), addresses)) {
    const { make } = await import('./make.ts');
    const names = [...addresses, ...SERVICE_NAMES];
    const { pem, key } = await make({ make: 'chain', commonName: COMMON_NAME, organizations: [], names });
    if (pair) log.warn({ addresses }, 'replaced the local CA; restart the pods that were using the hub');
    else log.info({ addresses }, 'made the local CA');
    pair = { cert: pem, key };
    await saver(file, log)(pem + key);
  }
  const [cert, ca] = certificatesIn(pair.cert).map(String) as [string, string];
  const caFile = join(dir, 'ca.crt');
  const before = await readFile(caFile, 'utf8').catch(() => '');
  // Yurthub and kubeadm keep the cluster's CA under that very name.
  if (isAnothers(before)) log.warn({ file: caFile }, "leaving another CA's file alone; the local CA is in local.pem");
  else if (before !== ca) await saver(caFile, log)(ca);
  return { ca, serving: { cert, key: pair.key } };
}

/** PEM, or nothing before a hub's first start. */
export function readLocalCa(dir: string): string {
  return String(certificatesIn(readSavedPair(join(dir, FILE), SILENT)?.cert ?? '')[1] ?? '');
}

function isAnothers(pem: string): boolean {
  try {
    return !new X509Certificate(pem).subject.startsWith(`CN=${COMMON_NAME} CA `);
  } catch {
    return false;
  }
}

function isWhole({ cert }: KeyPair): boolean {
  const [leaf, ca] = certificatesIn(cert);
  return Boolean(ca?.verify(ca.publicKey) && leaf?.verify(ca.publicKey));
}
