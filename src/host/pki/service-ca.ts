import { X509Certificate } from 'node:crypto';
import { statSync } from 'node:fs';
import { isIP } from 'node:net';
import { join } from 'node:path';
import { type Log, SILENT } from '../../base/telemetry.ts';
import { SERVICE_NAMES } from '../../kube/objects.ts';
import { certificatesIn, type KeyPair, readSavedPair, saver } from './key-pair.ts';
import { COMMON_NAME, type LocalCa } from './local-ca.ts';

const FILE = 'service.pem';

/**
 * The local CA is made before the hub has seen the cluster, so it cannot vouch for the ClusterIP, and running pods rely
 * on it, so it cannot be replaced. This second CA covers the Service too, and has signed the first.
 */
export interface ServiceCa {
  /** PEM. */
  readonly ca: string;
  /** When it was made. */
  readonly since: number;
  readonly clusterIP: string;
  /** For all of the hub's and the Service's names. */
  readonly serving: KeyPair;
  /** The local CA's certificate, with a chain that leads to either CA. */
  readonly bridged: KeyPair;
}

/** Undefined where there is none that belongs to this local CA. */
export function openServiceCa(dir: string, local: LocalCa, log: Log): ServiceCa | undefined {
  const file = join(dir, FILE);
  const pair = readSavedPair(file, log);
  return pair && fromChain(pair, local, statSync(file).mtimeMs);
}

/** `names` are more DNS names of the Service. */
export async function makeServiceCa(
  dir: string,
  local: LocalCa,
  { clusterIP, names }: { clusterIP: string; names: readonly string[] },
  log: Log,
  now: number,
): Promise<ServiceCa> {
  const { make } = await import('./make.ts');
  const all = [...new Set([clusterIP, ...namesIn(local.serving.cert), ...SERVICE_NAMES, ...names])];
  const order = { commonName: COMMON_NAME, organizations: [], names: all, crossSign: local.ca };
  const { pem, key } = await make({ make: 'chain', ...order });
  await saver(join(dir, FILE), log)(pem + key);
  log.info({ clusterIP }, 'made the CA for the kubernetes Service');
  return fromChain({ cert: pem, key }, local, now) as ServiceCa;
}

/** PEM, or nothing before the hub has first reached the cluster. */
export function readServiceCa(dir: string): string {
  return String(certificatesIn(readSavedPair(join(dir, FILE), SILENT)?.cert ?? '')[1] ?? '');
}

/** The addresses and DNS names of a certificate, in its order. */
export function namesIn(cert: string | X509Certificate): string[] {
  const { subjectAltName = '' } = typeof cert === 'string' ? new X509Certificate(cert) : cert;
  const names = [...subjectAltName.matchAll(/(?:^|, )(?:DNS|IP Address):([\w.:-]+)(?=,|$)/g)].map(([, it]) => `${it}`);
  return names.map((name) => (isIP(name) === 6 ? new URL(`http://[${name}]`).hostname.slice(1, -1) : name));
}

function fromChain({ cert, key }: KeyPair, local: LocalCa, since: number): ServiceCa | undefined {
  const [leaf, ca, cross] = certificatesIn(cert);
  if (!leaf || !ca || !cross || ![leaf, ca, cross].every((one) => one.verify(ca.publicKey))) return undefined;
  if (!cross.publicKey.equals(new X509Certificate(local.ca).publicKey)) return undefined;
  return {
    ca: String(ca),
    since,
    clusterIP: namesIn(leaf)[0] as string,
    serving: { cert: String(leaf), key },
    bridged: { cert: local.serving.cert + cross, key: local.serving.key },
  };
}
