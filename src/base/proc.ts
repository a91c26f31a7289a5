import { setImmediate } from 'node:timers/promises';
import { SYSTEM_CLOCK } from './clock.ts';

const SLICE_MS = 1;
/** Linux reports times in hundredths of a second, whatever its own tick. */
const TICKS_PER_SECOND = 100;

/**
 * For loops over /proc, where a call costs microseconds and a trip through the thread pool ten times that.
 * Gives a promise to await once the loop has held the event loop for a millisecond.
 */
export type Yielder = () => Promise<void> | undefined;

export function yielder(): Yielder {
  let until = SYSTEM_CLOCK.now() + SLICE_MS;
  const pause = async (): Promise<void> => {
    await setImmediate();
    until = SYSTEM_CLOCK.now() + SLICE_MS;
  };
  return () => (SYSTEM_CLOCK.now() > until ? pause() : undefined);
}

/** Processes and descriptors come and go, and some are not ours to see. Any other failure must not pass for a no. */
export function ifThere<T>(read: (path: string) => T, path: string): T | undefined {
  try {
    return read(path);
  } catch (error) {
    if (['ENOENT', 'ESRCH', 'EACCES', 'EPERM'].includes((error as NodeJS.ErrnoException).code ?? '')) return undefined;
    throw error;
  }
}

/** From the text of /proc/PID/cgroup. Undefined for a program on the host. */
export function podUidIn(cgroup: string): string | undefined {
  return /[/-]pod([\da-f_-]{32,36})/.exec(cgroup)?.[1]?.replaceAll('_', '-');
}

/** From the text of /proc/PID/stat, in seconds since the boot. It is field 22, and the name before it may hold anything. */
export function startTimeIn(stat: string): number {
  return Number(stat.slice(stat.lastIndexOf(')') + 2).split(' ')[19]) / TICKS_PER_SECOND;
}
