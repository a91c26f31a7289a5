import { Database, isDamage } from './database.ts';
import { JournalCopy } from './journal-copy.ts';
import { Logs, StagedList } from './logs.ts';
import type {
  Calls,
  Committed,
  ListingPart,
  Snapshot,
  StoreOptions,
  TableRecord,
  ViewLog,
  ViewWrite,
} from './protocol.ts';
import { DamageError } from './seal.ts';

/** Compressed lists that wait in memory for their end. */
const MAX_STAGED_BYTES = { vital: 64 << 20, other: 16 << 20 };
/** Checks without a list, after which the indexes are let go. */
const IDLE_CHECKS = 30;

/** A transaction that writes large views is split at this size, so that the node's next call waits for no long sync. */
const TRANSACTION_BYTES = 1 << 20;

/** The calls that go ahead of the one under way. */
export interface Preemption {
  isWanted(): boolean;
  run(): void;
}

/** The store's side that blocks: everything here runs in the worker thread. */
export class Disk implements Calls {
  readonly #options: StoreOptions;
  readonly #preemption: Preemption | undefined;
  readonly #journal: JournalCopy;
  #file: { db: Database; logs: Logs; dataVersion: number } | undefined;
  /** The one that has waited longest for its next part comes first. */
  readonly #listings = new Map<number, StagedList>();
  #stored = new Set<string>();
  /** Those that missed a write or are damaged. The file's copy is never read or extended, and goes with the next commit. */
  readonly #lost = new Set<string>();
  /** Damage that no write gets past. */
  #corruption: unknown;
  /** A read has met damage, which seldom comes alone. */
  #suspect = false;
  #idleChecks = 0;
  #swept = false;

  constructor(options: StoreOptions, preemption?: Preemption) {
    this.#options = options;
    this.#preemption = preemption;
    this.#journal = new JournalCopy(options);
  }

  check(mayDiscard: boolean): Snapshot | undefined {
    if (++this.#idleChecks === IDLE_CHECKS) this.#tidy();
    try {
      if (this.#corruption && mayDiscard) throw this.#corruption;
      if (this.#file?.db.outdated) this.close();
      const damage = this.#file?.db.restoreKey() ? ['the key file was lost, and has been written again'] : [];
      if (this.#suspect && mayDiscard) {
        this.#suspect = false;
        this.#file?.db.checkStructure();
        damage.push('a view has failed its check, so all are being checked');
      }
      const same = this.#file && this.#file.db.dataVersion === this.#file.dataVersion && damage.length === 0;
      return same ? undefined : this.#snapshot(damage);
    } catch (error) {
      // In an outage a file that is partly readable is worth more than an empty one.
      if (!isDamage(error) || this.#options.guest || (this.#file && !mayDiscard)) throw error;
      this.close();
      const kept = Database.setAside(this.#options);
      this.#corruption = undefined;
      return this.#snapshot([`the cache file is unusable (${(error as Error).message}) and was moved to ${kept}`]);
    }
  }

  /** Where a part failed, or went to a thread that has died, the remainder must not be taken for the whole. */
  stage(id: number, view: string, entries: ArrayBuffer, { continued, vital = false }: ListingPart = {}): void {
    const listing = continued ? this.#listings.get(id) : new StagedList(vital);
    this.discard(id);
    this.#idleChecks = 0;
    if (!listing) return;
    listing.add(Buffer.from(entries), this.#lost.has(view) ? new Map() : this.#open().logs.index(view));
    this.#listings.set(id, listing);
    let room = MAX_STAGED_BYTES[vital ? 'vital' : 'other'];
    for (const [otherId, other] of [...this.#listings].reverse()) {
      if (other.vital !== vital) continue;
      if (other.heldBytes > room) this.discard(otherId);
      else room -= other.heldBytes;
    }
  }

  discard(id: number): void {
    this.#listings.delete(id);
  }

  commit(records: TableRecord[], views: ViewWrite[]): Committed {
    // Taken out first, since another commit may interrupt this one.
    const lost = [...this.#lost];
    this.#lost.clear();
    try {
      const { db, logs } = this.#open();
      const committed = db.transaction('IMMEDIATE', () => {
        for (const id of lost) logs.remove(id);
        const written = this.#writeViews(logs, views);
        // Last, so that no record is on disk before the views that were written ahead of it.
        for (const record of records) db.putRecord(record);
        return written;
      });
      this.#journal.write(records);
      const removed = views.flatMap(({ id, head }) => (head ? [] : id));
      for (const id of [...lost, ...removed, ...committed.lost]) this.#stored.delete(id);
      for (const [id] of committed.storedBytes) this.#stored.add(id);
      return committed;
    } catch (error) {
      for (const id of lost) this.#lost.add(id);
      for (const { id, head, listing, events } of views) {
        if (this.#stored.has(id) && (listing || events || !head)) this.#lost.add(id);
      }
      this.#file?.logs.forgetIndexes();
      if (isDamage(error)) this.#corruption = error;
      throw error;
    } finally {
      for (const { listing } of views) if (listing) this.discard(listing.id);
    }
  }

  read(view: string, maxBytes?: number): ViewLog {
    return this.#reading(view, (logs) => logs.read(view, maxBytes));
  }

  verify(view: string): void {
    this.#reading(view, (logs) => logs.verify(view));
  }

  close(): void {
    this.#file?.db.close();
    this.#file = undefined;
    this.#journal.close();
  }

  #writeViews(logs: Logs, views: ViewWrite[]): Committed {
    const committed: Committed = { storedBytes: [], lost: [] };
    for (const view of views) {
      this.#pause();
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
    if (this.#lost.has(view)) throw new DamageError('the view missed a write, or is damaged');
    const { db, logs } = this.#open();
    try {
      return db.transaction('DEFERRED', () => read(logs));
    } catch (error) {
      if (isDamage(error) && this.#stored.has(view) && !this.#options.guest) {
        // The next list must not take its objects for stored already.
        this.#lost.add(view);
        this.#suspect = true;
      }
      throw error;
    }
  }

  #tidy(): void {
    this.#file?.logs.forgetIndexes();
    if (this.#swept || this.#options.guest) return;
    try {
      this.#open().db.removeOrphans();
      this.#swept = true;
    } catch {
      // They cost only room, and the next commit reports a disk that cannot be written.
    }
  }

  /** Called between views and between segments, where all that has been written may be committed. */
  #pause(): void {
    const { db } = this.#open();
    const wanted = this.#preemption?.isWanted();
    if (wanted || db.uncommittedBytes > TRANSACTION_BYTES) db.interrupt(() => this.#preemption?.run());
  }

  #open(): { db: Database; logs: Logs } {
    if (!this.#file) throw new Error('the cache file is not open');
    return this.#file;
  }

  #snapshot(damage: string[]): Snapshot {
    const db = this.#file?.db ?? new Database(this.#options);
    try {
      const logs = new Logs(db, () => this.#pause());
      const dataVersion = db.dataVersion;
      const rows = db.all('records');
      const { views, damaged } = logs.list();
      const damagedRecords = rows.flatMap(([name, value]) => (value ? [] : [name]));
      const count = damaged.length + damagedRecords.length;
      const records = rows.flatMap(([, value]): TableRecord[] => (value ? [JSON.parse(value.toString())] : []));
      const whole = damagedRecords.length === 0 && (this.#file !== undefined || !db.isNew);
      const rescued = this.#options.guest ? [] : this.#journal.reconcile(records, whole);
      this.#file = { db, logs, dataVersion };
      this.#stored = new Set(views.map(({ id }) => id));
      if (count + rescued.length > 0 && !this.#options.guest) this.#repair(damaged, damagedRecords, rescued);
      return {
        records: [...records, ...rescued],
        views: views.filter(({ id }) => !this.#lost.has(id)),
        damage: count > 0 ? [...damage, `records that fail their check: ${count}`] : damage,
      };
    } catch (error) {
      if (!this.#file) db.close();
      throw error;
    }
  }

  #repair(views: string[], records: string[], rescued: TableRecord[]): void {
    const { db, logs } = this.#open();
    try {
      db.transaction('IMMEDIATE', () => {
        for (const name of views) logs.removeNamed(name);
        for (const name of records) db.remove('records', name);
        for (const record of rescued) db.putRecord(record);
      });
    } catch (error) {
      // The rest is still worth reading, and the next commit reports a disk that cannot be written.
      if (isDamage(error)) this.#corruption = error;
    }
  }
}
