import { brotliCompressSync, brotliDecompressSync, constants, crc32 } from 'node:zlib';
import { type Database, isDamage } from './database.ts';
import { type Entry, NO_BYTES, pack, removes, SEGMENT_BYTES, unpack } from './entries.ts';
import { noteGarbage } from './garbage.ts';
import type { Head, StoredView, ViewLog, ViewWrite } from './protocol.ts';
import { DamageError } from './seal.ts';

/** Rewriting a log is worth it once it has this much more than twice what it began with. */
const SLACK_BYTES = 32 << 10;
/** What a row costs besides its value. */
const ROW_BYTES = 128;

/** Where a view's segments are. It is the commit point: a segment that it does not count does not exist. */
interface Manifest {
  readonly id: string;
  head: Head;
  historyFrom: string;
  first: number;
  next: number;
  rawBytes: number;
  storedBytes: number;
  /** `storedBytes` when the log held each object once. */
  baseBytes: number;
  /** Of all its segments. A disk that loses writes can bring back an earlier segment of the same name, seal and all. */
  checksum: number;
}

const EMPTY = { rawBytes: 0, storedBytes: 0, checksum: 0 };

/** Entries, packed and compressed, behind their packed length. */
type Segment = Buffer;

/** A fingerprint of each object that a view holds. */
type Index = Map<string, number>;

/** A list on its way in. Only what differs from the view is kept, compressed, until the list is whole. */
export class Listing {
  readonly index: Index = new Map();
  readonly unchanged: string[] = [];
  readonly segments: Segment[] = [];
  heldBytes = 0;

  constructor(readonly vital: boolean) {}

  add(packed: Buffer, known: Index): void {
    const entries = unpack(packed);
    const changed = entries.filter((entry) => {
      const print = fingerprint(entry.bytes);
      this.index.set(entry.key, print);
      if (known.get(entry.key) !== print) return true;
      this.unchanged.push(entry.key);
      return false;
    });
    if (changed.length === 0) return;
    const segment = compress(changed.length === entries.length ? packed : pack(changed));
    this.segments.push(segment);
    this.heldBytes += segment.length;
  }
}

/**
 * Each view is a log of compressed segments. Against a row per object this writes a tenth of the bytes, seals
 * once per batch, and keeps recent events for a watch to catch up from.
 */
export class Logs {
  readonly #db: Database;
  readonly #indexes = new Map<string, Index>();

  constructor(db: Database) {
    this.#db = db;
  }

  /** Views whose manifest is damaged are returned by their row's name, for `removeNamed`. */
  list(): { views: StoredView[]; damaged: string[] } {
    const views: StoredView[] = [];
    const damaged: string[] = [];
    for (const [name, value] of this.#db.all('views')) {
      const manifest: Manifest | undefined = value && JSON.parse(value.toString());
      if (manifest) views.push({ id: manifest.id, head: manifest.head, storedBytes: sizeOf(manifest) });
      else damaged.push(name);
    }
    return { views, damaged };
  }

  read(id: string): ViewLog {
    const manifest = this.#required(id);
    const entries = Buffer.allocUnsafeSlow(manifest.rawBytes);
    let at = 0;
    for (const segment of this.#segments(manifest)) at += decompress(segment).copy(entries, at);
    return { head: manifest.head, historyFrom: manifest.historyFrom, entries: entries.buffer };
  }

  verify(id: string): void {
    for (const _ of this.#segments(this.#required(id)));
  }

  /** Empty for a view that is missing or damaged, so that a listing writes all of it anew. */
  index(id: string): Index {
    let index = this.#indexes.get(id);
    if (index) return index;
    index = new Map();
    try {
      for (const segment of this.#segments(this.#required(id))) track(index, unpack(decompress(segment)));
    } catch (error) {
      if (!isDamage(error)) throw error;
      index.clear();
    }
    this.#indexes.set(id, index);
    return index;
  }

  /** Indexes only save reading a log again for the next list of the same view. */
  forgetIndexes(): void {
    this.#indexes.clear();
  }

  /** Returns the view's size. Throws a DamageError where the write does not fit what the file holds. */
  write({ id, listing: listed, events }: ViewWrite, head: Head, listing: Listing | undefined): number {
    if (listed && !listing) throw new DamageError('the list was not staged');
    const manifest = listing ? this.#replace(id, head, listing) : this.#required(id);
    manifest.head = head;
    if (listed) manifest.historyFrom = listed.resourceVersion;
    if (events) {
      this.#append(manifest, compress(Buffer.from(events)));
      const index = this.#indexes.get(id);
      if (index) track(index, unpack(Buffer.from(events)));
    }
    if (manifest.storedBytes > 2 * manifest.baseBytes + SLACK_BYTES) this.#compact(manifest);
    this.#db.put('views', this.#db.name(id), Buffer.from(JSON.stringify(manifest)));
    return sizeOf(manifest);
  }

  remove(id: string): void {
    this.#indexes.delete(id);
    this.removeNamed(this.#db.name(id));
  }

  removeNamed(name: string): void {
    this.#db.remove('views', name);
    this.#db.remove('segments', `${name}/`, `${name}/~`);
  }

  #replace(id: string, head: Head, listing: Listing): Manifest {
    let manifest: Manifest;
    if (listing.unchanged.length === 0) {
      this.remove(id);
      manifest = { id, head, historyFrom: '', first: 0, next: 0, baseBytes: 0, ...EMPTY };
      for (const segment of listing.segments) this.#append(manifest, segment);
      manifest.baseBytes = manifest.storedBytes;
    } else {
      manifest = this.#required(id);
      const index = this.index(id);
      if (listing.unchanged.some((key) => index.get(key) !== listing.index.get(key))) {
        throw new DamageError('the view changed under a list that relied on it');
      }
      const gone = [...index.keys()].filter((key) => !listing.index.has(key));
      for (const segment of listing.segments) this.#append(manifest, segment);
      if (gone.length > 0) {
        this.#append(manifest, compress(pack(gone.map((key) => ({ change: 'GONE', key, bytes: NO_BYTES })))));
      }
    }
    this.#indexes.set(id, listing.index);
    return manifest;
  }

  /** Newest first, so that one pass and one segment in memory are enough. */
  #compact(manifest: Manifest): void {
    const old = { ...manifest };
    Object.assign(manifest, EMPTY, { first: old.next, historyFrom: old.head.resourceVersion });
    const seen = new Set<string>();
    let kept: Entry[] = [];
    let keptBytes = 0;
    for (const segment of this.#segments(old, 'newest first')) {
      for (const entry of unpack(decompress(segment)).reverse()) {
        if (!seen.has(entry.key) && !removes(entry)) {
          kept.push({ change: 'LISTED', key: entry.key, bytes: Buffer.from(entry.bytes) });
          keptBytes += entry.bytes.length;
        }
        seen.add(entry.key);
      }
      if (keptBytes >= SEGMENT_BYTES) {
        this.#append(manifest, compress(pack(kept)));
        kept = [];
        keptBytes = 0;
      }
    }
    if (kept.length > 0) this.#append(manifest, compress(pack(kept)));
    this.#db.remove('segments', this.#segmentName(old, old.first), this.#segmentName(old, old.next - 1));
    manifest.baseBytes = manifest.storedBytes;
  }

  #append(manifest: Manifest, segment: Segment): void {
    noteGarbage(segment.length, 'major');
    this.#db.put('segments', this.#segmentName(manifest, manifest.next++), segment);
    manifest.checksum ^= crc32(segment, manifest.next - 1);
    manifest.rawBytes += segment.readUInt32BE(0);
    manifest.storedBytes += segment.length + ROW_BYTES;
  }

  #required(id: string): Manifest {
    const value = this.#db.get('views', this.#db.name(id));
    if (!value) throw new DamageError('the view is missing');
    return JSON.parse(value.toString());
  }

  /** They count only once the last has come with no error. */
  *#segments(manifest: Manifest, order?: 'newest first'): Generator<Segment> {
    const { first, next } = manifest;
    let checksum = 0;
    for (let step = 0; step < next - first; step++) {
      const number = order ? next - 1 - step : first + step;
      const segment = this.#db.get('segments', this.#segmentName(manifest, number));
      if (!segment) throw new DamageError('a part of the view is missing');
      noteGarbage(segment.length, 'minor');
      checksum ^= crc32(segment, number);
      yield segment;
    }
    if (checksum !== manifest.checksum) throw new DamageError('a part of the view is from another time');
  }

  #segmentName({ id }: Manifest, number: number): string {
    return `${this.#db.name(id)}/${number.toString(36).padStart(8, '0')}`;
  }
}

function sizeOf(manifest: Manifest): number {
  return manifest.storedBytes + JSON.stringify(manifest).length + ROW_BYTES;
}

function track(index: Index, entries: Entry[]): void {
  for (const entry of entries) {
    if (removes(entry)) index.delete(entry.key);
    else index.set(entry.key, fingerprint(entry.bytes));
  }
}

/**
 * Of the bytes, since a restored etcd gives old resourceVersions to new content. The start, where the
 * resourceVersion is, has a sum of its own: an edit would have to collide twice to go unseen.
 */
function fingerprint(bytes: Buffer): number {
  return crc32(bytes) * 2 ** 21 + (crc32(bytes.subarray(0, 1024)) >>> 11);
}

function compress(packed: Buffer): Segment {
  noteGarbage(packed.length, 'major');
  const length = Buffer.allocUnsafe(4);
  length.writeUInt32BE(packed.length);
  const params = { [constants.BROTLI_PARAM_QUALITY]: 1, [constants.BROTLI_PARAM_LGWIN]: 18 };
  return Buffer.concat([length, brotliCompressSync(packed, { params })]);
}

function decompress(segment: Segment): Buffer {
  noteGarbage(segment.readUInt32BE(0), 'minor');
  return brotliDecompressSync(segment.subarray(4), { chunkSize: segment.readUInt32BE(0) + constants.Z_MIN_CHUNK });
}
