import type { ApiRequest, Handler } from '../kube/handler.ts';
import { compareVersions } from '../kube/resource-version.ts';
import { StatusError } from '../kube/status.ts';
import { contentTypeOf, type Encoding } from '../wire/encoding.ts';
import { bufferResponse, frameList } from '../wire/framing.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { listRequest } from '../wire/relist.ts';
import { WatchEvent } from '../wire/watch.ts';
import type { Chain } from './chain.ts';
import type { Lane } from './filtered-watch.ts';
import type { Past } from './history.ts';

export interface OpenWatch {
  readonly request: ApiRequest;
  readonly encoding: Encoding;
  readonly position: string;
}

/** An event as if the server had sent it, and what the chain makes of it. */
export interface Correction {
  readonly original: WatchEvent;
  readonly filtered: WatchEvent;
}

const unseen = (): void => {};

/**
 * Any state of a list is cheap, and comes from memory where the view is shared, but it may be behind the watch.
 * `NotOlderThan` is no way out: with an etcd that does not report progress, the server waits and then refuses it.
 */
const VERSIONS_TO_ASK = ['0', undefined];

/** Reads a watch's objects again, as its own caller, and finds those that `chain` treats unlike any of `pasts`. */
export async function findCorrections(
  next: Handler,
  lane: Lane,
  watch: OpenWatch,
  pasts: readonly Past[],
  chain: Chain,
): Promise<Correction[]> {
  const { resource, ledger } = lane;

  function correctionOf(item: RawObject): Correction | [] {
    // The watch is about to deliver a newer one itself.
    if (compareVersions(item.meta.resourceVersion, watch.position) > 0) return [];
    const now = chain.apply(item);
    const before = pasts.flatMap((past) => (past ? [past.apply(item, unseen)] : []));
    const unknown = before.length < pasts.length;
    if (before.every((then) => sameOutput(then, now)) && !(unknown && ledger.has(resource, item))) return [];
    const version = ledger.spell(watch.position, resource, item, chain.fingerprint);
    const neverSeen = !unknown && before.every((then) => then === undefined);
    const original = new WatchEvent(neverSeen ? 'ADDED' : 'MODIFIED', item);
    const filtered = new WatchEvent(now ? original.type : 'DELETED', (now ?? item).withResourceVersion(version));
    return { original, filtered };
  }

  const headers = { accept: contentTypeOf(watch.encoding), 'accept-encoding': 'gzip' };
  for (const resourceVersion of VERSIONS_TO_ASK) {
    const response = await next(listRequest(watch.request, { resourceVersion }, headers));
    const list = frameList(response);
    if (!list) {
      await bufferResponse(response);
      throw new StatusError(response.status, '', `listing ${resource} again gave HTTP ${response.status}`);
    }
    const corrections: Correction[] = [];
    const head = await list.body.read((batch) => corrections.push(...batch.flatMap(correctionOf)));
    if (compareVersions(head.resourceVersion, watch.position) < 0) continue;
    lane.history()?.listed(head.resourceVersion);
    return corrections;
  }
  throw new Error(`the list of ${resource} is behind its watch`);
}

function sameOutput(a: RawObject | undefined, b: RawObject | undefined): boolean {
  return a === b || (a !== undefined && b !== undefined && a.bytes.equals(b.bytes));
}
