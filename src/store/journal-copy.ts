import { existsSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { CACHE_FILE, Database, isDamage } from './database.ts';
import type { StoreOptions, TableRecord } from './protocol.ts';

/** Whatever removes the cache by its name, in any version, removes this too. */
const FILE = `${CACHE_FILE}.outbox`;
/** How the names of the journal's tables begin. */
const TABLES = 'outbox';

/**
 * A second file with the journal's records. The server can refill a damaged cache, but not the writes that the hub has
 * accepted. They stay in the cache's file as well, where an earlier version finds them after a rollback.
 */
export class JournalCopy {
  readonly #options: StoreOptions;
  #db: Database | undefined;

  constructor(options: StoreOptions) {
    this.#options = options;
  }

  /** Never throws: the cache's file has the records too, and reports a disk that fails. */
  write(records: readonly TableRecord[]): void {
    const own = records.filter(([table]) => table.startsWith(TABLES));
    if (own.length === 0) return;
    this.#use((db) => db.transaction('IMMEDIATE', () => own.map((record) => db.putRecord(record))));
  }

  /** Makes the copy agree with the cache's records. Returns those that a cache which is not `whole` has lost. */
  reconcile(records: readonly TableRecord[], whole: boolean): TableRecord[] {
    const rows = existsSync(join(this.#options.directory, FILE)) ? this.#use((db) => db.all('records')) : [];
    const copied = (rows ?? []).flatMap(([, value]): TableRecord[] => (value ? [JSON.parse(value.toString())] : []));
    const except = (some: readonly TableRecord[], others: readonly TableRecord[]): TableRecord[] => {
      const names = new Set(others.map(([table, key]) => `${table}/${key}`));
      return some.filter(([table, key]) => !names.has(`${table}/${key}`));
    };
    const extra = except(copied, records);
    const delivered = whole ? extra.map(([table, key]): TableRecord => [table, key, undefined]) : [];
    this.write([...except(records, copied), ...delivered]);
    return whole ? [] : extra;
  }

  close(): void {
    this.#db?.close();
    this.#db = undefined;
  }

  #use<T>(work: (db: Database) => T): T | undefined {
    try {
      if (this.#db?.outdated) this.close();
      this.#db ??= new Database(this.#options, FILE);
      return work(this.#db);
    } catch (error) {
      this.close();
      for (const suffix of isDamage(error) ? ['', '-wal', '-shm'] : []) {
        rmSync(join(this.#options.directory, FILE + suffix), { force: true });
      }
      return undefined;
    }
  }
}
