/** A list writes LISTED and GONE; a watch writes its events. The order is part of the store's format. */
const CHANGES = ['LISTED', 'GONE', 'ADDED', 'MODIFIED', 'DELETED'] as const;

export type EntryType = (typeof CHANGES)[number];

/** One line of a view's log. The last entry for a key says what the view holds under it. */
export interface Entry {
  readonly change: EntryType;
  readonly key: string;
  readonly bytes: Buffer;
}

/** The change, the key's length and the object's length. */
const HEADER_BYTES = 1 + 2 + 4;

/** Entries are compressed and sealed together, about this many bytes at a time. */
export const SEGMENT_BYTES = 256 << 10;

export const NO_BYTES = Buffer.alloc(0);

export function removes({ change }: Entry): boolean {
  return change === 'GONE' || change === 'DELETED';
}

export function packedSize({ key, bytes }: Entry): number {
  return HEADER_BYTES + Buffer.byteLength(key) + bytes.length;
}

/** The result has an ArrayBuffer to itself, so it can be handed to another thread. */
export function pack(entries: readonly Entry[]): Buffer<ArrayBuffer> {
  const size = entries.reduce((sum, entry) => sum + packedSize(entry), 0);
  return packInto(size, entries);
}

/** `size` is the sum of the entries' `packedSize`. */
export function packInto(size: number, entries: Iterable<Entry>): Buffer<ArrayBuffer> {
  const packed = Buffer.allocUnsafeSlow(size);
  let at = 0;
  for (const { change, key, bytes } of entries) {
    const keyLength = packed.write(key, at + HEADER_BYTES);
    packed[at] = CHANGES.indexOf(change);
    packed.writeUInt16BE(keyLength, at + 1);
    packed.writeUInt32BE(bytes.length, at + 3);
    at += HEADER_BYTES + keyLength;
    packed.set(bytes, at);
    at += bytes.length;
  }
  return packed;
}

export function unpack(packed: Buffer): Entry[] {
  const entries: Entry[] = [];
  for (let at = 0; at < packed.length;) {
    const change = CHANGES[packed[at] as number] as EntryType;
    const keyEnd = at + HEADER_BYTES + packed.readUInt16BE(at + 1);
    const end = keyEnd + packed.readUInt32BE(at + 3);
    entries.push({
      change,
      key: packed.toString('utf8', at + HEADER_BYTES, keyEnd),
      bytes: packed.subarray(keyEnd, end),
    });
    at = end;
  }
  return entries;
}
