import { readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Node } from 'kubernetes-types/core/v1.d.ts';
import { syncDirectory } from './base/atomic-file.ts';
import { holdMembership } from './host/credentials/membership.ts';
import type { HubOptions } from './hub.ts';
import type { Handler } from './kube/handler.ts';
import { callJson } from './kube/own-request.ts';
import { StatusError } from './kube/status.ts';
import { storeOptions } from './store/protocol.ts';

/** After that the hub exits, and its next start reads the server's address anew. */
const ASK_FOR_MS = 30_000;
const RETRY_MS = 1000;

/**
 * Keeps the cache to one cluster and one membership of it. Call it before the store opens. When the membership ends the
 * hub stops, which drops all that it holds in memory; the next start judges what is on disk.
 */
export function guardMembership(options: HubOptions, send: Handler): Promise<void> {
  const { nodeName, log } = options;
  const { directory } = storeOptions(options);
  return holdMembership({
    ...options,
    file: join(directory, 'membership'),
    async settleDoubt(): Promise<void> {
      log.warn({}, "the node's credentials may be another cluster's; nothing is served until the server has told");
      // The server first: a cache that cannot be read just now, as under a slow TPM, must outlast an outage.
      const uid = await nodeUid(send, nodeName);
      if (uid && uid === (await cachedNodeUid(options))) return log.info({}, 'it is the same Node as before');
      for (const name of readdirSync(directory)) if (name.startsWith('cache.db')) rmSync(join(directory, name));
      await syncDirectory(directory);
      log.warn({}, 'discarded the cache of an earlier membership');
    },
    onEnd(reason): void {
      log.warn({ reason }, 'the node may have left its cluster, so the hub stops; the cache stays on disk');
      process.kill(process.pid, 'SIGTERM');
    },
  });
}

async function cachedNodeUid(options: HubOptions): Promise<string | undefined> {
  const { inspectCache } = await import('./cache/inspect.ts');
  const { surveyCache } = await import('./doctor/offline-readiness.ts');
  const cache = await inspectCache(options, options.clock).catch(() => undefined);
  return cache && (await surveyCache(cache, options.nodeName).finally(() => cache.store.close())).node?.metadata?.uid;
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
