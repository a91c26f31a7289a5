import { setImmediate } from 'node:timers/promises';

const SLICE_MS = 1;

/**
 * For loops over /proc, where a call costs microseconds and a trip through the thread pool ten times that.
 * Gives a promise to await once the loop has held the event loop for a millisecond.
 */
export type Pace = () => Promise<void> | undefined;

export function pacer(): Pace {
  let until = performance.now() + SLICE_MS;
  const pause = async (): Promise<void> => {
    await setImmediate();
    until = performance.now() + SLICE_MS;
  };
  return () => (performance.now() > until ? pause() : undefined);
}
