import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { statusResponse } from '../../../src/kube/handler.ts';
import { failure } from '../../../src/kube/status.ts';
import { configMap, eventually, type Hub, pod, secret, service, sharedCluster, startHub } from '../../support/index.ts';
import { cacheInProcess } from './in-process.ts';
import { accountOf, cutLink, namesOf, restartOffline, restoreLink, storedViews } from './outage.ts';

const cluster = sharedCluster();
const { admin } = cluster;
let hub: Hub;
let settings: string;

beforeAll(async () => {
  settings = await cluster.namespace();
  const nodeName = `node-${settings}`;
  await cluster.grant(`system:node:${nodeName}`, [{ resources: ['configmaps'] }], settings);
  hub = await startHub({ nodeName, flags: { namespace: settings, 'cache-agents': 'kubernetes-client-javascript' } });
});
afterAll(() => hub.close());

async function scene(agent: string, resources = ['configmaps', 'secrets', 'services', 'pods']) {
  const ns = await cluster.namespace();
  const revoke = await cluster.grant(accountOf(ns), [{ resources }], ns);
  const app = hub.podClient({ token: await cluster.token(ns), agent });
  return { ns, revoke, app, at: (resource: string) => `/api/v1/namespaces/${ns}/${resource}` };
}

async function setAgents(cache_agents: string) {
  await admin.apply(configMap({ namespace: settings, name: 'yurt-hub-cfg' }, { cache_agents }));
  const wanted = cache_agents.split(',');
  await eventually(async () =>
    expect((await hub.admin('/v1/status')).json().cache.agents.slice(-wanted.length)).toEqual(wanted),
  );
}

const isStored = (ns: string, resource: string) =>
  eventually(async () => (await storedViews(hub)).some((view) => view.namespace === ns && view.resource === resource));

test("an account that is made anew under an old name gets nothing of the first one's", async () => {
  const { ns, app, at, revoke } = await scene('coredns');
  await admin.create(secret({ namespace: ns, name: 'password' }));
  await app.get(`${at('secrets')}/password`);
  await revoke();
  await admin.delete(`${at('serviceaccounts')}/default`);
  const successor = app.with({ token: await cluster.token(ns) });
  await eventually(() => successor.get('/version'));
  await restartOffline(hub);
  expect((await successor.request('/version')).status).toBe(200);
  expect((await successor.request(`${at('secrets')}/password`)).status).toBe(503);
  await restoreLink(hub);
});

test.each(['configmaps', 'services'])(
  'a view of %s follows and answers all agents of its principal',
  async (resource) => {
    const { ns, app, at } = await scene('kubernetes-client-javascript');
    const make = (name: string) =>
      resource === 'services'
        ? service({ namespace: ns, name }, { clusterIP: 'None' })
        : configMap({ namespace: ns, name });
    const undici = app.with({ agent: 'undici' });
    const { metadata } = await app.json(at(resource));
    const watch = await undici.watch(`${at(resource)}?resourceVersion=${metadata.resourceVersion}`);
    await admin.create(make('later'));
    const { object } = await watch.next();
    await restartOffline(hub);
    expect(namesOf(await app.list(at(resource)))).toEqual(['later']);
    const offline = await undici.watch(`${at(resource)}?resourceVersion=${object.metadata.resourceVersion}`);
    await restoreLink(hub);
    await admin.create(make('last'));
    expect((await offline.next()).object.metadata.name).toBe('last');
    offline.close();
    expect((await storedViews(hub)).filter((view) => view.namespace === ns)).toHaveLength(1);
  },
);

test('an agent that is added to the settings is covered for the watches that it has open, and -NAME is not', async () => {
  const [added, excepted] = await Promise.all([scene('till'), scene('scanner')]);
  const watches = [];
  for (const { ns, app, at } of [added, excepted]) {
    await admin.createAll([
      configMap({ namespace: ns, name: 'prices' }),
      service({ namespace: ns, name: 'prices' }, { clusterIP: 'None' }),
    ]);
    for (const path of [at('configmaps'), at('services')])
      watches.push(await app.watch(`${path}?resourceVersion=${(await app.json(path)).metadata.resourceVersion}`));
  }
  await setAgents('*,-scanner');
  await Promise.all(['configmaps', 'services'].map((resource) => isStored(added.ns, resource)));
  await cutLink(hub);
  for (const resource of ['configmaps', 'services']) {
    await eventually(async () => expect(namesOf(await added.app.list(added.at(resource)))).toEqual(['prices']));
    expect((await excepted.app.request(excepted.at(resource))).status).toBe(503);
  }
  for (const watch of watches) watch.close();
  await restoreLink(hub);

  await setAgents('another');
  await cutLink(hub);
  expect((await added.app.request(added.at('configmaps'))).status).toBe(503);
  await restoreLink(hub);
});

test('a pod asks for caching with an annotation, before it starts or later', async () => {
  const { ns, app, at } = await scene('any');
  const own = `/api/v1/pods?fieldSelector=spec.nodeName%3D${hub.nodeName}`;
  const kubelet = await hub
    .client()
    .watch(`${own}&resourceVersion=${(await hub.client().json(own)).metadata.resourceVersion}`);
  const annotations = { 'outpost/cache': 'true' };
  const clientOf = async (name: string, metadata = {}) => {
    const made = await admin.create(pod({ namespace: ns, name, ...metadata }, { nodeName: hub.nodeName }));
    await kubelet.next(({ object }) => object.metadata.name === name);
    const boundObjectRef = { kind: 'Pod', name, uid: made.metadata.uid };
    return app.with({ token: await cluster.token(ns, 'default', { boundObjectRef }) });
  };
  const [early, late, never] = [
    await clientOf('early', { annotations }),
    await clientOf('late'),
    await clientOf('never'),
  ];
  await eventually(() => early.list(at('secrets')));
  await eventually(() => never.get('/version'));
  const { metadata } = await eventually(() => late.json(at('configmaps')));
  await late.watch(`${at('configmaps')}?resourceVersion=${metadata.resourceVersion}`);
  await admin.patch(`${at('pods')}/late`, { metadata: { annotations } });
  await isStored(ns, 'configmaps');
  await restartOffline(hub);
  expect((await early.request(at('secrets'))).status).toBe(200);
  expect((await late.request(at('configmaps'))).status).toBe(200);
  expect((await never.request('/version')).status).toBe(503);
  await restoreLink(hub);
});

test('a 403 withdraws what could answer the refused read, and no more', async () => {
  const [subresource, unknown] = await Promise.all([scene('coredns'), scene('coredns')]);
  for (const { app, at } of [subresource, unknown]) await app.list(at('pods'));
  expect((await subresource.app.request(`${subresource.at('pods')}/x/status`)).status).toBe(403);
  await unknown.revoke();
  expect((await unknown.app.request(`${unknown.at('pods')}?future=1`)).status).toBe(403);
  await cutLink(hub);
  expect((await subresource.app.request(subresource.at('pods'))).status).toBe(200);
  expect((await unknown.app.request(unknown.at('pods'))).status).toBe(503);
  await restoreLink(hub);
});

test("a server's failure is answered from the cache only for a caller that the server still allows", async () => {
  const { ns, at, revoke } = await scene('coredns');
  const { ask, between, cache } = await cacheInProcess();
  const reader = { token: await cluster.token(ns), agent: 'coredns' };
  await ask(at('secrets'), reader);
  between.intercept = async (request, send) =>
    request.method === 'GET' ? statusResponse(failure(500, 'InternalError', 'provoked')) : send(request);
  expect((await ask(at('secrets'), reader)).status).toBe(200);
  await revoke();
  expect((await ask(at('secrets'), reader)).status).toBe(500);
  await cache.close();
});
