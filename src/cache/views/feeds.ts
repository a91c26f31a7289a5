import { LRUCache } from 'lru-cache';
import { type BackOff, backOff } from '../../base/back-off.ts';
import type { Clock } from '../../base/clock.ts';
import { type ObjectRange, overlaps } from '../../kube/query.ts';
import type { Query } from '../../kube/request.ts';
import { join, leave, resourceKey } from './view-index.ts';
import { isVital, type Reader } from './view-key.ts';

/** The watches that keep views up to date, and the answers that are on their way to becoming one. */
export class Feeds {
  readonly #watchers = new Map<string, Set<() => void>>();
  readonly #filling = new Map<string, Set<ObjectRange>>();

  /** Counts a watch of the view, until the returned function is called. `alert` hears of changes from elsewhere. */
  watch(id: string, alert = (): void => {}): () => void {
    join(this.#watchers, id, alert);
    return (): void => leave(this.#watchers, id, alert);
  }

  watchers(id: string): number {
    return this.#watchers.get(id)?.size ?? 0;
  }

  alert(id: string): void {
    for (const alert of this.#watchers.get(id) ?? []) alert();
  }

  /** Counts an answer that may become a view, until the returned function is called. */
  filling(reader: Pick<Reader, 'owner'>, query: Query): () => void {
    const key = resourceKey(reader, query);
    const range = { namespace: query.namespace, name: query.name };
    join(this.#filling, key, range);
    return (): void => leave(this.#filling, key, range);
  }

  isFilling(reader: Pick<Reader, 'owner'>, query: Query): boolean {
    for (const range of this.#filling.get(resourceKey(reader, query)) ?? []) if (overlaps(range, query)) return true;
    return false;
  }
}

const RELISTS: BackOff = { firstMs: 1000, longestMs: 60 * 60_000 };
/** A view that has needed no list for this long starts again from the first wait. */
const RESET_MS = 10 * 60_000;
/** For each principal but the node. A pod can open any number of watches that each call for a list. */
const MAX_AT_ONCE = 2;

/** Spaces out the hub's own lists of a view, so that one that cannot be kept does not drain a metered link. */
export class RelistBackOff {
  readonly #clock: Clock;
  readonly #attempts = new LRUCache<string, { readonly count: number; readonly next: number }>({ max: 4096 });
  readonly #underWay: string[] = [];

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  hasRoom(reader: Reader): boolean {
    return isVital(reader) || this.#underWay.filter((owner) => owner === reader.owner).length < MAX_AT_ONCE;
  }

  /** Counts a list against its principal's room. */
  during<T>({ owner }: Reader, list: Promise<T>): Promise<T> {
    this.#underWay.push(owner);
    return list.finally(() => this.#underWay.splice(this.#underWay.indexOf(owner), 1));
  }

  /** Whether it is time for another. */
  start(id: string): boolean {
    const { count = 0, next = 0 } = this.#attempts.peek(id) ?? {};
    if (this.#clock.now() < next) return false;
    this.#wait(id, this.#clock.now() < next + RESET_MS ? count + 1 : 1);
    return true;
  }

  /** The attempt cost nothing. */
  forgive(id: string): void {
    this.#attempts.delete(id);
  }

  /** The view was evicted, and would only be evicted again. */
  postpone(id: string): void {
    this.#wait(id, Infinity);
  }

  #wait(id: string, count: number): void {
    this.#attempts.set(id, { count, next: this.#clock.now() + backOff(RELISTS, count) });
  }
}
