import { backOff } from '../base/back-off.ts';
import type { Log } from '../base/telemetry.ts';
import { type ApiRequest, type ApiResponse, type Handler, header, type Link, statusResponse } from '../kube/handler.ts';
import { LEASES } from '../kube/lease.ts';
import { ownRequest } from '../kube/own-request.ts';
import { compareVersions } from '../kube/query.ts';
import { pathOf } from '../kube/request.ts';
import { StatusError, UnreachableError } from '../kube/status.ts';
import type { Store, Table } from '../store/store.ts';
import { bufferResponse } from '../wire/framing.ts';
import { same } from '../wire/plain.ts';
import { arbitrate, currentLease, notFound, type Place } from './arbitrate.ts';
import { Callers, type CallersParts } from './callers.ts';
import {
  acceptedEncoding,
  holderOf,
  isLive,
  type Lease,
  leaseIn,
  leaseResponse,
  MAX_LEASE_BYTES,
  withVersion,
} from './lease.ts';
import type { LeaseRecord } from './record.ts';
import { type WriteBack, writeBack } from './write-back.ts';

const MAX_HOLDERS = 8;
const WRITE_BACK_TIMEOUT_MS = 15_000;
const RETRIES = { firstMs: 1000, longestMs: 30_000 };

export interface LeaseParts extends CallersParts {
  readonly store: Store;
  readonly link: Link;
  readonly log: Log;
}

export interface LeaseReport {
  /** `NAMESPACE/NAME`. The holder's identity is the Lease's data, and is not reported. */
  readonly name: string;
  readonly held: NonNullable<LeaseRecord['held']> | 'unknown';
  /** A write that was accepted offline has yet to reach the server. */
  readonly pending: boolean;
  /** How many principals the server has allowed to update it. */
  readonly candidates: number;
  /** Since the hub started, like `returns`. */
  readonly writes: Readonly<Record<'accepted' | 'conflict' | 'refused', number>>;
  readonly returns: Readonly<Record<WriteBack['outcome'], number>>;
}

/** One Lease that the operator has handed to the hub. Online the hub follows it, and offline it stands in for the server. */
export class OfflineLease {
  readonly #key: string;
  readonly #place: Place;
  readonly #parts: LeaseParts;
  readonly #table: Table<LeaseRecord>;
  readonly #callers: Callers;
  readonly #writes = { accepted: 0, conflict: 0, refused: 0 };
  readonly #returns = { written: 0, lost: 0, refused: 0 };
  readonly #closing = new AbortController();
  /** The end of the line of offline requests and write-backs, which run one at a time. */
  #line: Promise<unknown> = Promise.resolve();
  #returning: Promise<void> | undefined;
  #retry: NodeJS.Timeout | undefined;
  #failures = 0;
  /** When the hub last saw the cluster's spec change, by the server's clock. */
  #changedAt = 0;
  /** How many reads have shown a change since an update last came this way. */
  #changesSinceUpdate = 0;

  constructor(key: string, table: Table<LeaseRecord>, parts: LeaseParts) {
    const [namespace = '', name = ''] = key.split('/');
    this.#key = key;
    this.#place = { namespace, name };
    this.#parts = parts;
    this.#table = table;
    this.#callers = new Callers(this.#place, parts, () => this.#record, this.#save.bind(this));
  }

  async handle(request: ApiRequest, next: Handler): Promise<ApiResponse> {
    const { link } = this.#parts;
    if (request.rehearsal) return this.#rehearse(request) ?? next(request);
    await this.deliver();
    if (!link.online)
      return (await this.#offline(request)) ?? (link.online ? this.handle(request, next) : next(request));
    let response: ApiResponse;
    try {
      response = await this.#online(request, next);
    } catch (error) {
      const answer = error instanceof UnreachableError && (await this.#offline(request));
      if (!answer) throw error;
      return answer;
    }
    return (isFromCache(response) && (await this.#offline(request))) || response;
  }

  /** Gets the pending write to the server, if there is one and the link is up. Never rejects. */
  deliver(): Promise<void> | undefined {
    if (!this.#record.pending || !this.#parts.link.online) return undefined;
    this.#returning ??= this.#inTurn(() => this.#writeBack()).finally(() => {
      this.#returning = undefined;
    });
    return this.#returning;
  }

  report(): LeaseReport {
    const { held = 'unknown', pending } = this.#record;
    return {
      name: this.#key,
      held: pending ? (holderOf(pending.lease) ? 'here' : 'free') : held,
      pending: pending !== undefined,
      candidates: this.#callers.candidates,
      writes: this.#writes,
      returns: this.#returns,
    };
  }

  /** Before the store closes. */
  close(): void {
    this.#closing.abort();
    clearTimeout(this.#retry);
    if (this.#table.has(this.#key)) this.#save({});
  }

  get #record(): LeaseRecord {
    return this.#table.get(this.#key) ?? { rights: {} };
  }

  #save(change: Partial<LeaseRecord>): void {
    this.#table.set(this.#key, { ...this.#record, ...change });
  }

  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#line.then(work);
    this.#line = result.catch(() => {});
    return result;
  }

  async #online(request: ApiRequest, next: Handler): Promise<ApiResponse> {
    const before = currentLease(this.#record);
    if (request.verb === 'update') this.#changesSinceUpdate = 0;
    const response = await next(this.#translated(request));
    if (isFromCache(response)) return response;
    void this.#callers.answered(request, response.status);
    if (response.status >= 300 && response.status !== 404) return response;
    const whole = await bufferResponse(response);
    this.#follow(request, whole, before);
    return whole;
  }

  /** An update of the last offline version is one of the version that the server has given to that write since. */
  #translated(request: ApiRequest): ApiRequest {
    const { alias } = this.#record;
    const matches = alias && request.verb === 'update' && leaseIn(request)?.metadata.resourceVersion === alias.offline;
    return matches ? withVersion(request, alias.cluster) : request;
  }

  /** Takes the cluster's Lease from the server's answer. `before` is what the hub had when the request left. */
  #follow(
    { verb, options }: ApiRequest,
    response: ApiResponse & { body: Buffer },
    before: Lease | null | undefined,
  ): void {
    const record = this.#record;
    const { cluster: known, pending } = record;
    const lease = response.status === 404 ? null : verb === 'delete' ? undefined : leaseIn(response);
    // Answers can overtake each other, and a read that names a version may be of the past.
    const inOrder = currentLease(record) === before && options.resourceVersion === '';
    // Only a later write that the server has accepted replaces one that waits.
    if (pending && !(inOrder && verb !== 'get' && response.status < 300)) return;
    if (!inOrder && !(lease && isNotOlder(lease, known))) return;
    if (!lease) {
      // A read of a Table says nothing new. Otherwise the Lease is gone, or the hub no longer knows its state.
      const isTable = lease === undefined && verb === 'get' && response.body.length <= MAX_LEASE_BYTES;
      if (isTable || (lease === known && !pending)) return;
      this.#save({ cluster: lease, held: lease === null ? 'free' : undefined, pending: undefined });
      return;
    }
    const now = Date.parse(header(response.headers, 'date')) || 0;
    if (known && !same(lease.spec, known.spec)) {
      this.#changedAt = now;
      if (verb === 'get') this.#changesSinceUpdate++;
    }
    const wrote = (verb === 'update' || verb === 'create') && !same(lease.spec, before?.spec);
    const sameHolder = holderOf(lease) === holderOf(known);
    // One change may be that update's. More mean that the holder has moved away, as a StatefulSet's pod can with its name.
    const stayed = sameHolder && record.held === 'here' && this.#changesSinceUpdate <= 1;
    const here = holderOf(lease) !== '' && (wrote || stayed);
    const held = here ? 'here' : isLive(lease, now, this.#changedAt) ? 'elsewhere' : 'free';
    const mereRenewal = !pending && sameHolder && held === record.held && lease.metadata.uid === known?.metadata.uid;
    // One comes every two seconds, which is not worth a write to the disk.
    if (mereRenewal) record.cluster = lease;
    else this.#save({ cluster: lease, held, pending: undefined });
  }

  #mayAnswer(request: ApiRequest): boolean {
    return currentLease(this.#record) !== undefined && this.#callers.allow(request);
  }

  /** Doctor keeps no bodies, and asks only whether this caller would be served. */
  #rehearse(request: ApiRequest): ApiResponse | undefined {
    return this.#mayAnswer(request) ? { status: 200, headers: {}, body: Buffer.alloc(0) } : undefined;
  }

  /** Undefined where the hub may not or cannot answer. */
  async #offline(request: ApiRequest): Promise<ApiResponse | undefined> {
    const encoding = acceptedEncoding(request);
    const isDue = (): boolean => !this.#parts.link.online && this.#mayAnswer(request);
    if (!encoding || !isDue()) return undefined;
    return this.#inTurn(async () => {
      request.signal.throwIfAborted();
      // The link may have returned while the request waited.
      if (!isDue()) return undefined;
      const record = this.#record;
      const { verb, caller } = request;
      if (verb !== 'create' && verb !== 'update') {
        const lease = currentLease(record);
        return lease ? leaseResponse(200, lease, encoding) : statusResponse(notFound(this.#place));
      }
      const given = leaseIn(this.#translated(request));
      if (!given) return undefined;
      const lease = arbitrate(record, verb, given, this.#place, this.#parts.clock.date());
      if ('code' in lease) {
        this.#writes[lease.code === 409 ? 'conflict' : 'refused']++;
        return statusResponse(lease);
      }
      const response = leaseResponse(verb === 'create' ? 201 : 200, lease, encoding);
      const earlier = record.pending?.holders ?? (record.held === 'here' ? [holderOf(record.cluster)] : []);
      const holders = [...earlier.filter((it) => it !== holderOf(lease)), holderOf(lease)].slice(-MAX_HOLDERS);
      await this.#commit({ lease, caller, holders });
      return response;
    });
  }

  async #commit(pending: LeaseRecord['pending']): Promise<void> {
    const { store, log } = this.#parts;
    const earlier = this.#record.pending;
    this.#save({ pending });
    try {
      await store.flushVital();
    } catch (cause) {
      this.#save({ pending: earlier });
      this.#writes.refused++;
      throw new StatusError(503, 'ServiceUnavailable', 'outpost is offline, and cannot save the Lease', { cause });
    }
    this.#writes.accepted++;
    if (!earlier) log.info({ lease: this.#key }, 'the hub decides on this Lease until the link is back');
  }

  async #writeBack(): Promise<void> {
    const { server, log } = this.#parts;
    const { pending, cluster: base = null } = this.#record;
    const lease = this.#key;
    clearTimeout(this.#retry);
    if (!pending) return;
    let result: WriteBack;
    try {
      const signal = AbortSignal.any([this.#closing.signal, AbortSignal.timeout(WRITE_BACK_TIMEOUT_MS)]);
      result = await writeBack(server, pending, base, signal);
    } catch (error) {
      if (this.#closing.signal.aborted) return;
      if (this.#failures++ === 0) log.warn({ lease, error }, 'cannot write the Lease back yet');
      this.#retry = setTimeout(() => this.deliver(), backOff(RETRIES, this.#failures)).unref();
      return;
    }
    this.#failures = 0;
    this.#returns[result.outcome]++;
    if (result.outcome === 'written') {
      const { cluster, unchanged } = result;
      const [offline = '', version = ''] = [pending.lease, cluster].map((it) => it.metadata.resourceVersion);
      const alias = unchanged ? { offline, cluster: version } : undefined;
      this.#save({ cluster, held: holderOf(cluster) ? 'here' : 'free', pending: undefined, alias });
      log.info({ lease }, "the cluster has the Lease's last holder");
    } else if (result.outcome === 'lost') {
      this.#save({ cluster: result.cluster, held: 'elsewhere', pending: undefined });
      log.warn(
        { lease },
        'another holder took the Lease during the outage, and keeps it; there may have been two leaders',
      );
    } else {
      // Nobody is answered offline again until the server has shown the Lease, and the writer's rights, anew.
      this.#save({ cluster: undefined, held: undefined, pending: undefined });
      const write = ownRequest('PUT', pathOf({ ...LEASES, ...this.#place }), {
        caller: pending.caller,
        signal: this.#closing.signal,
      });
      void this.#callers.answered(write, result.status);
      log.warn({ lease, status: result.status }, "the server refused the Lease's last holder");
    }
  }
}

function isNotOlder(lease: Lease, known: Lease | null | undefined): boolean {
  return compareVersions(lease.metadata.resourceVersion ?? '', known?.metadata.resourceVersion ?? '') >= 0;
}

function isFromCache({ headers }: ApiResponse): boolean {
  return headers['cache-status'] !== undefined;
}
