import * as fc from 'fast-check';
import { readBody } from '../../../src/kube/body.ts';
import type { Encoding } from '../../../src/wire/encoding.ts';
import { ListBody } from '../../../src/wire/list.ts';
import { RawObject } from '../../../src/wire/raw-object.ts';

/** FUZZ_SCALE multiplies the number of cases, and SEED picks others. */
export function runs(count: number) {
  return { numRuns: Math.ceil(count * Number(process.env.FUZZ_SCALE ?? 1)), seed: Number(process.env.SEED ?? 1) };
}

export const encodings: Encoding[] = ['json', 'protobuf'];
export const podType = { apiVersion: 'v1', kind: 'Pod' };
export const podListHead = { type: { apiVersion: 'v1', kind: 'PodList' }, resourceVersion: '7', continue: '' };
export const badGateway = { name: 'StatusError', status: { code: 502 } };

export const chunkSizes = fc.array(fc.oneof(fc.integer({ min: 1, max: 9 }), fc.integer({ min: 1, max: 900 })), {
  minLength: 1,
  maxLength: 8,
});

/** In chunks of these sizes, over and over. */
export async function* chunked(bytes: Buffer, sizes = [bytes.length]) {
  for (let at = 0, turn = 0; at < bytes.length; turn++) {
    const chunk = bytes.subarray(at, at + sizes[turn % sizes.length]);
    at += chunk.length;
    yield chunk;
  }
}

export const bytesOf = (body: AsyncIterable<Buffer>) => readBody(body, Infinity);

export async function all<T>(batches: AsyncIterable<T[]>) {
  const found: T[] = [];
  for await (const batch of batches) found.push(...batch);
  return found;
}

/** Text that looks like structure. */
export const trickyText = fc.string({
  unit: fc.constantFrom(...'"\\{}[],: \n\tab\u00e9\u2028', '😀', '"items":[', '"name":"x"', '\\"'),
  maxLength: 6,
});

const { value } = fc.letrec((tie) => ({
  value: fc.oneof(
    { maxDepth: 3 },
    fc.oneof(trickyText, fc.boolean(), fc.constant(null), fc.integer(), fc.constantFrom(0.5, -1.25e-7, 1e21)),
    fc.array(tie('value'), { maxLength: 3 }),
    fc.dictionary(fc.oneof(trickyText, fc.constantFrom('items', 'metadata', 'name')), tie('value'), {
      maxKeys: 3,
      noNullPrototype: true,
    }),
  ),
}));
export const jsonValue = value;

/** With its keys in any order. */
export function shuffled(members: Record<string, fc.Arbitrary<unknown>>) {
  const keys = Object.keys(members);
  return fc
    .tuple(fc.record(members), fc.shuffledSubarray(keys, { minLength: keys.length }))
    .map(([object, order]) => Object.fromEntries(order.map((key) => [key, object[key]])) as any);
}

export const jsonObject = shuffled({
  spec: jsonValue,
  status: jsonValue,
  metadata: shuffled({
    name: trickyText,
    namespace: fc.option(trickyText, { nil: undefined }),
    uid: trickyText,
    resourceVersion: fc.nat().map(String),
    labels: fc.dictionary(trickyText, trickyText, { maxKeys: 2, noNullPrototype: true }),
    managedFields: jsonValue,
  }),
});

export function encoded(encoding: Encoding, plain: any, type = podType) {
  return new RawObject(encoding, Buffer.from(encoding === 'json' ? '{}' : ''), type).patched({}, plain);
}

export function smallPod(encoding: Encoding, name: string, value = 'on') {
  const spec = { containers: [{ name: 'app', env: [{ name: 'MODE', value }] }], hostNetwork: true };
  return encoded(encoding, { metadata: { name, resourceVersion: '3', labels: { app: name } }, spec });
}

export function podList(encoding: Encoding, names = ['a', 'b', 'c']) {
  const pods = names.map((name) => smallPod(encoding, name));
  return bytesOf(ListBody.of(encoding, podListHead, pods));
}

/** Some bytes overwritten, put in or taken out. */
export function damaged(bytes: Buffer) {
  const byte = fc.oneof(fc.nat(255), fc.constantFrom(...Buffer.from('{}[]",:\\0-e. \0\x01\x12')));
  const edit = fc.tuple(fc.noBias(fc.nat(bytes.length)), fc.nat(2), fc.array(byte, { maxLength: 2 }));
  return fc.array(edit, { minLength: 1, maxLength: 3 }).map((edits) => {
    const result = [...bytes];
    for (const [at, removed, added] of edits) result.splice(at, removed, ...added);
    return Buffer.from(result);
  });
}
