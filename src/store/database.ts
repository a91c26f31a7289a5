import { accessSync, closeSync, constants, existsSync, openSync, rmSync, statfsSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { DatabaseSync, type StatementSync } from 'node:sqlite';
import { pathToFileURL } from 'node:url';
import { makeDirectorySync, renameDurablySync, syncDirectorySync } from '../base/atomic-file.ts';
import { type Key, loadKey, restoreKey } from './key.ts';
import type { StoreOptions, TableRecord } from './protocol.ts';
import { DamageError, Seal } from './seal.ts';

export const CACHE_FILE = 'cache.db';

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

/** Enough for SQLite to begin its log. */
const ROOM_BYTES = 256 << 10;

type Mode = 'DEFERRED' | 'IMMEDIATE';

export type Shelf = 'records' | 'views' | 'segments' | 'seal';

export function isDamage(error: unknown): boolean {
  return (
    error instanceof DamageError ||
    /malformed|not a database|no such (table|column)|unsupported file format/.test(`${error}`)
  );
}

/** The SQLite file: named, sealed values on a few shelves. */
export class Database {
  /** Put since the last transaction began. */
  uncommittedBytes = 0;
  /** This connection made the file. */
  isNew = false;

  #sqlite!: DatabaseSync;
  #mode: Mode = 'DEFERRED';
  readonly #key: Key;
  readonly #seal: Seal;
  readonly #options: StoreOptions;
  readonly #path: string;
  readonly #statements = new Map<string, StatementSync>();
  readonly #identity: string;
  /** Why this connection can only read. */
  readonly #readOnly: Error | undefined;

  constructor(options: StoreOptions, file = CACHE_FILE) {
    this.#options = options;
    this.#path = join(options.directory, file);
    if (options.guest) accessSync(this.#path, constants.R_OK);
    else {
      makeDirectorySync(options.directory, 0o700);
      // SQLite would make the file readable by all. Its log takes the mode of this one.
      if (!statSync(this.#path, { throwIfNoEntry: false })) {
        closeSync(openSync(this.#path, 'a', 0o600));
        syncDirectorySync(options.directory);
      }
    }
    this.#key = loadKey(options);
    this.#seal = new Seal(this.#key.secret);
    this.#identity = identityOf(this.#path);
    try {
      accessSync(this.#path, constants.W_OK);
      this.#connect(this.#path);
    } catch (error) {
      if (isDamage(error) || takesWrites(this.#path)) throw error;
      // Even to read, SQLite would write an index of its log to the disk. Without locks it keeps that in memory.
      const mode = existsSync(`${this.#path}-wal`) ? 'mode=ro&vfs=unix-none' : 'immutable=1';
      this.#connect(`${pathToFileURL(this.#path)}?${mode}`, 'PRAGMA locking_mode = EXCLUSIVE;');
      this.#readOnly = new Error(`the disk is full or read-only (${(error as Error).message})`);
    }
  }

  /** Keeps one damaged file to look into, and makes room for a new one. */
  static setAside(options: StoreOptions): string {
    const path = join(options.directory, CACHE_FILE);
    for (const suffix of ['-wal', '-shm']) rmSync(path + suffix, { force: true });
    renameDurablySync(path, `${path}.damaged`);
    return `${path}.damaged`;
  }

  /** The file was removed or replaced, or has become writable, which only a new connection sees. */
  get outdated(): boolean {
    return identityOf(this.#path) !== this.#identity || (this.#readOnly !== undefined && takesWrites(this.#path));
  }

  /** Changes when another process commits. */
  get dataVersion(): number {
    return this.#rows<[number]>('PRAGMA data_version')[0]?.[0] ?? 0;
  }

  checkStructure(): void {
    this.#sqlite.exec('PRAGMA shrink_memory');
    const sound = this.#rows<[number]>("SELECT integrity_check = 'ok' FROM pragma_integrity_check(1)")[0]?.[0];
    if (!sound) throw new DamageError('its structure is damaged');
  }

  restoreKey(): boolean {
    return restoreKey(this.#options, this.#key);
  }

  name(text: string): string {
    return this.#seal.name(text);
  }

  get(shelf: Shelf, name: string): Buffer | undefined {
    const [row] = this.#rows<[Uint8Array]>(`SELECT CAST(value AS BLOB) FROM ${shelf} WHERE name = ?`, name);
    return row && this.#seal.open(`${shelf}/${name}`, row[0]);
  }

  /** A damaged value comes as `undefined`. */
  all(shelf: Shelf): [name: string, value: Buffer | undefined][] {
    const rows = this.#rows<[Uint8Array | null, Uint8Array]>(
      `SELECT CAST(name AS BLOB), CAST(value AS BLOB) FROM ${shelf}`,
    );
    return rows.map(([rawName, value]) => {
      const name = Buffer.from(rawName ?? '').toString();
      try {
        return [name, this.#seal.open(`${shelf}/${name}`, value)];
      } catch {
        return [name, undefined];
      }
    });
  }

  put(shelf: Shelf, name: string, value: Buffer): void {
    const sql = `INSERT INTO ${shelf} VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value`;
    this.#statement(sql).run(name, this.#seal.close(`${shelf}/${name}`, value));
    this.uncommittedBytes += value.length;
  }

  putRecord(record: TableRecord): void {
    const name = this.name(`${record[0]}/${record[1]}`);
    if (record[2] === undefined) this.remove('records', name);
    else this.put('records', name, Buffer.from(JSON.stringify(record)));
  }

  /** Removes the names from `first` to `last`. */
  remove(shelf: Shelf, first: string, last: string = first): void {
    this.#statement(`DELETE FROM ${shelf} WHERE name BETWEEN ? AND ?`).run(first, last);
  }

  /** A transaction that was split and then cut short leaves segments with no view. Their names begin with its name. */
  removeOrphans(): void {
    const owner = "substr(name, 1, instr(name, '/') - 1)";
    const sql = `DELETE FROM segments WHERE ${owner} NOT IN (SELECT name FROM views)`;
    this.transaction('IMMEDIATE', () => this.#sqlite.exec(sql));
  }

  transaction<T>(mode: Mode, work: () => T): T {
    if (this.#readOnly && mode === 'IMMEDIATE') throw this.#readOnly;
    this.#begin(mode);
    try {
      const result = work();
      this.#sqlite.exec('COMMIT');
      return result;
    } catch (error) {
      // After some errors, a full disk among them, SQLite has rolled back by itself.
      if (this.#sqlite.isTransaction) this.#sqlite.exec('ROLLBACK');
      throw error;
    }
  }

  /** Commits what the open transaction has done so far, does the work, and begins another like it. */
  interrupt(work: () => void): void {
    const mode = this.#sqlite.isTransaction ? this.#mode : undefined;
    if (mode) this.#sqlite.exec('COMMIT');
    work();
    if (mode) this.#begin(mode);
  }

  close(): void {
    this.#statements.clear();
    this.#sqlite.close();
  }

  #begin(mode: Mode): void {
    this.#sqlite.exec(`BEGIN ${mode}`);
    this.#mode = mode;
    this.uncommittedBytes = 0;
  }

  #connect(location: string, settings = ''): void {
    this.#sqlite = new DatabaseSync(location, { returnArrays: true });
    try {
      this.#sqlite.exec(settings + SETTINGS);
      this.#checkFormat(this.#options);
    } catch (error) {
      this.close();
      throw error;
    }
  }

  #checkFormat({ guest }: StoreOptions): void {
    const format = this.#rows<[number]>('PRAGMA user_version')[0]?.[0] ?? 0;
    if (format === 0 && !guest && this.#rows('SELECT 1 FROM sqlite_schema').length === 0) {
      this.isNew = true;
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

  #statement(sql: string): StatementSync {
    const statement = this.#statements.get(sql) ?? this.#sqlite.prepare(sql);
    this.#statements.set(sql, statement);
    return statement;
  }

  #rows<Row>(sql: string, ...values: string[]): Row[] {
    return this.#statement(sql).all(...values) as Row[];
  }
}

function identityOf(path: string): string {
  const stats = statSync(path, { throwIfNoEntry: false });
  return `${stats?.dev} ${stats?.ino}`;
}

function takesWrites(path: string): boolean {
  try {
    accessSync(path, constants.W_OK);
    const { bavail, bsize } = statfsSync(path);
    return bavail * bsize >= ROOM_BYTES;
  } catch {
    return false;
  }
}
