import { Database, isDamage } from './database.ts';
import { Listing, Logs } from './logs.ts';
import type { Calls, Committed, Snapshot, StoreOptions, TableRecord, ViewLog, ViewWrite } from './protocol.ts';
import { DamageError } from './seal.ts';

/** Compressed lists that wait in memory for their end. */
const MAX_STAGED_BYTES = 64 << 20;
/** Checks without a list, after which the indexes are let go. */
const IDLE_CHECKS = 30;

/** The store's side that blocks: everything here runs in the worker thread. */
export class Disk implements Calls {
  readonly #options: StoreOptions;
  #file: { db: Database; logs: Logs; dataVersion: number } | undefined;
  /** A listing that failed stays as `undefined`, so that its remainder is not taken for all of it. */
  readonly #listings = new Map<number, Listing | undefined>();
  /** Views that missed a write. The file's copy is never read or extended, and goes with the next commit. */
  readonly #lost = new Set<string>();
  /** Damage that no write gets past. */
  #corruption: unknown;
  #idleChecks = 0;

  constructor(options: StoreOptions) {
    this.#options = options;
  }

  check(mayDiscard: boolean): Snapshot | undefined {
    if (++this.#idleChecks === IDLE_CHECKS) this.#file?.logs.forgetIndexes();
    try {
      if (this.#corruption && mayDiscard) throw this.#corruption;
      if (this.#file?.db.outdated) this.close();
      return this.#file && this.#file.db.dataVersion === this.#file.dataVersion ? undefined : this.#snapshot();
    } catch (error) {
      // In an outage a file that is partly readable is worth more than an empty one.
      if (!isDamage(error) || this.#options.guest || (this.#file && !mayDiscard)) throw error;
      this.close();
      const kept = Database.setAside(this.#options);
      this.#corruption = undefined;
      const snapshot = this.#snapshot();
      snapshot.damage.push(`the cache file is unusable (${(error as Error).message}) and was moved to ${kept}`);
      return snapshot;
    }
  }

  stage(id: number, view: string, entries: ArrayBuffer): void {
    const listing = this.#listings.has(id) ? this.#listings.get(id) : new Listing();
    this.#listings.set(id, undefined);
    this.#idleChecks = 0;
    if (!listing) return;
    listing.add(Buffer.from(entries), this.#lost.has(view) ? new Map() : this.#open().logs.index(view));
    const held = [...this.#listings.values()].reduce((sum, other) => sum + (other?.heldBytes ?? 0), listing.heldBytes);
    if (held > MAX_STAGED_BYTES)
      throw new Error(`lists of more than ${MAX_STAGED_BYTES} bytes, compressed, are not cached`);
    this.#listings.set(id, listing);
  }

  discard(id: number): void {
    this.#listings.delete(id);
  }

  commit(records: TableRecord[], views: ViewWrite[]): Committed {
    try {
      const { db, logs } = this.#open();
      const committed = db.transaction('IMMEDIATE', () => {
        for (const id of this.#lost) logs.remove(id);
        for (const record of records) {
          const name = db.name(`${record[0]}/${record[1]}`);
          if (record[2] === undefined) db.remove('records', name);
          else db.put('records', name, Buffer.from(JSON.stringify(record)));
        }
        return this.#writeViews(logs, views);
      });
      this.#lost.clear();
      return committed;
    } catch (error) {
      for (const view of views) if (view.listing || view.events || !view.head) this.#lost.add(view.id);
      this.#file?.logs.forgetIndexes();
      if (isDamage(error)) this.#corruption = error;
      throw error;
    } finally {
      for (const { listing } of views) if (listing) this.discard(listing.id);
    }
  }

  read(view: string): ViewLog {
    return this.#reading(view, (logs) => logs.read(view));
  }

  verify(view: string): void {
    this.#reading(view, (logs) => logs.verify(view));
  }

  close(): void {
    this.#file?.db.close();
    this.#file = undefined;
  }

  #writeViews(logs: Logs, views: ViewWrite[]): Committed {
    const committed: Committed = { storedBytes: [], lost: [] };
    for (const view of views) {
      try {
        const listing = view.listing && this.#listings.get(view.listing.id);
        if (view.head) committed.storedBytes.push([view.id, logs.write(view, view.head, listing)]);
        else logs.remove(view.id);
      } catch (error) {
        if (!(error instanceof DamageError)) throw error;
        logs.remove(view.id);
        committed.lost.push(view.id);
      }
    }
    return committed;
  }

  #reading<T>(view: string, read: (logs: Logs) => T): T {
    if (this.#lost.has(view)) throw new Error('the view missed a write');
    const { db, logs } = this.#open();
    return db.transaction('DEFERRED', () => read(logs));
  }

  #open(): { db: Database; logs: Logs } {
    if (!this.#file) throw new Error('the cache file is not open');
    return this.#file;
  }

  #snapshot(): Snapshot {
    const db = this.#file?.db ?? new Database(this.#options);
    try {
      const logs = new Logs(db);
      const dataVersion = db.dataVersion;
      const rows = db.all('records');
      const { views, damaged } = logs.list();
      const damagedRecords = rows.flatMap(([name, value]) => (value ? [] : [name]));
      const count = damaged.length + damagedRecords.length;
      this.#file = { db, logs, dataVersion };
      if (count > 0 && !this.#options.guest) this.#removeDamaged(damaged, damagedRecords);
      return {
        records: rows.flatMap(([, value]) => (value ? [JSON.parse(value.toString())] : [])),
        views: views.filter(({ id }) => !this.#lost.has(id)),
        damage: count > 0 ? [`records that fail their check: ${count}`] : [],
      };
    } catch (error) {
      if (!this.#file) db.close();
      throw error;
    }
  }

  #removeDamaged(views: string[], records: string[]): void {
    const { db, logs } = this.#open();
    try {
      db.transaction('IMMEDIATE', () => {
        for (const name of views) logs.removeNamed(name);
        for (const name of records) db.remove('records', name);
      });
    } catch (error) {
      // The rest is still worth reading, and the next commit reports a disk that cannot be written.
      if (isDamage(error)) this.#corruption = error;
    }
  }
}
