import { constants, deflateRawSync, gzipSync } from 'node:zlib';
import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { parseRequestInfo, pathOf } from '../../../src/kube/request.ts';
import { StatusError } from '../../../src/kube/status.ts';
import { contentTypeOf } from '../../../src/wire/encoding.ts';
import { fields } from '../../../src/wire/fields.ts';
import { bufferResponse, frameList, frameWatch } from '../../../src/wire/framing.ts';
import { MAX_DEPTH } from '../../../src/wire/json/scanner.ts';
import { ListBody } from '../../../src/wire/list.ts';
import { type RawObject, readObject } from '../../../src/wire/raw-object.ts';
import { readStatus, UnreadableEvent, WatchEvent } from '../../../src/wire/watch.ts';
import { splitWatch } from '../../../src/wire/watch-splitter.ts';
import { all, badGateway, bytesOf, chunked, chunkSizes, damaged, encodings, podList, runs, smallPod } from './cases.ts';

/** The result, or "refused" where it throws a StatusError with this code. Any other error fails the test. */
async function outcome<T>(code: number, attempt: () => T | Promise<T>) {
  try {
    return await attempt();
  } catch (error) {
    if (error instanceof StatusError && error.status.code === code) return 'refused';
    throw error;
  }
}

/** What the cache does with whatever the splitter lets through, where it must not fail. */
function use(object: RawObject) {
  return [object.meta, object.labels, object.type, object.standalone(), object.listItem(), object.metadataOnly().meta];
}

test('the JSON scanner accepts exactly the objects that JSON.parse does', () => {
  const sample = '{"a":[0,-1.5e+3,10E2,true,false,null,{},[]], "b":{"c":"\\u00e9\\n\\"é"},"d":0.25}';
  return fc.assert(
    fc.property(damaged(Buffer.from(sample)), async (bytes) => {
      const valid = await (async () => JSON.parse(`${bytes}`) && `${bytes}`.trim()[0] === '{')().catch(() => false);
      expect((await outcome(502, () => readObject('json', bytes))) !== 'refused').toBe(Boolean(valid));
    }),
    runs(3000),
  );
});

describe.each(encodings)('damaged %s is refused or usable, the same in any chunks', (encoding) => {
  async function sameInAnyChunks(sample: Buffer, split: (body: AsyncIterable<Buffer>) => Promise<RawObject[]>) {
    await fc.assert(
      fc.property(damaged(sample), chunkSizes, async (bytes, sizes) => {
        const whole = await outcome(502, () => split(chunked(bytes)));
        const pieces = await outcome(502, () => split(chunked(bytes, sizes)));
        const hex = (result: typeof whole) =>
          result === 'refused' ? result : result.map((it) => it.bytes.toString('hex'));
        expect(hex(pieces)).toEqual(hex(whole));
        for (const object of whole === 'refused' ? [] : whole) {
          use(object);
          fields(['']).read(object);
        }
      }),
      runs(600),
    );
  }

  test('as a list', async () =>
    sameInAnyChunks(await podList(encoding, ['a', 'b']), async (body) => {
      const items: RawObject[] = [];
      await ListBody.split(encoding, body).read((batch) => items.push(...batch));
      return items;
    }));

  test('as a watch', () => {
    const { frame } = new WatchEvent('ADDED', smallPod(encoding, 'a'));
    return sameInAnyChunks(Buffer.concat([frame, frame]), async (body) =>
      (await all(splitWatch(encoding, body))).flatMap((event) =>
        event instanceof UnreadableEvent ? [] : event.object,
      ),
    );
  });

  test('as an object', () =>
    sameInAnyChunks(smallPod(encoding, 'a').standalone(), async (body) => [readObject(encoding, await bytesOf(body))]));
});

describe('gzip', () => {
  const response = (encoding: any, body: any) => ({
    status: 200,
    headers: { 'content-type': contentTypeOf(encoding), 'content-encoding': 'gzip' },
    body,
  });

  async function* endless(start: string, filler: string) {
    const flushed = (bytes: Buffer) => deflateRawSync(bytes, { finishFlush: constants.Z_FULL_FLUSH });
    yield gzipSync('').subarray(0, 10);
    yield flushed(Buffer.from(start, 'latin1'));
    for (const block = flushed(Buffer.alloc(1 << 20, filler, 'latin1')); ;) yield block;
  }

  test.each([
    ['a string', 'json', '{"kind":"PodList","items":[{"a":"', 'x'],
    ['space', 'json', '{"kind":"PodList","items":[', ' '],
    ['brackets', 'json', '{"a":', '['],
    ['zeros', 'protobuf', 'k8s\0', '\0'],
    ['empty fields', 'protobuf', 'k8s\0', '\x1a\0'],
    ['a field of a gigabyte', 'protobuf', 'k8s\0\x1a\x80\x80\x80\x80\x04', 'x'],
  ])('that inflates to %s without end is refused', async (_, encoding, start, filler) => {
    const source = endless(start, filler);
    await expect(frameList(response(encoding, source))!.body.read(() => {})).rejects.toMatchObject(badGateway);
    for await (const [event] of frameWatch(response(encoding, endless(start, filler)))!.body.events) {
      expect(readStatus(event.object).code).toBe(502);
      break;
    }
    await expect(bufferResponse(response(encoding, endless(start, filler)), 1 << 20)).rejects.toMatchObject(badGateway);
  });

  test('that is cut short or damaged is refused, even where the list in it is whole', async () => {
    const packed = gzipSync(await podList('json'));
    const wrongSum = Buffer.from(packed).fill(0, packed.length - 8, packed.length - 4);
    for (const body of [packed.subarray(0, -1), packed.subarray(0, 30), wrongSum, Buffer.from('{}')]) {
      await expect(frameList(response('json', body))!.body.read(() => {})).rejects.toMatchObject(badGateway);
    }
  });
});

test('nesting is usable as deep as Go allows, and refused beyond', () => {
  const nested = (depth: number) =>
    Buffer.from(`{"spec":${'['.repeat(depth - 1)}${']'.repeat(depth - 1)},"metadata":{}}`);
  const object = readObject('json', nested(MAX_DEPTH));
  use(object);
  expect(object.withResourceVersion('5').meta.resourceVersion).toBe('5');
  expect(() => readObject('json', nested(MAX_DEPTH + 1))).toThrow('nested more than 10000 deep');
});

test('a request URL is refused with a 400, or names a target that its own path names too', () => {
  const segment = fc.constantFrom(
    ...'api apis v1 apps namespaces watch pods status finalize proxy a %61 . .. %2e %2F % %zz %00 %ff é ;'.split(' '),
    '',
  );
  const query = fc.string({ unit: fc.constantFrom('watch', 'limit', 'labelSelector', ...'=&;%+1-?#'), maxLength: 6 });
  const url = fc
    .tuple(fc.constantFrom('/api/v1/', '/apis/apps/v1/', '/', ''), fc.array(segment, { maxLength: 6 }), query)
    .map(([root, segments, search]) => `${root}${segments.join('/')}${search && '?'}${search}`);
  return fc.assert(
    fc.property(fc.constantFrom('GET', 'PUT', 'DELETE', 'HEAD'), url, async (method, text) => {
      const question = await outcome(400, () => parseRequestInfo(method, text));
      if (question === 'refused' || !question.target) return;
      const { subresource, ...named } = question.target;
      expect(Object.values(named).filter((part) => /^\.\.?$|\//.test(part))).toEqual([]);
      if (subresource || named.resource === 'watch') return;
      expect(parseRequestInfo(method, pathOf(question.target)).target).toEqual(question.target);
    }),
    runs(2000),
  );
});
