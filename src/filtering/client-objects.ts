import type { ApiRequest } from '../kube/handler.ts';
import { keyOf } from '../kube/objects.ts';
import { compareVersions } from '../kube/query.ts';
import { dropOldest, type Tables } from '../store/table.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { WatchEvent } from '../wire/watch.ts';
import { type Chain, fingerprintOf } from './chain.ts';

/** An object's key, and the resourceVersion from which it has been hidden. */
export type Hidden = readonly [key: string, since: string];

const MAX_SNAPSHOTS = 64;
const MAX_OBJECTS = 20_000;

/**
 * What lists and ended watches kept from their clients, for the watches that continue them. An object that is not
 * known here counts as held: a needless DELETED does less harm than a missing one.
 */
export class HiddenSnapshots {
  /** By the fingerprint of a chain and a query, a space, and the resourceVersion up to which the objects were hidden. */
  readonly #snapshots: Map<string, readonly Hidden[]>;

  constructor(tables: Tables) {
    this.#snapshots = tables.table('hidden-objects');
  }

  /** The pages of a list have one version, and add up. */
  save(chain: Chain, request: ApiRequest, version: string, hidden: readonly Hidden[]): void {
    if (hidden.length === 0 || version === '') return;
    const key = prefixOf(chain, request) + version;
    const known = this.#snapshots.get(key) ?? [];
    const all = [...new Map([...hidden, ...known])];
    if (all.length === known.length) return;
    this.#snapshots.set(key, all);
    let objects = [...this.#snapshots.values()].reduce((sum, { length }) => sum + length, 0);
    for (const [oldest, { length }] of this.#snapshots) {
      if (this.#snapshots.size <= MAX_SNAPSHOTS && objects <= MAX_OBJECTS) break;
      this.#snapshots.delete(oldest);
      objects -= length;
    }
  }

  /** The objects that the chain is known to have hidden at this version. */
  at(chain: Chain, request: ApiRequest, version: string): Hidden[] {
    if (this.#snapshots.size === 0) return [];
    const prefix = prefixOf(chain, request);
    return [...this.#snapshots]
      .filter(([key]) => key.startsWith(prefix) && compareVersions(version, key.slice(prefix.length)) <= 0)
      .flatMap(([, hidden]) => hidden.filter(([, since]) => compareVersions(since, version) <= 0));
  }
}

/** The objects that one watch's client is known not to have. */
export class HiddenObjects {
  readonly #since: Map<string, string>;
  /** Deleted since the client's last event. If it resumes from there, the server will report them again. */
  #deleted: Hidden[] = [];

  constructor(hidden: readonly Hidden[]) {
    this.#since = new Map(hidden);
  }

  /** As of the client's last event. */
  get all(): Hidden[] {
    return [...this.#since, ...this.#deleted];
  }

  /** A client hears once that an object is gone, and that it is new when it comes out of hiding. */
  visible(original: WatchEvent, filtered: WatchEvent): WatchEvent | undefined {
    const deleted = original.type === 'DELETED';
    if (this.#since.size === 0 && filtered.type !== 'DELETED') return filtered;
    const key = keyOf(original.object.meta);
    const since = this.#since.get(key);
    const absent = since !== undefined || original.type === 'ADDED';
    if (filtered.type === 'DELETED' && !deleted) this.#since.set(key, since ?? filtered.object.meta.resourceVersion);
    else this.#since.delete(key);
    if (deleted && since !== undefined && this.#deleted.length < MAX_OBJECTS) this.#deleted.push([key, since]);
    if (!absent || filtered.type === 'ADDED') return filtered;
    return filtered.type === 'MODIFIED' ? new WatchEvent('ADDED', filtered.object) : undefined;
  }

  /** The client has been sent an event, and will not resume from before it. */
  movedOn(): void {
    if (this.#deleted.length > 0) this.#deleted = [];
  }

  /** Another chain takes over at this version. What it would have hidden before is not known. */
  chainChanged(version: string): void {
    this.#deleted = [];
    for (const key of this.#since.keys()) this.#since.set(key, version);
  }
}

function prefixOf(chain: Chain, request: ApiRequest): string {
  return `${fingerprintOf([chain.fingerprint, request.query])} `;
}

/** The objects that a filter has changed or hidden: all that a client can hold wrongly after a chain is forgotten. */
export class RewrittenObjects {
  readonly #objects: Map<string, object>;

  constructor(tables: Tables) {
    this.#objects = tables.table('filtered-objects');
  }

  has(resource: string, object: RawObject): boolean {
    return this.#objects.has(entryOf(resource, object));
  }

  add(resource: string, object: RawObject): void {
    const entry = entryOf(resource, object);
    if (this.#objects.has(entry)) return;
    this.#objects.set(entry, {});
    dropOldest(this.#objects, MAX_OBJECTS);
  }

  delete(resource: string, object: RawObject): void {
    if (this.#objects.size > 0) this.#objects.delete(entryOf(resource, object));
  }
}

function entryOf(resource: string, object: RawObject): string {
  return `${resource} ${keyOf(object.meta)}`;
}
