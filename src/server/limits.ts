import type { Caller } from '../kube/handler.ts';
import type { Question } from '../kube/request.ts';
import { StatusError } from '../kube/status.ts';

/** What callers other than the node may have open. docs/security.md states these figures. */
export const LIMITS = {
  /** All that the hub holds for them, in any form. */
  memoryBytes: 48 << 20,
  requests: { token: 200, address: 400, all: 1000 },
  streams: { token: 1024, address: 2048, all: 4096 },
  /** `plain` is the plain port's. kubelet opens one for each watch, all at once, and each is idle until it has asked. */
  idleConnections: { address: 512, plain: 1536, all: 2048 },
  stalledAnswers: 32,
  streamsPerSession: 250,
  pipelinedRequests: 32,
  headerBytes: 64 << 10,
  bodyBytes: 8 << 20,
  idleMinutes: 5,
};

/** What each of these takes from `memoryBytes` before it holds any data, as measured in the hub's resident memory. */
export const COSTS = {
  tlsConnection: 96 << 10,
  /** It is a stream on a shared connection to the server, or a reader of a shared view. */
  watch: 24 << 10,
  /** It has a connection to the server for itself. */
  request: 160 << 10,
  refusal: 8 << 10,
};

const LONG_RUNNING = new Set(['attach', 'exec', 'log', 'portforward', 'proxy']);

export function isLongRunning({ verb, target }: Question): boolean {
  return verb === 'watch' || LONG_RUNNING.has(target?.subresource ?? '');
}

/** Tells callers apart. A token ends in its signature, which does that at a twentieth of the cost. */
export function tokenOf(caller: Caller, address: string): string {
  return caller.kind === 'token' ? caller.authorization.slice(-48) : address;
}

type Scope = 'token' | 'address' | 'all';

/** Counts what is open by token, by address, since a pod can make up tokens, and in all. */
export class Quota {
  readonly #limit: Record<Scope, number>;
  /** Made once, because a caller that ignores them gets thousands. */
  readonly #refusals: Record<Scope, StatusError>;
  readonly #byToken = new Map<string, number>();
  readonly #byAddress = new Map<string, number>();
  #all = 0;

  constructor(what: 'requests' | 'streams') {
    this.#limit = LIMITS[what];
    const refusal = (scope: Scope, whose: string): StatusError =>
      new StatusError(429, 'TooManyRequests', `too many open ${what}: outpost allows ${LIMITS[what][scope]} ${whose}`);
    this.#refusals = {
      token: refusal('token', 'for one caller'),
      address: refusal('address', 'from one address'),
      all: refusal('all', 'in all'),
    };
  }

  /** Returns the function that gives the place back. Throws a 429 where there is none. */
  take(token: string, address: string): () => void {
    const limit = this.#limit;
    if ((this.#byToken.get(token) ?? 0) >= limit.token) throw this.#refusals.token;
    if ((this.#byAddress.get(address) ?? 0) >= limit.address) throw this.#refusals.address;
    if (this.#all >= limit.all) throw this.#refusals.all;
    this.#count(token, address, 1);
    return (): void => this.#count(token, address, -1);
  }

  #count(token: string, address: string, change: number): void {
    add(this.#byToken, token, change);
    add(this.#byAddress, address, change);
    this.#all += change;
  }
}

function add(counts: Map<string, number>, key: string, change: number): void {
  const count = (counts.get(key) ?? 0) + change;
  if (count === 0) counts.delete(key);
  else counts.set(key, count);
}
