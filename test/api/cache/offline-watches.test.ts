import { afterEach, beforeEach, expect, test } from '@jest/globals';
import {
  type Client,
  configMap,
  eventually,
  type Hub,
  protobuf,
  sharedCluster,
  startCluster,
  startHub,
  times,
} from '../../support/index.ts';
import { accountOf, cutLink, namesOf, restartOffline, restoreLink, storedViews } from './outage.ts';

const cluster = sharedCluster();
const { admin } = cluster;
let hub: Hub;
let app: Client;
let ns: string;
let maps: string;

const create = (name: string) => admin.create(configMap({ namespace: ns, name, labels: { app: 'shop' } }));
const version = async (client: Client) => (await client.json(maps)).metadata.resourceVersion;
const summary = (events: any[]) => events.map(({ type, object }) => `${type} ${object.metadata.name}`);

beforeEach(async () => {
  [hub, ns] = await Promise.all([startHub(), cluster.namespace()]);
  maps = `/api/v1/namespaces/${ns}/configmaps`;
  await cluster.grant(accountOf(ns), [{ resources: ['configmaps'] }], ns);
  app = hub.podClient({ token: await cluster.token(ns), agent: 'coredns' });
});
afterEach(() => hub.close());

test('a watch opened offline gets the same events as from the server, then goes on when the link returns', async () => {
  const [first, second] = [await create('first'), await create('second')];
  const from = await version(admin);
  const encodings = ['application/json', protobuf];
  for (const accept of encodings)
    await app.request(`${maps}?resourceVersion=${from}&resourceVersionMatch=Exact`, { accept });
  const online = await Promise.all(encodings.map((accept) => app.watch(`${maps}?resourceVersion=${from}`, { accept })));
  await create('third');
  await admin.patch(first, { metadata: { labels: { app: 'other' } } });
  await admin.patch(first, { metadata: { labels: { app: 'shop' } } });
  await admin.delete(second);
  for (const watch of online) await watch.next(({ type }) => type === 'DELETED');
  await restartOffline(hub);
  await create('in-the-outage');

  const questions = encodings.flatMap((accept) =>
    ['', '&labelSelector=app%3Dshop'].map((selector) => ({
      accept,
      path: `${maps}?resourceVersion=${from}${selector}`,
    })),
  );
  const watches = await Promise.all(questions.map(({ path, accept }) => app.watch(path, { accept })));
  await eventually(() => expect(watches.map(({ events }) => events.length)).toEqual([4, 4, 4, 4]));
  expect(summary(watches[1].events)).toEqual(['ADDED third', 'DELETED first', 'ADDED first', 'DELETED second']);
  await restoreLink(hub);
  await create('last');
  for (const [index, { path, accept }] of questions.entries()) {
    const real = await admin.watch(path, { accept });
    for (const watch of [real, watches[index]]) await watch.next(({ bytes }) => bytes.includes('last'));
    expect(watches[index].events.map(({ bytes }) => bytes.toString('latin1'))).toEqual(
      real.events.map(({ bytes }) => bytes.toString('latin1')),
    );
    real.close();
  }
});

test('offline, a watch from before the view began gets 410, and a quiet one ends at its timeout', async () => {
  const old = await version(admin);
  await create('first');
  const listed = await version(app);
  await cutLink(hub);
  expect((await (await app.watch(`${maps}?resourceVersion=${old}`)).next()).object).toMatchObject({
    kind: 'Status',
    code: 410,
  });
  const quiet = await app.watch(`${maps}?resourceVersion=${listed}&timeoutSeconds=1`);
  const fromNothing = await app.watch(`${maps}?timeoutSeconds=1`);
  expect([await quiet.ended, quiet.events]).toEqual([undefined, []]);
  expect([await fromNothing.ended, summary(fromNothing.events)]).toEqual([undefined, ['ADDED first']]);
  await expect(app.watch(`/api/v1/namespaces/${ns}/secrets`)).rejects.toMatchObject({ status: 503 });
});

test('a watch that does not continue from the view has it listed again', async () => {
  await app.list(maps);
  await create('in-the-gap');
  const watches = [
    await app.watch(`${maps}?resourceVersion=${await version(admin)}`),
    await app.watch(`${maps}?labelSelector=app`),
  ];
  await Promise.all(times(20, (i) => create(`meanwhile-${i}`)));
  await eventually(async () =>
    expect((await storedViews(hub)).filter((view) => view.namespace === ns)).toMatchObject(
      times(2, () => ({ objects: 21, state: 'ok' })),
    ),
  );
  for (const watch of watches) watch.close();
  await restartOffline(hub);
  expect(await app.list(maps)).toEqual(await admin.list(maps));
});

test('a view that its client is ahead of is not served, after a restart either', async () => {
  await app.list(maps);
  await cutLink(hub);
  await create('seen-elsewhere');
  (await app.watch(`${maps}?resourceVersion=${await version(admin)}`)).close();
  expect((await app.request(maps)).status).toBe(503);
  await restartOffline(hub);
  expect((await app.request(maps)).status).toBe(503);
  await restoreLink(hub);
  await app.list(maps);
  await cutLink(hub);
  expect(namesOf(await app.list(maps))).toEqual(['seen-elsewhere']);
});

test('in a cluster rebuilt at the same address the server wins, though its versions are lower', async () => {
  const services = '/api/v1/services?resourceVersion=0';
  const kubelet = hub.client();
  const rebuilding = startCluster({ authority: cluster.authority });
  await admin.createAll(times(300, (i) => configMap({ namespace: ns, name: `filler-${i}` })));
  const before = await kubelet.json(services);
  await kubelet.list('/apis/node.k8s.io/v1/runtimeclasses');
  await hub.stop();
  const rebuilt = await rebuilding;
  try {
    await rebuilt.admin.create({
      apiVersion: 'node.k8s.io/v1',
      kind: 'RuntimeClass',
      metadata: { name: 'new' },
      handler: 'runc',
    });
    const { uid } = (await rebuilt.admin.get('/api/v1/namespaces/default/services/kubernetes')).metadata;
    hub.link.target = rebuilt.url;
    await hub.start();
    const uids = async () => (await kubelet.list(services)).map((it) => it.metadata.uid);
    await eventually(async () => expect(await uids()).toEqual([uid]));
    const after = await kubelet.json('/apis/node.k8s.io/v1/runtimeclasses');
    expect(Number(after.metadata.resourceVersion)).toBeLessThan(Number(before.metadata.resourceVersion));
    await restartOffline(hub);
    expect(await uids()).toEqual([uid]);
    expect(await kubelet.json('/apis/node.k8s.io/v1/runtimeclasses')).toEqual(after);
  } finally {
    await rebuilt.stop();
  }
});
