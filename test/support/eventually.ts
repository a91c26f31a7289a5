import { setTimeout as sleep } from 'node:timers/promises';

/**
 * Calls `check` until it neither throws nor returns `false`, and returns its result. After `timeout` ms it throws
 * the last failure, so an `expect` inside reports as usual.
 */
export async function eventually<T>(check: () => T | Promise<T>, { timeout = 60_000, interval = 200 } = {}) {
  const deadline = performance.now() + timeout;
  for (let pause = 5; ; pause *= 2) {
    try {
      const result = await check();
      if (result === false) throw new Error(`still false after ${timeout} ms: ${check}`);
      return result as Exclude<T, false>;
    } catch (error) {
      if (error instanceof Hopeless || performance.now() > deadline) throw error;
    }
    await sleep(Math.min(pause, interval));
  }
}

/** Ends `eventually` at once: what it waits for can no longer happen. */
export class Hopeless extends Error {}
