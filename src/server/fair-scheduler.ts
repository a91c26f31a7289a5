const PER_TURN = 2;

/**
 * Lets only a few steps of pods' requests into each turn of the event loop. A lease renewal takes several turns, and
 * would otherwise wait in each for all the work that a flood has ready.
 */
export class FairScheduler {
  readonly #waiting: (() => void)[] = [];
  #taken = 0;

  /** Undefined where the step may go on at once. */
  wait(): Promise<void> | undefined {
    if (this.#taken === PER_TURN) return new Promise((resolve) => this.#waiting.push(resolve));
    if (this.#taken++ === 0) setImmediate(this.#next);
    return undefined;
  }

  /** Each chunk is a step. */
  async *pace(body: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
    for await (const chunk of body) {
      yield chunk;
      await this.wait();
    }
  }

  readonly #next = (): void => {
    const steps = this.#waiting.splice(0, PER_TURN);
    this.#taken = steps.length;
    if (steps.length > 0) setImmediate(this.#next);
    for (const step of steps) step();
  };
}
