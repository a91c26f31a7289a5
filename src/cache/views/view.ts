import type { ApiResponse, Headers } from '../../kube/handler.ts';
import { compareVersions } from '../../kube/resource-version.ts';
import { type Entry, removes, unpack } from '../../store/entries.ts';
import type { ViewLog } from '../../store/protocol.ts';
import { RawObject, type TypeMeta } from '../../wire/raw-object.ts';
import { WatchEvent } from '../../wire/watch.ts';
import type { ViewKey } from './view-key.ts';
import { WatchCache } from './watch-cache.ts';

/** What an answer says about itself, besides its objects. */
export interface Description {
  readonly resourceVersion: string;
  /** Of the objects, and of their list. */
  readonly type?: TypeMeta;
  readonly listKind?: string;
  /** The one entry is a body to give again as it is: a document, a 403 or a 404. */
  readonly reply?: { readonly status: number; readonly headers: Headers };
  /** It holds nothing itself. Its owner may read this scope of the shared view with that id. */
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
  /** Its client has seen something newer. It answers nothing, and keeps older views from answering. */
  behind?: boolean;
  /** Bookmarks may have moved it on without being saved, so a client that is ahead proves nothing. */
  drifting?: boolean;
  /** A pod on this node needed it once. */
  ofPod?: boolean;
}

export interface View {
  readonly id: string;
  head: ViewHead;
  storedBytes: number;
  /** Changes when its objects do, which neither a bookmark nor a list of the same objects does. */
  edition?: number;
  /** The store lacks it. */
  unsaved?: boolean;
  content?: WatchCache;
  /** The read from disk that is under way, and the events that came since it began. */
  loading?: { readonly done: Promise<'failed' | undefined>; readonly missed: WatchEvent[] };
}

/** An answer, with the view that its objects come from unless they are the server's. */
export interface RoutedResponse {
  readonly response: ApiResponse;
  readonly view?: View;
}

export function replay({ subject, type }: ViewHead, { entries, historyFrom }: ViewLog): WatchCache {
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
  return content;
}
