import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';

const COLLECT_EVERY_BYTES = 2 << 20;

const bytes = { minor: 0, major: 0 };
let gc: ((options?: { type: 'minor' }) => void) | undefined;

/**
 * Counts the buffers that the store's thread makes. It makes so little else that V8, left alone, lets 64 MB of dead ones
 * pile up, and the C library then keeps that memory. A buffer that is dropped at once needs only a `minor` collection,
 * which is far quicker.
 */
export function noteGarbage(size: number, type: 'minor' | 'major'): void {
  bytes[type] += size;
  if (bytes[type] < COLLECT_EVERY_BYTES) return;
  bytes[type] = 0;
  if (!gc) setFlagsFromString('--expose-gc');
  gc ??= runInNewContext('gc');
  if (type === 'minor') gc?.({ type });
  else gc?.();
}
