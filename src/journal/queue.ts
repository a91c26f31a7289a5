import { NODE } from '../auth/principal.ts';
import type { Caller } from '../kube/handler.ts';
import type { Store, Table } from '../store/store.ts';
import type { QueuedWrite } from './kind.ts';
import { tablesOf } from './tables.ts';

/** Its fields are part of the store's format. */
export interface QueueEntry {
  sequence: number;
  readonly owner: string;
  readonly letter: QueuedWrite;
  /** For a patch: the create to repeat first, should the Event have expired on the server meanwhile. */
  readonly original?: QueuedWrite;
}

/** As stored, where one of kubelet's Events takes about 1 KiB. Pods cannot use up the node's share. */
const NODE_BYTES = 2 << 20;
const ALL_PODS_BYTES = 2 << 20;
const AUTHOR_BYTES = 256 << 10;

/** The writes of one kind that wait for delivery, oldest first. */
export class WriteQueue {
  readonly #store: Store;
  readonly #stored: Table<QueueEntry>;
  /** The newest `Authorization` header of each author, for as long as it has a write here. */
  readonly #credentials: Table<string>;
  readonly #sizes = new Map<QueueEntry, number>();
  readonly #bytesByOwner = new Map<string, number>();
  #bytes = 0;
  #sequence = 0;

  /** `onRestored` is called if the store opens late, once the writes of the last run are here. */
  constructor(kind: string, store: Store, onRestored: () => void) {
    this.#store = store;
    this.#stored = store.table(tablesOf(kind).writes);
    this.#credentials = store.table(tablesOf(kind).credentials);
    this.#takeOver([...this.#stored.values()]);
    this.#stored.onRestore((earlier) => {
      this.#takeOver([...earlier.values()]);
      onRestored();
    });
    // This run may have removed an author's credential, not knowing that it had writes on disk.
    this.#credentials.onRestore((earlier) => {
      for (const [owner, header] of earlier) if (!this.#credentials.has(owner)) this.#credentials.set(owner, header);
    });
  }

  get size(): number {
    return this.#sizes.size;
  }

  get bytes(): number {
    return this.#bytes;
  }

  entries(): IterableIterator<QueueEntry> {
    return this.#sizes.keys();
  }

  /** The authors whose writes wait. */
  owners(): string[] {
    return [...this.#bytesByOwner.keys()];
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

  writesOf(owner: string, path: string): QueueEntry[] {
    return [...this.entries()].filter((entry) => entry.owner === owner && entry.letter.event === path);
  }

  hasRoomFor(owner: string, write: QueuedWrite, original: QueuedWrite | undefined): boolean {
    return this.#plan(owner, write, original) !== undefined;
  }

  /**
   * Resolves once the write is on disk, and rejects if it cannot be put there. Resolves to false at the bound:
   * it is the newest that is turned away, since the older ones have been promised.
   */
  async add(owner: string, caller: Caller, write: QueuedWrite, original: QueuedWrite | undefined): Promise<boolean> {
    const plan = this.#plan(owner, write, original);
    if (!plan) return false;
    const { entry, superseded } = plan;
    this.#sequence = entry.sequence;
    this.#index(entry);
    this.#stored.set(keyOf(entry), entry);
    if (caller.kind === 'token') this.setCredential(owner, caller.authorization);
    try {
      await this.#store.flushVital();
    } catch (error) {
      this.remove(entry);
      throw error;
    }
    for (const other of superseded) this.remove(other);
    return true;
  }

  remove(entry: QueueEntry): void {
    const size = this.#sizes.get(entry);
    if (size === undefined) return;
    this.#sizes.delete(entry);
    this.#stored.delete(keyOf(entry));
    this.#count(entry.owner, -size);
    if (!this.holds(entry.owner)) this.#credentials.delete(entry.owner);
  }

  /** Puts the entries of the last run before those of this one, which get new numbers: both runs may count from 1. */
  #takeOver(earlier: QueueEntry[]): void {
    const later = [...this.entries()];
    for (const entry of later) this.#stored.delete(keyOf(entry));
    this.#sizes.clear();
    this.#bytesByOwner.clear();
    this.#bytes = 0;
    earlier.sort((a, b) => a.sequence - b.sequence);
    this.#sequence = earlier.at(-1)?.sequence ?? 0;
    for (const entry of later) entry.sequence = ++this.#sequence;
    for (const entry of [...earlier, ...later]) {
      this.#index(entry);
      if (!this.#stored.has(keyOf(entry))) this.#stored.set(keyOf(entry), entry);
    }
  }

  /** The entry for a write, and those that it makes needless. Undefined where there is no room for it. */
  #plan(
    owner: string,
    write: QueuedWrite,
    original: QueuedWrite | undefined,
  ): { entry: QueueEntry; superseded: QueueEntry[] } | undefined {
    const earlier = this.writesOf(owner, write.event);
    const superseded = earlier.filter((other) => write.sets !== undefined && other.letter.sets === write.sets);
    const created = earlier.some((other) => other.letter.sets === undefined);
    const entry: QueueEntry = {
      sequence: this.#sequence + 1,
      owner,
      letter: write,
      original: created ? undefined : (original ?? superseded[0]?.original),
    };
    const freed = superseded.reduce((sum, other) => sum + sizeOf(other), 0);
    return this.#fits(owner, sizeOf(entry) - freed) ? { entry, superseded } : undefined;
  }

  #fits(owner: string, size: number): boolean {
    const own = (this.#bytesByOwner.get(owner) ?? 0) + size;
    if (owner === NODE.owner) return own <= NODE_BYTES;
    return own <= AUTHOR_BYTES && this.#bytes - (this.#bytesByOwner.get(NODE.owner) ?? 0) + size <= ALL_PODS_BYTES;
  }

  #index(entry: QueueEntry): void {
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

function sizeOf(entry: QueueEntry): number {
  return JSON.stringify(entry).length;
}

function keyOf({ sequence, letter: write }: QueueEntry): string {
  return `${sequence} ${write.event}`;
}
