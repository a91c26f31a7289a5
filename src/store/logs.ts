import { brotliCompressSync, brotliDecompressSync, constants, crc32 } from 'node:zlib';
import { noteGarbage, takeFromEngine } from '../base/runtime-tuning.ts';
import { type Database, isDamage } from './database.ts';
import { type Entry, NO_BYTES, pack, packedSize, packInto, removes, SEGMENT_BYTES, unpack } from './entries.ts';
import type { StoredHead, StoredView, ViewLog, ViewWrite } from './protocol.ts';
import { DamageError } from './seal.ts';

/** Rewriting a log is worth it once it has this much more than twice what it began with. */
const SLACK_BYTES = 32 << 10;
/** The same before compression, which is what a read of the log holds in memory. */
const RAW_SLACK_BYTES = 2 << 20;
/** What a row costs besides its value. */
const ROW_BYTES = 128;

/** Where a view's segments are. It is the commit point: a segment that it does not count does not exist. */
interface Manifest {
  readonly id: string;
  head: StoredHead;
  historyFrom: string;
  first: number;
  next: number;
  rawBytes: number;
  storedBytes: number;
  /** `storedBytes` when the log held each object once. */
  baseBytes: number;
  /** `rawBytes` of each object once. Absent in a log that an earlier version wrote. */
  baseRawBytes?: number;
  /** Of all its segments. A disk that loses writes can bring back an earlier segment of the same name, seal and all. */
  checksum: number;
}

const EMPTY = { rawBytes: 0, storedBytes: 0, checksum: 0 };

/** Entries, packed and compressed, behind their packed length. */
type Segment = Buffer;

/** A fingerprint of each object that a view holds. */
type Index = Map<string, number>;

/** A list on its way in. Only what differs from the view is kept, compressed, until the list is whole. */
export class StagedList {
  readonly index: Index = new Map();
  readonly unchanged: string[] = [];
  readonly segments: Segment[] = [];
  heldBytes = 0;
  /** Of all its entries, changed or not. */
  rawBytes = 0;

  constructor(readonly vital: boolean) {}

  add(packed: Buffer, known: Index): void {
    const entries = unpack(packed);
    this.rawBytes += packed.length;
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

  readonly #pause: () => void;

  /** `pause` may commit, so no segment that a stored manifest counts is touched until the next manifest is put. */
  constructor(db: Database, pause: () => void) {
    this.#db = db;
    this.#pause = pause;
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

  /** Throws where the entries would take more than `maxBytes`. */
  read(id: string, maxBytes: number = Number.POSITIVE_INFINITY): ViewLog {
    const manifest = this.#required(id);
    if (manifest.rawBytes > maxBytes || this.#isBloated(manifest)) return this.#readCompacted(manifest, maxBytes);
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
  write({ id, listing: listed, events }: ViewWrite, head: StoredHead, listing: StagedList | undefined): number {
    if (listed && !listing) throw new DamageError('the list was not staged');
    const manifest = listing ? this.#replace(id, head, listing) : this.#required(id);
    manifest.head = head;
    if (listed) manifest.historyFrom = listed.resourceVersion;
    if (events) {
      const packed = Buffer.from(events);
      if (packed.length <= 2 * SEGMENT_BYTES) this.#append(manifest, compress(packed));
      else this.#appendAll(manifest, unpack(packed));
      const index = this.#indexes.get(id);
      if (index) track(index, unpack(packed));
    }
    if (manifest.storedBytes > 2 * manifest.baseBytes + SLACK_BYTES || this.#isBloated(manifest))
      this.#compact(manifest);
    const name = this.#db.name(id);
    this.#db.put('views', name, Buffer.from(JSON.stringify(manifest)));
    if (manifest.first > 0) this.#db.remove('segments', `${name}/`, this.#segmentName(manifest, manifest.first - 1));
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

  #replace(id: string, head: StoredHead, listing: StagedList): Manifest {
    let manifest: Manifest;
    if (listing.unchanged.length === 0) {
      const first = this.#nextSegment(id);
      manifest = { id, head, historyFrom: '', first, next: first, baseBytes: 0, ...EMPTY };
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
    manifest.baseRawBytes = listing.rawBytes;
    this.#indexes.set(id, listing.index);
    return manifest;
  }

  /** The number after the view's segments. One that is missing or damaged is cleared away, and starts again. */
  #nextSegment(id: string): number {
    try {
      return this.#required(id).next;
    } catch (error) {
      if (!(error instanceof DamageError)) throw error;
      this.remove(id);
      return 0;
    }
  }

  /** Versions of an object that compresses well take little disk, but all of their size in memory. */
  #isBloated(manifest: Manifest): boolean {
    if (manifest.rawBytes <= RAW_SLACK_BYTES) return false;
    manifest.baseRawBytes ??= this.#liveBytes(manifest);
    return manifest.rawBytes > 2 * manifest.baseRawBytes + RAW_SLACK_BYTES;
  }

  #liveBytes(manifest: Manifest): number {
    let bytes = 0;
    for (const entry of this.#live(manifest)) bytes += packedSize(entry);
    return bytes;
  }

  /** The log as a compaction would leave it. It writes nothing, so it serves a guest and a full disk too. */
  #readCompacted(manifest: Manifest, maxBytes: number): ViewLog {
    const size = this.#liveBytes(manifest);
    if (size > maxBytes) throw new Error(`the view takes ${size} bytes, and the limit for a pod's is ${maxBytes}`);
    const { head } = manifest;
    return { head, historyFrom: head.resourceVersion, entries: packInto(size, this.#live(manifest)).buffer };
  }

  /** The last entry for each object. Newest first, so that one pass and one segment in memory are enough. */
  *#live(manifest: Manifest): Generator<Entry> {
    const seen = new Set<string>();
    for (const segment of this.#segments(manifest, 'newest first')) {
      for (const entry of unpack(decompress(segment)).reverse()) {
        if (!seen.has(entry.key) && !removes(entry)) yield { ...entry, change: 'LISTED' };
        seen.add(entry.key);
      }
    }
  }

  #compact(manifest: Manifest): void {
    const old = { ...manifest };
    Object.assign(manifest, EMPTY, { first: old.next, historyFrom: old.head.resourceVersion });
    this.#appendAll(manifest, this.#live(old));
    manifest.baseBytes = manifest.storedBytes;
    manifest.baseRawBytes = manifest.rawBytes;
  }

  #appendAll(manifest: Manifest, entries: Iterable<Entry>): void {
    // Each is packed at once, since an entry keeps the whole segment that it came from in memory.
    let parts: Buffer[] = [];
    let bytes = 0;
    for (const entry of entries) {
      parts.push(pack([entry]));
      bytes += packedSize(entry);
      if (bytes < SEGMENT_BYTES) continue;
      this.#append(manifest, compress(Buffer.concat(parts)));
      parts = [];
      bytes = 0;
    }
    if (parts.length > 0) this.#append(manifest, compress(Buffer.concat(parts)));
  }

  #append(manifest: Manifest, segment: Segment): void {
    this.#pause();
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
      this.#pause();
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
  const chunkSize = segment.readUInt32BE(0) + constants.Z_MIN_CHUNK;
  return takeFromEngine(brotliDecompressSync(segment.subarray(4), { chunkSize }));
}
