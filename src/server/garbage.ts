import { getHeapStatistics } from 'node:v8';

/** V8 collects dead buffers that have lived for a while only once buffers have grown by this much. */
const V8_THRESHOLD_BYTES = 64 << 20;
const THRESHOLD_BYTES = 8 << 20;
const LOOK_EVERY_BYTES = 2 << 20;

let unseen = 0;
/** The least that buffers have taken since the last collection. */
let floor = Number.POSITIVE_INFINITY;

/**
 * Counts bytes that a pod's request has let go, and has V8 collect them long before it would by itself: they would
 * otherwise take more memory than the whole budget for pods.
 */
export function noteReleased(bytes: number): void {
  unseen += bytes;
  if (unseen < LOOK_EVERY_BYTES) return;
  unseen = 0;
  const size = getHeapStatistics().external_memory;
  floor = Math.min(floor, size);
  if (size - floor < THRESHOLD_BYTES) return;
  floor = Number.POSITIVE_INFINITY;
  // Pages that are never touched cost no memory. This starts a collection in small steps; `gc()` would stop the node too.
  Buffer.allocUnsafeSlow(V8_THRESHOLD_BYTES);
}
