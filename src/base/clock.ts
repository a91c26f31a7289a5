/** The time. Each part is handed one, so that a test can move it. */
export interface Clock {
  /** Milliseconds since the start. It never jumps, so it is the one for durations. */
  now(): number;
  /** Milliseconds since 1970. On a node without a battery it may be decades off, and may jump. */
  date(): number;
}

export const SYSTEM_CLOCK: Clock = { now: () => performance.now(), date: () => Date.now() };

/** In whole seconds, as Kubernetes writes times. */
export function timestamp(date: number): string {
  return new Date(date).toISOString().replace(/\.\d+/, '');
}
