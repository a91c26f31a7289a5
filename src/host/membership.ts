import { createHash } from 'node:crypto';
import { readdirSync, rmSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Node } from 'kubernetes-types/core/v1.d.ts';
import { syncDirectory, writeAtomically } from '../base/atomic-file.ts';
import type { Log } from '../base/telemetry.ts';
import type { Handler } from '../kube/handler.ts';
import { callJson } from '../kube/own-request.ts';
import { StatusError } from '../kube/status.ts';
import { type StoreLocation, storeOptions } from '../store/protocol.ts';
import { pinsIn } from './credentials/bootstrap.ts';
import type { Credentials } from './credentials/credentials.ts';

/** A kubeconfig that is missing for less than this is being replaced. */
const MISSING_MS = 10_000;
/** After that the hub exits, and its next start reads the server's address anew. */
const ASK_FOR_MS = 30_000;
const RETRY_MS = 1000;

/** What the node's credentials say about whose cache it is. */
export interface Membership {
  readonly nodeName: string;
  /** The pins of the cluster's CAs. Absent where the system's roots are used, and empty before discovery. */
  readonly authorities?: readonly string[];
  /** Once the credentials have gone, a hash of them: only the very same show that the node has not joined anew. */
  readonly departed?: string;
}

export interface MembershipOptions extends StoreLocation {
  readonly nodeName: string;
  readonly credentials: Credentials;
  readonly log: Log;
}

/**
 * Keeps the cache to one cluster and one membership of it. Call it before the store opens: it resolves once the cache is
 * known to belong to the credentials, and then watches them. The files alone never cost the cache. Where they leave a
 * doubt, the server's Node is compared with the cached one.
 */
export async function holdMembership(
  options: MembershipOptions,
  send: Handler,
  cachedNodeUid: () => Promise<string | undefined>,
): Promise<void> {
  const { nodeName, credentials, log } = options;
  const { directory } = storeOptions(options);
  const file = join(directory, 'membership');
  const settleDoubt = async (): Promise<void> => {
    log.warn({}, "the node's credentials may be another cluster's; nothing is served until the server has told");
    // The server first: a cache that cannot be read just now, as under a slow TPM, must outlast an outage.
    const uid = await nodeUid(send, nodeName);
    if (uid && uid === (await cachedNodeUid())) return log.info({}, 'it is the same Node as before');
    for (const name of readdirSync(directory)) if (name.startsWith('cache.db')) rmSync(join(directory, name));
    await syncDirectory(directory);
    log.warn({}, 'discarded the cache of an earlier membership');
  };
  // Stopping drops all that the hub holds in memory, and the next start judges what is on disk.
  const onEnd = (reason: string): void => {
    log.warn({ reason }, 'the node may have left its cluster, so the hub stops; the cache stays on disk');
    process.kill(process.pid, 'SIGTERM');
  };
  const { followed } = credentials;
  const current = (): Membership => membershipOf(nodeName, credentials.cluster.ca);
  const login = (): string => createHash('sha256').update(JSON.stringify(followed.login.credential)).digest('hex');
  let held = current();
  let noted = await readFile(file, 'utf8')
    .then((text): Membership | undefined => JSON.parse(text))
    .catch(() => undefined);
  if (noted && !(continues(noted, held) && (noted.departed ?? login()) === login())) await settleDoubt();

  let saving = Promise.resolve();
  const note = (membership: Membership): Promise<void> => {
    const text = JSON.stringify(membership);
    if (text === JSON.stringify(noted)) return saving;
    noted = membership;
    saving = saving
      .then(() => writeAtomically(file, text, { directoryMode: 0o700 }))
      .catch((error) => log.warn({ error }, 'cannot note which cluster the cache belongs to'));
    return saving;
  };
  const depart = async (): Promise<void> => {
    await note({ ...held, departed: login() });
    onEnd("the node's credentials are gone");
  };
  let departure: NodeJS.Timeout | undefined;
  const review = (): void => {
    if (followed.missing) {
      departure ??= setTimeout(depart, MISSING_MS).unref();
      return;
    }
    clearTimeout(departure);
    departure = undefined;
    if (continues(held, current())) {
      held = current();
      void note(held);
    } else onEnd("the node's credentials name none of the CAs that they did");
  };
  await note(held);
  followed.onReading = review;
  review();
}

export function membershipOf(nodeName: string, ca: string | undefined): Membership {
  return { nodeName, authorities: ca === undefined ? undefined : pinsIn(ca) };
}

/** A CA is rotated by way of a bundle with both, so each step has a CA in common with the one before. */
export function continues(before: Membership, now: Membership): boolean {
  if (before.nodeName !== now.nodeName) return false;
  if (!before.authorities?.length || !now.authorities) return true;
  return before.authorities.some((pin) => now.authorities?.includes(pin));
}

/** Undefined where the cluster has no such Node. */
async function nodeUid(send: Handler, nodeName: string): Promise<string | undefined> {
  const signal = AbortSignal.timeout(ASK_FOR_MS);
  for (;;) {
    try {
      const node = await callJson<Node>(send, 'GET', `/api/v1/nodes/${encodeURIComponent(nodeName)}`, { signal });
      return node.metadata?.uid;
    } catch (error) {
      if (error instanceof StatusError && error.status.code === 404) return undefined;
      if (signal.aborted)
        throw new Error(`cannot tell whether the cache is this cluster's: ${(error as Error).message}`);
      await sleep(RETRY_MS);
    }
  }
}
