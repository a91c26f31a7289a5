import type { Meter } from '../../kube/body.ts';
import type { ApiRequest } from '../../kube/handler.ts';
import { compareVersions } from '../../kube/query.ts';
import type { Encoding } from '../../wire/encoding.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { bookmark, expiredEvent, WatchEvent } from '../../wire/watch.ts';
import type { CachedEvent, WatchCache } from '../views/watch-cache.ts';
import type { Selection, ViewContent } from './list.ts';
import type { VersionMatch } from './version-match.ts';

const INITIAL_BATCH_BYTES = 128 << 10;
/** The server's shortest timeout for a watch that sets none. */
const DEFAULT_TIMEOUT_SECONDS = 1800;
const LONGEST_TIMEOUT_SECONDS = 7 * 24 * 3600;

/** One reader's place in a view's changes. It holds no events, so a reader that stalls costs no memory. */
export class Cursor {
  /** The resourceVersion from which the reader would resume. */
  position: string;
  #content: WatchCache | undefined;
  readonly #selection: Selection;
  #next: number;
  #initial: readonly [string, RawObject][];
  readonly #endsInitial: boolean;
  readonly #meter: Meter | undefined;

  private constructor(
    state: ViewContent,
    selection: Selection,
    request: ApiRequest,
    from: string | undefined,
    next: number,
  ) {
    const { sendInitialEvents, allowWatchBookmarks } = request.options;
    this.position = from ?? state.version;
    this.#content = state.content;
    this.#selection = selection;
    this.#next = next;
    this.#meter = request.meter;
    this.#initial = from === undefined && sendInitialEvents !== false ? state.content.entries() : [];
    this.#endsInitial = sendInitialEvents === true && allowWatchBookmarks;
  }

  /** Undefined where the view's history does not reach back to the version that is asked for. */
  static open(
    state: ViewContent,
    selection: Selection,
    versionMatch: VersionMatch,
    request: ApiRequest,
  ): Cursor | undefined {
    const from = versionMatch.at === 'after' ? versionMatch.version : undefined;
    const next = from === undefined ? state.content.nextChange : state.content.firstAfter(from);
    return next === undefined ? undefined : new Cursor(state, selection, request, from, next);
  }

  *initialEvents(): Generator<WatchEvent[]> {
    const { encoding, type } = this.#selection;
    const giveBack = this.lend('state');
    try {
      yield* this.#added();
    } finally {
      giveBack?.();
    }
    if (this.#endsInitial) yield [bookmark(encoding, type, this.position, true)];
  }

  /** Counts the view's objects against a pod while its reading alone keeps them in memory. */
  lend(reads: 'state' | 'changes'): (() => void) | undefined {
    return this.#content?.lend(this.#meter, reads);
  }

  *#added(): Generator<WatchEvent[]> {
    const { includes, shape } = this.#selection;
    const all = this.#initial;
    this.#initial = [];
    let batch: WatchEvent[] = [];
    let bytes = 0;
    for (const [key, object] of all) {
      if (!includes(key, object)) continue;
      batch.push(new WatchEvent('ADDED', shape(object)));
      bytes += object.bytes.length;
      if (bytes < INITIAL_BATCH_BYTES) continue;
      yield batch;
      [batch, bytes] = [[], 0];
    }
    if (batch.length > 0) yield batch;
  }

  /** The events since the last call. Undefined once the view has forgotten some of them. */
  take(): WatchEvent[] | undefined {
    const changes = this.#content?.changesFrom(this.#next);
    if (!changes) return undefined;
    this.#next += changes.length;
    const events: WatchEvent[] = [];
    for (const change of changes) {
      // A reader that listed from the server may be ahead of the view.
      if (compareVersions(change.event.object.meta.resourceVersion, this.position) <= 0) continue;
      const event = this.#asSeen(change);
      if (event) events.push(event);
    }
    this.advance(changes.at(-1)?.event.object.meta.resourceVersion ?? '');
    return events;
  }

  /** The objects that it reads, until it is closed. */
  get content(): WatchCache | undefined {
    return this.#content;
  }

  /** Whether `take` has something to look at. */
  get isBehind(): boolean {
    return this.#content?.nextChange !== this.#next;
  }

  /** Lets go of the view's objects, which a watch that only waits would keep in memory. */
  close(): void {
    this.#content = undefined;
  }

  /** Moves the position on. No event up to this version may be left to take. */
  advance(version: string): void {
    if (compareVersions(version, this.position) > 0) this.position = version;
  }

  bookmark(): WatchEvent {
    return bookmark(this.#selection.encoding, this.#selection.type, this.position);
  }

  /** As on the server, an object that enters a selector is added and one that leaves it is deleted as it last matched. */
  #asSeen({ key, event }: CachedEvent): WatchEvent | undefined {
    const { previous } = event;
    const { includes, shape } = this.#selection;
    const was = previous !== undefined && includes(key, previous);
    const is = event.type !== 'DELETED' && includes(key, event.object);
    if (!was && !is) return undefined;
    const type = is ? (was ? 'MODIFIED' : 'ADDED') : 'DELETED';
    const left = previous && type === 'DELETED' && event.type !== 'DELETED';
    const object = shape(left ? previous.withResourceVersion(event.object.meta.resourceVersion) : event.object);
    return type === event.type && object === event.object ? event : new WatchEvent(type, object);
  }
}

export function expired(encoding: Encoding, asked: string, oldest: string): WatchEvent {
  return expiredEvent(encoding, `too old resource version: ${asked} (${oldest})`);
}

/** How long the watch lasts, in milliseconds. */
export function timeoutOf({ options }: ApiRequest): number {
  return 1000 * Math.min(options.timeoutSeconds || DEFAULT_TIMEOUT_SECONDS, LONGEST_TIMEOUT_SECONDS);
}
