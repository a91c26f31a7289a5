import type { Writable } from 'node:stream';
import type { Clock } from '../base/clock.ts';
import type { Caller } from '../kube/handler.ts';
import { StatusError } from '../kube/status.ts';

/** What callers other than the node may have open. docs/security.md states these figures. */
export const LIMITS = {
  /** All that the hub holds for them, in any form. */
  memoryBytes: 34 << 20,
  /** For one token. A pod that makes up tokens meets `memoryBytes`. */
  requests: 200,
  streams: 1024,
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

/** Tells callers apart. A token ends in its signature, which does that at a twentieth of the cost. */
export function tokenOf(caller: Caller, address: string): string {
  return caller.kind === 'token' ? caller.authorization.slice(-48) : address;
}

/** Counts what each token has open. */
export class Quota {
  readonly #limit: number;
  /** Made once, because a caller that ignores it gets thousands. */
  readonly #refusal: StatusError;
  readonly #counts = new Map<string, number>();

  constructor(what: 'requests' | 'streams') {
    this.#limit = LIMITS[what];
    const message = `too many open ${what}: outpost allows ${this.#limit} for one caller`;
    this.#refusal = new StatusError(429, 'TooManyRequests', message);
  }

  /** Returns the function that gives the place back. Throws a 429 where there is none. */
  take(token: string): () => void {
    if ((this.#counts.get(token) ?? 0) >= this.#limit) throw this.#refusal;
    this.#add(token, 1);
    return (): void => this.#add(token, -1);
  }

  #add(token: string, change: number): void {
    const count = (this.#counts.get(token) ?? 0) + change;
    if (count === 0) this.#counts.delete(token);
    else this.#counts.set(token, count);
  }
}

/** A large event fills every reader's buffer for a moment, which is no stall. */
const GRACE_MS = 1000;

/** Pods' answers that wait for their reader. Each holds buffers, so past the limit the longest stalled is cut off. */
export class Stalls {
  readonly #since = new Map<Writable, number>();
  #timer: NodeJS.Timeout | undefined;
  readonly #clock: Clock;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  async during(drain: Promise<unknown>, output: Writable): Promise<void> {
    this.#since.set(output, this.#clock.now());
    this.#cutOff();
    await drain.finally(() => this.#since.delete(output));
  }

  #cutOff(): void {
    for (const [output, since] of this.#since) {
      if (this.#since.size <= LIMITS.stalledAnswers || this.#clock.now() - since < GRACE_MS) break;
      this.#since.delete(output);
      output.destroy(new Error('the answer is not being read'));
    }
    if (this.#since.size <= LIMITS.stalledAnswers) return;
    this.#timer ??= setTimeout(() => {
      this.#timer = undefined;
      this.#cutOff();
    }, GRACE_MS).unref();
  }
}
