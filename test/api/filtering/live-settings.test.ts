import { afterAll, beforeAll, expect, test } from '@jest/globals';
import {
  configMap,
  endpoint,
  endpointSlice,
  eventually,
  type Hub,
  injectedEnv,
  node,
  pod,
  prepareHub,
  protobuf,
  publicName,
  service,
  sharedCluster,
  unique,
} from '../../support/index.ts';
import { envOf, grantReads, nodesOf, POOL, readerOf, slicesIn, TOPOLOGY } from './reading.ts';

const { admin } = sharedCluster();
let hub: Hub;
let namespace: string;
let pods: string;
let injected: any;

const hostIn = (object: any) =>
  envOf(object.spec.containers[0])
    .find((it: string) => it.includes('_HOST='))
    .split('=')[1];
const configure = (data: Record<string, string>) => admin.apply(configMap({ namespace, name: 'yurt-hub-cfg' }, data));
const problems = async () => (await hub.admin('/v1/status')).json().filtering.problems;
const createPod = (name: string, env: object[] = []) =>
  admin.create(pod({ namespace, name }, { nodeName: hub.nodeName, env }));

beforeAll(async () => {
  namespace = await sharedCluster().namespace();
  hub = await prepareHub({ flags: { namespace, 'enable-pool-service-topology': true } });
  pods = `/api/v1/namespaces/${namespace}/pods?fieldSelector=spec.nodeName%3D${hub.nodeName}`;
  [injected] = await Promise.all([createPod('injected', injectedEnv), createPod('plain')]);
  await hub.start();
});
afterAll(() => hub?.close());

test('a forbidden input holds up no request, is named, and takes effect once it is granted', async () => {
  await admin.create(node({ name: hub.nodeName, labels: { [POOL]: unique('pool') } }));
  await admin.create(service({ namespace, name: 'web', annotations: { [TOPOLOGY]: 'openyurt.io/nodepool' } }));
  const endpoints = [endpoint('10.1.0.1', hub.nodeName), endpoint('10.1.0.2', 'far')];
  await admin.create(endpointSlice({ namespace, name: 'web' }, endpoints));
  const slices = [{ apiGroups: ['discovery.k8s.io'], resources: ['endpointslices'] }];
  await hub.cluster.grant(`system:serviceaccount:${namespace}:default`, slices, namespace);
  const proxy = readerOf(hub, 'kube-proxy', protobuf);
  proxy.client.options.token = await hub.cluster.token(namespace);

  const { items, events } = await proxy.listAndWatch(slicesIn(namespace));
  expect(items.map(nodesOf)).toEqual([[hub.nodeName, 'far']]);
  const forbidden = [
    { input: 'yurt-hub-cfg', reason: 'forbidden' },
    { input: 'poolNodes', reason: 'forbidden', filters: ['servicetopology'] },
  ];
  await eventually(async () => expect(await problems()).toMatchObject(forbidden));
  expect(await hub.metric('outpost_filter_input_missing')).toBe(2);

  await grantReads(hub);
  await events.until(({ object }) => nodesOf(object).length === 1);
  await eventually(async () => expect(await problems()).toEqual([]));
  expect(hub.logs().match(/input is forbidden/g)).toHaveLength(2);
  events.close();
});

test("an agent that yurt-hub-cfg adds to a filter gets corrections on its open watch, of that filter's objects alone", async () => {
  const { items, events } = await readerOf(hub, 'Virtual-Kubelet/v2', protobuf).listAndWatch(pods);
  expect(hostIn(items[0])).toBe(publicName);
  await configure({ serviceenvupdater: 'other, virtual-kubelet' });
  expect(hostIn((await events.correction()).object)).toBe('127.0.0.1');
  await configure({ serviceenv: 'other' });
  expect(hostIn((await events.correction()).object)).toBe(publicName);
  events.close();
});

test('a watch that resumes gets what changed while it was away, and can resume from a correction', async () => {
  const reader = readerOf(hub, 'away');
  const { resourceVersion } = await reader.list(pods);
  await configure({ serviceenv: 'away' });
  await eventually(async () => expect(hostIn(await reader.get(injected))).toBe('127.0.0.1'));
  const events = await reader.watch(pods, resourceVersion);
  const { object, version } = await events.next();
  expect([hostIn(object), version]).toEqual(['127.0.0.1', resourceVersion]);
  events.close();

  const later = await createPod('later');
  for (const watch of [
    await admin.watch(`${pods}&resourceVersion=${version}`),
    (await reader.watch(pods, version)).watch,
  ]) {
    const seen = await watch.until((event) => event.object.metadata.name === 'later');
    expect(seen.filter(({ type }) => type === 'ADDED').map((event) => event.object)).toEqual([later]);
    watch.close();
  }
});

test('a bad entry is reported and the rest applies, also after a restart with no link', async () => {
  await configure({ cache_agents: 'till, b@d', nosuchfilter: 'till', serviceenv: 'till' });
  const till = readerOf(hub, 'till/1.0');
  await eventually(async () => expect(hostIn((await till.list(pods)).items[0])).toBe('127.0.0.1'));
  expect((await problems()).map(({ message }: any) => message)).toEqual([
    'cache_agents: "b@d" is not an agent\'s name',
    expect.stringContaining('there is no filter "nosuchfilter"'),
  ]);
  await hub.stop();
  hub.link.refuse();
  await hub.start();
  expect(hostIn((await till.list(pods)).items[0])).toBe('127.0.0.1');
  expect((await hub.admin('/v1/status')).json().cache.agents).toContain('till');
  await hub.link.restore();
  await eventually(async () => (await hub.admin('/v1/status')).json().link.online);
});

test('a watch that resumes after a restart gets corrections only where the settings differ, in cloud mode too', async () => {
  const kubelet = readerOf(hub, 'kubelet', protobuf);
  const { resourceVersion } = await kubelet.list(pods);
  await hub.restart();
  const marker = await createPod('marker');
  const same = await kubelet.watch(pods, resourceVersion);
  expect(await same.next()).toMatchObject({ type: 'ADDED', name: 'marker' });
  same.close();

  let position = marker.metadata.resourceVersion;
  for (const [flags, host] of [
    [{ 'enable-resource-filter': false }, publicName],
    [{ 'enable-resource-filter': true }, '127.0.0.1'],
    [{ 'working-mode': 'cloud' }, publicName],
    [{ 'enabled-resource-filters': 'serviceenv' }, '127.0.0.1'],
  ] as const) {
    await hub.restart(flags);
    const events = await kubelet.watch(pods, position);
    const { type, name, object, version } = await events.correction();
    expect([type, name, hostIn(object)]).toEqual(['MODIFIED', 'injected', host]);
    expect(version).toBe(injected.metadata.resourceVersion);
    await admin.patch(marker, { metadata: { labels: { host: unique('step') } } });
    const next = await events.until((event) => event.version !== position);
    expect(next.name).toBe('marker');
    position = next.version;
    events.close();
  }
});
