/**
 * What hubs stream to each other. A frame is a 4-byte length, a kind, and its content. An event's content is a byte of
 * flags, its resourceVersion, a space, the object's key, a zero byte, and the object or its difference from the version
 * before.
 */
import { deflateRawSync, inflateRawSync } from 'node:zlib';
import { applyDelta, createDelta, getDeltaTargetSize } from 'fossil-delta';
import { compareVersions, storageKey } from '../kube/query.ts';
import type { Encoding, TypeMeta } from '../wire/encoding.ts';
import { RawObject } from '../wire/raw-object.ts';
import { bookmark, WatchEvent } from '../wire/watch.ts';

/** Hubs of different versions talk to each other, so new kinds go at the end. */
const KINDS = ['ADDED', 'MODIFIED', 'DELETED', 'BOOKMARK', 'online', 'offline', 'pods'] as const;
const DIFFERENCE = 1;
const DEFLATED = 2;
/** Less does not shrink. */
const DEFLATE_FROM_BYTES = 256;
/** Twice the largest object that etcd stores, which JSON may need. */
export const MAX_FRAME_BYTES = 4 << 20;

export interface Frame {
  readonly kind: (typeof KINDS)[number] | undefined;
  readonly content: Buffer;
}

export function frame(kind: (typeof KINDS)[number], ...content: Uint8Array[]): Buffer {
  const bytes = Buffer.concat([Buffer.of(0, 0, 0, 0, KINDS.indexOf(kind)), ...content]);
  bytes.writeUInt32BE(bytes.length - 4);
  return bytes;
}

/** The whole frames of each chunk. Throws at one that is larger than `limit`. */
export async function* framesIn(chunks: AsyncIterable<Buffer>, limit = MAX_FRAME_BYTES): AsyncGenerator<Frame[]> {
  let held: Buffer[] = [];
  let [size, needed] = [0, 4];
  for await (const chunk of chunks) {
    held.push(chunk);
    size += chunk.length;
    if (size < needed) continue;
    let rest = Buffer.concat(held);
    const frames: Frame[] = [];
    for (needed = 4; rest.length >= 4; needed = 4) {
      needed += rest.readUInt32BE();
      if (needed < 5 || needed > limit) throw new Error('it sent a frame of an impossible size');
      if (rest.length < needed) break;
      frames.push({ kind: KINDS[rest[4] as number], content: rest.subarray(5, needed) });
      rest = rest.subarray(needed);
    }
    [held, size] = [[rest], rest.length];
    if (frames.length > 0) yield frames;
  }
}

/** All followers are sent the same events of a shared view, so each is encoded once. */
const encoded = new WeakMap<WatchEvent, Buffer>();

export function encodeEvent(event: WatchEvent): Buffer {
  const { type, object, previous } = event;
  if (type === 'BOOKMARK' || type === 'ERROR') return frame('BOOKMARK', Buffer.from(object.meta.resourceVersion));
  let bytes = encoded.get(event);
  if (bytes) return bytes;
  const item = object.listItem();
  const plain = previous ? createDelta<Uint8Array>(plainArray(previous.listItem()), plainArray(item)) : item;
  const deflates = plain.length >= DEFLATE_FROM_BYTES;
  const flags = Buffer.of((previous ? DIFFERENCE : 0) | (deflates ? DEFLATED : 0));
  const name = Buffer.from(`${object.meta.resourceVersion} ${storageKey(object.meta)}\0`);
  bytes = frame(type, flags, name, deflates ? deflateRawSync(plain) : plain);
  encoded.set(event, bytes);
  return bytes;
}

/** What a follower holds of a resource. */
export interface Held {
  readonly encoding: Encoding;
  readonly type: TypeMeta;
  /** The changes up to this resourceVersion have come by another way, so their differences no longer fit. Or "". */
  readonly aheadTo: string;
  get(key: string): RawObject | undefined;
}

/** The events among these frames. Throws where a difference does not fit what the follower holds. */
export function decodeEvents(frames: readonly Frame[], held: Held): WatchEvent[] {
  const { encoding, type, aheadTo } = held;
  /** The view takes the events only after the whole batch. */
  const newer = new Map<string, Buffer>();
  return frames.flatMap(({ kind, content }) => {
    if (kind === 'BOOKMARK') return bookmark(encoding, type, checkedVersion(content.toString()));
    if (kind !== 'ADDED' && kind !== 'MODIFIED' && kind !== 'DELETED') return [];
    const flags = content[0] ?? 0;
    const keyEnd = content.indexOf(0, 1);
    const versionEnd = content.indexOf(' ', 1);
    const version = checkedVersion(content.toString('utf8', 1, versionEnd));
    if (compareVersions(version, aheadTo) <= 0) return bookmark(encoding, type, version);
    const key = content.toString('utf8', versionEnd + 1, keyEnd);
    let bytes = content.subarray(keyEnd + 1);
    if (flags & DEFLATED) bytes = inflateRawSync(bytes, { maxOutputLength: MAX_FRAME_BYTES });
    if (flags & DIFFERENCE) bytes = patched(newer.get(key) ?? held.get(key)?.listItem(), bytes);
    const object = new RawObject(encoding, bytes, type);
    if (object.meta.resourceVersion !== version || storageKey(object.meta) !== key)
      throw new Error('it sent another object than it named');
    newer.set(key, bytes);
    return new WatchEvent(kind, object);
  });
}

/** The library checks the result against a checksum in the difference. */
function patched(before: Buffer | undefined, difference: Buffer): Buffer {
  if (!before || getDeltaTargetSize(difference) > MAX_FRAME_BYTES)
    throw new Error('it sent a difference that does not fit');
  const after = applyDelta<Uint8Array>(plainArray(before), plainArray(difference));
  return Buffer.from(after.buffer, after.byteOffset, after.length);
}

function checkedVersion(version: string): string {
  if (!/^\d{1,20}$/.test(version)) throw new Error('it sent an event without a resourceVersion');
  return version;
}

/** The library makes its result with the constructor of its input, which Buffer has deprecated. */
function plainArray({ buffer, byteOffset, length }: Buffer): Uint8Array {
  return new Uint8Array(buffer, byteOffset, length);
}
