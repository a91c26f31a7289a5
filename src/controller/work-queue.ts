import { backOff } from '../base/back-off.ts';
import { StatusError } from '../kube/status.ts';
import type { ControllerContext } from './context.ts';

const WORKERS = 8;
const RETRIES = { firstMs: 500, longestMs: 60_000 };
const WORK_TIMEOUT_MS = 60_000;
const LOG_INTERVAL_MS = 60_000;

/** Works on keys, a few at a time and never on one twice at once. What fails is tried again. */
export class WorkQueue {
  failures = 0;
  readonly #context: ControllerContext;
  readonly #what: string;
  readonly #work: (key: string, signal: AbortSignal) => Promise<void>;
  readonly #waiting = new Set<string>();
  readonly #active = new Set<string>();
  readonly #timers = new Map<string, NodeJS.Timeout>();
  readonly #failing = new Map<string, number>();
  #loggedAt = -Infinity;

  /** `what` completes "cannot …" in the log. */
  constructor(context: ControllerContext, what: string, work: (key: string, signal: AbortSignal) => Promise<void>) {
    this.#context = context;
    this.#what = what;
    this.#work = work;
  }

  get size(): number {
    return this.#waiting.size + this.#active.size + this.#timers.size;
  }

  add(key: string): void {
    clearTimeout(this.#timers.get(key));
    this.#timers.delete(key);
    this.#waiting.add(key);
    this.#dispatch();
  }

  addAfter(key: string, milliseconds: number): void {
    clearTimeout(this.#timers.get(key));
    this.#timers.set(key, setTimeout(() => this.add(key), milliseconds).unref());
  }

  #dispatch(): void {
    for (const key of this.#waiting) {
      if (this.#active.size >= WORKERS || this.#context.signal.aborted) return;
      if (this.#active.has(key)) continue;
      this.#waiting.delete(key);
      this.#active.add(key);
      void this.#run(key);
    }
  }

  async #run(key: string): Promise<void> {
    try {
      await this.#work(key, AbortSignal.timeout(WORK_TIMEOUT_MS));
      this.#failing.delete(key);
    } catch (error) {
      // The object is gone or has changed, perhaps by another replica's hand. The watch brings the news.
      if (error instanceof StatusError && [404, 409].includes(error.status.code)) this.#failing.delete(key);
      else if (!this.#context.signal.aborted) this.#retry(key, error as Error);
    }
    this.#active.delete(key);
    this.#dispatch();
  }

  #retry(key: string, { message }: Error): void {
    const { clock, log } = this.#context;
    const failures = (this.#failing.get(key) ?? 0) + 1;
    this.#failing.set(key, failures);
    this.addAfter(key, backOff(RETRIES, failures));
    this.failures++;
    if (clock.now() - this.#loggedAt < LOG_INTERVAL_MS) return;
    this.#loggedAt = clock.now();
    log.warn({ object: key, problem: message, failing: this.#failing.size }, `cannot ${this.#what}`);
  }
}
