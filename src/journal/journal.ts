import { claimsOf, userOf } from '../auth/principal.ts';
import { Notifier, until } from '../base/notifier.ts';
import { counter, gauge, type Metric, type Observable, Tally } from '../base/telemetry.ts';
import {
  type ApiRequest,
  type ApiResponse,
  type Handler,
  isBodilessRehearsal,
  REHEARSED,
  type Stage,
} from '../kube/handler.ts';
import { StatusError } from '../kube/status.ts';
import type { Write } from './kind.ts';
import { Outbox, type Outcome } from './outbox.ts';
import type { JournalParts } from './parts.ts';
import { Refusals, type RefusedWrite } from './refusals.ts';
import { LOSSES, type Loss } from './replayer.ts';
import { kindsIn, tablesOf } from './tables.ts';
import { TokenReplay } from './tokens.ts';

/** How long a request waits for its caller's queued writes before it gets 503. */
const HOLD_MS = 30_000;

export interface JournalReport {
  readonly outbox: Readonly<Record<'events' | 'bytes' | 'delivered' | 'dropped', number>> & {
    /** A kind that is switched off is here only while writes of it are on disk. */
    readonly kinds: readonly { readonly kind: string; readonly waiting: number; readonly enabled: boolean }[];
    readonly refused: readonly RefusedWrite[];
  };
  readonly tokens: { readonly kept: number; readonly replayed: number };
}

/** Takes the writes that cannot reach the server, and has them delivered later. */
export class Journal implements Observable<JournalReport> {
  readonly tokens: TokenReplay;
  readonly #parts: JournalParts;
  readonly #outboxes: readonly Outbox[];
  readonly #refusals: Refusals;
  readonly #dropped = new Tally('reason');
  /** The losses that have been logged since an outbox was last emptied. */
  readonly #logged = new Set<Loss>();
  /** An outbox has released an author, or the link has changed. */
  readonly #progress = new Notifier();
  readonly #stopListening: () => void;
  #delivered = 0;

  constructor(parts: JournalParts) {
    const { kinds, store, link } = parts;
    this.#parts = parts;
    this.#outboxes = kinds.map((kind) => {
      const outbox: Outbox = new Outbox(kind, parts, (outcome) => this.#count(outbox, outcome));
      outbox.released.onChange(() => this.#progress.notify());
      return outbox;
    });
    this.#refusals = new Refusals(store);
    this.tokens = new TokenReplay(parts, this.#offerCredential.bind(this));
    this.#stopListening = link.onChange(() => this.#progress.notify());
    // An alert on a counter's increase misses the first one of a series that did not exist.
    for (const reason of LOSSES) this.#dropped.series(reason);
  }

  readonly stage: Stage = (next) => {
    const send: Handler = (request) => (this.#mayHold(request) ? this.#afterDelivery(request, next) : next(request));
    return (request) => {
      if (this.#parts.link.online && !request.rehearsal) this.#lookForCredential(request);
      const outbox = mayBeQueued(request) && this.#outboxes.find(({ kind }) => kind.matches(request));
      if (outbox && isBodilessRehearsal(request) && outbox.admits(request)) return Promise.resolve(REHEARSED);
      // A body that is large enough to come as a stream is never queued: holding those would let one pod fill the memory.
      return outbox && Buffer.isBuffer(request.body) ? outbox.write(request as Write, send) : send(request);
    };
  };

  report(): JournalReport {
    const { store } = this.#parts;
    const dropped = this.#dropped.samples().reduce((sum, { value }) => sum + value, 0);
    const bytes = this.#outboxes.reduce((sum, { queue }) => sum + queue.bytes, 0);
    const enabled = this.#outboxes.map(({ kind, queue }) => ({ kind: kind.name, waiting: queue.size, enabled: true }));
    const disabled = kindsIn(store.tableNames)
      .filter((name) => !enabled.some(({ kind }) => kind === name))
      .map((kind) => ({ kind, waiting: store.table(tablesOf(kind).writes).size, enabled: false }));
    const kinds = [...enabled, ...disabled];
    const events = kinds.find(({ kind }) => kind === 'events')?.waiting ?? 0;
    return {
      outbox: { events, bytes, delivered: this.#delivered, dropped, kinds, refused: this.#refusals.all() },
      tokens: { kept: this.tokens.size, replayed: this.tokens.replayed },
    };
  }

  metrics(): Metric[] {
    const { events, kinds } = this.report().outbox;
    const waiting = kinds.map(({ kind, waiting: value }) => ({ labels: { kind }, value }));
    const lost = 'Writes lost: the outbox was full, the disk failed, or the server refused them or their author.';
    const replayed = 'Token requests answered with the token last issued.';
    return [
      gauge('outpost_outbox_events', 'Events that wait for delivery.', events),
      gauge('outpost_outbox_writes', 'Writes that wait for delivery, by kind.', waiting),
      counter('outpost_outbox_delivered_total', 'Writes delivered from the outbox.', this.#delivered),
      counter('outpost_outbox_dropped_total', lost, this.#dropped.samples()),
      counter('outpost_tokens_replayed_total', replayed, this.tokens.replayed),
    ];
  }

  close(): void {
    this.#stopListening();
    for (const { replayer } of this.#outboxes) replayer.close();
  }

  #offerCredential(owner: string, authorization: string): void {
    for (const outbox of this.#outboxes) outbox.offerCredential(owner, authorization);
  }

  #lookForCredential(request: ApiRequest): void {
    const { caller } = request;
    const lacks = ({ queue, replayer }: Outbox): boolean => queue.size > 0 && replayer.lacksCredential;
    if (caller.kind !== 'token' || !this.#outboxes.some(lacks)) return;
    void this.#parts.principals
      .identify(request)
      .then((principal) => principal && this.#offerCredential(principal.owner, caller.authorization));
  }

  /** The authors whose requests wait for their writes. Offline nothing waits. */
  #heldAuthors(): string[] {
    if (!this.#parts.link.online) return [];
    return this.#outboxes.flatMap(({ heldAuthors }) => heldAuthors);
  }

  #mayHold(request: ApiRequest): boolean {
    return !request.rehearsal && this.#heldAuthors().length > 0;
  }

  async #afterDelivery(request: ApiRequest, next: Handler): Promise<ApiResponse> {
    const { caller, signal } = request;
    const principal = await this.#parts.principals.identify(request);
    const authorization = caller.kind === 'token' ? caller.authorization : '';
    if (principal && authorization) this.#offerCredential(principal.owner, authorization);
    // A token that the server has not named yet is taken at its word. A false claim gains only a wait.
    const isAuthor = (owner: string): boolean =>
      principal ? owner === principal.owner : userOf(owner) === claimsOf(authorization).user;
    const isFree = (): boolean => !this.#heldAuthors().some(isAuthor);
    while (!isFree()) {
      if (await until(isFree, this.#progress, HOLD_MS, signal)) continue;
      const why = "outpost is still delivering this caller's writes from the outage; see outpost status";
      throw new StatusError(503, 'ServiceUnavailable', why);
    }
    return next(request);
  }

  #count({ kind: { name: kind }, queue }: Outbox, { loss, left }: Outcome): void {
    const { log, clock } = this.#parts;
    if (loss) {
      this.#dropped.series(loss).value++;
      if (left) this.#refusals.add(kind, left.entry, left.status, clock.date());
      if (!this.#logged.has(loss)) log.warn({ kind, reason: loss, status: left?.status }, 'dropping queued writes');
      this.#logged.add(loss);
    } else this.#delivered++;
    if (!left || queue.size > 0) return;
    this.#logged.clear();
    log.info({ kind, delivered: this.#delivered }, 'the outbox is empty again');
  }
}

function mayBeQueued({ target, caller, impersonating, options }: ApiRequest): boolean {
  return !!target && caller.kind !== 'anonymous' && !impersonating && !options.dryRun;
}
