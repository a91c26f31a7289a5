import type { Writable } from 'node:stream';
import { LIMITS } from './limits.ts';

/** A large event fills every reader's buffer for a moment, which is no stall. */
const GRACE_MS = 1000;

/** Pods' answers that wait for their reader. Each holds buffers, so past the limit the longest stalled is cut off. */
export class Stalls {
  readonly #since = new Map<Writable, number>();
  #timer: NodeJS.Timeout | undefined;

  async during(drain: Promise<unknown>, output: Writable): Promise<void> {
    this.#since.set(output, performance.now());
    this.#cutOff();
    await drain.finally(() => this.#since.delete(output));
  }

  #cutOff(): void {
    for (const [output, since] of this.#since) {
      if (this.#since.size <= LIMITS.stalledAnswers || performance.now() - since < GRACE_MS) break;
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
