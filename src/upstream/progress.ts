import { compareVersions, namesVersion } from '../kube/query.ts';
import type { ReadOptions } from '../kube/request.ts';
import type { Meta, RawObject } from '../wire/raw-object.ts';
import { bookmark, endsInitialEvents, WatchEvent } from '../wire/watch.ts';

/**
 * How far a watch has come. Mostly that is its last event's resourceVersion. But initial events come in no order, so
 * until they end it is the set of objects delivered, and a second run of them is turned into the difference.
 */
export class Progress {
  /** Where to resume; "" while that is not known. */
  version: string;
  readonly #streaming: boolean;
  readonly #bookmarks: boolean;
  /** By namespace and name, while the initial events last. */
  #delivered: Map<string, Meta> | undefined;
  /** Delivered earlier, and not yet met in this run of the initial events. */
  #unconfirmed = new Set<string>();
  #highest = '';
  #startedBy = '';

  constructor({ resourceVersion, sendInitialEvents, allowWatchBookmarks }: ReadOptions) {
    const initial = sendInitialEvents ?? !namesVersion(resourceVersion);
    this.version = initial || !namesVersion(resourceVersion) ? '' : resourceVersion;
    this.#delivered = initial ? new Map() : undefined;
    this.#streaming = sendInitialEvents === true;
    this.#bookmarks = allowWatchBookmarks;
  }

  get inInitialEvents(): boolean {
    return this.#delivered !== undefined;
  }

  /** It is in its initial events, and none has been delivered. */
  get isEmpty(): boolean {
    return this.#delivered?.size === 0;
  }

  /** The latest version that the objects delivered so far are known to belong to; "" if there is none. */
  get snapshot(): string {
    return compareVersions(this.#highest, this.#startedBy) > 0 ? this.#highest : this.#startedBy;
  }

  /** The watch began no later than this version, so any object that is newer is not one of its initial events. */
  startedBy(version: string): void {
    this.#startedBy = version;
  }

  /** The initial events are about to come again. */
  replay(): void {
    this.#unconfirmed = new Set(this.#delivered?.keys());
    this.#startedBy = '';
  }

  /** Takes a batch with no ERROR in it, and returns what the client is to get. */
  pass(batch: WatchEvent[]): WatchEvent[] {
    const events = this.#delivered ? batch.flatMap((event) => this.#initial(event)) : batch;
    if (!this.#delivered) this.version = batch.at(-1)?.object.meta.resourceVersion || this.version;
    return this.#bookmarks || !events.some(isBookmark) ? events : events.filter((event) => !isBookmark(event));
  }

  #initial(event: WatchEvent): WatchEvent[] {
    const delivered = this.#delivered;
    if (!delivered) return [event];
    const { meta } = event.object;
    if (this.#endsInitial(event)) {
      this.#delivered = undefined;
      const gone = [...this.#unconfirmed].map((key) => deletion(delivered.get(key) as Meta, event.object));
      this.#unconfirmed.clear();
      return [...gone, event];
    }
    if (event.type !== 'ADDED') return [event];
    const key = `${meta.namespace}/${meta.name}`;
    const before = this.#unconfirmed.delete(key) ? delivered.get(key) : undefined;
    delivered.set(key, meta);
    if (compareVersions(meta.resourceVersion, this.#highest) > 0) this.#highest = meta.resourceVersion;
    if (!before) return [event];
    if (before.uid !== meta.uid) return [deletion(before, event.object), event];
    return before.resourceVersion === meta.resourceVersion ? [] : [new WatchEvent('MODIFIED', event.object)];
  }

  #endsInitial(event: WatchEvent): boolean {
    if (this.#streaming) return endsInitialEvents(event);
    const { resourceVersion } = event.object.meta;
    return event.type !== 'ADDED' || (this.#startedBy !== '' && compareVersions(resourceVersion, this.#startedBy) > 0);
  }
}

function isBookmark({ type }: WatchEvent): boolean {
  return type === 'BOOKMARK';
}

/** For an object that went while the link was down. Only its identity is known, and a version by which it was gone. */
function deletion({ namespace, name, uid }: Meta, later: RawObject): WatchEvent {
  const blank = bookmark(later.encoding, later.type, later.meta.resourceVersion).object;
  const metadata = { name, ...(namespace && { namespace }), uid };
  return new WatchEvent('DELETED', blank.patched({ metadata: {} }, { metadata }));
}
