import { Readable } from 'node:stream';
import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { parser } from 'stream-json';
import { pick } from 'stream-json/filters/pick.js';
import { streamArray } from 'stream-json/streamers/stream-array.js';
import { fields } from '../../../src/wire/fields.ts';
import { ListBody } from '../../../src/wire/list.ts';
import type { RawObject } from '../../../src/wire/raw-object.ts';
import {
  badGateway,
  bytesOf,
  chunked,
  chunkSizes,
  encodings,
  jsonObject,
  jsonValue,
  podList,
  podListHead,
  runs,
  shuffled,
  smallPod,
} from './cases.ts';

const jsonList = fc
  .tuple(
    shuffled({
      kind: fc.constant('PodList'),
      apiVersion: fc.constant('v1'),
      metadata: fc.constant({ resourceVersion: '7' }),
      items: fc.array(jsonObject, { maxLength: 5 }),
    }),
    fc.constantFrom(0, 2),
  )
  .map(([list, indent]) => Buffer.from(`${JSON.stringify(list, null, indent)}\n`));

async function itemsByStreamJson(bytes: Buffer) {
  const items = Readable.from([bytes])
    .pipe(parser.asStream())
    .pipe(pick.asStream({ filter: 'items' }));
  return (await items.pipe(streamArray.asStream()).toArray()).map(({ value }) => value);
}

function recorded(body: ListBody) {
  const seen = { items: [] as RawObject[], calls: [] as string[] };
  const observed = body.observe({
    items: (batch) => seen.items.push(...batch),
    end: () => seen.calls.push('end'),
    abandoned: () => seen.calls.push('abandoned'),
  });
  return { seen, observed };
}

describe('a JSON list, in any chunks, key order and indentation', () => {
  test('has the items and metadata that stream-json finds', () =>
    fc.assert(
      fc.property(jsonList, chunkSizes, async (bytes, sizes) => {
        const items: RawObject[] = [];
        const head = await ListBody.split('json', chunked(bytes, sizes)).read((batch) => items.push(...batch));
        const expected = await itemsByStreamJson(bytes);
        expect(head).toEqual(podListHead);
        expect(items.map((item) => JSON.parse(item.bytes.toString()))).toEqual(expected);
        expect(items.map(({ meta, labels }) => ({ ...meta, labels }))).toEqual(
          expected.map(({ metadata: { managedFields, ...rest } }) => ({ namespace: '', ...rest })),
        );
      }),
      runs(100),
    ));

  test('is rewritten as it is with stream-json', () =>
    fc.assert(
      fc.property(jsonList, chunkSizes, jsonValue, async (bytes, sizes, spec) => {
        const change = (item: any) => [undefined, item, { ...item, spec }][item.metadata.resourceVersion % 3];
        const declared = fields(['metadata.resourceVersion', 'spec']);
        const body = ListBody.split('json', chunked(bytes, sizes)).rewrite((item) => {
          const before = declared.read(item);
          const after = change(before);
          return after && declared.write(item, before, after);
        });
        const items = (await itemsByStreamJson(bytes)).flatMap((item) => change(item) ?? []);
        expect(JSON.parse(`${await bytesOf(body)}`)).toEqual({ ...JSON.parse(`${bytes}`), items });
      }),
      runs(100),
    ));

  test('keeps its bytes where a rewrite changes nothing', () =>
    fc.assert(
      fc.property(jsonList, chunkSizes, async (bytes, sizes) => {
        const body = ListBody.split('json', chunked(bytes, sizes)).rewrite((item) => item);
        expect(`${await bytesOf(body)}`).toBe(`${bytes}`);
      }),
      runs(100),
    ));
});

test.each([
  ['nothing', ''],
  ['a Status', '{"kind":"Status","apiVersion":"v1","status":"Failure"}'],
  ['an array', '[]'],
  ['a list with no kind', '{"items":[]}'],
  ['a number among the items', '{"kind":"PodList","apiVersion":"v1","items":[{},1,{}]}'],
  ['a null among the items', '{"kind":"PodList","apiVersion":"v1","items":[{},null]}'],
  ['an array among the items', '{"kind":"PodList","apiVersion":"v1","items":[[]]}'],
  ['a fault deep inside an item', '{"kind":"PodList","apiVersion":"v1","items":[{"a":{"b":[1,]}}]}'],
  ['brackets that do not pair', '{"kind":"PodList","apiVersion":"v1","items":[{"a":[}]]}'],
  ['a second array of items', '{"kind":"PodList","apiVersion":"v1","items":[],"items":[{}]}'],
  [
    'a resourceVersion that is no string',
    '{"kind":"PodList","apiVersion":"v1","metadata":{"resourceVersion":1},"items":[]}',
  ],
  ['an error after the list', '{"kind":"PodList","apiVersion":"v1","items":[]}{"kind":"Status"}'],
])('%s is no list to its readers and observers, and passes as it is', async (_, text) => {
  for (const size of [1, 7, 1000]) {
    const split = () => ListBody.split('json', chunked(Buffer.from(text), [size]));
    const { seen, observed } = recorded(split());
    expect(`${await bytesOf(observed)}`).toBe(text);
    expect(seen.calls).toEqual(['abandoned']);
    await expect(split().read(() => {})).rejects.toMatchObject(badGateway);

    const rewritten = bytesOf(split().rewrite(() => undefined));
    if (text.includes('"items":[{') && !text.includes('"items":[],')) {
      await expect(rewritten).rejects.toMatchObject(badGateway);
    } else expect(`${await rewritten}`).toBe(text);
  }
});

describe.each(encodings)('a list in %s', (encoding) => {
  test('that is cut short anywhere never ends for its observers', async () => {
    const bytes = await podList(encoding);
    // Only a newline, or the envelope's two empty fields, follow the list.
    for (let length = 0; length < bytes.length - (encoding === 'json' ? 1 : 4); length++) {
      const { seen, observed } = recorded(ListBody.split(encoding, chunked(bytes.subarray(0, length), [7])));
      expect(await bytesOf(observed)).toEqual(bytes.subarray(0, length));
      expect(seen.calls).toEqual(['abandoned']);
    }
  });

  test('that is cut short among its items is never rewritten into a whole one', async () => {
    const body = ListBody.split(encoding, (await podList(encoding)).subarray(0, -20));
    await expect(bytesOf(body.rewrite((item) => item))).rejects.toMatchObject(badGateway);
  });

  test('whose transfer breaks is broken, readable or not', async () => {
    const reset = new Error('reset');
    for (const start of [(await podList(encoding)).subarray(0, 90), Buffer.from('no list')]) {
      const source = (async function* () {
        yield start;
        throw reset;
      })();
      const { seen, observed } = recorded(ListBody.split(encoding, source));
      await expect(bytesOf(observed)).rejects.toBe(reset);
      expect(seen.calls).toEqual(['abandoned']);
    }
  });

  test('without some of its items is the list of the others, in any chunks', () =>
    fc.assert(
      fc.property(fc.subarray(['a', 'b', 'c']), chunkSizes, async (names, sizes) => {
        const body = ListBody.split(encoding, chunked(await podList(encoding), sizes));
        const rewritten = body.rewrite((item) => (names.includes(item.meta.name) ? item : undefined));
        expect((await bytesOf(rewritten)).equals(await podList(encoding, names))).toBe(true);
      }),
      runs(100),
    ));

  test('shows each observer the items as the steps before it left them', async () => {
    const below = recorded(ListBody.split(encoding, await podList(encoding)));
    const above = recorded(below.observed.rewrite((item) => (item.meta.name === 'b' ? item : undefined)));
    await bytesOf(above.observed);
    expect([below, above].map(({ seen }) => seen.items.map((item) => item.meta.name))).toEqual([
      ['a', 'b', 'c'],
      ['b'],
    ]);
    expect([below.seen.calls, above.seen.calls]).toEqual([['end'], ['end']]);
  });

  test('that is only observed streams, and lets go of its source when the reader leaves', async () => {
    const source = chunked(await podList(encoding), [40]);
    const { seen, observed } = recorded(ListBody.split(encoding, source));
    for await (const chunk of observed) {
      expect(chunk.length).toBe(40);
      break;
    }
    expect(seen.calls).toEqual(['abandoned']);
    expect((await source.next()).done).toBe(true);
  });

  test('carries a large item through many small chunks', async () => {
    const bytes = await bytesOf(ListBody.of(encoding, podListHead, [smallPod(encoding, 'a', 'x'.repeat(3 << 20))]));
    const body = ListBody.split(encoding, chunked(bytes, [128])).rewrite((item) => item);
    expect((await bytesOf(body)).equals(bytes)).toBe(true);
  });
});
