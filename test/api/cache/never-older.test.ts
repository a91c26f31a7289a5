import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { ConnectionError } from '../../../src/kube/status.ts';
import {
  type Client,
  configMap,
  eventually,
  type Hub,
  pod,
  protobuf,
  service,
  sharedCluster,
  startHub,
  times,
} from '../../support/index.ts';
import { cacheInProcess } from './in-process.ts';
import { accountOf, cutLink, namesOf, restartOffline, restoreLink } from './outage.ts';

const cluster = sharedCluster();
const { admin } = cluster;
const table = 'application/json;as=Table;v=v1;g=meta.k8s.io';
let hub: Hub;

beforeAll(async () => {
  hub = await startHub();
});
afterAll(() => hub.close());

/** A client that has listed three ConfigMaps, and does not watch them. */
async function scene() {
  const ns = await cluster.namespace();
  await cluster.grant(accountOf(ns), [{ resources: ['configmaps'], verbs: ['*'] }], ns);
  const objects = await admin.createAll(
    times(3, (i) => configMap({ namespace: ns, name: `map-${i}`, labels: { app: i === 2 ? 'till' : 'shop' } })),
  );
  const app = hub.podClient({ token: await cluster.token(ns), agent: 'coredns' });
  const maps = `/api/v1/namespaces/${ns}/configmaps`;
  await app.list(maps);
  const change = () => admin.patch(objects[0], { data: { key: 'changed' } });
  return { ns, app, maps, objects, change, first: `${maps}/map-0`, other: app.with({ agent: 'uncached' }) };
}
type Scene = Awaited<ReturnType<typeof scene>>;

const statusOf = async (client: Client, path: string) => (await client.request(path)).status;
const changed = (learn: (it: Scene) => Promise<unknown>) => async (it: Scene) => it.change().then(() => learn(it));
const deleted = (learn: (it: Scene) => Promise<unknown>) => async (it: Scene) =>
  admin.delete(it.first).then(() => learn(it));

/** Each way in which the client learns that map-0 is no longer as it listed it. */
const lessons: Record<string, (it: Scene) => Promise<unknown>> = {
  'its own patch': ({ app, first }) => app.patch(first, { data: { key: 'mine' } }),
  'its own patch under another agent': ({ other, first }) => other.patch(first, { data: { key: 'mine' } }),
  'its own delete': ({ app, first }) => app.delete(first),
  'its own delete of a collection': ({ app, maps }) => app.delete(`${maps}?labelSelector=app%3Dshop`),
  'a get in another encoding': changed(({ app, first }) => app.request(first, { accept: protobuf })),
  'a get in YAML': changed(({ app, first }) => app.request(first, { accept: 'application/yaml' })),
  'a Table': changed(({ app, maps }) => app.request(maps, { accept: table })),
  'a row missing from a Table': deleted(({ app, maps }) => app.request(maps, { accept: table })),
  'a conflict': changed(({ app, objects }) =>
    app.request(`/api/v1/namespaces/${objects[0].metadata.namespace}/configmaps/map-0`, {
      method: 'PUT',
      body: objects[0],
    }),
  ),
  'a dry run': changed(({ app, first }) => app.patch(`${first}?dryRun=All`, {})),
  'a 404 for a patch': deleted(({ app, first }) => app.patch(first, {}).catch(() => {})),
  'a narrower list': changed(({ app, maps }) => app.list(`${maps}?labelSelector=app%3Dshop`)),
  'a narrower list that lacks it': deleted(({ app, maps }) => app.list(`${maps}?labelSelector=app%3Dshop`)),
  'a first page that lacks it': deleted(({ app, maps }) => app.list(`${maps}?limit=1`)),
  'a list with an unknown parameter': changed(({ app, maps }) => app.list(`${maps}?future=1`)),
  'a watch in another encoding': async ({ app, maps, objects, change }) => {
    const watch = await app.watch(
      `${maps}?resourceVersion=${objects[0].metadata.resourceVersion}&fieldSelector=metadata.name%3Dmap-0`,
      { accept: protobuf },
    );
    await change();
    await watch.next(({ type }) => type === 'MODIFIED');
    watch.close();
  },
  'another token of its account': changed(async ({ other, ns, first }) =>
    other.with({ token: await cluster.token(ns, 'default', { expirationSeconds: 7200 }) }).request(`${first}?future=1`),
  ),
};

test('an object that is added in a streaming list of Tables, which is still open, outdates the older list', async () => {
  const { ns, app, maps } = await scene();
  const streaming = 'sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true';
  const watch = await app.watch(`${maps}?${streaming}`, { accept: table });
  await watch.next(({ type }) => type === 'BOOKMARK');
  await admin.create(configMap({ namespace: ns, name: 'new' }));
  await watch.next(({ type }) => type === 'ADDED');
  await cutLink(hub);
  const status = await statusOf(app, maps);
  watch.close();
  await restoreLink(hub);
  expect(status).toBe(503);
});

describe('after a restart with no link, a client gets nothing older than it has learnt by', () => {
  const scenes = new Map<string, Scene>();
  beforeAll(async () => {
    await Promise.all(
      Object.entries(lessons).map(async ([name, learn]) => {
        scenes.set(name, await scene());
        await learn(scenes.get(name)!);
      }),
    );
    await restartOffline(hub);
  });
  afterAll(() => restoreLink(hub));

  test.each(Object.keys(lessons))('%s', async (name) => {
    const { app, maps, first, objects } = scenes.get(name)!;
    const [get, list, now] = await Promise.all([app.request(first), app.request(maps), admin.request(first)]);
    expect(['503', `${now.status} ${now.text}`]).toContain(get.status === 503 ? '503' : `${get.status} ${get.text}`);
    if (list.status !== 503) expect(list.json().items).toEqual(await admin.list(maps));
    // What it has learnt nothing new about is still answered.
    if (name !== 'its own delete of a collection') expect(await app.get(objects[2])).toEqual(objects[2]);
  });
});

test('the reply to a write answers a get, and a create that finds the object there ends a 404', async () => {
  const [patched, created] = await Promise.all([scene(), scene()]);
  const reply = await patched.app.patch(patched.first, { data: { key: 'mine' } });
  const rival = configMap({ namespace: created.ns, name: 'rival' });
  await admin.create(rival);
  await expect(created.app.create(rival)).rejects.toMatchObject({ status: 409 });
  await cutLink(hub);
  expect(await patched.app.get(patched.first)).toEqual(reply);
  expect(await statusOf(created.app, `${created.maps}/rival`)).toBe(503);
  expect(await statusOf(created.app, `${created.maps}/never`)).toBe(404);
  await restoreLink(hub);
});

test('later answers that agree with a view cost it nothing, and a new list mends one that they outdate', async () => {
  const [agreed, mended] = await Promise.all([scene(), scene()]);
  const shop = `${agreed.maps}?labelSelector=app%3Dshop`;
  await agreed.app.list(shop);
  await admin.patch(agreed.objects[2], { data: { key: 'changed' } });
  await agreed.app.list(`${agreed.maps}?labelSelector=app%3Dtill`);
  await agreed.app.request(shop, { accept: table });
  await agreed.app.request(`${agreed.maps}/never`);
  await mended.app.delete(mended.first);
  await mended.app.list(mended.maps);
  await cutLink(hub);
  expect(namesOf(await agreed.app.list(shop))).toEqual(['map-0', 'map-1']);
  expect(namesOf(await mended.app.list(mended.maps))).toEqual(['map-1', 'map-2']);
  await restoreLink(hub);
});

test('a view that nobody watches is outdated by one note, however many events follow', async () => {
  const { ns, maps, first } = await scene();
  const { ask, offline, cache } = await cacheInProcess();
  const app = { token: await cluster.token(ns), agent: 'coredns' };
  await ask(maps, { ...app, accept: 'application/json' });
  const notes = [];
  for (const key of ['one', 'two', 'three']) {
    await admin.patch(first, { data: { key } });
    await ask(`${first}?future=1`, app);
    notes.push(JSON.stringify([...cache.store.table('observations')]));
  }
  expect(new Set(notes).size).toBe(1);
  expect((await offline(maps, { ...app, accept: 'application/json' })).status).toBe(503);
  await cache.close();
});

test('a client that writes what it watches keeps its list', async () => {
  const { app, maps, first, ns } = await scene();
  const watch = await app.watch(`${maps}?resourceVersion=${(await app.json(maps)).metadata.resourceVersion}`);
  await app.patch(first, { data: { key: 'mine' } });
  await app.delete(`${maps}/map-1`);
  await app.create(configMap({ namespace: ns, name: 'new' }));
  await watch.next(({ type }) => type === 'ADDED');
  await restartOffline(hub);
  expect(await app.list(maps)).toEqual(await admin.list(maps));
  await restoreLink(hub);
});

test("kubelet's list of pods has what it has since patched or deleted, though its watch never told", async () => {
  const ns = await cluster.namespace();
  const kubelet = hub.client();
  const pods = await admin.createAll(
    times(3, (i) => pod({ namespace: ns, name: `web-${i}` }, { nodeName: hub.nodeName })),
  );
  const own = `/api/v1/pods?fieldSelector=spec.nodeName%3D${hub.nodeName}`;
  await kubelet.list(own);
  await eventually(() => kubelet.patch(`/api/v1/namespaces/${ns}/pods/web-0/status`, { status: { phase: 'Running' } }));
  await kubelet.delete(pods[1]);
  await restartOffline(hub);
  const phases = (await kubelet.list(own)).map(({ metadata, status }) => [metadata.name, status.phase]);
  expect(phases).toEqual([
    ['web-0', 'Running'],
    ['web-2', 'Pending'],
  ]);
  await restoreLink(hub);
});

test("a client's many 404s do not cost it the objects that it found", async () => {
  const ns = await cluster.namespace();
  await cluster.grant(accountOf(ns), [{ resources: ['configmaps'], verbs: ['get'] }], ns);
  await admin.create(configMap({ namespace: ns, name: 'found' }));
  const app = hub.podClient({ token: await cluster.token(ns), agent: 'coredns' });
  const get = async (name: string) => (await app.request(`/api/v1/namespaces/${ns}/configmaps/${name}`)).status;
  await eventually(async () => (await get('found')) === 200);
  for (let i = 0; i < 130; i++) await get(`optional-${i}`);
  await cutLink(hub);
  expect([await get('found'), await get('optional-129')]).toEqual([200, 404]);
  await restoreLink(hub);
});

test("where only a request's connection fails, kubelet is answered from the cache and a pod is not", async () => {
  const ns = await cluster.namespace();
  await cluster.grant(accountOf(ns), [{ resources: ['pods'], verbs: ['list'] }]);
  const node = await cacheInProcess();
  const as = { token: await cluster.token(ns), agent: 'coredns' };
  await eventually(async () => (await node.ask(node.ownPods, as)).status === 200);
  await node.ask(node.ownPods);
  node.between.intercept = () => Promise.reject(new ConnectionError('getaddrinfo EAI_AGAIN', { sent: false }));
  expect((await node.ask(node.ownPods)).status).toBe(200);
  await expect(node.ask(node.ownPods, as)).rejects.toMatchObject({ status: { code: 502 } });
  await node.cache.close();
});

test('a read with a parameter that the hub does not know is neither kept, shared nor answered offline', async () => {
  const { app, ns, maps } = await scene();
  const secrets = `/api/v1/namespaces/${ns}/secrets`;
  const services = `/api/v1/namespaces/${ns}/services?resourceVersion=0`;
  await cluster.grant(accountOf(ns), [{ resources: ['secrets', 'services'] }], ns);
  const shared = () => hub.metric('outpost_cache_routes_total', { source: 'shared' });
  const before = await shared();
  for (const path of [`${secrets}?shardSelector=x`, `${services}&shardSelector=x`, '/version?n=1'])
    expect(await statusOf(app, path)).toBe(200);
  expect(await shared()).toBe(before);
  await cutLink(hub);
  for (const path of [secrets, services, `${maps}?shardSelector=x`, '/version?n=1', '/version'])
    expect([path, await statusOf(app, path)]).toEqual([path, 503]);
  expect(await statusOf(app, `${maps}?timeout=32s&limit=500`)).toBe(200);
  await restoreLink(hub);
});

test('online, the first list of a shared resource after a restart or an outage is not the old copy', async () => {
  const ns = await cluster.namespace();
  const services = `/api/v1/namespaces/${ns}/services?resourceVersion=0`;
  const kubelet = hub.client();
  await kubelet.list(services);
  const interruptions = [
    [() => hub.stop(), () => hub.start()],
    [() => cutLink(hub), () => restoreLink(hub)],
  ];
  for (const [index, [begin, end]] of interruptions.entries()) {
    await begin();
    await admin.create(service({ namespace: ns, name: `web-${index}` }, { clusterIP: 'None' }));
    await eventually(async () => expect(await admin.list(services)).toHaveLength(index + 1));
    await end();
    expect(await kubelet.list(services)).toHaveLength(index + 1);
  }
});

test('nor is it after the shared view has stopped for want of readers', async () => {
  const ns = await cluster.namespace();
  const { ask, pass, cache } = await cacheInProcess({
    poolScopeResources: [{ group: '', version: 'v1', resource: 'services' }],
  });
  const services = `/api/v1/namespaces/${ns}/services?resourceVersion=0`;
  await ask(services);
  await pass(40);
  await admin.create(service({ namespace: ns, name: 'newcomer' }, { clusterIP: 'None' }));
  await eventually(async () => expect(await admin.list(services)).toHaveLength(1));
  expect((await ask(services)).text).toContain('newcomer');
  await cache.close();
});
