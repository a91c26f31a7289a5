import type { Principals } from '../auth/principals.ts';
import { type Log, Tally } from '../base/telemetry.ts';
import type { ApiRequest, ApiResponse, Handler, Link, Stage } from '../kube/handler.ts';
import { parseRequestInfo, pathOf, type Target } from '../kube/request.ts';
import { failure, statusResponse, UnreachableError } from '../kube/status.ts';
import type { Store } from '../store/store.ts';
import { Authors } from './authors.ts';
import { type QueueEntry, WriteQueue } from './queue.ts';
import { draft, type QueuedWrite } from './queued-write.ts';
import { LOSSES, type Loss, Replayer } from './replayer.ts';
import type { Write } from './write.ts';

export interface EventOptions {
  readonly store: Store;
  readonly principals: Principals;
  readonly link: Link;
  readonly log: Log;
}

const MAX_ORIGINALS = 256;
const MAX_ORIGINAL_BYTES = 4 << 10;
const FULL = failure(
  429,
  'TooManyRequests',
  "outpost cannot deliver this Event: the caller's share of the outbox is full",
);

/** Takes the Events that cannot reach the server, and has them delivered later. */
export class EventRelay {
  readonly outbox: WriteQueue;
  readonly dropped = new Tally('reason');
  delivered = 0;
  readonly #principals: Principals;
  readonly #link: Link;
  readonly #log: Log;
  readonly #authors: Authors;
  /** The latest creates that the server took, by author and path. Their repeats come as patches. */
  readonly #originals = new Map<string, QueuedWrite>();
  /** The losses that have been logged since the outbox was last emptied. */
  readonly #logged = new Set<Loss>();
  #courier: Replayer | undefined;

  constructor({ store, principals, link, log }: EventOptions) {
    this.outbox = new WriteQueue(store, () => this.#courier?.wake());
    // An alert on a counter's increase misses the first one of a series that did not exist.
    for (const reason of LOSSES) this.dropped.series(reason);
    this.#authors = new Authors(store, principals);
    this.#principals = principals;
    this.#link = link;
    this.#log = log;
  }

  readonly stage: Stage = (next) => {
    const settled = this.#settled.bind(this);
    this.#courier = new Replayer({ outbox: this.outbox, link: this.#link, send: next, settled });
    return (request) => {
      if (this.outbox.size > 0 && this.#link.online && !request.rehearsal) void this.#lookForCredential(request);
      return isEventWrite(request) ? this.#write(request, next) : next(request);
    };
  };

  /** This owner has a token that may be newer than the one that its Events wait with. */
  offerCredential(owner: string, authorization: string): void {
    if (this.outbox.setCredential(owner, authorization)) this.#courier?.resume(owner);
  }

  close(): void {
    this.#courier?.close();
  }

  async #lookForCredential(request: ApiRequest): Promise<void> {
    if (request.caller.kind !== 'token' || !this.#courier?.lacksCredential) return;
    const identity = await this.#principals.identify(request);
    if (identity) this.offerCredential(identity.owner, request.caller.authorization);
  }

  async #write(write: Write, next: Handler): Promise<ApiResponse> {
    if (this.outbox.size > 0 && this.#link.online && write.verb === 'patch' && !write.rehearsal) {
      // It must not overtake an earlier write of the same Event, unless there is no other way to deliver it.
      const owner = (await this.#principals.identify(write))?.owner;
      const behind = owner !== undefined && this.outbox.holdsEvent(owner, pathOf(write.target as Target));
      const receipt = behind ? await this.#queue(write, false) : undefined;
      if (typeof receipt === 'object') return receipt;
    }
    try {
      const response = await next(write);
      if (response.status < 300 || response.status === 403) void this.#note(write, response.status);
      return response;
    } catch (error) {
      const outcome = error instanceof UnreachableError ? await this.#queue(write, error.sent) : undefined;
      if (typeof outcome === 'object') return outcome;
      if (outcome && !write.rehearsal) this.#lose(outcome);
      if (outcome === 'full') return statusResponse(FULL);
      throw error;
    }
  }

  async #note(write: Write, status: number): Promise<void> {
    const owner = (await this.#principals.identify(write))?.owner;
    if (owner === undefined) return;
    this.#authors.answered(owner, write.target as Target, status);
    const drafted = status === 201 && write.body.length <= MAX_ORIGINAL_BYTES ? draft(write) : undefined;
    if (drafted === undefined || drafted.named) return;
    this.#originals.set(`${owner} ${drafted.letter.event}`, drafted.letter);
    if (this.#originals.size > MAX_ORIGINALS) this.#originals.delete(this.#originals.keys().next().value as string);
  }

  /** Undefined where the Event is not one that may be queued. */
  async #queue(write: Write, sent: boolean): Promise<ApiResponse | Loss | undefined> {
    const owner = this.#principals.known(write)?.owner;
    if (owner === undefined || !this.#authors.mayQueue(owner, write.target as Target)) return undefined;
    const drafted = draft(write);
    if (drafted === undefined || (drafted.named && sent)) return undefined;
    const { letter, receipt } = drafted;
    const original = write.verb === 'patch' ? this.#originals.get(`${owner} ${letter.event}`) : undefined;
    if (write.rehearsal) return this.outbox.hasRoomFor(owner, letter, original) ? receipt : 'full';
    try {
      if (!(await this.outbox.add(owner, write.caller, letter, original))) return 'full';
    } catch {
      return 'disk';
    }
    this.#courier?.wake();
    return receipt;
  }

  #settled({ owner, letter }: QueueEntry, status: number, loss: Loss | undefined): void {
    this.#authors.answered(owner, parseRequestInfo(letter.method, letter.url).target as Target, status);
    if (loss) this.#lose(loss, status);
    else this.delivered++;
    if (this.outbox.size > 0) return;
    this.#logged.clear();
    this.#log.info({ delivered: this.delivered }, 'the outbox of Events is empty again');
  }

  #lose(reason: Loss, status?: number): void {
    this.dropped.series(reason).value++;
    if (!this.#logged.has(reason)) this.#log.warn({ reason, status }, 'dropping Events');
    this.#logged.add(reason);
  }
}

function isEventWrite(request: ApiRequest): request is Write {
  // No real Event is large enough to come as a stream, and holding those would let one pod fill the memory.
  if (!Buffer.isBuffer(request.body)) return false;
  const { verb, target, caller, impersonating } = request;
  if (target?.resource !== 'events' || verb !== (target.name === '' ? 'create' : 'patch')) return false;
  if (!['', 'events.k8s.io'].includes(target.group) || target.version !== 'v1') return false;
  if (target.namespace === '' || target.subresource !== '') return false;
  return caller.kind !== 'anonymous' && !impersonating && !request.options.dryRun;
}
