import type { Caller } from '../../kube/handler.ts';
import { NODE } from '../callers/identity.ts';
import type { Store, Table } from '../store/store.ts';
import type { Letter } from './letter.ts';

export interface Entry {
  readonly sequence: number;
  readonly owner: string;
  readonly letter: Letter;
  /** For a patch: the create to repeat first, should the Event have expired on the server meanwhile. */
  readonly original?: Letter;
}

/** As stored, where one of kubelet's Events takes about 1 KiB. Pods cannot use up the node's share. */
const NODE_BYTES = 2 << 20;
const ALL_PODS_BYTES = 2 << 20;
const AUTHOR_BYTES = 256 << 10;

/** The Events that wait for delivery, oldest first. */
export class Outbox {
  readonly #store: Store;
  readonly #stored: Table<Entry>;
  /** The newest `Authorization` header of each author, for as long as it has an Event here. */
  readonly #credentials: Table<string>;
  readonly #sizes = new Map<Entry, number>();
  readonly #bytesByOwner = new Map<string, number>();
  #bytes = 0;
  #sequence = 0;

  constructor(store: Store) {
    this.#store = store;
    this.#stored = store.table('outbox');
    this.#credentials = store.table('outbox-credentials');
    for (const entry of [...this.#stored.values()].sort((a, b) => a.sequence - b.sequence)) {
      this.#index(entry);
      this.#sequence = entry.sequence;
    }
  }

  get size(): number {
    return this.#sizes.size;
  }

  get bytes(): number {
    return this.#bytes;
  }

  entries(): IterableIterator<Entry> {
    return this.#sizes.keys();
  }

  holds(owner: string): boolean {
    return this.#bytesByOwner.has(owner);
  }

  callerOf(owner: string): Caller {
    if (owner === NODE.owner) return { kind: 'node' };
    const authorization = this.#credentials.get(owner);
    return authorization === undefined ? { kind: 'anonymous' } : { kind: 'token', authorization };
  }

  /** Returns whether that is news. */
  setCredential(owner: string, authorization: string): boolean {
    if (!this.holds(owner) || this.#credentials.get(owner) === authorization) return false;
    this.#credentials.set(owner, authorization);
    return true;
  }

  /**
   * Resolves once the letter is on disk, and rejects if it cannot be put there. Resolves to false at the bound:
   * it is the newest that is turned away, since the older ones have been promised.
   */
  async add(owner: string, caller: Caller, letter: Letter, original: Letter | undefined): Promise<boolean> {
    const earlier = [...this.entries()].filter((other) => other.owner === owner && other.letter.event === letter.event);
    const superseded = earlier.filter((other) => letter.sets !== undefined && other.letter.sets === letter.sets);
    const created = earlier.some((other) => other.letter.sets === undefined);
    const entry: Entry = {
      sequence: ++this.#sequence,
      owner,
      letter,
      original: created ? undefined : (original ?? superseded[0]?.original),
    };
    const freed = superseded.reduce((sum, other) => sum + sizeOf(other), 0);
    if (!this.#fits(owner, sizeOf(entry) - freed)) return false;

    this.#index(entry);
    this.#stored.set(keyOf(entry), entry);
    if (caller.kind === 'token') this.setCredential(owner, caller.authorization);
    try {
      await this.#store.flush();
    } catch (error) {
      this.remove(entry);
      throw error;
    }
    for (const other of superseded) this.remove(other);
    return true;
  }

  remove(entry: Entry): void {
    const size = this.#sizes.get(entry);
    if (size === undefined) return;
    this.#sizes.delete(entry);
    this.#stored.delete(keyOf(entry));
    this.#count(entry.owner, -size);
    if (!this.holds(entry.owner)) this.#credentials.delete(entry.owner);
  }

  #fits(owner: string, size: number): boolean {
    const own = (this.#bytesByOwner.get(owner) ?? 0) + size;
    if (owner === NODE.owner) return own <= NODE_BYTES;
    return own <= AUTHOR_BYTES && this.#bytes - (this.#bytesByOwner.get(NODE.owner) ?? 0) + size <= ALL_PODS_BYTES;
  }

  #index(entry: Entry): void {
    const size = sizeOf(entry);
    this.#sizes.set(entry, size);
    this.#count(entry.owner, size);
  }

  #count(owner: string, size: number): void {
    const bytes = (this.#bytesByOwner.get(owner) ?? 0) + size;
    if (bytes === 0) this.#bytesByOwner.delete(owner);
    else this.#bytesByOwner.set(owner, bytes);
    this.#bytes += size;
  }
}

function sizeOf(entry: Entry): number {
  return JSON.stringify(entry).length;
}

function keyOf({ sequence, letter }: Entry): string {
  return `${sequence} ${letter.event}`;
}
