import { afterEach, beforeEach, expect, test } from '@jest/globals';
import { withQuery } from '../../../src/kube/request.ts';
import { frameWatch } from '../../../src/wire/framing.ts';
import type { WatchEvent } from '../../../src/wire/watch.ts';
import { endpointSlice, eventually, protobuf, service, sharedCluster } from '../../support/index.ts';
import { cacheInProcess } from './in-process.ts';
import { accountOf, streaming } from './outage.ts';

const cluster = sharedCluster();
const { admin } = cluster;
const json = 'application/json';
const poolScopeResources = [
  { group: '', version: 'v1', resource: 'services' },
  { group: 'discovery.k8s.io', version: 'v1', resource: 'endpointslices' },
];
const slicesRule = { apiGroups: ['discovery.k8s.io'], resources: ['endpointslices'] };
let node: Awaited<ReturnType<typeof cacheInProcess>>;
let namespace: string;
let services: string;
let leave: AbortController;

const addService = (name: string) => admin.create(service({ namespace, name }, { clusterIP: 'None' }));
/** What went to the server for a reader, rather than for the hub. */
const passedThrough = () => node.sent.filter(({ method, agent }) => method === 'GET' && !agent.startsWith('outpost'));
const summary = (events: WatchEvent[]) => events.map(({ type, object }) => `${type} ${object.meta.name}`.trim());

/** The events so far, in a list that grows. */
async function watch(url: string, options = {}) {
  const { body } = frameWatch(await node.start(`${url}&watch=true`, { ...options, signal: leave.signal }))!;
  const events: WatchEvent[] = [];
  void (async () => {
    for await (const batch of body.events) events.push(...batch);
  })().catch(() => {});
  return events;
}

beforeEach(async () => {
  [node, namespace] = await Promise.all([cacheInProcess({ poolScopeResources }), cluster.namespace()]);
  services = `/api/v1/namespaces/${namespace}/services`;
  leave = new AbortController();
});

afterEach(async () => {
  leave.abort();
  await node.cache.close();
});

test('it stops once nobody reads it, and stays on disk for its readers', async () => {
  const all = '/api/v1/services?resourceVersion=0';
  await node.ask(all);
  await eventually(() => expect([...node.open].map(({ verb }) => verb)).toEqual(['watch']));
  await node.pass(10);
  expect(node.cache.report().shared).toHaveLength(1);
  await node.pass(60);
  await eventually(() => node.open.size === 0);
  expect((await node.offline(all)).text).toContain('kubernetes');
});

test("a reader's watch that passed through ends once the view has stopped, before it sees what the view lacks", async () => {
  const reader = { accept: json, signal: leave.signal };
  await node.ask(`${services}?resourceVersion=0`, reader);
  await eventually(() => expect([...node.open].map(({ verb }) => verb)).toEqual(['watch']));
  const passing = await node.start(`${services}?resourceVersion=0&watch=true&pretty=false`, reader);
  const batches = frameWatch(passing)!.body.events[Symbol.asyncIterator]();
  await addService('fed');
  expect(summary((await batches.next()).value)).toEqual(['ADDED fed']);
  await node.pass(60);
  await eventually(() => [...node.open].every(({ agent }) => !agent.startsWith('outpost')));
  await addService('unseen');
  expect((await batches.next()).done).toBe(true);
});

test("a reader's watch that passed through ends once a list has replaced its grant", async () => {
  const reader = { accept: json, signal: leave.signal };
  await node.ask(`${services}?resourceVersion=0`, reader);
  await eventually(() => expect([...node.open].map(({ verb }) => verb)).toEqual(['watch']));
  const passing = await node.start(`${services}?resourceVersion=0&watch=true&pretty=false`, reader);
  await node.ask(services, reader);
  await addService('unseen');
  expect((await frameWatch(passing)!.body.events[Symbol.asyncIterator]().next()).done).toBe(true);
});

test('a reader that has lost its permission loses its offline view, though it never asks again', async () => {
  await watch(`${services}?resourceVersion=0`);
  const [kept, revoked] = await Promise.all(
    ['kept', 'revoked'].map(async (name) => {
      const revoke = await cluster.grant(accountOf(namespace, name), [{ resources: ['services'] }], namespace);
      const reader = { token: await cluster.token(namespace, name), agent: 'coredns' };
      await node.ask(`${services}?resourceVersion=0`, reader);
      return { revoke, reader };
    }),
  );
  await revoked.revoke();
  await addService('later');
  await node.pass(600);
  expect((await node.offline(services, revoked.reader)).status).toBe(503);
  await eventually(async () => expect((await node.offline(services, kept.reader)).text).toContain('later'));
});

test('after a restart only the changes are fetched', async () => {
  const [gone] = await Promise.all([addService('gone'), addService('stays')]);
  const names = async () => (await node.ask(`${services}?resourceVersion=0`)).text.match(/gone|stays/g);
  expect(await names()).toContain('gone');
  await node.cache.close();
  await admin.delete(gone);
  node = await cacheInProcess(node.options, node.nodeName);
  await eventually(
    async () => (await admin.request(`${services}?resourceVersion=0`)).text.includes('"gone"') === false,
  );
  expect(new Set(await names())).toEqual(new Set(['stays']));
  // A list that selects nothing tells the server's version.
  const lists = node.sent.filter(({ verb }) => verb === 'list');
  expect(lists.map(({ options }) => options.fieldSelector)).toEqual(['metadata.name=-']);
});

test("the server's bookmarks reach the readers that asked for them, past events that were not for them", async () => {
  // The server sends one two seconds before the end.
  node.between.intercept = (request, send) =>
    send(request.verb === 'watch' ? withQuery(request, { timeoutSeconds: '3' }) : request);
  const quiet = `${services}?resourceVersion=0&labelSelector=nothing`;
  const [asked, unasked] = await Promise.all([watch(`${quiet}&allowWatchBookmarks=true`), watch(quiet)]);
  const web = await addService('web');
  await eventually(async () => {
    // It sends none to a watch that has had no event.
    await admin.patch(web, { metadata: { annotations: { at: `${performance.now()}` } } });
    return Number(asked.at(-1)?.object.meta.resourceVersion) >= Number(web.metadata.resourceVersion);
  });
  expect([new Set(summary(asked)), unasked, passedThrough()]).toEqual([new Set(['BOOKMARK']), [], []]);
});

test('a streaming list of the latest state is served once the view has reached it', async () => {
  const seen = await watch(`${services}?resourceVersion=0`);
  await addService('before');
  node.between.intercept = async (request, send) => {
    const response = await send(request);
    if (request.options.limit !== 1) return response;
    // With this etcd only an event can show that the view has come so far.
    await addService('meanwhile');
    await eventually(() => seen.length === 2);
    return response;
  };
  const events = await watch(`${services}?${streaming}`);
  await eventually(() => expect(summary(events)).toEqual(['ADDED before', 'ADDED meanwhile', 'BOOKMARK']));
  expect(passedThrough()).toEqual([]);
});

test("a reader whose version is from before a restore of etcd gets 410, and one that is only ahead of the view doesn't", async () => {
  await node.ask(`${services}?resourceVersion=0`);
  await cluster.serviceAccount(namespace, 'moves-the-version-on');
  const latest = (await admin.json(services)).metadata.resourceVersion;
  const [ahead, foreign] = await Promise.all(
    [latest, `${latest}000`].map((version) => watch(`${services}?resourceVersion=${version}`, { accept: json })),
  );
  await addService('web');
  await eventually(() => expect([ahead, foreign].map(summary)).toEqual([['ADDED web'], ['ERROR']]));
  expect(JSON.parse(foreign[0].object.bytes.toString())).toMatchObject({ code: 410 });
});

test('a view from before a restore of etcd is not taken for the latest state', async () => {
  const all = `/api/v1/services?fieldSelector=metadata.namespace%3D${namespace}`;
  // The view's list has a version that the server will never reach, and its watch hears nothing.
  node.between.intercept = async (request, send) => {
    if (request.verb !== 'list' || request.agent !== 'outpost/shared') return send(request);
    const list = { kind: 'ServiceList', apiVersion: 'v1', metadata: { resourceVersion: '9'.repeat(12) }, items: [] };
    return { status: 200, headers: { 'content-type': json }, body: Buffer.from(JSON.stringify(list)) };
  };
  await node.ask(`${all}&resourceVersion=0`, { accept: json });
  await addService('restored');
  expect((await node.ask(all, { accept: json })).text).toContain('restored');
});

test.each([json, protobuf])('EndpointSlices are shared in %s, whole or as metadata only', async (encoding) => {
  const revoke = await cluster.grant(`system:node:${node.nodeName}`, [slicesRule]);
  await cluster.grant(accountOf(namespace), [slicesRule], namespace);
  const reader = { token: await cluster.token(namespace), agent: 'kube-proxy' };
  const slices = `/apis/discovery.k8s.io/v1/namespaces/${namespace}/endpointslices`;
  const selector = 'labelSelector=!service.kubernetes.io/headless';
  const create = (name: string, labels = {}) => admin.create(endpointSlice({ namespace, name, labels }));
  const forms = (list: string) => [encoding, `${encoding};as=PartialObjectMetadata${list};g=meta.k8s.io;v=v1`];
  await Promise.all([create('web'), create('headless', { 'service.kubernetes.io/headless': '' })]);
  await node.ask(`${slices}?resourceVersion=0`, { ...reader, accept: encoding });

  const from = `${slices}?${selector}&resourceVersion=${(await admin.json(slices)).metadata.resourceVersion}`;
  const shared = await Promise.all(forms('').map((accept) => watch(from, { ...reader, accept })));
  const real = await Promise.all(forms('').map((accept) => admin.watch(from, { accept })));
  const { metadata } = await create('new');
  for (const [index, events] of shared.entries()) {
    const { bytes } = await real[index].next();
    await eventually(() => expect(events.map(({ frame }) => frame.subarray(-bytes.length))).toEqual([bytes]));
    real[index].close();
  }
  for (const accept of forms('List')) {
    const url = `${slices}?${selector}&resourceVersion=${metadata.resourceVersion}&resourceVersionMatch=Exact`;
    const expected = (await admin.request(url, { accept })).body.toString('latin1');
    for (const ask of [node.ask, node.offline]) expect((await ask(url, { ...reader, accept })).text).toBe(expected);
  }
  expect(passedThrough()).toEqual([]);
  await revoke();
});
