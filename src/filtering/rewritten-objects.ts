import { keyOf } from '../kube/objects.ts';
import type { RawObject } from '../wire/raw-object.ts';
import type { Tables } from './chain-versions.ts';

const MAX_OBJECTS = 20_000;

/** The objects that a filter has changed or hidden: all that a client can hold wrongly after a chain is forgotten. */
export class RewrittenObjects {
  readonly #objects: Map<string, object>;

  constructor(memory: Tables) {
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
}

function entryOf(resource: string, object: RawObject): string {
  return `${resource} ${keyOf(object.meta)}`;
}
