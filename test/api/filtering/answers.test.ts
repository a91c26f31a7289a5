import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { readObject } from '../../../src/wire/raw-object.ts';
import {
  type Hub,
  injectedEnv,
  pathOf,
  pod,
  protobuf,
  publicName,
  service,
  sharedCluster,
  startHub,
  times,
  unique,
} from '../../support/index.ts';
import { encodings, envOf, grantReads, readerOf } from './reading.ts';

const { admin } = sharedCluster();
const redirected = 'KUBERNETES_SERVICE_HOST=127.0.0.1';
let hub: Hub;
let namespace: string;
let pods: string;
let first: any;

const injected = (name: string, labels = {}) =>
  pod({ namespace, name, labels }, { nodeName: hub.nodeName, env: injectedEnv });
const envSeen = (object: any) => envOf(object.spec.containers[0]);

beforeAll(async () => {
  hub = await startHub();
  await grantReads(hub);
  namespace = await hub.cluster.namespace();
  pods = `/api/v1/namespaces/${namespace}/pods`;
  // Enough for the server to compress the list.
  [first] = await admin.createAll(times(60, (i) => injected(`bulk-${i}`, { bulk: 'yes' })));
});
afterAll(() => hub?.close());

describe.each(encodings)('in %s', (_, accept) => {
  const kubelet = () => readerOf(hub, 'kubelet', accept);

  test('a list is filtered when the server compresses it, and page by page', async () => {
    const headers = { 'accept-encoding': 'gzip' };
    expect((await admin.request(pods, { accept, headers })).headers['content-encoding']).toBe('gzip');
    const reader = kubelet();
    reader.client.options.headers = headers;
    for (const [query, count] of [
      ['', 60],
      ['&limit=7', 7],
    ] as const) {
      const { items } = await reader.list(`${pods}?labelSelector=bulk${query}`);
      expect(items.filter((item) => envSeen(item).includes(redirected))).toHaveLength(count);
    }
  });

  test('every event of a watch is filtered', async () => {
    const { events } = await kubelet().listAndWatch(pods);
    const created = await admin.create(injected(unique('watched')));
    await admin.patch(created, { metadata: { labels: { step: '2' } } });
    await admin.delete(created);
    const seen = new Set();
    await events.until(({ type, object }) => {
      expect(envSeen(object)).toContain(redirected);
      return seen.add(type).has('DELETED');
    });
    expect([...seen]).toEqual(['ADDED', 'MODIFIED', 'DELETED']);
    events.close();
  });

  test('a streaming list is filtered, and its bookmark passes', async () => {
    const query = 'sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true';
    const events = await kubelet().watch(`${pods}?labelSelector=bulk&${query}`);
    for (let i = 0; i < 60; i++) expect(envSeen((await events.next()).object)).toContain(redirected);
    const { type, object } = await events.next();
    expect([type, object.metadata.annotations]).toEqual(['BOOKMARK', { 'k8s.io/initial-events-end': 'true' }]);
    events.close();
  });

  test('the replies to writes are filtered, and the cluster keeps what it had', async () => {
    const created = await admin.create(injected(unique('written')));
    const headers = { 'content-type': 'application/strategic-merge-patch+json' };
    const { client } = kubelet();
    const patched = await client.request(`${pathOf(created)}/status`, {
      method: 'PATCH',
      headers,
      body: { status: {} },
    });
    expect(envSeen(await admin.get(created))).toContain(`KUBERNETES_SERVICE_HOST=${publicName}`);
    const deleted = await client.request(pathOf(created), { method: 'DELETE', body: { gracePeriodSeconds: 0 } });
    for (const { body } of [patched, deleted]) {
      const reply = readObject(accept === protobuf ? 'protobuf' : 'json', body);
      expect(reply.meta.name).toBe(created.metadata.name);
      expect([reply.bytes.includes('127.0.0.1'), reply.bytes.includes(publicName)]).toEqual([true, false]);
    }
  });

  test('a hidden object is DELETED once when it goes into hiding, and ADDED when it comes out', async () => {
    const services = `/api/v1/namespaces/${namespace}/services`;
    const { events } = await readerOf(hub, 'kube-proxy', accept).listAndWatch(services);
    const discard = (value: string) => ({ 'svc.openyurt.io/discard': value });
    const created = await admin.create(
      service({ namespace, name: unique('lb'), annotations: discard('true') }, { type: 'LoadBalancer' }),
    );
    const edit = (value: string, step: string) =>
      admin.patch(created, { metadata: { annotations: { ...discard(value), step } } });
    const shown = await edit('false', '1');
    const hidden = await edit('true', '2');
    await edit('true', '3');
    await admin.delete(created);
    const last = await admin.create(service({ namespace, name: unique('last') }));
    for (const [type, { metadata }] of [
      ['ADDED', shown],
      ['DELETED', hidden],
      ['ADDED', last],
    ]) {
      expect(await events.next()).toMatchObject({ type, name: metadata.name, version: metadata.resourceVersion });
    }
    events.close();
  });
});

test("a get of a hidden object has the server's own words for a missing one", async () => {
  const annotations = { 'svc.openyurt.io/discard': 'true' };
  const created = await admin.create(service({ namespace, name: 'cloud', annotations }, { type: 'LoadBalancer' }));
  const hidden = await hub.client({ agent: 'kube-proxy' }).request(pathOf(created));
  await admin.delete(created);
  expect([hidden.status, hidden.json()]).toEqual([404, (await admin.request(pathOf(created))).json()]);
});

test.each([
  'application/yaml',
  'application/cbor',
  'application/yaml, */*;q=0.1',
  'application/json;as=Nothing, application/yaml',
])('Accept: %s does not dodge a filter', async (accept) => {
  const answer = await hub.client().request(pathOf(first), { accept });
  expect(envSeen(answer.json())).toContain(redirected);
});

test('an indented answer is filtered too', async () => {
  const { items } = await hub.client().get(`${pods}?pretty=true&limit=2`);
  expect(items.map(envSeen)).toEqual(times(2, () => expect.arrayContaining([redirected])));
});

test.each([
  ['a Table', 'kubelet', 'application/json;as=Table;g=meta.k8s.io;v=v1'],
  ['metadata', 'kubelet', `${protobuf};as=PartialObjectMetadata;g=meta.k8s.io;v=v1`],
  ["another agent's YAML", 'kubectl', 'application/yaml'],
  ["another agent's protobuf", 'kubectl', protobuf],
])('%s passes as the server sent it', async (_, agent, accept) => {
  const clients = [hub.client({ agent }), admin];
  const answers = await Promise.all(clients.map((client) => client.request(pathOf(first), { accept })));
  // A Table states the pod's age.
  const [through, direct] = answers.map(({ body }) => body.toString('latin1').replace(/"\d+[sm]\w*"/, ''));
  expect(through).toBe(direct);
});

test('an error passes as the server sent it', async () => {
  const [through, direct] = await Promise.all([hub.client(), admin].map((client) => client.request(`${pods}/none`)));
  expect([through.status, through.text]).toEqual([404, direct.text]);
});
