import { LRUCache } from 'lru-cache';
import type { Principal } from '../auth/principal.ts';
import { Notifier } from '../base/notifier.ts';
import { type ApiRequest, type ApiResponse, type Handler, QUEUED, statusResponse } from '../kube/handler.ts';
import { callJson } from '../kube/own-request.ts';
import { parseRequestInfo, pathOf, type Target } from '../kube/request.ts';
import { failure, UnreachableError } from '../kube/status.ts';
import { Authors } from './authors.ts';
import { deliver } from './delivery.ts';
import type { Draft, QueuedWrite, Write, WriteKind } from './kind.ts';
import type { JournalParts } from './parts.ts';
import { type QueueEntry, WriteQueue } from './queue.ts';
import { type Loss, Replayer } from './replayer.ts';

const MAX_ORIGINALS = 256;
const MAX_ORIGINAL_BYTES = 4 << 10;
const FULL = failure(
  429,
  'TooManyRequests',
  "outpost cannot deliver this write: the caller's share of the outbox is full",
);

/** What became of a write. */
export interface Outcome {
  /** Absent where it was delivered. */
  readonly loss?: Loss;
  /** Present where it had been queued, with the status of the server's last answer. */
  readonly left?: { readonly entry: QueueEntry; readonly status: number };
}

/** Takes the writes of one kind. Each kind has its own room and order, so that none waits for another. */
export class Outbox {
  readonly kind: WriteKind;
  readonly queue: WriteQueue;
  readonly replayer: Replayer;
  /** `heldAuthors` may have lost one. */
  readonly released = new Notifier();
  readonly #parts: JournalParts;
  readonly #authors: Authors;
  readonly #report: (outcome: Outcome) => void;
  /** The latest creates that the server took, by principal and path. Their repeats come as patches. */
  readonly #originals = new LRUCache<string, QueuedWrite>({ max: MAX_ORIGINALS });

  /** The writes that have left the queue and may still be on disk, where a crash would bring them back. */
  readonly #leaving = new Set<QueueEntry>();

  constructor(kind: WriteKind, parts: JournalParts, report: (outcome: Outcome) => void) {
    const { store, principals, cache, server, link } = parts;
    this.kind = kind;
    this.#parts = parts;
    this.#report = report;
    this.#authors = new Authors(kind, store, principals);
    this.queue = new WriteQueue(kind.name, store, () => this.replayer.wake());
    this.replayer = new Replayer({
      queue: this.queue,
      link,
      deliver: (entry, signal): Promise<number> =>
        deliver(kind, entry, { server, record: cache.record, caller: this.queue.callerOf(entry.owner), signal }),
      settled: this.#settled.bind(this),
    });
  }

  /** The authors whose other requests wait. A write that came back after a crash must not undo a later one. */
  get heldAuthors(): string[] {
    return this.kind.holdsAuthor ? [...this.queue.owners(), ...Array.from(this.#leaving, ({ owner }) => owner)] : [];
  }

  /** This principal has a token that may be newer than the one that its writes wait with. */
  offerCredential(owner: string, authorization: string): void {
    if (this.queue.setCredential(owner, authorization)) this.replayer.resume(owner);
  }

  /** Whether this caller may queue such a write, whatever its body. */
  admits(request: ApiRequest): boolean {
    return this.#authorOf(request) !== undefined;
  }

  async write(write: Write, next: Handler): Promise<ApiResponse> {
    if (this.#parts.link.online && !write.rehearsal) {
      const needsDelivery = this.kind.queuesOnline?.(write);
      const mayOvertake = this.queue.size > 0 && write.verb !== 'create';
      if (needsDelivery || (mayOvertake && (await this.#followsQueued(write)))) {
        const outcome = await this.#enqueue(write, false);
        // A write overtakes an earlier one where there is no other way to deliver it.
        if (typeof outcome === 'object') return outcome;
        if (outcome && needsDelivery) return this.#turnAway(write, outcome, new UnreachableError('the disk fails'));
      }
    }
    try {
      const response = await next(write);
      if (response.status < 300 || response.status === 403) void this.#note(write, response.status);
      return response;
    } catch (error) {
      const outcome = error instanceof UnreachableError ? await this.#enqueue(write, error.sent) : undefined;
      return typeof outcome === 'object' ? outcome : this.#turnAway(write, outcome, error);
    }
  }

  #turnAway(write: Write, loss: Loss | undefined, error: unknown): ApiResponse {
    if (loss && !write.rehearsal) this.#report({ loss });
    if (loss === 'full') return statusResponse(FULL);
    throw error;
  }

  /** Whether an earlier write of the same object waits. */
  async #followsQueued(write: Write): Promise<boolean> {
    const owner = (await this.#parts.principals.identify(write))?.owner;
    return owner !== undefined && this.queue.writesOf(owner, pathOf(write.target)).length > 0;
  }

  #ownerOf(principal: Principal | undefined): string | undefined {
    return principal && this.kind.isFor?.(principal) !== false ? principal.owner : undefined;
  }

  #authorOf(request: ApiRequest): string | undefined {
    const owner = this.#ownerOf(this.#parts.principals.known(request));
    return owner !== undefined && this.#authors.mayQueue(owner, request.target as Target) ? owner : undefined;
  }

  async #note(write: Write, status: number): Promise<void> {
    const owner = this.#ownerOf(await this.#parts.principals.identify(write));
    if (owner === undefined) return;
    this.#authors.answered(owner, write.target, status);
    const draft = status === 201 && write.body.length <= MAX_ORIGINAL_BYTES && (await this.#draft(owner, write));
    if (draft && !draft.named) this.#originals.set(`${owner} ${draft.queued.event}`, draft.queued);
  }

  /** Never rejects: a body that its kind cannot read is not queued. */
  async #draft(owner: string, write: Write): Promise<Draft | undefined> {
    const { cache, server } = this.#parts;
    const { agent, caller, signal, target } = write;
    const offline: Handler = (request) => cache.route(server)({ ...request, agent, rehearsal: true });
    try {
      return await this.kind.draft(write, {
        cached: <T>(url: string): Promise<T | undefined> =>
          callJson<T>(offline, 'GET', url, { caller, signal }).catch(() => undefined),
        waiting: () => this.queue.writesOf(owner, pathOf(target)).map(({ letter }) => letter),
      });
    } catch {
      return undefined;
    }
  }

  /** Undefined where this write may not be queued. */
  async #enqueue(write: Write, sent: boolean): Promise<ApiResponse | Loss | undefined> {
    const owner = this.#authorOf(write);
    if (owner === undefined) return undefined;
    const draft = await this.#draft(owner, write);
    if (draft === undefined || (draft.named && sent)) return undefined;
    const { queued } = draft;
    const receipt = { ...draft.receipt, headers: { ...draft.receipt.headers, ...QUEUED } };
    const original = write.verb === 'patch' ? this.#originals.peek(`${owner} ${queued.event}`) : undefined;
    if (write.rehearsal) return this.queue.hasRoomFor(owner, queued, original) ? receipt : 'full';
    try {
      if (!(await this.queue.add(owner, write.caller, queued, original))) return 'full';
    } catch {
      return 'disk';
    }
    this.replayer.wake();
    return receipt;
  }

  #settled(entry: QueueEntry, status: number, loss: Loss | undefined): void {
    const { method, url } = entry.letter;
    this.#authors.answered(entry.owner, parseRequestInfo(method, url).target as Target, status);
    this.#report({ loss, left: { entry, status } });
    if (!this.kind.holdsAuthor) return;
    this.#leaving.add(entry);
    const gone = (): void => {
      this.#leaving.delete(entry);
      this.released.notify();
    };
    this.#parts.store.flushVital().then(gone, gone);
  }
}
