const PER_TURN = 2;
/** The rest between two turns of pods' work while the node renews its lease. */
const REST_MS = 20;

/**
 * Lets only a few steps of pods' requests into each turn of the event loop. A lease renewal takes several turns, and
 * would otherwise wait in each for all the work that a flood has ready.
 */
export class FairScheduler {
  readonly #waiting: (() => void)[] = [];
  #taken = 0;
  #renewals = 0;

  /** Undefined where the step may go on at once. */
  wait(): Promise<void> | undefined {
    if (this.#taken === PER_TURN) return new Promise((resolve) => this.#waiting.push(resolve));
    if (this.#taken++ === 0) setImmediate(this.#next);
    return undefined;
  }

  /** Until it settles, a flood gets few turns, so that the server's answer finds the event loop free. */
  duringRenewal<T>(renewal: Promise<T>): Promise<T> {
    this.#renewals++;
    return renewal.finally(() => this.#renewals--);
  }

  /** Each chunk is a step. */
  async *pace(body: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
    for await (const chunk of body) {
      yield chunk;
      await this.wait();
    }
  }

  readonly #next = (): void => {
    if (this.#renewals > 0 && this.#waiting.length > 0) setTimeout(this.#turn, REST_MS);
    else this.#turn();
  };

  readonly #turn = (): void => {
    const steps = this.#waiting.splice(0, PER_TURN);
    this.#taken = steps.length;
    if (steps.length > 0) setImmediate(this.#next);
    for (const step of steps) step();
  };
}
