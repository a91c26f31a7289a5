import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';

const COLLECT_EVERY_BYTES = 2 << 20;

let gc: (() => void) | undefined;
let bytes = 0;

/**
 * Counts the buffers that the store's thread makes. It makes so little else that V8, left alone, lets 64 MB of dead ones
 * pile up, and the C library then keeps that memory. A collection of this thread's small heap takes a few milliseconds.
 */
export function noteGarbage(size: number): void {
  bytes += size;
  if (bytes < COLLECT_EVERY_BYTES) return;
  bytes = 0;
  if (!gc) setFlagsFromString('--expose-gc');
  gc ??= runInNewContext('gc');
  gc?.();
}
