import { randomBytes } from 'node:crypto';
import { existsSync, readFileSync, rmSync, statSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { DatabaseSync } from 'node:sqlite';
import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { Database } from '../../../src/store/database.ts';
import { Disk, type Preemption } from '../../../src/store/disk.ts';
import { type Entry, pack, removes, unpack } from '../../../src/store/entries.ts';
import type { StoreOptions } from '../../../src/store/protocol.ts';
import { tempDir, times } from '../../support/index.ts';

const seed = Number(process.env.SEED ?? 1);
type Objects = Record<string, string>;

const entry = (change: Entry['change'], key: string, text: string): Entry => ({
  change,
  key,
  bytes: Buffer.from(text),
});
const noise = (bytes: number) => randomBytes(bytes).toString('base64');

function open(options: Partial<StoreOptions> = {}, preemption?: Preemption) {
  const { directory = tempDir() } = options;
  const disk = new Disk({ ...options, directory }, preemption);
  const snapshot = disk.check(true)!;
  let version = 0;
  return {
    ...{ disk, directory, snapshot, file: join(directory, 'cache.db') },
    list(id: string, objects: Objects) {
      const head = { resourceVersion: String(++version) };
      disk.stage(version, id, pack(Object.entries(objects).map(([key, text]) => entry('LISTED', key, text))).buffer);
      return disk.commit([], [{ id, head, listing: { id: version, ...head } }]);
    },
    append: (id: string, entries: Entry[]) =>
      disk.commit([], [{ id, head: { resourceVersion: String(++version) }, events: pack(entries).buffer }]),
    read(id: string) {
      const objects: Objects = {};
      for (const it of unpack(Buffer.from(disk.read(id).entries))) {
        if (removes(it)) delete objects[it.key];
        else objects[it.key] = it.bytes.toString();
      }
      return objects;
    },
  };
}

/** Puts everything into the main file, as after a long quiet time. */
function checkpoint(file: string) {
  new DatabaseSync(file).exec('PRAGMA wal_checkpoint(TRUNCATE)');
  return readFileSync(file);
}

function reopened(from: string, bytes: Buffer) {
  const directory = tempDir();
  writeFileSync(join(directory, 'key'), readFileSync(join(from, 'key')));
  writeFileSync(join(directory, 'cache.db'), bytes);
  return open({ directory });
}

test('after any lists and events, with the rewrites between them, a view reads as it should', async () => {
  const key = fc.constantFrom('a', 'b', 'c', 'ns/d', 'ü');
  const text = fc.constantFrom('x', 'y', noise(15_000), noise(15_000));
  const step = fc.oneof(
    fc.dictionary(key, text, { noNullPrototype: true }),
    fc.array(fc.tuple(key, fc.option(text)), { minLength: 1, maxLength: 4 }),
  );
  const store = open();
  await fc.assert(
    fc.property(fc.array(step, { maxLength: 25 }), (steps) => {
      let model: Objects = {};
      store.list('view', model);
      for (const change of steps) {
        if (Array.isArray(change)) {
          store.append(
            'view',
            change.map(([name, value]) => entry(value ? 'MODIFIED' : 'DELETED', name, value ?? '')),
          );
          for (const [name, value] of change) value ? Object.assign(model, { [name]: value }) : delete model[name];
        } else {
          model = { ...change };
          store.list('view', change);
        }
        expect(store.read('view')).toEqual(model);
      }
    }),
    { seed, numRuns: 40 },
  );
});

test('a list writes only the objects that changed, after a restart too', () => {
  const objects = Object.fromEntries(times(200, (i) => [`object-${i}`, noise(3000)]));
  const first = open();
  first.list('view', objects);
  checkpoint(first.file);
  const second = open({ directory: first.directory });
  second.list('view', { ...objects, 'object-7': noise(3000) });
  expect(statSync(`${first.file}-wal`).size).toBeLessThan(20_000);
  expect(Object.keys(second.read('view'))).toHaveLength(200);
});

test('endless events do not grow a view', () => {
  const store = open();
  store.list('view', { lease: 'start' });
  const sizes = times(500, () => store.append('view', [entry('MODIFIED', 'lease', noise(1000))]).storedBytes[0][1]);
  expect(Math.max(...sizes)).toBeLessThan(40_000);
});

/** 1.7 MB, of which one object changes again and again and compresses to almost nothing. */
const repetitive = (version: number) => `${version}`.padEnd(1 << 20, 'x');

test('updates of an object that compresses well do not grow what a read holds', () => {
  const store = open();
  const other = noise(500_000);
  store.list('view', { other, large: repetitive(0) });
  for (let version = 1; version <= 30; version++) {
    store.append('view', [entry('MODIFIED', 'large', repetitive(version))]);
    expect(rawBytesOnDisk(store)).toBeLessThan(6 << 20);
  }
  expect(store.read('view')).toEqual({ other, large: repetitive(30) });
});

/** Works on the view's manifest, as another version would. */
function withManifest<T>({ directory }: { directory: string }, work: (manifest: any, db: Database) => T) {
  const db = new Database({ directory });
  const manifest = JSON.parse(db.get('views', db.name('view'))!.toString());
  return work(manifest, db);
}
const rawBytesOnDisk = (store: { directory: string }) => withManifest(store, ({ rawBytes }) => rawBytes);

test('a log that an earlier version let grow is read at the size of its objects, and its next write shortens it', () => {
  const store = open();
  store.list('view', { kept: 'a', gone: 'b' });
  const setBase = (baseRawBytes?: number) =>
    withManifest(store, (manifest, db) =>
      db.put('views', db.name('view'), Buffer.from(JSON.stringify({ ...manifest, baseRawBytes }))),
    );
  setBase(1 << 30);
  for (let version = 1; version <= 30; version++)
    store.append('view', [entry('MODIFIED', 'large', repetitive(version))]);
  store.append('view', [entry('DELETED', 'gone', '')]);
  setBase(undefined);
  expect(rawBytesOnDisk(store)).toBeGreaterThan(30 << 20);

  const { entries, historyFrom, head } = store.disk.read('view');
  expect(entries.byteLength).toBeLessThan(1.1 * 2 ** 20);
  expect(historyFrom).toBe(head.resourceVersion);
  expect(store.read('view')).toEqual({ kept: 'a', large: repetitive(30) });
  store.append('view', [entry('MODIFIED', 'kept', 'c')]);
  expect(rawBytesOnDisk(store)).toBeLessThan(1.1 * 2 ** 20);
  expect(store.read('view')).toEqual({ kept: 'c', large: repetitive(30) });
});

test('a view over the limit of a read is refused, and stays on disk', () => {
  const store = open();
  store.list('view', { large: repetitive(0) });
  expect(() => store.disk.read('view', 1000)).toThrow('the limit');
  expect(store.read('view')).toEqual({ large: repetitive(0) });
});

test('wherever a write is interrupted, the file holds the view as it was before or after, and the other write too', () => {
  const directory = tempDir();
  const states = new Set<string>();
  let inside = true;
  let pauses = 0;
  const run = () => {
    inside = true;
    store.disk.commit([['pauses', `${++pauses}`, true]], []);
    states.add(
      Object.values(open({ directory, guest: true }).read('view'))
        .map((text) => text[0])
        .join(''),
    );
    inside = false;
  };
  const store = open({ directory }, { isWanted: () => !inside, run });
  const objects = (mark: string) => Object.fromEntries(times(3, (i) => [`${i}`, mark + noise(250_000)]));
  store.list('view', objects('a'));
  inside = false;
  store.list('view', objects('b'));
  for (const mark of 'cd') {
    store.append(
      'view',
      Object.entries(objects(mark)).map(([key, text]) => entry('MODIFIED', key, text)),
    );
  }
  store.disk.verify('view');
  expect(states).toEqual(new Set(['aaa', 'bbb', 'ccc', 'ddd']));
  expect(open({ directory }).snapshot.records).toHaveLength(pauses);
});

test('segments that a crash left without their view are removed once the store is idle', () => {
  const store = open();
  store.list('view', { a: 'kept' });
  const sqlite = new DatabaseSync(store.file);
  sqlite.exec("INSERT INTO segments VALUES ('orphan/00000000', zeroblob(64))");
  times(30, () => store.disk.check(false));
  expect(sqlite.prepare('SELECT count(*) AS n FROM segments').get()?.n).toBe(1);
  expect(store.read('view')).toEqual({ a: 'kept' });
});

test('a list that another one overtook is given up rather than mixed with it', () => {
  const store = open();
  store.list('view', { a: 'same', b: 'old' });
  store.disk.stage(99, 'view', pack([entry('LISTED', 'a', 'same'), entry('LISTED', 'b', 'new')]).buffer);
  store.list('view', { a: 'other', b: 'old' });
  const head = { resourceVersion: '9' };
  expect(store.disk.commit([], [{ id: 'view', head, listing: { id: 99, ...head } }]).lost).toEqual(['view']);
  expect(() => store.read('view')).toThrow('missing');
});

test('a list whose first part went to a thread that has died is not taken for whole', () => {
  const { disk } = open();
  disk.stage(1, 'view', pack([entry('LISTED', 'z', 'last')]).buffer, { continued: true });
  const head = { resourceVersion: '1' };
  expect(disk.commit([], [{ id: 'view', head, listing: { id: 1, ...head } }]).lost).toEqual(['view']);
});

test("pods' unfinished lists push out each other, and never the node's", () => {
  const { disk } = open();
  const part = () => pack([{ change: 'LISTED', key: 'a', bytes: randomBytes(6 << 20) }]).buffer;
  const ids = ['node', 'pod-1', 'pod-2', 'pod-3'];
  for (const [number, id] of ids.entries()) disk.stage(number, id, part(), { vital: id === 'node' });
  const head = { resourceVersion: '1' };
  const writes = ids.map((id, number) => ({ id, head, listing: { id: number, ...head } }));
  expect(disk.commit([], writes).lost).toEqual(['pod-1']);
});

test('a segment that a lost write brings back makes its view unknown, though its seal is good', () => {
  const store = open();
  store.list('view', { a: 'old' });
  const sqlite = new DatabaseSync(store.file);
  sqlite.exec('CREATE TABLE earlier AS SELECT * FROM segments');
  store.disk.commit([], [{ id: 'view' }]);
  store.list('view', { b: 'new' });
  sqlite.exec('REPLACE INTO segments SELECT * FROM earlier');
  expect(() => store.read('view')).toThrow('from another time');
});

test('after a read has met damage, the next list writes the objects that did not change too', () => {
  const store = open();
  store.list('view', { a: 'same' });
  new DatabaseSync(store.file).exec('UPDATE segments SET value = zeroblob(64)');
  expect(() => store.read('view')).toThrow('fails its check');
  store.list('view', { a: 'same' });
  expect(store.read('view')).toEqual({ a: 'same' });
});

test('a key that is lost under a running store is written again', () => {
  const { disk, directory, list } = open();
  list('view', { a: 'kept' });
  rmSync(join(directory, 'key'));
  expect(disk.check(false)?.damage).toEqual([expect.stringContaining('key')]);
  expect(open({ directory }).read('view')).toEqual({ a: 'kept' });
});

test('with any bit flipped or the file cut short, the store opens and each view is whole or unknown', async () => {
  const original = open();
  const views = { one: { a: noise(2000), b: noise(2000) }, two: { c: noise(500) } };
  for (const [id, objects] of Object.entries(views)) original.list(id, { ...objects, gone: 'soon' });
  for (const id of Object.keys(views)) original.append(id, [entry('DELETED', 'gone', '')]);
  const bytes = checkpoint(original.file);
  const outcomes = new Set<string>();
  await fc.assert(
    fc.property(fc.nat(bytes.length * 8 - 1), fc.nat(9), (bit, kind) => {
      const damaged = Buffer.from(kind === 0 ? bytes.subarray(0, bit >> 3) : bytes);
      damaged[bit >> 3] ^= 1 << (bit & 7);
      const store = reopened(original.directory, damaged);
      for (const [id, objects] of Object.entries(views)) {
        let read: Objects | undefined;
        try {
          read = store.read(id);
        } catch {}
        if (read) expect(read).toEqual(objects);
        outcomes.add(read ? 'whole' : 'unknown');
      }
      store.disk.close();
    }),
    { seed, numRuns: 150 * Number(process.env.FUZZ_SCALE ?? 1) },
  );
  expect(outcomes).toEqual(new Set(['whole', 'unknown']));
});

test('with any byte of its schema no longer UTF-8, the store opens and its view is whole or unknown', () => {
  const original = open();
  original.list('view', { a: 'kept' });
  const bytes = checkpoint(original.file);
  const outcomes = new Set<string>();
  const start = bytes.indexOf('CREATE TABLE segments');
  for (let at = start; bytes[at] !== ')'.charCodeAt(0); at++) {
    const store = reopened(original.directory, Buffer.from(bytes).fill(bytes[at] | 0x80, at, at + 1));
    try {
      outcomes.add(store.read('view').a);
    } catch {
      outcomes.add('unknown');
    }
    store.disk.close();
  }
  expect(outcomes).toEqual(new Set(['kept', 'unknown']));
});

test.each([
  ['a file that is not a database', (file: string) => writeFileSync(file, noise(5000))],
  ['a truncated file', (file: string) => truncateSync(file, 1500)],
  ['a lost key', (file: string) => rmSync(join(file, '../key'))],
])('%s is set aside, and the store starts empty', (_, harm) => {
  const original = open();
  original.list('view', { a: noise(9000) });
  const copy = reopened(original.directory, checkpoint(original.file));
  const directory = tempDir();
  for (const name of ['key', 'cache.db'])
    writeFileSync(join(directory, name), readFileSync(join(copy.directory, name)));
  harm(join(directory, 'cache.db'));
  const store = open({ directory });
  expect(store.snapshot).toEqual({ records: [], views: [], damage: [expect.stringContaining('cache.db.damaged')] });
  expect(existsSync(`${store.file}.damaged`)).toBe(true);
  store.list('view', { b: 'new' });
  expect(store.read('view')).toEqual({ b: 'new' });
});

test('a key file may be saved with a BOM and CRLF; one that is missing or short costs no data', () => {
  const keyFile = join(tempDir(), 'key');
  const key = randomBytes(32).toString('hex');
  writeFileSync(keyFile, key);
  const { directory, list } = open({ keyFile });
  list('view', { a: 'kept' });
  expect(existsSync(join(directory, 'key'))).toBe(false);
  rmSync(keyFile);
  expect(() => open({ directory, keyFile })).toThrow(keyFile);
  writeFileSync(keyFile, 'short');
  expect(() => open({ directory, keyFile })).toThrow('shorter than 32 bytes');
  writeFileSync(keyFile, `\uFEFF${key}\r\n`);
  expect(open({ directory, keyFile }).read('view')).toEqual({ a: 'kept' });
});

test("a later version's file is left alone", () => {
  const store = open();
  store.list('view', { a: 'kept' });
  new DatabaseSync(store.file).exec("DELETE FROM seal WHERE name = 'format 1'; PRAGMA user_version = 2");
  expect(() => open({ directory: store.directory })).toThrow('from a later version');
  expect(existsSync(`${store.file}.damaged`)).toBe(false);
});
