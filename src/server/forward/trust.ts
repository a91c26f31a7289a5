import { readdir, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { Reason } from '../unserved.ts';
import type { ClientProcess } from './client-processes.ts';
import { embeddedCasIn, ownLoginOf, readSmallFile } from './own-login.ts';

const CNI_CONFIG = '/etc/cni/net.d';
const ACCOUNT_MOUNT = /^(?:\S+ ){4}(\S*\/secrets\/kubernetes\.io\/serviceaccount) /m;

export interface Authority {
  /** PEM. */
  readonly ca: string;
  /** When it was made. */
  readonly since: number;
}

/**
 * Why the hub could probably not serve this process. A handshake cannot be taken back once it has begun, so the hub
 * judges beforehand, by the files that the process has. There is no `authority` under a cluster-signed certificate.
 */
export async function doubtAbout(process: ClientProcess, authority?: Authority): Promise<Reason | undefined> {
  const own = process.podUid ? await ownLoginOf(process.pid).catch(() => undefined) : undefined;
  if (own?.hasCertificate) return 'client-certificate';
  if (!authority) return undefined;
  // Clients read their CA once, as they start.
  if (process.startedAt < authority.since) return 'started-before-ca';
  const bundles = await bundlesOf(process).catch(() => []);
  const hasCa = (bundle: string): boolean => bundle.includes(authority.ca.trim());
  return bundles.length > 0 && [...bundles, ...(own?.bundles ?? [])].every(hasCa) ? undefined : 'lacks-ca';
}

async function bundlesOf({ pid, podUid, executable }: ClientProcess): Promise<string[]> {
  if (podUid) {
    const mount = ACCOUNT_MOUNT.exec(await readFile(`/proc/${pid}/mountinfo`, 'utf8'))?.[1];
    return mount ? [await readSmallFile(`/proc/${pid}/root${mount}/ca.crt`)] : [];
  }
  if (!executable?.includes('/cni/')) return [];
  // A network plugin's pod copies its own ca.crt into a kubeconfig for the plugin.
  const names = await readdir(CNI_CONFIG, { recursive: true });
  const texts = await Promise.all(names.map((name) => readSmallFile(join(CNI_CONFIG, name)).catch(() => '')));
  return embeddedCasIn(texts.join('\n'));
}
