import { afterAll, beforeAll, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import {
  type Client,
  type Hub,
  pod,
  protobuf,
  service,
  sharedCluster,
  startHub,
  times,
  unique,
} from '../../support/index.ts';
import { accountOf, restartOffline } from './outage.ts';

const seed = Number(process.env.SEED ?? 1);
const numRuns = 400 * Number(process.env.FUZZ_SCALE ?? 1);
const cluster = sharedCluster();
const { admin } = cluster;
const encodings = ['application/json', protobuf];
const mark = unique('run');
const namespaces: string[] = [];
/** The version at which each list was read. The server answers for that moment, whatever has happened since. */
const frozen = new Map<string, string>();
let hub: Hub;
let app: Client;

const value = fc.constantFrom('a', 'b', '1', '7', '');
const key = fc.constantFrom('app', 'tier', 'example.com/size');
const labels = fc.dictionary(key, value, { noNullPrototype: true });
const requirement = fc.oneof(
  fc.tuple(key, fc.constantFrom('=', '==', '!=', ' = '), value).map((parts) => parts.join('')),
  fc
    .tuple(key, fc.constantFrom('in', 'notin'), fc.array(value, { minLength: 1, maxLength: 2 }))
    .map(([k, op, values]) => `${k} ${op} (${values})`),
  fc.tuple(fc.constantFrom('', '!'), key).map((parts) => parts.join('')),
  fc.tuple(key, fc.constantFrom('>', '<'), fc.constantFrom(0, 3, 9)).map((parts) => parts.join('')),
);
const name = fc.integer({ min: 0, max: 13 }).map((i) => `item-${i}`);
const term = (field: string, values: fc.Arbitrary<string>) =>
  fc.tuple(fc.constantFrom('=', '==', '!='), values).map((parts) => field + parts.join(''));
const fieldTerms = {
  pods: [
    term('spec.nodeName', fc.constantFrom('n0', 'n1', '')),
    term('status.phase', fc.constantFrom('Pending', 'Running')),
  ],
  services: [
    term('spec.clusterIP', fc.constant('None')),
    term('spec.type', fc.constantFrom('ClusterIP', 'ExternalName')),
  ],
};

const question = () =>
  fc.constantFrom<'pods' | 'services'>('pods', 'services').chain((resource) =>
    fc.record({
      resource: fc.constant(resource),
      encoding: fc.constantFrom(...encodings),
      metadata: fc.boolean(),
      namespace: fc.constantFrom('', ...namespaces),
      labels: fc.array(requirement, { maxLength: 2 }),
      fields: fc.array(
        fc.oneof(
          ...fieldTerms[resource],
          term('metadata.name', name),
          term('metadata.namespace', fc.constantFrom(...namespaces)),
        ),
        { maxLength: 2 },
      ),
      limit: fc.constantFrom(0, 0, 1, 5, 500),
      name,
    }),
  );

const pathOf = (resource: string, namespace: string) => `/api/v1${namespace && `/namespaces/${namespace}`}/${resource}`;
const asMetadata = (encoding: string, kind: string) => `${encoding};as=${kind};g=meta.k8s.io;v=v1`;

beforeAll(async () => {
  hub = await startHub({ flags: { 'pool-scope-resources': '', 'enable-resource-filter': false } });
  // One name is the start of the other, which the order of keys must get right.
  namespaces.push(await cluster.namespace());
  namespaces.push(`${namespaces[0]}-b`);
  await admin.create({ apiVersion: 'v1', kind: 'Namespace', metadata: { name: namespaces[1] } });
  await cluster.serviceAccount(namespaces[1], 'default');
  await cluster.grant(accountOf(namespaces[0]), [{ resources: ['pods', 'services'] }]);
  app = hub.podClient({ token: await cluster.token(namespaces[0]), agent: 'coredns' });
  const samples = await fc.sample(labels, { seed, numRuns: 24 });
  const metadata = (i: number) => ({
    namespace: namespaces[i % 2],
    name: `item-${i >> 1}`,
    labels: { ...samples[i], [mark]: '' },
  });
  await admin.createAll(times(24, (i) => pod(metadata(i), { nodeName: ['n0', 'n1', undefined][i % 3] })));
  await admin.createAll(times(24, (i) => service(metadata(i), i % 3 === 0 ? { clusterIP: 'None' } : {})));

  for (const resource of ['pods', 'services']) {
    for (const accept of encodings) {
      const { resourceVersion } = (await admin.json(`/api/v1/${resource}?limit=1`)).metadata;
      frozen.set(`${resource} ${accept}`, resourceVersion);
      await app.request(
        `/api/v1/${resource}?labelSelector=${mark}&resourceVersion=${resourceVersion}&resourceVersionMatch=Exact`,
        { accept },
      );
    }
  }
  await restartOffline(hub);
});
afterAll(() => hub.close());

test('any list inside a view is answered offline with the bytes of the server, and in the same pages', async () => {
  await fc.assert(
    fc.property(question(), async ({ resource, encoding, metadata, namespace, labels, fields, limit }) => {
      const query = new URLSearchParams({ labelSelector: [mark, ...labels].join(), fieldSelector: fields.join() });
      const path = `${pathOf(resource, namespace)}?${query}`;
      const accept = metadata ? asMetadata(encoding, 'PartialObjectMetadataList') : encoding;
      const exact = `&resourceVersionMatch=Exact&resourceVersion=${frozen.get(`${resource} ${encoding}`)}`;
      const [offline, real] = await Promise.all([
        app.request(path, { accept }),
        admin.request(path + exact, { accept }),
      ]);
      expect([offline.status, offline.body.toString('latin1')]).toEqual([real.status, real.body.toString('latin1')]);
      if (limit === 0 || encoding === protobuf) return;

      const items: unknown[] = [];
      for (let token: string | undefined = ''; token !== undefined;) {
        const page = `${path}&limit=${limit}&continue=${token}`;
        const [ours, theirs]: any[] = await Promise.all([
          app.json(page, { accept }),
          admin.json(token ? page : page + exact, { accept }),
        ]);
        expect(ours.items).toEqual(theirs.items);
        items.push(...(ours.items ?? []));
        token = ours.metadata.continue;
      }
      expect(items).toEqual(real.json().items ?? []);
    }),
    { seed, numRuns, endOnFailure: true },
  );
});

test('a list that a field selector narrows to a namespace goes on from the pages of either side', async () => {
  const path = `/api/v1/pods?labelSelector=${mark}&fieldSelector=metadata.namespace%3D${namespaces[0]}`;
  const exact = `&resourceVersionMatch=Exact&resourceVersion=${frozen.get(`pods ${encodings[0]}`)}`;
  const { items } = await admin.json(path + exact);
  for (const [first, second] of [
    [app, admin],
    [admin, app],
    [app, app],
  ]) {
    const { metadata } = await first.json(`${path}&limit=2${exact}`);
    expect((await second.json(`${path}&continue=${metadata.continue}`)).items).toEqual(items.slice(2));
  }
});

test('any other read is answered as by the server, or with 503', async () => {
  const statuses = new Set<number>();
  const oddity = fc.constantFrom(
    '',
    'labelSelector=a%20b',
    'resourceVersion=x',
    'resourceVersion=0',
    'continue=x',
    'resourceVersionMatch=Exact',
    'sendInitialEvents=true',
    'labelSelector=app',
  );
  await fc.assert(
    fc.property(
      question(),
      fc.boolean(),
      oddity,
      async ({ resource, encoding, metadata, namespace, name }, byName, query) => {
        const path = `${pathOf(resource, namespace)}${byName ? `/${name}` : ''}?${query}`;
        const accept = metadata && byName ? asMetadata(encoding, 'PartialObjectMetadata') : encoding;
        const offline = await app.request(path, { accept });
        statuses.add(offline.status);
        const held = byName && namespace !== '' && Number(name.slice(5)) < 12 && query !== 'resourceVersion=x';
        if (offline.status === 503 && !held) return;
        const real = await admin.request(path, { accept });
        expect([offline.status, offline.body.toString('latin1')]).toEqual([real.status, real.body.toString('latin1')]);
      },
    ),
    { seed, numRuns, endOnFailure: true },
  );
  expect(statuses).toEqual(new Set([200, 503]));
});
