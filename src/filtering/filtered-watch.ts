import { backOff } from '../base/back-off.ts';
import type { ApiRequest, Handler } from '../kube/handler.ts';
import { compareVersions, namesVersion } from '../kube/query.ts';
import { StatusError } from '../kube/status.ts';
import type { Encoding } from '../wire/encoding.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { endsInitialEvents, expiredEvent, UnreadableEvent, type WatchBody, WatchEvent } from '../wire/watch.ts';
import type { Chain } from './chain.ts';
import type { ChainVersions, Past } from './chain-versions.ts';
import { HiddenObjects, type HiddenSnapshots, type RewrittenObjects } from './client-objects.ts';
import { deliver, findCorrections } from './corrections.ts';
import { isPartial } from './encodings.ts';
import type { ResumePoints } from './resume-points.ts';

/** The current filter chain for one agent and resource, and what is remembered of its clients. */
export interface FilterContext {
  readonly resource: string;
  readonly rewritten: RewrittenObjects;
  readonly snapshots: HiddenSnapshots;
  readonly resumePoints: ResumePoints;
  chainVersions(): ChainVersions | undefined;
  /** The filters that can work in the answer's encoding. */
  chain(): Chain;
  /** Some filter is left out for want of JSON, which the server could give now. */
  wantsJson(): boolean;
  /** Undefined when the chain's inputs are there already. */
  loaded(): Promise<void> | undefined;
  /** The listener is called when `chain` may give another. Returns the function that stops the calls. */
  onChange(listener: () => void): () => void;
  /** Resolves once a restarted hub would know what has been recorded, or the disk has failed or is slow. */
  saved(): Promise<unknown>;
  gone(object: RawObject): void;
  /** The last object of a list has passed. */
  listed(): void;
}

/** Inputs change in bursts, and each round of corrections reads the whole list. */
const ROUNDS = { firstMs: 250, longestMs: 30_000 };

/** Filters a watch's events, and adds those that bring the client up to date when the chain changes. */
export class FilteredWatch {
  readonly #request: ApiRequest;
  readonly #next: Handler;
  readonly #context: FilterContext;
  readonly #encoding: Encoding;
  readonly #hidden: HiddenObjects;
  #chain: Chain;
  /** The newest resourceVersion that has passed. */
  #position: string;
  /** The version that the client was at when the events began, and the one that it is at now. */
  #start: string;
  #lastSent: string;
  /** `#owed` takes account of what the store told when it opened late. */
  #restored: boolean;
  /** A streaming list is one answer, so one chain makes all of it. */
  #listing: boolean;
  /** The chains whose output the client may still hold. */
  #owed: Past[];
  /** The client holds every object as the server sent it. */
  #unfiltered: boolean;
  #changed = true;
  #pause: NodeJS.Timeout | undefined;
  #failures = 0;
  #wake: (() => void) | undefined;

  constructor(request: ApiRequest, next: Handler, context: FilterContext, encoding: Encoding) {
    const { resourceVersion, sendInitialEvents } = request.options;
    this.#request = request;
    this.#next = next;
    this.#context = context;
    this.#encoding = encoding;
    this.#chain = context.chain();
    this.#listing = sendInitialEvents === true;
    this.#position = namesVersion(resourceVersion) && !this.#listing ? resourceVersion : '';
    this.#owed =
      (namesVersion(resourceVersion) && context.chainVersions()?.pastsOf(resourceVersion, this.#chain)) || [];
    this.#unfiltered = this.#chain.idle && this.#owed.length === 0;
    this.#start = this.#position;
    this.#lastSent = this.#position;
    this.#restored = context.chainVersions()?.restored ?? false;
    const continues = this.#position !== '' && !this.#chain.idle && this.#owed.length === 0 && !isPartial(request);
    this.#hidden = new HiddenObjects(continues ? context.snapshots.at(this.#chain, request, this.#position) : []);
  }

  async *events(body: WatchBody): AsyncGenerator<WatchEvent[]> {
    const source = body.events[Symbol.asyncIterator]();
    const stop = this.#context.onChange(() => this.#nudge());
    this.#chain.readers++;
    let readable = false;
    let reading: Promise<IteratorResult<WatchEvent[]>> | undefined;
    try {
      for (;;) {
        while (this.#changed && !this.#listing && !this.#pause) {
          const corrections = await this.#catchUp();
          if (corrections.length === 0) continue;
          if (corrections[0]?.type === 'ERROR') return yield corrections;
          // A hub that crashed just after sending them would not know that the client holds this chain's output.
          await this.#context.saved();
          yield corrections;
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
        readable ||= result.value.some((event) => !(event instanceof UnreadableEvent));
        // What never was a watch passes. In one that breaks, the rest may hold objects that a filter must not let by.
        if (readable && batch.at(-1) instanceof UnreadableEvent && !this.#chain.idle) {
          const last = batch.at(-1) as WatchEvent;
          return yield [...batch.slice(0, -1), new WatchEvent('ERROR', last.object)];
        }
        if (batch.length > 0) yield batch;
      }
    } finally {
      stop();
      clearTimeout(this.#pause);
      this.#chain.readers--;
      this.#record();
      if (!this.#listing && this.#owed.length === 0) {
        this.#context.snapshots.save(this.#chain, this.#request, this.#lastSent, this.#hidden.all);
      }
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
        this.#start = version;
        this.#context.chainVersions()?.listed(version);
        this.#context.listed();
      }
      const passes = event.type === 'BOOKMARK' || event.type === 'ERROR';
      const sent = passes ? event : this.#visible(event, this.#chain.idle ? event : this.#chain.applyToEvent(event));
      if (!sent) continue;
      result.push(sent);
      if (version !== '') this.#lastSent = version;
      this.#hidden.movedOn();
    }
    this.#record();
    return result;
  }

  #visible(original: WatchEvent, filtered: WatchEvent): WatchEvent | undefined {
    if (filtered !== original) this.#unfiltered = false;
    if (original.type === 'DELETED') this.#context.gone(original.object);
    return this.#hidden.visible(original, filtered);
  }

  #record(): void {
    const chainVersions = this.#position === '' ? undefined : this.#context.chainVersions();
    for (const past of this.#owed) if (past) chainVersions?.served(past, this.#position);
    chainVersions?.served(this.#chain, this.#position);
  }

  async #catchUp(): Promise<WatchEvent[]> {
    await this.#context.loaded();
    this.#changed = false;
    this.#adopt(this.#context.chain());
    this.#heedLateStore();
    const partial = isPartial(this.#request);
    if (this.#context.wantsJson()) return [this.#expired()];
    if (partial || this.#position === '' || (this.#unfiltered && this.#chain.idle)) this.#owed = [];
    if (this.#owed.length === 0) return [];
    try {
      const lastSent = this.#lastSent;
      const watch = { request: this.#request, encoding: this.#encoding, position: this.#position, lastSent };
      const { corrections, last } = await findCorrections(this.#next, this.#context, watch, this.#owed, this.#chain);
      this.#owed = [];
      this.#failures = 0;
      const changes = corrections.flatMap(({ original, filtered }) => this.#visible(original, filtered) ?? []);
      const events = deliver(changes, watch, last);
      const versions = events.map(({ object }) => object.meta.resourceVersion);
      const older = versions.filter((version) => compareVersions(version, lastSent) < 0);
      this.#context.resumePoints.note(this.#request, this.#start, lastSent, older);
      this.#unfiltered ||= this.#chain.idle;
      return events;
    } catch (error) {
      // The token has expired, or may watch but not list: only the client can start over.
      if (error instanceof StatusError && [401, 403].includes(error.status.code)) return [this.#expired()];
      this.#changed = true;
      this.#failures++;
      return [];
    } finally {
      this.#record();
      this.#pause = setTimeout(
        () => {
          this.#pause = undefined;
          this.#wake?.();
        },
        backOff(ROUNDS, 1 + this.#failures),
      );
    }
  }

  #heedLateStore(): void {
    const chainVersions = this.#context.chainVersions();
    if (this.#restored || !chainVersions?.restored) return;
    this.#restored = true;
    const { resourceVersion } = this.#request.options;
    const pasts = namesVersion(resourceVersion) ? chainVersions.pastsOf(resourceVersion, this.#chain) : [];
    this.#owed.push(...pasts);
    this.#unfiltered &&= pasts.length === 0;
  }

  #adopt(chain: Chain): void {
    if (chain.fingerprint !== this.#chain.fingerprint) {
      this.#record();
      this.#hidden.chainChanged(this.#position);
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
