import { getHeapStatistics, setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';

// All that the hub does to V8's memory, each trick with what it saves. A few more have to be set before Node.js starts,
// and are in `SHELL_START` in build.mjs.

const FLAGS = [
  // The old generation would be left to reach several times its live size.
  '--optimize-for-size',
  // Optimising undici's WebAssembly parser takes 35 MB for a moment, and saves no CPU.
  '--liftoff-only',
];

/**
 * Keeps a daemon's heap small. Call it once start-up has loaded its modules and threads: under changed flags V8 rejects
 * the compiled code that Node.js ships, and parses Node's own modules afresh.
 */
export function keepHeapSmall(): void {
  for (const flag of FLAGS) setFlagsFromString(flag);
  keepSlabsSmall();
}

/** A small buffer is a slice of a slab, and keeps all of it alive. With Node's 64 KiB, a quiet watch in gzip would hold one. */
export function keepSlabsSmall(): void {
  Buffer.poolSize = 8 << 10;
}

const COLLECT_EVERY_BYTES = 2 << 20;

const bytes = { minor: 0, major: 0 };
let gc: ((options?: { type: 'minor' }) => void) | undefined;

/**
 * Counts the buffers of work that makes little else, such as the store's or inflating. Left alone, V8 lets 64 MB of dead
 * ones pile up, and the C library then keeps that memory. A buffer that is dropped at once needs only a `minor`
 * collection, which is far quicker.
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

/**
 * Takes a result of zlib from the engine that made it, without a copy. A `minor` collection cannot free an engine, so
 * 70 MB of their results would pile up. A small one may be part of a slab, and stays where it is.
 */
export function takeFromEngine(result: Buffer): Buffer {
  const { buffer, byteOffset, length } = result;
  return length < 64 << 10 ? result : Buffer.from((buffer as ArrayBuffer).transfer(), byteOffset, length);
}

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

const kept: object[] = [];

/**
 * Keeps one instance of a short-lived class for good. When a full collection finds none, as between two lists, V8
 * forgets the class's shape and all the code that it had optimised for it, and the next list costs several times more.
 */
export function keepShape(instance: object): void {
  kept.push(instance);
}
