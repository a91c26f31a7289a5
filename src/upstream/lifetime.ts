import type { Clock } from '../base/clock.ts';

const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** A watch's time: it ends when the client leaves, at `timeoutSeconds`, or when told to. */
export class Lifetime {
  readonly #client: AbortSignal;
  readonly #ending = new AbortController();
  readonly #clock: Clock;
  readonly #deadline: number;
  #timer: NodeJS.Timeout | undefined;

  constructor(client: AbortSignal, timeoutSeconds: number, clock: Clock) {
    client.throwIfAborted();
    client.addEventListener('abort', this);
    this.#client = client;
    this.#clock = clock;
    this.#deadline = clock.now() + (timeoutSeconds * 1000 || Number.POSITIVE_INFINITY);
  }

  get signal(): AbortSignal {
    return this.#ending.signal;
  }

  /** In milliseconds; infinite without a timeout. */
  get remaining(): number {
    return this.#deadline - this.#clock.now();
  }

  get timedOut(): boolean {
    return this.signal.aborted && !this.#client.aborted;
  }

  /** From now on it ends by itself, `grace` after the timeout. */
  enforce(grace: number): void {
    const ms = this.remaining + grace;
    clearTimeout(this.#timer);
    if (ms < LONGEST_TIMER_MS) this.#timer = setTimeout(() => this.end(), Math.max(0, ms));
  }

  /** Waits until `listen` calls back, and rejects if the end comes first. `listen` returns what stops it. */
  async until(listen: (done: () => void) => () => void): Promise<void> {
    const { signal } = this;
    signal.throwIfAborted();
    await new Promise<void>((resolve) => {
      const stop = listen(done);
      signal.addEventListener('abort', done);
      function done(): void {
        stop();
        signal.removeEventListener('abort', done);
        resolve();
      }
    });
    signal.throwIfAborted();
  }

  /** The listener to the client's signal. */
  handleEvent(): void {
    this.end();
  }

  end(): void {
    clearTimeout(this.#timer);
    this.#client.removeEventListener('abort', this);
    this.#ending.abort(this.#client.reason);
  }
}
