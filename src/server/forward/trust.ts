import { open, readdir, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { Reason } from '../unserved.ts';
import type { Dialer } from './dialers.ts';

const CNI_CONFIG = '/etc/cni/net.d';
const ACCOUNT_MOUNT = /^(?:\S+ ){4}(\S*\/secrets\/kubernetes\.io\/serviceaccount) /m;
const EMBEDDED_CA = /certificate-authority-data"?: *["']?([\w+/=]+)/g;
const MAX_FILE_BYTES = 1 << 20;
const O_PATH = 0o10000000;

export interface Authority {
  /** PEM. */
  readonly ca: string;
  /** When it was made. */
  readonly since: number;
}

/**
 * Why this process would probably not trust the CA. A handshake cannot be taken back once it has begun, so the hub
 * judges beforehand, by the files that the process has.
 */
export async function doubtAbout(dialer: Dialer, { ca, since }: Authority): Promise<Reason | undefined> {
  // Clients read their CA once, as they start.
  if (dialer.startedAt < since) return 'started-before-ca';
  const bundles = await bundlesOf(dialer).catch(() => []);
  return bundles.length > 0 && bundles.every((bundle) => bundle.includes(ca)) ? undefined : 'lacks-ca';
}

async function bundlesOf({ pid, podUid, executable }: Dialer): Promise<string[]> {
  if (podUid) {
    const mount = ACCOUNT_MOUNT.exec(await readFile(`/proc/${pid}/mountinfo`, 'utf8'))?.[1];
    return mount ? [await readSmallFile(`/proc/${pid}/root${mount}/ca.crt`)] : [];
  }
  if (!executable?.includes('/cni/')) return [];
  // A network plugin's pod copies its own ca.crt into a kubeconfig for the plugin.
  const names = await readdir(CNI_CONFIG, { recursive: true });
  const texts = await Promise.all(names.map((name) => readSmallFile(join(CNI_CONFIG, name)).catch(() => '')));
  return [...texts.join('\n').matchAll(EMBEDDED_CA)].map(([, data]) => Buffer.from(`${data}`, 'base64').toString());
}

/** A pod may have put a link to a device or a pipe there. O_PATH finds the file without opening it. */
async function readSmallFile(path: string): Promise<string> {
  const found = await open(path, O_PATH);
  try {
    const stats = await found.stat();
    const isSmall = stats.isFile() && stats.size > 0 && stats.size < MAX_FILE_BYTES;
    return isSmall ? await readFile(`/proc/self/fd/${found.fd}`, 'utf8') : '';
  } finally {
    await found.close();
  }
}
