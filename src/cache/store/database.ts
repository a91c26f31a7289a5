import { accessSync, closeSync, constants, mkdirSync, openSync, renameSync, rmSync, statSync } from 'node:fs';
import { join } from 'node:path';
import Sqlite from 'libsql';
import type { StoreOptions } from './protocol.ts';
import { DamageError, loadSeal, type Seal } from './seal.ts';

/** Raise it, and migrate in the constructor, when a change makes older files read differently. */
const FORMAT = 1;

/** Small pages, since most commits carry a few hundred bytes and flash wears by the byte. */
const SCHEMA = `
  PRAGMA page_size = 1024;
  PRAGMA journal_mode = WAL;
  BEGIN;
  CREATE TABLE records (name TEXT PRIMARY KEY, value BLOB NOT NULL);
  CREATE TABLE views (name TEXT PRIMARY KEY, value BLOB NOT NULL);
  CREATE TABLE segments (name TEXT PRIMARY KEY, value BLOB NOT NULL);
  CREATE TABLE seal (name TEXT PRIMARY KEY, value BLOB NOT NULL);`;

const SETTINGS = `
  PRAGMA busy_timeout = 5000;
  PRAGMA synchronous = FULL;
  PRAGMA cache_size = -256;
  PRAGMA journal_size_limit = 2097152;`;

export type Shelf = 'records' | 'views' | 'segments' | 'seal';

export function isDamage(error: unknown): boolean {
  return (
    error instanceof DamageError ||
    /malformed|not a database|no such (table|column)|unsupported file format/.test(`${error}`)
  );
}

/** The SQLite file: named, sealed values on a few shelves. */
export class Database {
  readonly #sqlite: Sqlite.Database;
  readonly #seal: Seal;
  readonly #path: string;
  readonly #statements = new Map<string, Sqlite.Statement>();
  readonly #opened: { inode: number; writable: boolean };

  constructor(options: StoreOptions) {
    this.#path = pathOf(options);
    if (options.guest) accessSync(this.#path, constants.R_OK);
    else {
      mkdirSync(options.directory, { recursive: true, mode: 0o700 });
      // SQLite would make the file readable by all. Its log takes the mode of this one.
      if (!statSync(this.#path, { throwIfNoEntry: false })) closeSync(openSync(this.#path, 'a', 0o600));
    }
    this.#seal = loadSeal(options);
    this.#opened = { inode: statSync(this.#path).ino, writable: isWritable(this.#path) };
    this.#sqlite = new Sqlite(this.#path);
    try {
      this.#sqlite.exec(SETTINGS);
      this.#checkFormat(options);
    } catch (error) {
      this.close();
      throw error;
    }
  }

  /** Keeps one damaged file to look into, and makes room for a new one. */
  static setAside(options: StoreOptions): string {
    const path = pathOf(options);
    for (const suffix of ['-wal', '-shm']) rmSync(path + suffix, { force: true });
    renameSync(path, `${path}.damaged`);
    return `${path}.damaged`;
  }

  /** The file was removed or replaced, or has become writable, which only a new connection sees. */
  get outdated(): boolean {
    if (statSync(this.#path, { throwIfNoEntry: false })?.ino !== this.#opened.inode) return true;
    return !this.#opened.writable && isWritable(this.#path);
  }

  /** Changes when another process commits. */
  get dataVersion(): number {
    return this.#rows<[number]>('PRAGMA data_version')[0]?.[0] ?? 0;
  }

  name(text: string): string {
    return this.#seal.name(text);
  }

  get(shelf: Shelf, name: string): Buffer | undefined {
    const [row] = this.#rows<[ArrayBuffer]>(`SELECT value FROM ${shelf} WHERE name = ?`, name);
    return row && this.#seal.open(`${shelf}/${name}`, Buffer.from(row[0]));
  }

  /** A damaged value comes as `undefined`. */
  all(shelf: Shelf): [name: string, value: Buffer | undefined][] {
    const rows = this.#rows<[string, ArrayBuffer]>(`SELECT CAST(name AS BLOB), CAST(value AS BLOB) FROM ${shelf}`);
    return rows.map(([rawName, value]) => {
      const name = Buffer.from(rawName ?? '').toString();
      try {
        return [name, this.#seal.open(`${shelf}/${name}`, Buffer.from(value))];
      } catch {
        return [name, undefined];
      }
    });
  }

  put(shelf: Shelf, name: string, value: Buffer): void {
    const sql = `INSERT INTO ${shelf} VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value`;
    this.#statement(sql).run([name, this.#seal.close(`${shelf}/${name}`, value)]);
  }

  /** Removes the names from `first` to `last`. */
  remove(shelf: Shelf, first: string, last: string = first): void {
    this.#statement(`DELETE FROM ${shelf} WHERE name BETWEEN ? AND ?`).run([first, last]);
  }

  transaction<T>(mode: 'DEFERRED' | 'IMMEDIATE', work: () => T): T {
    this.#sqlite.exec(`BEGIN ${mode}`);
    try {
      const result = work();
      this.#sqlite.exec('COMMIT');
      return result;
    } catch (error) {
      // After some errors, a full disk among them, SQLite has rolled back by itself.
      if (this.#sqlite.inTransaction) this.#sqlite.exec('ROLLBACK');
      throw error;
    }
  }

  close(): void {
    this.#statements.clear();
    this.#sqlite.close();
  }

  #checkFormat({ guest }: StoreOptions): void {
    const format = this.#rows<[number]>('PRAGMA user_version')[0]?.[0] ?? 0;
    if (format === 0 && !guest && this.#rows('SELECT 1 FROM sqlite_schema').length === 0) {
      this.#sqlite.exec(SCHEMA);
      for (const name of [`format ${FORMAT}`, 'spare']) this.put('seal', name, Buffer.alloc(0));
      this.#sqlite.exec(`PRAGMA user_version = ${FORMAT}; COMMIT`);
      return;
    }
    // Two rows, so that one flipped bit is not taken for the wrong key.
    const proofs = this.all('seal').flatMap(([name, value]) => (value ? [name] : []));
    if (proofs.length === 0) throw new DamageError('it was sealed with another key');
    if (format > FORMAT && !proofs.includes(`format ${FORMAT}`)) {
      throw new Error(`${this.#path} has format ${format}, from a later version; upgrade, or remove the file`);
    }
  }

  #statement(sql: string): Sqlite.Statement {
    const statement = this.#statements.get(sql) ?? this.#sqlite.prepare(sql);
    this.#statements.set(sql, statement);
    return statement;
  }

  #rows<Row>(sql: string, ...values: string[]): Row[] {
    return this.#statement(sql).raw().all(values) as Row[];
  }
}

function pathOf({ directory }: StoreOptions): string {
  return join(directory, 'cache.db');
}

function isWritable(path: string): boolean {
  try {
    accessSync(path, constants.W_OK);
    return true;
  } catch {
    return false;
  }
}
