import { type ApiRequest, type Handler, header } from '../kube/handler.ts';
import { keyOf } from '../kube/objects.ts';
import { compareVersions, namesVersion } from '../kube/resource-version.ts';
import { StatusError } from '../kube/status.ts';
import { type Encoding, parseAccept } from '../wire/encoding.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { endsInitialEvents, expiredEvent, type WatchBody, WatchEvent } from '../wire/watch.ts';
import type { Chain } from './chain.ts';
import { findCorrections } from './corrections.ts';
import type { History, Past } from './history.ts';
import type { Ledger } from './ledger.ts';

/** One agent's dealings with one resource, as they are whenever they are asked for. */
export interface Lane {
  readonly resource: string;
  readonly ledger: Ledger;
  history(): History | undefined;
  chain(): Chain;
  /** Undefined when the chain's inputs are there already. */
  loaded(): Promise<void> | undefined;
  /** The listener is called when `chain` may give another. Returns the function that stops the calls. */
  onChange(listener: () => void): () => void;
  gone(object: RawObject): void;
}

/** Inputs change in bursts, and each round of corrections reads the whole list. */
const ROUND_EVERY_MS = 250;
const LONGEST_RETRY_MS = 30_000;

/** Filters a watch's events, and adds those that bring the client up to date when the chain changes. */
export class FilteredWatch {
  readonly #request: ApiRequest;
  readonly #next: Handler;
  readonly #lane: Lane;
  readonly #encoding: Encoding;
  /** The objects that the client is known not to have. */
  readonly #hidden = new Set<string>();
  #chain: Chain;
  /** The newest resourceVersion that has passed. */
  #position: string;
  /** A streaming list is one answer, so one chain makes all of it. */
  #listing: boolean;
  /** The chains whose output the client may still hold. */
  #owed: Past[];
  /** The client holds every object as the server sent it. */
  #unfiltered: boolean;
  #changed = true;
  #pause: NodeJS.Timeout | undefined;
  #pauseMs = ROUND_EVERY_MS;
  #wake: (() => void) | undefined;

  constructor(request: ApiRequest, next: Handler, lane: Lane, encoding: Encoding) {
    const { resourceVersion, sendInitialEvents } = request.options;
    this.#request = request;
    this.#next = next;
    this.#lane = lane;
    this.#encoding = encoding;
    this.#chain = lane.chain();
    this.#listing = sendInitialEvents === true;
    this.#position = namesVersion(resourceVersion) && !this.#listing ? resourceVersion : '';
    this.#owed = (namesVersion(resourceVersion) && lane.history()?.pastsOf(resourceVersion, this.#chain)) || [];
    this.#unfiltered = this.#chain.idle && this.#owed.length === 0;
  }

  async *events(body: WatchBody): AsyncGenerator<WatchEvent[]> {
    const source = body.events[Symbol.asyncIterator]();
    const stop = this.#lane.onChange(() => this.#nudge());
    this.#chain.readers++;
    let reading: Promise<IteratorResult<WatchEvent[]>> | undefined;
    try {
      for (;;) {
        while (this.#changed && !this.#listing && !this.#pause) {
          const corrections = await this.#catchUp();
          if (corrections.length > 0) yield corrections;
          if (corrections[0]?.type === 'ERROR') return;
        }
        reading ??= source.next();
        const result = await new Promise<IteratorResult<WatchEvent[]> | undefined>((resolve, reject) => {
          this.#wake = (): void => resolve(undefined);
          reading?.then(resolve, reject);
        });
        if (!result) continue;
        if (result.done) return;
        reading = undefined;
        const batch = this.#filter(result.value);
        if (batch.length > 0) yield batch;
      }
    } finally {
      stop();
      clearTimeout(this.#pause);
      this.#chain.readers--;
      this.#record();
      // It waits for a pending read, which only the request's signal ends.
      source.return?.().catch(() => {});
    }
  }

  #nudge(): void {
    this.#changed = true;
    this.#wake?.();
  }

  #filter(batch: WatchEvent[]): WatchEvent[] {
    const result: WatchEvent[] = [];
    for (const event of batch) {
      const version = event.type === 'ERROR' ? '' : event.object.meta.resourceVersion;
      if (compareVersions(version, this.#position) > 0) this.#position = version;
      if (this.#listing && endsInitialEvents(event)) {
        this.#listing = false;
        this.#lane.history()?.listed(version);
      }
      const passes = event.type === 'BOOKMARK' || event.type === 'ERROR';
      const sent = passes ? event : this.#visible(event, this.#chain.idle ? event : this.#chain.applyToEvent(event));
      if (sent) result.push(sent);
    }
    this.#record();
    return result;
  }

  /** A client hears once that an object is gone, and that it is new when it comes out of hiding. */
  #visible(original: WatchEvent, filtered: WatchEvent): WatchEvent | undefined {
    const deleted = original.type === 'DELETED';
    if (filtered !== original) this.#unfiltered = false;
    if (deleted) this.#lane.gone(original.object);
    if (this.#hidden.size === 0 && (deleted || filtered.type !== 'DELETED')) return filtered;
    const key = keyOf(original.object.meta);
    const absent = this.#hidden.delete(key) || original.type === 'ADDED';
    if (filtered.type === 'ADDED') return filtered;
    if (filtered.type === 'MODIFIED') return absent ? new WatchEvent('ADDED', filtered.object) : filtered;
    if (!deleted) this.#hidden.add(key);
    return absent ? undefined : filtered;
  }

  #record(): void {
    const history = this.#position === '' ? undefined : this.#lane.history();
    for (const past of this.#owed) if (past) history?.served(past, this.#position);
    history?.served(this.#chain, this.#position);
  }

  async #catchUp(): Promise<WatchEvent[]> {
    await this.#lane.loaded();
    this.#changed = false;
    this.#adopt(this.#lane.chain());
    // No chain changes a Table or bare metadata.
    const partial = Boolean(parseAccept(header(this.#request.headers, 'accept'))[0]?.as);
    if (!partial && this.#chain.needsJson && this.#encoding !== 'json') return [this.#expired()];
    if (partial || this.#position === '' || (this.#unfiltered && this.#chain.idle)) this.#owed = [];
    if (this.#owed.length === 0) return [];
    try {
      const question = { request: this.#request, encoding: this.#encoding, position: this.#position };
      const found = await findCorrections(this.#next, this.#lane, question, this.#owed, this.#chain);
      this.#owed = [];
      this.#pauseMs = ROUND_EVERY_MS;
      const events = found.flatMap(({ original, filtered }) => this.#visible(original, filtered) ?? []);
      this.#unfiltered ||= this.#chain.idle;
      return events;
    } catch (error) {
      // The token has expired, or may watch but not list: only the client can start over.
      if (error instanceof StatusError && [401, 403].includes(error.status.code)) return [this.#expired()];
      this.#changed = true;
      this.#pauseMs = Math.min(this.#pauseMs * 2, LONGEST_RETRY_MS);
      return [];
    } finally {
      this.#record();
      this.#pause = setTimeout(() => {
        this.#pause = undefined;
        this.#wake?.();
      }, this.#pauseMs);
    }
  }

  #adopt(chain: Chain): void {
    if (chain.fingerprint !== this.#chain.fingerprint) {
      this.#record();
      // Corrections that keep failing must not keep every chain alive.
      this.#owed = this.#owed.length < 8 ? [...this.#owed, this.#chain] : [undefined];
    }
    this.#chain.readers--;
    this.#chain = chain;
    chain.readers++;
  }

  #expired(): WatchEvent {
    return expiredEvent(this.#encoding, "outpost's filters have changed; list again");
  }
}
