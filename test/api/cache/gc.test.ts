import { randomBytes, randomUUID } from 'node:crypto';
import { cpSync, mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, expect, jest, test } from '@jest/globals';
import type { ListBody } from '../../../src/wire/list.ts';
import { bookmark, watchResponse } from '../../../src/wire/watch.ts';
import { configMap, eventually, pod, secret, sharedCluster, tempDir, times, unique } from '../../support/index.ts';
import { cacheInProcess } from './in-process.ts';
import { accountOf } from './outage.ts';

const cluster = sharedCluster();
const { admin } = cluster;
const day = 24 * 3600;
let node: Awaited<ReturnType<typeof cacheInProcess>>;

afterEach(async () => {
  jest.restoreAllMocks();
  await node.cache.close();
});

/** kubelet watches its pods from this version, and a minute later the server sends a bookmark, just beyond it. */
async function passBookmark(from: string) {
  const version = String(Number(from) + 1);
  const { intercept } = node.between;
  node.between.intercept = async () =>
    watchResponse('protobuf', [bookmark('protobuf', { apiVersion: 'v1', kind: 'Pod' }, version)]);
  await node.ask(`${node.ownPods}&watch=true&resourceVersion=${from}`);
  Object.assign(node.between, { intercept });
  return version;
}

async function listPods() {
  const { body } = await node.start(node.ownPods);
  return (await (body as ListBody).read(() => {})).resourceVersion;
}

/** A pod with one of everything, each read as kubelet and the pod itself would. */
async function startPod() {
  const namespace = await cluster.namespace();
  const volume = unique('volume');
  const storage = { accessModes: ['ReadWriteOnce'], storageClassName: '' };
  const claim = { namespace, name: 'data' };
  const [fixed, password] = await admin.createAll([
    { ...configMap({ namespace, name: 'fixed' }), immutable: true },
    secret({ namespace, name: 'password' }),
    secret({ namespace, name: 'own' }),
    {
      apiVersion: 'v1',
      kind: 'PersistentVolumeClaim',
      metadata: claim,
      spec: { ...storage, volumeName: volume, resources: { requests: { storage: '1Mi' } } },
    },
    {
      apiVersion: 'v1',
      kind: 'PersistentVolume',
      metadata: { name: volume },
      spec: { ...storage, capacity: { storage: '1Mi' }, hostPath: { path: '/data' }, claimRef: claim },
    },
    { apiVersion: 'resource.k8s.io/v1', kind: 'ResourceClaim', metadata: { namespace, name: 'gpu' }, spec: {} },
    { apiVersion: 'storage.k8s.io/v1', kind: 'CSINode', metadata: { name: node.nodeName }, spec: { drivers: [] } },
  ]);
  const env = [{ name: 'PASSWORD', valueFrom: { secretKeyRef: { name: 'password', key: 'key' } } }];
  const volumes = [
    { name: 'scratch', configMap: { name: 'fixed' } },
    { name: 'data', persistentVolumeClaim: { claimName: 'data' } },
  ];
  const resourceClaims = [{ name: 'gpu', resourceClaimName: 'gpu' }];
  const object = await admin.create(
    pod({ namespace, name: 'web' }, { nodeName: node.nodeName, env, volumes, resourceClaims }),
  );
  await cluster.grant(accountOf(namespace), [{ resources: ['secrets', 'configmaps'] }], namespace);
  const self = { token: await cluster.token(namespace), agent: 'coredns' };
  const base = `/api/v1/namespaces/${namespace}`;
  const reads: Record<string, Parameters<typeof node.ask>> = {
    configMap: [`${base}/configmaps?fieldSelector=metadata.name%3Dfixed`],
    secret: [`${base}/secrets?fieldSelector=metadata.name%3Dpassword`],
    claim: [`${base}/persistentvolumeclaims/data`],
    volume: [`/api/v1/persistentvolumes/${volume}`],
    device: [`/apis/resource.k8s.io/v1/namespaces/${namespace}/resourceclaims/gpu`],
    drivers: [`/apis/storage.k8s.io/v1/csinodes/${node.nodeName}`],
    ownSecret: [`${base}/secrets/own`, self],
    ownList: [`${base}/configmaps`, self],
  };
  await node.ask(node.ownPods);
  for (const read of Object.values(reads))
    await eventually(async () => expect((await node.ask(...read)).status).toBe(200));
  const kept = async () => {
    const names: string[] = [];
    for (const [name, read] of Object.entries(reads))
      if ((await node.offline(...read)).status === 200) names.push(name);
    return names;
  };
  return { object, fixed, password, reads, kept };
}

test('what a pod needs stays for as long as the pod, its Secrets go soon after it, and the rest after a day', async () => {
  node = await cacheInProcess();
  const { object, reads, kept } = await startPod();
  await node.ask('/version', { agent: 'kube-proxy' });
  await node.pass(1);
  await node.pass(day - 10);
  expect(node.cache.report().views).toBeGreaterThan(Object.keys(reads).length + 1);
  await node.ask(node.ownPods);
  await node.pass(10);
  expect((await node.offline('/version', { agent: 'kube-proxy' })).status).toBe(503);
  expect(await kept()).toEqual(Object.keys(reads));

  await admin.delete(object);
  await node.ask(node.ownPods);
  await node.pass(1);
  await eventually(() => node.open.size === 0);
  await node.pass(60);
  expect(await kept()).toEqual(['configMap', 'claim', 'volume', 'device', 'drivers', 'ownList']);
  await node.pass(day);
  expect(await kept()).toEqual(['drivers']);
});

test('nothing ages while the link is down, or when the clock jumps', async () => {
  node = await cacheInProcess();
  const { reads, kept } = await startPod();
  await node.ask('/version');
  node.link.online = false;
  await node.pass(400 * day);
  node.link.online = true;
  for (const now of [0, Date.UTC(2036, 0)]) {
    jest.spyOn(Date, 'now').mockReturnValue(now);
    await node.pass(10);
    await node.cache.close();
    node = await cacheInProcess(node.options, node.nodeName);
    expect((await node.offline('/version')).status).toBe(200);
  }
  jest.restoreAllMocks();
  expect(await kept()).toEqual(Object.keys(reads));
});

test('the hub keeps fresh what kubelet no longer watches, and fetches what is missing', async () => {
  node = await cacheInProcess();
  const { password, fixed, reads } = await startPod();
  const stale = async (name: string, text: string) => {
    await node.pass(20);
    expect((await node.offline(...reads[name])).text).toContain(text);
  };
  await node.pass(1);
  await node.pass(20);
  await admin.patch(password, { stringData: { key: 'rotated' } });
  await eventually(() => stale('secret', 'rotated'));

  await admin.delete(fixed);
  await admin.create({
    ...configMap(fixed.metadata, { key: 'made anew' }),
    metadata: { name: 'fixed', namespace: fixed.metadata.namespace },
    immutable: true,
  });
  await admin.patch(reads.claim[0], { metadata: { labels: { changed: 'later' } } });
  await node.pass(600);
  await eventually(() => stale('configMap', 'made anew'));
  await eventually(() => stale('claim', 'later'));
  const watched = [...node.open].filter(({ verb }) => verb === 'watch').map(({ options }) => options.fieldSelector);
  expect(watched.sort()).toEqual(['metadata.name=kube-root-ca.crt', 'metadata.name=password']);

  await node.cache.close();
  node = await cacheInProcess({}, node.nodeName);
  await node.ask(node.ownPods);
  await eventually(() => stale('volume', '/data'));
});

test("at --cache-max-size the least used views go, and kubelet's last", async () => {
  node = await cacheInProcess({ cacheMaxSize: 200_000 });
  const namespace = await cluster.namespace();
  await cluster.grant(accountOf(namespace), [{ resources: ['configmaps'] }], namespace);
  const app = { token: await cluster.token(namespace), agent: 'coredns' };
  await admin.createAll(
    times(8, (i) => configMap({ namespace, name: `big-${i}` }, { noise: randomBytes(40_000).toString('base64') })),
  );
  const path = (i: number) => `/api/v1/namespaces/${namespace}/configmaps/big-${i}`;
  await node.ask(node.ownPods);
  for (let i = 0; i < 8; i++) {
    await node.pass(10);
    await node.ask(path(i), app);
    await node.offline(path(0), app);
    await node.cache.store.flush();
  }
  await node.ask(`/api/v1/namespaces/${namespace}/configmaps?labelSelector=!too-large`, app);
  await node.cache.store.flush();

  const statuses: number[] = [];
  for (const i of [0, 1, 2, 7]) statuses.push((await node.offline(path(i), app)).status);
  expect(statuses).toEqual([200, 503, 503, 200]);
  expect((await node.offline(node.ownPods)).status).toBe(200);
  expect(node.cache.report().bytes).toBeLessThanOrEqual(200_000);
  expect(node.cache.report().evicted).toBeGreaterThan(3);
});

test('one caller keeps at most a thousand views, and those that it watches are among them', async () => {
  node = await cacheInProcess();
  const namespace = await cluster.namespace();
  const maps = `/api/v1/namespaces/${namespace}/configmaps`;
  await cluster.grant(accountOf(namespace), [{ resources: ['configmaps'] }], namespace);
  const app = { token: await cluster.token(namespace), agent: 'coredns' };
  await node.ask(node.ownPods);
  await node.ask(maps, app);
  const leave = new AbortController();
  const watch = node.ask(`${maps}?watch=true`, { ...app, signal: leave.signal }).catch(() => {});
  for (let i = 0; i < 1020; i++) await node.ask(`/version?pretty=${i}`, app);
  expect((await node.offline(maps, app)).status).toBe(200);
  leave.abort();
  await watch;
  expect(node.cache.report().views).toBe(1001);
  expect((await node.offline('/version?pretty=0', app)).status).toBe(503);
  expect((await node.offline('/version?pretty=1019', app)).status).toBe(200);
  expect((await node.offline(node.ownPods)).status).toBe(200);
});

test('a pod list that lacks a newer pod on disk is not served; the leftovers of older and static pods do not count', async () => {
  node = await cacheInProcess();
  const onDisk = (uid: string) => mkdirSync(join(node.options.kubeletRootDir, 'pods', uid), { recursive: true });
  onDisk(randomUUID());
  const { object } = await startPod();
  onDisk(object.metadata.uid);
  onDisk(randomBytes(16).toString('hex'));
  await node.cache.close();
  node = await cacheInProcess(node.options, node.nodeName);
  expect((await node.offline(node.ownPods)).text).toContain(object.metadata.uid);
  onDisk(randomUUID());
  expect((await node.offline(node.ownPods)).status).toBe(503);

  const version = await listPods();
  await eventually(async () => (await node.offline(node.ownPods)).status === 200);
  onDisk(randomUUID());
  await passBookmark(version);
  await eventually(async () => (await node.offline(node.ownPods)).status === 200);
});

test('a running kubelet that is ahead by the bookmarks of a killed hub does not cost it the pod list', async () => {
  node = await cacheInProcess();
  const saved = await passBookmark(await listPods());
  await node.cache.store.flush();
  const unsaved = await passBookmark(saved);
  const rootDir = tempDir();
  cpSync(node.options.rootDir, rootDir, { recursive: true });
  for (let restart = 0; restart < 2; restart++) {
    await node.cache.close();
    node = await cacheInProcess({ rootDir }, node.nodeName);
  }
  const watch = `${node.ownPods}&watch=true&resourceVersion=${unsaved}`;
  expect((await node.offline(watch, { signal: AbortSignal.abort() })).status).toBe(200);
  expect((await node.offline(node.ownPods)).status).toBe(200);
});

test('what kubelet has read stays while a pod of that time remains, across restarts, but for Secrets', async () => {
  node = await cacheInProcess();
  const { object, reads } = await startPod();
  const { namespace } = object.metadata;
  const unnamed = [`/api/v1/namespaces/${namespace}/serviceaccounts/default`, '/apis/certificates.k8s.io/v1'];
  const statuses = async (paths: string[]) => {
    const found: number[] = [];
    for (const path of paths) found.push((await node.offline(path)).status);
    return found;
  };
  const passDays = async () => {
    for (let days = 0; days < 2; days++) await node.ask(node.ownPods).then(() => node.pass(day));
  };
  const older = await admin.create(pod({ namespace, name: 'older' }, { nodeName: node.nodeName }));
  await node.ask(node.ownPods);
  for (const path of unnamed) await eventually(async () => expect((await node.ask(path)).status).toBe(200));
  await node.pass(1);
  await admin.create(pod({ namespace, name: 'younger' }, { nodeName: node.nodeName }));
  await admin.delete(object);
  await node.ask(node.ownPods);
  await node.pass(1);
  await eventually(() => node.open.size === 0);
  await node.pass(60);
  expect(await statuses([reads.secret[0]])).toEqual([503]);

  await node.cache.close();
  node = await cacheInProcess(node.options, node.nodeName);
  await passDays();
  expect(await statuses(unnamed)).toEqual([200, 200]);
  await admin.delete(older);
  await passDays();
  expect(await statuses(unnamed)).toEqual([503, 503]);
});

test('beside a pod that stays, what kubelet read for short-lived ones is bounded and pushes out nothing else', async () => {
  node = await cacheInProcess();
  await startPod();
  await node.ask('/apis/certificates.k8s.io/v1');
  await node.pass(1);
  const before = node.cache.report().views;
  // As for the pods of 600 Jobs, which the node may no longer read.
  node.between.intercept = async (request, send) => {
    const name = request.target?.name ?? '';
    if (!name.startsWith('job-')) return send(request);
    const body = JSON.stringify({ apiVersion: 'v1', kind: 'ServiceAccount', metadata: { namespace: 'jobs', name } });
    return { status: 200, headers: { 'content-type': 'application/json' }, body: Buffer.from(body) };
  };
  for (let i = 0; i < 600; i++) await node.ask(`/api/v1/namespaces/jobs/serviceaccounts/job-${i}`);
  await node.pass(day);
  expect(node.cache.report().views - before).toBeGreaterThanOrEqual(512);
  expect(node.cache.report().views - before).toBeLessThan(520);
  expect((await node.offline('/apis/certificates.k8s.io/v1')).status).toBe(200);
});
