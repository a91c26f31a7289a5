import type { ApiResponse, Headers } from '../../kube/handler.ts';
import { compareVersions, storageKey } from '../../kube/query.ts';
import { type Entry, removes, unpack } from '../../store/entries.ts';
import type { ViewLog } from '../../store/protocol.ts';
import type { TypeMeta } from '../../wire/encoding.ts';
import { RawObject } from '../../wire/raw-object.ts';
import { WatchEvent } from '../../wire/watch.ts';
import { isVital, type ViewKey } from './view-key.ts';
import { detached, WatchCache } from './watch-cache.ts';

/** What an answer says about itself, besides its objects. */
export interface Description {
  readonly resourceVersion: string;
  /** Of the objects, and of their list. */
  readonly type?: TypeMeta;
  readonly listKind?: string;
  /** The one entry is a body to give again as it is: a document, a 403, a 404, or the 409 for a create. */
  readonly reply?: { readonly status: number; readonly headers: Headers };
  /** Only a grant has it: the id of the shared view that has its objects. */
  readonly source?: string;
}

/** All that the store keeps of a view, besides its objects. Its fields are part of the store's format. */
export interface ViewHead extends Description {
  readonly subject: ViewKey;
  resourceVersion: string;
  /** Counts the server's confirmations across views. Unlike clocks and resourceVersions, it never goes back. */
  sequence: number;
  /** The `sequence` when its last list or get left for the server. Absent in a view of version 0.1.0. */
  askedAt?: number;
  /** Wall time of the last confirmation, for `Age` alone. */
  confirmedAt: number;
  /** In seconds of time online. */
  usedAt: number;
  /** How the state `stale` is stored. */
  behind?: boolean;
  /** Bookmarks may have moved it on without being saved, so a client that is ahead proves nothing. */
  drifting?: boolean;
  /** A pod on this node needed it once. */
  ofPod?: boolean;
}

export type ViewState =
  /** Its objects are on disk only. */
  | { readonly name: 'stored' }
  /** They are being read. `missed` has the events that came meanwhile. */
  | { readonly name: 'loading'; readonly done: Promise<'failed' | undefined>; readonly missed: WatchEvent[] }
  /** They are on disk and in memory. */
  | { readonly name: 'loaded'; readonly content: WatchCache }
  /** A shared view or a grant that the disk has lost. It goes on in memory. */
  | { readonly name: 'unsaved'; readonly content: WatchCache }
  /** Its client has seen something newer. Until it is listed again it answers nothing, nor do older views. */
  | { readonly name: 'stale' }
  /** The same, for a view that is not on disk any more. */
  | { readonly name: 'lost' };

export interface View {
  readonly id: string;
  readonly state: ViewState;
  head: ViewHead;
  storedBytes: number;
  /** Changes when its objects do, which neither a bookmark nor a list of the same objects does. */
  edition: number | undefined;
}

/** Its objects, while they are in memory. */
export function contentOf({ state }: View): WatchCache | undefined {
  return state.name === 'loaded' || state.name === 'unsaved' ? state.content : undefined;
}

/** It holds the 404 for a list: the server has no such resource. */
export function isMissingResource({ subject, reply }: ViewHead): boolean {
  return subject.verb === 'list' && reply?.status === 404;
}

/** It holds the 409 for a create. */
export function isConflict({ reply }: ViewHead): boolean {
  return reply?.status === 409;
}

export function isStale({ state }: View): boolean {
  return state.name === 'stale' || state.name === 'lost';
}

/** For views that were read from disk to answer offline. The one in use may be larger. */
const BUDGET_BYTES = 16 << 20;

/** Of the `others` in memory, oldest first, those that must make room. A pod's read never costs the node a view. */
export function overBudget(view: View, others: readonly View[]): View[] {
  const sizeOf = (it: View): number => contentOf(it)?.bytes ?? 0;
  const isNodes = ({ head }: View): boolean => isVital(head.subject);
  let excess = others.reduce((sum, other) => sum + sizeOf(other), sizeOf(view) - BUDGET_BYTES);
  return [...others.filter((other) => !isNodes(other)), ...(isNodes(view) ? others.filter(isNodes) : [])].filter(
    (other) => {
      const goes = excess > 0;
      excess -= sizeOf(other);
      return goes;
    },
  );
}

/** An answer, with the view that its objects come from unless they are the server's. */
export interface RoutedResponse {
  readonly response: ApiResponse;
  readonly view?: View;
}

/** The objects of a view's log, and then of the events that came while it was read. */
export function replay(
  { subject, type }: ViewHead,
  { entries, historyFrom }: ViewLog,
  missed: WatchEvent[],
): WatchCache {
  const content = new WatchCache(historyFrom);
  const isHistory = (entry: Entry, object: RawObject): boolean =>
    entry.change !== 'LISTED' &&
    entry.change !== 'GONE' &&
    compareVersions(object.meta.resourceVersion, historyFrom) > 0;
  const all = unpack(Buffer.from(entries));
  // After a restore of etcd, events from before the last list can have higher versions than it.
  const lastListed = all.findLastIndex(({ change }) => change === 'LISTED' || change === 'GONE');
  all.forEach((entry, index) => {
    const object = new RawObject(subject.encoding ?? 'json', entry.bytes, type);
    if (index > lastListed && isHistory(entry, object)) {
      content.apply(entry.key, new WatchEvent(entry.change as WatchEvent['type'], object));
    } else content.put(entry.key, removes(entry) ? undefined : object);
  });
  content.trimHistory();
  for (const event of missed) content.apply(storageKey(event.object.meta), detached(event, event.object.listItem()));
  return content;
}
