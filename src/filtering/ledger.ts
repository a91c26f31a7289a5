import { keyOf } from '../kube/objects.ts';
import type { RawObject } from '../wire/raw-object.ts';
import type { Memory } from './history.ts';

const MAX_OBJECTS = 20_000;
const SPELLINGS = 8;

/** The objects that a filter has changed or hidden: all that a client can hold wrongly after a chain is forgotten. */
export class Ledger {
  /** With the last correction of each: its chain's fingerprint, and the zeros before its resourceVersion. */
  readonly #objects: Map<string, { chain?: string; zeros?: number }>;

  constructor(memory: Memory) {
    this.#objects = memory.table('filtered-objects');
  }

  has(resource: string, object: RawObject): boolean {
    return this.#objects.has(entryOf(resource, object));
  }

  add(resource: string, object: RawObject): void {
    const entry = entryOf(resource, object);
    if (this.#objects.has(entry)) return;
    this.#objects.set(entry, {});
    if (this.#objects.size > MAX_OBJECTS) this.#objects.delete(this.#objects.keys().next().value as string);
  }

  delete(resource: string, object: RawObject): void {
    if (this.#objects.size > 0) this.#objects.delete(entryOf(resource, object));
  }

  /**
   * The resourceVersion for a correction. It must be the watch's position, where the client will resume, yet an
   * informer tells its handlers only of a version that differs from the one it holds. Informers compare strings
   * and the server parses numbers, so leading zeros serve both.
   */
  spell(position: string, resource: string, object: RawObject, chain: string): string {
    const entry = entryOf(resource, object);
    const last = this.#objects.get(entry);
    const zeros = last?.chain === chain ? (last.zeros as number) : ((last?.zeros ?? 0) % SPELLINGS) + 1;
    if (last?.chain !== chain) this.#objects.set(entry, { chain, zeros });
    return '0'.repeat(zeros) + position;
  }
}

function entryOf(resource: string, object: RawObject): string {
  return `${resource} ${keyOf(object.meta)}`;
}
