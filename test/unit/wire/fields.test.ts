import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import protobuf from 'protobufjs';
import { fields, mayHave } from '../../../src/wire/fields.ts';
import { RawObject } from '../../../src/wire/raw-object.ts';
import { encoded, encodings, jsonObject, podType, runs, smallPod } from './cases.ts';

/** A Pod of some later release, with a field that the hub has never heard of at every depth. */
const FuturePod = protobuf
  .parse(
    `syntax = "proto2";
    message Pod { optional Spec spec = 2; optional string future = 90; }
    message Spec {
      repeated Container containers = 2; optional string nodeName = 10; optional fixed64 stamp = 91;
      repeated Ephemeral ephemeralContainers = 34; optional string future = 90;
    }
    message Ephemeral { optional Container common = 1; optional string future = 90; }
    message Container { optional string name = 1; optional string future = 5; repeated Env env = 7; }
    message Env { optional string name = 1; optional string value = 2; optional string future = 4000; }`,
  )
  .root.lookupType('Pod');

const future = {
  json: {
    encode: (pod: object) => Buffer.from(JSON.stringify(pod)),
    decode: (bytes: Buffer) => JSON.parse(`${bytes}`),
  },
  protobuf: {
    encode: (pod: object) => Buffer.from(FuturePod.encode(pod).finish()),
    decode: (bytes: Buffer) => FuturePod.toObject(FuturePod.decode(bytes), { arrays: true, longs: Number }),
  },
};

const text = fc.string({ minLength: 1, maxLength: 200, size: 'medium' });
const named = (rest: object) =>
  fc.uniqueArray(fc.record({ name: fc.string({ minLength: 1 }), future: text, ...rest }, { noNullPrototype: true }), {
    selector: (it) => it.name,
    maxLength: 4,
  });
const futurePod = fc.record({ future: text, containers: named({ env: named({ value: text }) }) }).map((it) => ({
  future: it.future,
  spec: { ...it, stamp: 5, ephemeralContainers: [] },
}));

/** Drops, changes and moves elements as `choices` say, the same way whichever fields it is shown. */
function edit(pod: any, choices: number[]) {
  let turn = 0;
  const choose = () => choices[turn++ % choices.length] % 3;
  const mix = (list: any[] = [], change: (element: any) => any) =>
    list.flatMap((it) => [() => [], () => [it], () => [change(it)]][choose()]()).toReversed();
  const containers = mix(pod.spec.containers, (container) => ({
    ...container,
    env: mix(container.env, (variable) => ({ ...variable, value: `${variable.value}é`.repeat(3) })),
  }));
  return { ...pod, spec: { ...pod.spec, containers, nodeName: 'moved' } };
}

describe.each(encodings)('in %s', (encoding) => {
  const { encode, decode } = future[encoding];

  test('unknown fields stay with their elements when these are changed, moved or kept among dropped ones', async () => {
    const declared = fields(['spec.containers.name', 'spec.containers.env.name', 'spec.containers.env.value']);
    await fc.assert(
      fc.property(futurePod, fc.array(fc.nat(), { minLength: 1 }), fc.boolean(), (pod, choices, cloned) => {
        const object = new RawObject(encoding, encode(pod), podType);
        const before = declared.read(object);
        const after = edit(before, choices);
        const written = declared.write(object, before, cloned ? structuredClone(after) : after);
        expect(decode(written.bytes)).toEqual(edit(pod, choices));
      }),
      runs(200),
    );
  });

  test('elements that look alike are told apart by their place', () => {
    const containers = ['a', 'b', 'c'].map((name) => ({ name, env: [] }));
    const object = new RawObject(encoding, encode({ spec: { containers } }), podType);
    const declared = fields<any>(['spec.containers.env']);
    const after = declared.read(object);
    after.spec.containers[1].env = [{ name: 'NEW' }];
    expect(decode(declared.write(object, declared.read(object), after).bytes).spec.containers).toEqual(
      containers.with(1, { name: 'b', env: [{ name: 'NEW' }] as any }),
    );
  });

  test('new elements inherit nothing from one that was dropped', () => {
    const env = [{ name: 'OLD', future: 'x' }];
    const object = new RawObject(encoding, encode({ spec: { containers: [{ env }] } }), podType);
    const declared = fields<any>(['spec.containers.env.name']);
    const after = { spec: { containers: [{ env: [{ name: 'NEW' }, { name: 'NEWER' }] }] } };
    expect(decode(declared.write(object, declared.read(object), after).bytes)).toMatchObject(after);
    expect(`${declared.write(object, declared.read(object), after).bytes}`).not.toContain('x');
  });

  test('zero values that mean something, negative numbers and odd keys come back', () => {
    const pod = {
      metadata: { annotations: JSON.parse('{"__proto__":"a","constructor":"","ü":"😀"}') },
      spec: { enableServiceLinks: false, tolerations: [0, -1, 2 ** 40].map((n) => ({ tolerationSeconds: n })) },
    };
    expect(JSON.stringify(fields(['']).read(encoded(encoding, pod)))).toMatch('"__proto__":"a"');
    expect(fields(['']).read(encoded(encoding, pod))).toEqual(pod);
  });

  test('mayHave tells an object that has a field from one that lacks it', () => {
    const check = mayHave(['spec.containers.envFrom', 'spec.ephemeralContainers.envFrom']);
    const found = encoded(encoding, { spec: { ephemeralContainers: [{ name: 'a' }, { envFrom: [{}] }] } });
    expect([found, smallPod(encoding, 'a')].map(check)).toEqual([true, false]);
  });

  test('one label, and the namespace, are read without the rest', () => {
    const object = () => encoded(encoding, { metadata: { namespace: 'shop', labels: { a: '', ab: 'x' } } });
    expect(['a', 'ab', 'constructor'].map((key) => object().label(key))).toEqual(['', 'x', undefined]);
    expect([object().namespace, smallPod(encoding, 'a').namespace]).toEqual(['shop', '']);
  });

  test('no difference gives the same object', () => {
    const [object, declared] = [smallPod(encoding, 'a'), fields(['spec'])];
    expect(declared.write(object, declared.read(object), declared.read(object))).toBe(object);
  });
});

test('an ephemeral container, whose fields are inline in protobuf, keeps unknown fields at both levels', () => {
  const pod = (env: object[]) => ({ spec: { ephemeralContainers: [{ future: 'a', common: { future: 'b', env } }] } });
  const object = new RawObject('protobuf', future.protobuf.encode(pod([{ name: 'A' }])), podType);
  const declared = fields(['spec.ephemeralContainers.env']);
  const before = declared.read(object);
  expect(before).toEqual({ spec: { ephemeralContainers: [{ env: [{ name: 'A' }] }] } });
  const written = declared.write(object, before, { spec: { ephemeralContainers: [{ env: [{ name: 'B' }] }] } });
  expect(written.bytes).toEqual(future.protobuf.encode(pod([{ name: 'B' }])));
});

test('protobuf refuses a field that is not in the table, and a value of the wrong type', () => {
  const object = smallPod('protobuf', 'a');
  expect(() => fields(['spec.affinity']).read(object)).toThrow('affinity is not in the table');
  expect(() => object.patched({}, { spec: { affinity: {} } })).toThrow('affinity is not in the table');
  expect(() => object.patched({}, { spec: { nodeName: 5 } })).toThrow('a string is needed');
});

test('any JSON object can be patched into any other', async () => {
  const whole = fields(['']);
  await fc.assert(
    fc.property(jsonObject, jsonObject, fc.nat(2), (from, to, indent) => {
      const object = new RawObject('json', Buffer.from(JSON.stringify(from, null, indent)));
      expect(whole.read(whole.write(object, whole.read(object), to))).toEqual(to);
    }),
    runs(300),
  );
});

test('JSON keeps the text of what did not change, so integers beyond a double survive', () => {
  const whole = fields<any>(['']);
  const object = new RawObject(
    'json',
    Buffer.from('{"a":[{"n":9223372036854775807,"x":1},{"x":2}],"b":1.0,"c":"\\u003c"}'),
  );
  const after = whole.read(object);
  after.a.reverse()[1].x = 3;
  expect(`${whole.write(object, whole.read(object), after).bytes}`).toBe(
    '{"a":[{"x":2},{"n":9223372036854775807,"x":3}],"b":1.0,"c":"\\u003c"}',
  );
});
