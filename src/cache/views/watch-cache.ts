import { Notifier } from '../../base/notifier.ts';
import type { Meter } from '../../kube/body.ts';
import { compareVersions } from '../../kube/query.ts';
import { RawObject } from '../../wire/raw-object.ts';
import { WatchEvent } from '../../wire/watch.ts';

export interface CachedEvent {
  readonly key: string;
  readonly event: WatchEvent;
}

/** How far back a watch can start, and so how far a reader of a shared view may fall behind. */
const MAX_HISTORY_EVENTS = 4096;
const MAX_HISTORY_BYTES = 2 << 20;

/** A view's objects in memory, with its most recent changes. */
export class WatchCache extends Notifier {
  /** Every change after this resourceVersion is known. */
  historyFrom: string;
  /** How many bookmarks have come, for readers to pass each on once. */
  bookmarks = 0;
  /** The view has other content now, which this one's changes do not lead to. */
  closed = false;
  bytes = 0;

  readonly #objects = new Map<string, RawObject>();
  readonly #history: CachedEvent[] = [];
  #historyBytes = 0;
  #forgotten = 0;
  /** The size of all objects that were ever replaced or removed. */
  #replacedBytes = 0;
  #sorted: { readonly before: number; readonly entries: [string, RawObject][] } | undefined;

  constructor(historyFrom = '') {
    super();
    this.historyFrom = historyFrom;
  }

  get size(): number {
    return this.#objects.size;
  }

  /** The number that the next change will have. */
  get nextChange(): number {
    return this.#forgotten + this.#history.length;
  }

  get(key: string): RawObject | undefined {
    return this.#objects.get(key);
  }

  /** Sets or removes an object outside of history, as a list does before anybody reads. Returns the one before. */
  put(key: string, object: RawObject | undefined): RawObject | undefined {
    const previous = this.#objects.get(key);
    if (object) this.#objects.set(key, object);
    else this.#objects.delete(key);
    this.bytes += (object?.bytes.length ?? 0) - (previous?.bytes.length ?? 0);
    this.#replacedBytes += previous?.bytes.length ?? 0;
    return previous;
  }

  apply(key: string, event: WatchEvent): void {
    event.previous = this.put(key, event.type === 'DELETED' ? undefined : event.object);
    this.#history.push({ key, event });
    this.#historyBytes += event.object.bytes.length;
  }

  /** Call it before applying a batch, so that readers who keep up get a batch of any size. */
  trimHistory(): void {
    while (this.#history.length > MAX_HISTORY_EVENTS || this.#historyBytes > MAX_HISTORY_BYTES) {
      const { object } = (this.#history.shift() as CachedEvent).event;
      this.#historyBytes -= object.bytes.length;
      this.historyFrom = object.meta.resourceVersion;
      this.#forgotten++;
    }
    if (this.#sorted && this.#sorted.before < this.#forgotten) this.#sorted = undefined;
  }

  /** The number of the first change after a resourceVersion, if history reaches back that far. */
  firstAfter(resourceVersion: string): number | undefined {
    if (compareVersions(resourceVersion, this.historyFrom) < 0) return undefined;
    const seen = ({ event }: CachedEvent): boolean =>
      compareVersions(event.object.meta.resourceVersion, resourceVersion) <= 0;
    return this.#forgotten + this.#history.findLastIndex(seen) + 1;
  }

  changesFrom(number: number): CachedEvent[] | undefined {
    return number < this.#forgotten ? undefined : this.#history.slice(number - this.#forgotten);
  }

  /** In the server's order: as they are, or as they were before the change with this number. */
  entries(before: number = this.nextChange): readonly [string, RawObject][] {
    // The pages of one list all ask for the same moment, however many changes come between them.
    if (this.#sorted?.before === before) return this.#sorted.entries;
    const objects = before === this.nextChange ? this.#objects : new Map(this.#objects);
    for (const { key, event } of this.#history.slice(before - this.#forgotten).reverse()) {
      if (event.previous) objects.set(key, event.previous);
      else objects.delete(key);
    }
    this.#sorted = { before, entries: [...objects].sort((a, b) => (a[0] < b[0] ? -1 : 1)) };
    return this.#sorted.entries;
  }

  /**
   * Counts on a reader's meter what only its readers keep in memory: all of it once it is closed, and for a reader of
   * the present `state`, the objects that are replaced from now on. Returns the function that ends the count.
   */
  lend(meter: Meter | undefined, reads: 'state' | 'changes' = 'state'): () => void {
    if (!meter) return (): void => {};
    const { bytes } = this;
    const from = this.#replacedBytes;
    const count = (): void => {
      const outdated = reads === 'state' ? Math.min(bytes, this.#replacedBytes - from) : 0;
      meter.hold(this, outdated + (this.closed ? this.bytes + this.#historyBytes : 0));
    };
    const stop = this.onChange(count);
    count();
    return (): void => {
      stop();
      meter.hold(this, 0);
    };
  }

  close(): void {
    this.closed = true;
    this.notify();
  }
}

/** An event with bytes of its own: a slice would keep its whole network chunk alive. */
export function detached({ type, object }: WatchEvent, bytes: Buffer): WatchEvent {
  const copy = Buffer.allocUnsafeSlow(bytes.length);
  copy.set(bytes);
  return new WatchEvent(type, new RawObject(object.encoding, copy, object.type));
}
