import { beforeAll, describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { contentTypeOf, type Encoding } from '../../src/wire/encoding.ts';
import { fields } from '../../src/wire/fields.ts';
import { frameList } from '../../src/wire/framing.ts';
import { ListBody } from '../../src/wire/list.ts';
import { matcher } from '../../src/wire/matching.ts';
import { messageOf } from '../../src/wire/protobuf/kinds/index.ts';
import { type RawObject, readObject } from '../../src/wire/raw-object.ts';
import { WatchEvent } from '../../src/wire/watch.ts';
import { splitWatch } from '../../src/wire/watch-splitter.ts';
import {
  collectionOf,
  configMap,
  eventually,
  pathOf,
  pod,
  secret,
  service,
  sharedCluster,
  times,
  unique,
} from '../support/index.ts';
import { all, bytesOf, encodings, runs } from '../unit/wire/cases.ts';
import { everyField } from './wire-objects.ts';

const cluster = sharedCluster();
const { admin } = cluster;
let namespace: string;
let pods: string;

beforeAll(async () => {
  namespace = await cluster.namespace('wire');
  pods = `/api/v1/namespaces/${namespace}/pods`;
  const labelled = [{}, { a: '1' }, { a: '2', b: '' }, { a: 'in', 'x.y/z': '1' }];
  await admin.createAll(
    labelled.map((labels, i) =>
      pod({ namespace, name: `p${i}`, labels }, i % 2 ? { nodeName: 'a', hostNetwork: true } : {}),
    ),
  );
  await admin.patch(`${pods}/p1/status`, { status: { phase: 'Running', podIP: '10.0.0.1' } });
});

async function fetched(path: string, encoding: Encoding, as?: string) {
  const accept = `${contentTypeOf(encoding)}${as ? `;as=${as};g=meta.k8s.io;v=v1` : ''}`;
  const response = await admin.request(path, { accept });
  expect(response.status).toBe(200);
  return response.body;
}

async function split(encoding: Encoding, bytes: Buffer) {
  const items: RawObject[] = [];
  return { items, head: await ListBody.split(encoding, bytes).read((batch) => items.push(...batch)) };
}

const expectBytes = (actual: Buffer, expected: Buffer) =>
  expect(actual.toString('latin1')).toBe(expected.toString('latin1'));

async function expectServersBytes(encoding: Encoding, collection: string) {
  for (const query of ['', '?limit=1', '?labelSelector=none']) {
    const bytes = await fetched(collection + query, encoding);
    const { head, items } = await split(encoding, bytes);
    const gets = await Promise.all(items.map((item) => fetched(`${collection}/${item.meta.name}`, encoding)));
    for (const [i, item] of items.entries()) expectBytes(item.standalone(), gets[i]);
    const objects = gets.map((body) => readObject(encoding, body));
    expectBytes(await bytesOf(ListBody.of(encoding, head, objects)), bytes);
    expectBytes(await bytesOf(ListBody.of(encoding, head, items)), bytes);
  }
}

describe.each(encodings)('in %s', (encoding) => {
  test("a list made of gets, and a get taken from a list, have the server's bytes", () =>
    expectServersBytes(encoding, pods));

  test("metadata-only answers have the server's bytes", async () => {
    for (const path of [pods, `${pods}?labelSelector=none`]) {
      const { items } = await split(encoding, await fetched(path, encoding));
      const bytes = await fetched(path, encoding, 'PartialObjectMetadataList');
      const partial = items.map((item) => item.metadataOnly());
      expectBytes(await bytesOf(ListBody.of(encoding, (await split(encoding, bytes)).head, partial)), bytes);
    }
    const whole = readObject(encoding, await fetched(`${pods}/p0`, encoding));
    expectBytes(whole.metadataOnly().standalone(), await fetched(`${pods}/p0`, encoding, 'PartialObjectMetadata'));
  });

  test("events made of a list's items have the server's bytes", async () => {
    const { items } = await split(encoding, await fetched(pods, encoding));
    const bytes = await fetched(`${pods}?watch=true&timeoutSeconds=1`, encoding);
    const events = await all(splitWatch(encoding, bytes));
    expect(events.map(({ object }) => object.meta)).toEqual(items.map((item) => item.meta));
    expectBytes(Buffer.concat(items.map((item) => new WatchEvent('ADDED', item).frame)), bytes);
  });

  test('the server accepts a spliced pod, and finds nothing else changed', async () => {
    const declared = fields<any>(['metadata', 'spec.containers.name', 'spec.containers.env']);
    const object = readObject(encoding, await fetched(`${pods}/p0`, encoding));
    const create = (body: any, type: Encoding) =>
      admin.json(`${pods}?dryRun=All`, { method: 'POST', body, headers: { 'content-type': contentTypeOf(type) } });
    const stored = await admin.get(`${pods}/p0`);
    const variable = fc.record({
      name: fc.stringMatching(/^[A-Z]{1,9}$/),
      value: fc.string({ unit: 'grapheme', size: 'large' }),
    });
    await fc.assert(
      fc.property(fc.array(variable), fc.nat(2), async (added, dropped) => {
        const change = ({ spec: { containers, ...spec } }: any) => ({
          metadata: { name: 'spliced' },
          spec: {
            ...spec,
            containers: [{ ...containers[0], env: [...added, ...containers[0].env.slice(dropped).reverse()] }],
          },
        });
        const before = declared.read(object);
        const spliced = await create(declared.write(object, before, change(before)).standalone(), encoding);
        expect(spliced.spec).toEqual((await create(change(stored), 'json')).spec);
      }),
      runs(10),
    );
  });

  test('a gzipped list is inflated', async () => {
    const own = await cluster.namespace('wire');
    await admin.createAll(times(2, (i) => configMap({ namespace: own, name: `c${i}` }, { a: 'x'.repeat(200_000) })));
    const headers = { accept: contentTypeOf(encoding), 'accept-encoding': 'gzip' };
    const response = await admin.request(`/api/v1/namespaces/${own}/configmaps`, { headers });
    expect(response.headers['content-encoding']).toBe('gzip');
    const { items } = await split(encoding, await bytesOf(frameList(response)!.body));
    expect(items.map((item) => item.meta.name)).toEqual(['c0', 'c1']);
  });

  test('field selectors select what the server selects', async () => {
    const own = await cluster.namespace('wire');
    await admin.createAll([
      service({ namespace: own, name: 'a' }),
      service({ namespace: own, name: 'b' }, { clusterIP: 'None' }),
      secret({ namespace: own, name: 'a' }),
    ]);
    const selectors = {
      pods: [
        'spec.nodeName=a',
        'spec.nodeName=',
        'spec.hostNetwork=false',
        'spec.hostNetwork==true',
        'status.podIP=10.0.0.1',
        'status.phase!=Running,,metadata.name!=p0',
        'spec.serviceAccountName=default,spec.restartPolicy=Always',
        'spec.schedulerName=default-scheduler,status.nominatedNodeName=',
        'metadata.name!=a\\,b',
        'metadata.name=a\\b',
        'metadata.name===',
        'metadata.name',
        ' metadata.name=p0',
      ],
      services: ['spec.clusterIP!=None', 'spec.type=ClusterIP', `metadata.namespace=${own}`, 'spec.nodeName=a'],
      secrets: ['type=Opaque', 'type!=Opaque'],
    };
    for (const [resource, texts] of Object.entries(selectors)) {
      const path = resource === 'pods' ? pods : `/api/v1/namespaces/${own}/${resource}`;
      const { items } = await split(encoding, await fetched(path, encoding));
      for (const fieldSelector of texts) await expectSameSelection(path, items, { labelSelector: '', fieldSelector });
    }
  });
});

async function expectSameSelection(
  path: string,
  items: RawObject[],
  selectors: { labelSelector: string; fieldSelector: string },
) {
  const response = await admin.request(`${path}?${new URLSearchParams(selectors)}`);
  const matches = matcher({ group: '', version: 'v1', resource: path.split('/').at(-1)! }, selectors);
  const expected = response.status === 400 ? undefined : response.json().items.map((it: any) => it.metadata.name);
  expect([selectors, matches && items.filter(matches).map((item) => item.meta.name)]).toEqual([selectors, expected]);
}

test('label selectors are refused, and select, as the server does it', async () => {
  const { items } = await split('protobuf', await fetched(pods, 'protobuf'));
  const loose = (units: string[], maxLength: number) => fc.string({ unit: fc.constantFrom(...units), maxLength });
  const value = fc.constantFrom('', '1', '2', 'in', '-1', '99999999999999999999', 'é');
  const requirement = fc
    .tuple(
      fc.constantFrom('a', 'a', 'b', 'x.y/z', '!a', '! b', 'in', 'X/z', ' a '),
      fc.oneof(
        fc.constant(''),
        fc.tuple(fc.constantFrom('=', '==', '!=', '>', '<', ' = '), value).map((it) => it.join('')),
        fc
          .tuple(fc.constantFrom(' in ', ' notin'), loose(['1', '2', ',', ',', ' '], 5))
          .map(([op, set]) => `${op}(${set})`),
      ),
    )
    .map((it) => it.join(''));
  const selector = fc.oneof(
    { weight: 4, arbitrary: fc.array(requirement, { minLength: 1, maxLength: 2 }).map((it) => it.join(',')) },
    loose([...'a1=!(),<> ', ' in '], 6),
  );
  const examples: [string][] = [
    ['a in (,,)'],
    ['a in (1,,)'],
    ['a in (1,,,)'],
    ['a in (,,,)'],
    ['b in (1,,2)'],
    ['b in ()'],
  ];
  await fc.assert(
    fc.property(selector, (labelSelector) => expectSameSelection(pods, items, { labelSelector, fieldSelector: '' })),
    { ...runs(250), examples },
  );
});

test('a pretty-printed list, and a Table, pass through a rewrite as they came', async () => {
  for (const bytes of [await fetched(`${pods}?pretty=true`, 'json'), await fetched(pods, 'json', 'Table')]) {
    expectBytes(await bytesOf(ListBody.split('json', bytes).rewrite((item) => item)), bytes);
  }
});

test("custom resources, whose keys are in alphabetical order, have the server's bytes", async () => {
  const group = `${unique('wire')}.example`;
  const schema = { openAPIV3Schema: { type: 'object', 'x-kubernetes-preserve-unknown-fields': true } };
  const definition = await admin.create({
    apiVersion: 'apiextensions.k8s.io/v1',
    kind: 'CustomResourceDefinition',
    metadata: { name: `widgets.${group}` },
    spec: {
      group,
      scope: 'Namespaced',
      names: { kind: 'Widget', plural: 'widgets' },
      versions: [{ name: 'v1', served: true, storage: true, schema }],
    },
  });
  const widgets = ['a', 'b'].map((name) => ({
    apiVersion: `${group}/v1`,
    kind: 'Widget',
    metadata: { namespace, name },
    Early: [1],
    spec: { items: [{}] },
  }));
  for (const widget of widgets) await eventually(() => admin.apply(widget));
  await expectServersBytes('json', collectionOf(widgets[0]));
  await admin.delete(definition);
});

test('every field number in the table reads and writes what JSON has under its name', async () => {
  const leaves = (message: any, prefix = ''): string[] =>
    Object.entries<any>(message).flatMap(([name, field]) => {
      const below = field.message ? leaves(field.message, field.form === 'inline' ? prefix : `${prefix}${name}.`) : [];
      return below.length > 0 ? below : [prefix + name];
    });
  for (const { status, ...object } of everyField(await cluster.namespace('wire'))) {
    await admin.create(object);
    if (status) await admin.patch(`${pathOf(object)}/status`, { status });
    const [json, protobuf] = await Promise.all(
      encodings.map(async (it) => readObject(it, await fetched(pathOf(object), it))),
    );
    const declared = fields<any>(leaves(messageOf(object)));
    const plain = declared.read(json);
    expect(declared.read(protobuf)).toEqual(plain);
    const emptied = declared.write(protobuf, plain, {});
    expect(declared.read(declared.write(emptied, {}, plain))).toEqual(plain);
    await admin.delete(object);
  }
});
