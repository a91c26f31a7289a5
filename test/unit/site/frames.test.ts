import { deflateRawSync } from 'node:zlib';
import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { createDelta } from 'fossil-delta';
import { decodeEvents, encodeEvent, frame, framesIn, MAX_FRAME_BYTES } from '../../../src/site/frames.ts';
import type { Encoding } from '../../../src/wire/encoding.ts';
import { RawObject } from '../../../src/wire/raw-object.ts';
import { bookmark, WatchEvent } from '../../../src/wire/watch.ts';
import { times } from '../../support/fixtures.ts';
import { all, chunked, chunkSizes, encodings, runs } from '../wire/cases.ts';

const type = { apiVersion: 'v1', kind: 'Service' };

function field(number: number, ...content: (string | Uint8Array)[]) {
  const bytes = Buffer.concat(content.map((part) => Buffer.from(part)));
  const varint = (n: number): number[] => (n < 128 ? [n] : [128 + (n % 128), ...varint(n >> 7)]);
  return Buffer.concat([Buffer.of(number * 8 + 2, ...varint(bytes.length)), bytes]);
}

function object(encoding: Encoding, name: string, version: number, spec: Uint8Array) {
  const metadata = { name, namespace: 'shop', resourceVersion: `${version}` };
  const bytes =
    encoding === 'json'
      ? Buffer.from(JSON.stringify({ metadata, spec: Buffer.from(spec).toString('latin1') }))
      : Buffer.concat([field(1, field(1, name), field(3, 'shop'), field(6, `${version}`)), field(2, spec)]);
  return new RawObject(encoding, bytes, type);
}

/** Each step splices bytes into one of three objects, or deletes it, or is a bookmark. */
const steps = fc.array(
  fc.record({
    name: fc.constantFrom('a', 'b', 'c'),
    does: fc.constantFrom('edit', 'edit', 'edit', 'delete', 'bookmark'),
    at: fc.nat(2000),
    cut: fc.nat(50),
    bytes: fc.oneof(fc.uint8Array({ maxLength: 20 }), fc.uint8Array({ minLength: 300, maxLength: 900 })),
  }),
  { minLength: 1, maxLength: 20 },
);

/** The events of a leader's view, from version 1 on. */
const histories = fc.tuple(fc.constantFrom(...encodings), steps).map(([encoding, all]) => {
  const view = new Map<string, { spec: Buffer; object: RawObject }>();
  const events = all.map(({ name, does, at, cut, bytes }, index) => {
    if (does === 'bookmark') return bookmark(encoding, type, `${index + 1}`);
    const old = view.get(name);
    const before = old?.spec ?? Buffer.alloc(0);
    const spec = Buffer.concat([before.subarray(0, at), bytes, before.subarray(at + cut)]);
    const kind = !old ? 'ADDED' : does === 'delete' ? 'DELETED' : 'MODIFIED';
    const event = new WatchEvent(kind, object(encoding, name, index + 1, spec));
    event.previous = old?.object;
    if (kind === 'DELETED') view.delete(name);
    else view.set(name, { spec, object: event.object });
    return event;
  });
  return { encoding, events, wire: Buffer.concat(events.map(encodeEvent)) };
});

function apply(view: Map<string, RawObject>, events: WatchEvent[]) {
  for (const { type, object } of events) {
    if (type === 'DELETED') view.delete(`shop/${object.meta.name}`);
    else if (type !== 'BOOKMARK') view.set(`shop/${object.meta.name}`, object);
  }
  return view;
}

/** What a follower makes of these bytes, whose view has taken the events `ahead` already. */
async function follow(encoding: Encoding, wire: Buffer, sizes?: number[], ahead: WatchEvent[] = []) {
  const view = apply(new Map(), ahead);
  const held = { encoding, type, aheadTo: ahead.at(-1)?.object.meta.resourceVersion ?? '', get: view.get.bind(view) };
  const seen: WatchEvent[] = [];
  for await (const frames of framesIn(chunked(wire, sizes))) {
    const events = decodeEvents(frames, held);
    apply(view, events);
    seen.push(...events);
  }
  return seen;
}

const onTheWire = (events: WatchEvent[]) => events.map((event) => event.frame.toString('latin1'));

test('a follower gets the very bytes of every event, however the stream is cut into chunks', () =>
  fc.assert(
    fc.property(histories, chunkSizes, async ({ encoding, events, wire }, sizes) => {
      expect(onTheWire(await follow(encoding, wire, sizes))).toEqual(onTheWire(events));
    }),
    runs(100),
  ));

test('a stream that ends at any byte gives only whole events, in order', () =>
  fc.assert(
    fc.property(histories, fc.nat(), async ({ encoding, events, wire }, at) => {
      const seen = await follow(encoding, wire.subarray(0, at % wire.length));
      expect(seen.length).toBeLessThan(events.length);
      expect(onTheWire(seen)).toEqual(onTheWire(events.slice(0, seen.length)));
    }),
    runs(100),
  ));

test('a view that is ahead of the stream passes over what it has, and takes the rest', () =>
  fc.assert(
    fc.property(histories, chunkSizes, fc.nat(), async ({ encoding, events, wire }, sizes, at) => {
      const had = 1 + (at % events.length);
      const expected = events.map((event, index) => (index < had ? bookmark(encoding, type, `${index + 1}`) : event));
      expect(onTheWire(await follow(encoding, wire, sizes, events.slice(0, had)))).toEqual(onTheWire(expected));
    }),
    runs(100),
  ));

test('a difference is refused by a follower that holds other bytes than it copies, or none', () =>
  fc.assert(
    fc.property(fc.uint8Array({ minLength: 400, maxLength: 900 }), fc.nat(399), async (spec, at) => {
      const event = new WatchEvent('MODIFIED', object('protobuf', 'a', 3, spec));
      event.previous = object('protobuf', 'a', 2, spec);
      const other = new WatchEvent('ADDED', object('protobuf', 'a', 2, spec.with(at, spec[at] ^ 1)));
      await expect(follow('protobuf', encodeEvent(event))).rejects.toThrow('does not fit');
      const seen = await follow('protobuf', encodeEvent(event), undefined, [other]).catch(() => [event]);
      expect(onTheWire(seen)).toEqual(onTheWire([event]));
    }),
    runs(100),
  ));

test('a damaged stream gives an error, or events that have a resourceVersion', () =>
  fc.assert(
    fc.property(histories, fc.nat(), fc.integer({ min: 1, max: 255 }), async ({ encoding, wire }, at, bits) => {
      wire[at % wire.length] ^= bits;
      const seen = await follow(encoding, wire).catch((error) => void expect(error.message).toMatch(/\w/));
      for (const { object } of seen ?? []) expect(object.meta.resourceVersion).toMatch(/^\d+$/);
    }),
    runs(100),
  ));

test('a small change of a large object is a small frame, made once for all followers', () => {
  const spec = Buffer.from(
    times(100, (i) => `10.244.${i}.${(i * 37) % 251} node-${i ** 3} ready\n`)
      .join('')
      .repeat(4),
  );
  const event = new WatchEvent('MODIFIED', object('protobuf', 'a', 3, spec.with(5000, 0)));
  event.previous = object('protobuf', 'a', 2, spec);
  expect(encodeEvent(event).length).toBeLessThan(spec.length / 50);
  expect(encodeEvent(event)).toBe(encodeEvent(event));
});

test('a frame past the limit is refused at its length, before its content comes', async () => {
  for (const length of [0, MAX_FRAME_BYTES, 2 ** 32 - 1]) {
    const start = Buffer.alloc(4);
    start.writeUInt32BE(length);
    await expect(all(framesIn(chunked(start)))).rejects.toThrow('impossible size');
  }
});

test('a small frame cannot expand past the limit', async () => {
  const name = Buffer.from('2 shop/a\0');
  const deflated = frame('ADDED', Buffer.of(2), name, deflateRawSync(Buffer.alloc(MAX_FRAME_BYTES + 1)));
  await expect(follow('json', deflated)).rejects.toThrow(/larger than/);
  const first = new WatchEvent('ADDED', object('json', 'a', 1, Buffer.alloc(0)));
  const claim = Buffer.from(createDelta(Uint8Array.of(), Uint8Array.of(1))).subarray(1);
  const huge = frame('MODIFIED', Buffer.of(1), name, Buffer.from('zzzzz'), claim);
  await expect(follow('json', huge, undefined, [first])).rejects.toThrow('does not fit');
});

test('a kind of frame from a later version is passed over', async () => {
  const event = new WatchEvent('ADDED', object('json', 'a', 1, Buffer.of(1)));
  const wire = Buffer.concat([Buffer.of(0, 0, 0, 2, 200, 7), encodeEvent(event)]);
  expect(onTheWire(await follow('json', wire))).toEqual(onTheWire([event]));
});
