import { LRUCache } from 'lru-cache';
import type { Principals } from '../auth/principals.ts';
import type { Clock } from '../base/clock.ts';
import { counter, gauge, type Log, type Metric, type Observable, Tally } from '../base/telemetry.ts';
import {
  type ApiRequest,
  type ApiResponse,
  type Handler,
  type Link,
  type Stage,
  statusResponse,
} from '../kube/handler.ts';
import { parseRequestInfo, pathOf, type RequestInfo, type Target } from '../kube/request.ts';
import { failure, UnreachableError } from '../kube/status.ts';
import type { Store } from '../store/store.ts';
import { Authors } from './authors.ts';
import type { QueuedWrite, Write, WriteKind } from './kind.ts';
import { events } from './kinds/events.ts';
import { type QueueEntry, WriteQueue } from './queue.ts';
import { LOSSES, type Loss, Replayer } from './replayer.ts';
import { TokenReplay } from './tokens.ts';

/** The writes that are accepted offline. */
const KINDS: readonly WriteKind[] = [events];

const MAX_ORIGINALS = 256;
const MAX_ORIGINAL_BYTES = 4 << 10;
const FULL = failure(
  429,
  'TooManyRequests',
  "outpost cannot deliver this Event: the caller's share of the outbox is full",
);

export interface JournalParts {
  readonly store: Store;
  readonly principals: Principals;
  /** Where queued writes are delivered. */
  readonly server: Handler;
  readonly link: Link;
  readonly log: Log;
  readonly clock: Clock;
}

export interface JournalReport {
  readonly outbox: Readonly<Record<'events' | 'bytes' | 'delivered' | 'dropped', number>>;
  readonly tokens: { readonly kept: number; readonly replayed: number };
}

/** Takes the writes that cannot reach the server, and has them delivered later. */
export class Journal implements Observable<JournalReport> {
  readonly tokens: TokenReplay;
  readonly #parts: JournalParts;
  readonly #queue: WriteQueue;
  readonly #replayer: Replayer;
  readonly #authors: Authors;
  readonly #dropped = new Tally('reason');
  /** The latest creates that the server took, by principal and path. Their repeats come as patches. */
  readonly #originals = new LRUCache<string, QueuedWrite>({ max: MAX_ORIGINALS });
  /** The losses that have been logged since the queue was last empty. */
  readonly #logged = new Set<Loss>();
  #delivered = 0;

  constructor(parts: JournalParts) {
    const { store, principals, server: send, link, clock } = parts;
    this.#parts = parts;
    this.#queue = new WriteQueue(store, () => this.#replayer.wake());
    this.#replayer = new Replayer({ queue: this.#queue, link, send, settled: this.#settled.bind(this) });
    this.#authors = new Authors(store, principals);
    this.tokens = new TokenReplay(store, principals, clock, this.#offerCredential.bind(this));
    // An alert on a counter's increase misses the first one of a series that did not exist.
    for (const reason of LOSSES) this.#dropped.series(reason);
  }

  readonly stage: Stage = (next) => (request) => {
    if (this.#queue.size > 0 && this.#parts.link.online && !request.rehearsal) void this.#lookForCredential(request);
    const kind = mayBeQueued(request) && kindOf(request);
    return kind ? this.#write(kind, request, next) : next(request);
  };

  report(): JournalReport {
    const dropped = this.#dropped.samples().reduce((sum, { value }) => sum + value, 0);
    return {
      outbox: { events: this.#queue.size, bytes: this.#queue.bytes, delivered: this.#delivered, dropped },
      tokens: { kept: this.tokens.size, replayed: this.tokens.replayed },
    };
  }

  metrics(): Metric[] {
    const lost = 'Events lost: the outbox was full, the disk failed, or the server refused them or their author.';
    const replayed = "kubelet's token requests answered with the token last issued.";
    return [
      gauge('outpost_outbox_events', 'Events that wait for delivery.', this.#queue.size),
      counter('outpost_outbox_delivered_total', 'Events delivered from the outbox.', this.#delivered),
      counter('outpost_outbox_dropped_total', lost, this.#dropped.samples()),
      counter('outpost_tokens_replayed_total', replayed, this.tokens.replayed),
    ];
  }

  close(): void {
    this.#replayer.close();
  }

  /** This principal has a token that may be newer than the one that its writes wait with. */
  #offerCredential(owner: string, authorization: string): void {
    if (this.#queue.setCredential(owner, authorization)) this.#replayer.resume(owner);
  }

  async #lookForCredential(request: ApiRequest): Promise<void> {
    if (request.caller.kind !== 'token' || !this.#replayer.lacksCredential) return;
    const principal = await this.#parts.principals.identify(request);
    if (principal) this.#offerCredential(principal.owner, request.caller.authorization);
  }

  async #write(kind: WriteKind, write: Write, next: Handler): Promise<ApiResponse> {
    const { principals, link } = this.#parts;
    if (this.#queue.size > 0 && link.online && write.verb === 'patch' && !write.rehearsal) {
      // It must not overtake an earlier write of the same object, unless there is no other way to deliver it.
      const owner = (await principals.identify(write))?.owner;
      const follows = owner !== undefined && this.#queue.holdsWriteOf(owner, pathOf(write.target));
      const receipt = follows ? await this.#enqueue(kind, write, false) : undefined;
      if (typeof receipt === 'object') return receipt;
    }
    try {
      const response = await next(write);
      if (response.status < 300 || response.status === 403) void this.#note(kind, write, response.status);
      return response;
    } catch (error) {
      const outcome = error instanceof UnreachableError ? await this.#enqueue(kind, write, error.sent) : undefined;
      if (typeof outcome === 'object') return outcome;
      if (outcome && !write.rehearsal) this.#lose(outcome);
      if (outcome === 'full') return statusResponse(FULL);
      throw error;
    }
  }

  async #note(kind: WriteKind, write: Write, status: number): Promise<void> {
    const owner = (await this.#parts.principals.identify(write))?.owner;
    if (owner === undefined) return;
    this.#authors.answered(owner, kind.scopeOf(write.target), status);
    const draft = status === 201 && write.body.length <= MAX_ORIGINAL_BYTES ? kind.draft(write) : undefined;
    if (draft && !draft.named) this.#originals.set(`${owner} ${draft.queued.event}`, draft.queued);
  }

  /** Undefined where this write may not be queued. */
  async #enqueue(kind: WriteKind, write: Write, sent: boolean): Promise<ApiResponse | Loss | undefined> {
    const owner = this.#parts.principals.known(write)?.owner;
    if (owner === undefined || !this.#authors.mayQueue(owner, kind.scopeOf(write.target))) return undefined;
    const draft = kind.draft(write);
    if (draft === undefined || (draft.named && sent)) return undefined;
    const { queued, receipt } = draft;
    const original = write.verb === 'patch' ? this.#originals.peek(`${owner} ${queued.event}`) : undefined;
    if (write.rehearsal) return this.#queue.hasRoomFor(owner, queued, original) ? receipt : 'full';
    try {
      if (!(await this.#queue.add(owner, write.caller, queued, original))) return 'full';
    } catch {
      return 'disk';
    }
    this.#replayer.wake();
    return receipt;
  }

  #settled({ owner, letter: { method, url } }: QueueEntry, status: number, loss: Loss | undefined): void {
    const request = parseRequestInfo(method, url);
    const scope = kindOf(request)?.scopeOf(request.target as Target);
    if (scope) this.#authors.answered(owner, scope, status);
    if (loss) this.#lose(loss, status);
    else this.#delivered++;
    if (this.#queue.size > 0) return;
    this.#logged.clear();
    this.#parts.log.info({ delivered: this.#delivered }, 'the outbox of Events is empty again');
  }

  #lose(reason: Loss, status?: number): void {
    this.#dropped.series(reason).value++;
    if (!this.#logged.has(reason)) this.#parts.log.warn({ reason, status }, 'dropping Events');
    this.#logged.add(reason);
  }
}

function kindOf(request: RequestInfo): WriteKind | undefined {
  return KINDS.find((kind) => kind.matches(request));
}

/** A body that is large enough to come as a stream is never queued: holding those would let one pod fill the memory. */
function mayBeQueued(request: ApiRequest): request is Write {
  const { body, target, caller, impersonating, options } = request;
  return Buffer.isBuffer(body) && !!target && caller.kind !== 'anonymous' && !impersonating && !options.dryRun;
}
