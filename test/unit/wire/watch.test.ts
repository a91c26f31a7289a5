import { PassThrough } from 'node:stream';
import { createGzip } from 'node:zlib';
import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { failure } from '../../../src/kube/status.ts';
import { contentTypeOf } from '../../../src/wire/encoding.ts';
import { frameWatch } from '../../../src/wire/framing.ts';
import {
  bookmark,
  endsInitialEvents,
  errorEvent,
  readStatus,
  UnreadableEvent,
  WatchBody,
  WatchEvent,
} from '../../../src/wire/watch.ts';
import { splitWatch } from '../../../src/wire/watch-splitter.ts';
import {
  all,
  bytesOf,
  chunked,
  chunkSizes,
  encodings,
  jsonObject,
  podType,
  runs,
  shuffled,
  smallPod,
} from './cases.ts';

test('JSON events are found in any chunks, key order and indentation', () => {
  const event = shuffled({ type: fc.constantFrom('ADDED', 'DELETED'), object: jsonObject, later: fc.constant([{}]) });
  return fc.assert(
    fc.property(fc.array(event, { maxLength: 4 }), fc.nat(2), chunkSizes, async (events, indent, sizes) => {
      const bytes = Buffer.from(events.map((it) => `${JSON.stringify(it, null, indent)}\n`).join(''));
      const found = await all(splitWatch('json', chunked(bytes, sizes)));
      expect(found.map(({ type, object }) => ({ type, object: JSON.parse(`${object.bytes}`) }))).toEqual(
        events.map(({ type, object }) => ({ type, object })),
      );
    }),
    runs(100),
  );
});

describe.each(encodings)('a watch in %s', (encoding) => {
  const expired = failure(410, 'Expired', 'too old resource version');
  const events = [
    new WatchEvent('ADDED', smallPod(encoding, 'a', 'x'.repeat(300))),
    bookmark(encoding, podType, '8'),
    bookmark(encoding, podType, '9', true),
    errorEvent(encoding, expired),
  ];
  const bytes = Buffer.concat(events.map((event) => event.frame));

  test('keeps its bytes in any chunks', () =>
    fc.assert(
      fc.property(chunkSizes, async (sizes) => {
        const body = new WatchBody(encoding, splitWatch(encoding, chunked(bytes, sizes)));
        expect((await bytesOf(body)).equals(bytes)).toBe(true);
      }),
      runs(100),
    ));

  test('tells its bookmarks and errors', async () => {
    const found = await all(splitWatch(encoding, bytes));
    expect(found.map(endsInitialEvents)).toEqual([false, false, true, false]);
    expect(found.slice(0, 3).map(({ object }) => [object.type, object.meta.resourceVersion])).toEqual(
      ['3', '8', '9'].map((version) => [podType, version]),
    );
    expect(readStatus(found[3].object)).toEqual(expired);
  });

  test('that ends inside an event is an error to its readers, and passes as it is', async () => {
    for (let length = 1; length < events[1].frame.length - 1; length++) {
      const part = events[1].frame.subarray(0, length);
      const [event, ...more] = await all(splitWatch(encoding, part));
      expect([event.type, readStatus(event.object).code, event.frame, more]).toEqual(['ERROR', 502, part, []]);
    }
  });

  test('gives the events before a fault, and then the bytes as they are', () =>
    fc.assert(
      fc.property(chunkSizes, async (sizes) => {
        const rest = Buffer.concat([Buffer.from(encoding === 'json' ? '{"rows":[]}' : '\0\0\0\x01x'), bytes]);
        const found = await all(splitWatch(encoding, chunked(Buffer.concat([bytes, rest]), sizes)));
        expect(found.findIndex((event) => event instanceof UnreadableEvent)).toBe(events.length);
        const passed = Buffer.concat(found.slice(events.length).map((event) => event.frame));
        // The line end of the last event can come in a later chunk than the event.
        expect(passed.toString('latin1').replace(/^\n/, '')).toBe(rest.toString('latin1'));
      }),
      runs(100),
    ));

  test('in gzip gives each event as it is flushed, and then the failure of its link', async () => {
    const [link, gzip] = [new PassThrough(), createGzip()];
    gzip.pipe(link);
    const headers = { 'content-type': contentTypeOf(encoding, 'watch'), 'content-encoding': 'gzip' };
    const framed = frameWatch({ status: 200, headers, body: link })!;
    expect(framed.headers).toEqual({ 'content-type': headers['content-type'] });
    const batches = framed.body.events[Symbol.asyncIterator]();
    for (const event of events) {
      gzip.write(event.frame);
      gzip.flush();
      expect((await batches.next()).value[0].type).toBe(event.type);
    }
    const reset = new Error('reset');
    link.destroy(reset);
    await expect(batches.next()).rejects.toBe(reset);
  });
});
