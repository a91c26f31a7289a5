import { listRequest } from '../client/relist.ts';
import type { ApiRequest, Handler } from '../kube/handler.ts';
import { compareVersions } from '../kube/query.ts';
import { StatusError } from '../kube/status.ts';
import { contentTypeOf, type Encoding } from '../wire/encoding.ts';
import { bufferResponse, frameList } from '../wire/framing.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { bookmark, WatchEvent } from '../wire/watch.ts';
import type { Chain } from './chain.ts';
import type { ChainVersions, Past } from './chain-versions.ts';
import type { RewrittenObjects } from './client-objects.ts';

export interface OpenWatch {
  readonly request: ApiRequest;
  readonly encoding: Encoding;
  /** The newest resourceVersion that has passed. */
  readonly position: string;
  /** That of the client's last event, from which it would resume. */
  readonly lastSent: string;
}

/** An event as if the server had sent it, and what the chain makes of it. */
export interface Correction {
  readonly original: WatchEvent;
  readonly filtered: WatchEvent;
}

export interface Round {
  readonly corrections: Correction[];
  /** The object of the client's last event, if the client still sees it. */
  readonly last: RawObject | undefined;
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
  context: { resource: string; rewritten: RewrittenObjects; chainVersions(): ChainVersions | undefined },
  watch: OpenWatch,
  pasts: readonly Past[],
  chain: Chain,
): Promise<Round> {
  const { resource, rewritten } = context;

  let last: RawObject | undefined;

  function correctionOf(item: RawObject): Correction | [] {
    const { resourceVersion } = item.meta;
    // The watch is about to deliver a newer one itself.
    if (compareVersions(resourceVersion, watch.position) > 0) return [];
    const now = chain.apply(item);
    if (resourceVersion === watch.lastSent) last = now;
    // Users' filters cannot say what they made of an object that is in protobuf now.
    const known = pasts.filter(
      (past): past is Chain => past !== undefined && !(past.needsJson && item.encoding !== 'json'),
    );
    const before = known.map((past) => past.apply(item, unseen));
    const unknown = known.length < pasts.length;
    if (now && before.every((then) => sameOutput(then, now)) && !(unknown && rewritten.has(resource, item))) return [];
    const neverSeen = !unknown && before.every((then) => then === undefined);
    const original = new WatchEvent(neverSeen ? 'ADDED' : 'MODIFIED', item);
    // As on the server, a deletion carries the version at which it happens.
    const filtered = now
      ? new WatchEvent(original.type, now)
      : new WatchEvent('DELETED', item.withResourceVersion(watch.position));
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
    last = undefined;
    const head = await list.body.read((batch) => corrections.push(...batch.flatMap(correctionOf)));
    if (compareVersions(head.resourceVersion, watch.position) < 0) continue;
    context.chainVersions()?.listed(head.resourceVersion);
    return { corrections, last };
  }
  throw new Error(`the list of ${resource} is behind its watch`);
}

/**
 * The events that deliver corrections. An informer tells its handlers only of a version that differs from the one it
 * holds, yet it must end up with the object's own, or its updates would conflict. So a changed object is sent under
 * another version first, and then under its own. The last event takes the client back to where it was.
 */
export function deliver(changes: readonly WatchEvent[], watch: OpenWatch, last: RawObject | undefined): WatchEvent[] {
  const { request, encoding, position } = watch;
  const versionOf = ({ object }: WatchEvent): string => object.meta.resourceVersion;
  const announcements = changes.flatMap((event) => {
    if (event.type !== 'MODIFIED') return event.type === 'DELETED' ? event : [];
    // Never a later version: a client that resumed from there would miss an event.
    const other = versionOf(event) === position && /^\d+$/.test(position) ? String(BigInt(position) - 1n) : position;
    return new WatchEvent('MODIFIED', event.object.withResourceVersion(other));
  });
  const real = changes.filter(({ type }) => type !== 'DELETED');
  const events = [...announcements, ...real.sort((a, b) => compareVersions(versionOf(a), versionOf(b)))];
  const end = events.at(-1);
  if (!end || compareVersions(versionOf(end), watch.lastSent) >= 0) return events;
  if (request.options.allowWatchBookmarks) return [...events, bookmark(encoding, end.object.type, position)];
  return last ? [...events, new WatchEvent('MODIFIED', last)] : events;
}

function sameOutput(a: RawObject | undefined, b: RawObject | undefined): boolean {
  return a === b || (a !== undefined && b !== undefined && a.bytes.equals(b.bytes));
}
