import { randomUUID } from 'node:crypto';
import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { DatabaseSync } from 'node:sqlite';
import { afterEach, beforeEach, expect, test } from '@jest/globals';
import { eventually, type Hub, pod, sharedCluster, startHub, tempDir } from '../../support/index.ts';
import { namesOf, restartOffline, restoreLink, streaming } from './outage.ts';

/** A change to one pod, at any moment, must never cost the node its boot. The test plays kubelet. */
const cluster = sharedCluster();
const { admin } = cluster;
let hub: Hub;
let namespace: string;
let kubeletRoot: string;
let ownPods: string;
let steady: any;

const create = (name: string) => admin.create(pod({ namespace, name }, { nodeName: hub.nodeName }));
const forceDelete = ({ metadata }: any) =>
  admin.request(`/api/v1/namespaces/${namespace}/pods/${metadata.name}?gracePeriodSeconds=0`, { method: 'DELETE' });
const label = (value: string) => admin.patch(steady, { metadata: { labels: { value } } });

/** The directories that kubelet makes for a pod. */
function takeOn(uid: string, parts = ['plugins', 'volumes', 'containers']) {
  for (const part of parts) mkdirSync(join(kubeletRoot, 'pods', uid, part), { recursive: true });
}

async function listAndWatch() {
  const { metadata } = (await hub.client().request(ownPods)).json();
  return hub.client().watch(`${ownPods}&resourceVersion=${metadata.resourceVersion}`);
}

/** The pods that kubelet gets after a crash, with the link down. */
async function boot() {
  await hub.kill();
  hub.link.refuse();
  await hub.start();
  return namesOf(await hub.client().list(ownPods));
}

beforeEach(async () => {
  kubeletRoot = tempDir();
  namespace = await cluster.namespace();
  hub = await startHub({ flags: { 'kubelet-root-dir': kubeletRoot } });
  ownPods = `/api/v1/pods?fieldSelector=spec.nodeName%3D${hub.nodeName}`;
  steady = await create('steady');
  await hub.client().list(ownPods);
  takeOn(steady.metadata.uid);
  await hub.restart();
});
afterEach(() => hub.close());

test.each<[string, () => Promise<any>]>([
  [
    'an event',
    async () => {
      const watch = await listAndWatch();
      void create('new');
      return (await watch.until(({ type }) => type === 'ADDED')).at(-1)!.object;
    },
  ],
  ['a list', () => create('new').then(async () => (await hub.client().list(ownPods))[0])],
  [
    'a streaming list',
    async () => {
      const created = await create('new');
      await (await hub.client().watch(`${ownPods}&${streaming}`)).until(({ type }) => type === 'BOOKMARK');
      return created;
    },
  ],
])('a pod that kubelet learnt of by %s just before a crash is in the list', async (_, learn) => {
  takeOn((await learn()).metadata.uid);
  expect(await boot()).toEqual(['new', 'steady']);
});

test('a pod that was deleted just before a crash is gone, even where kubelet made its directory too late', async () => {
  const watch = await listAndWatch();
  const brief = await create('brief');
  await forceDelete(brief);
  await watch.until(({ type }) => type === 'DELETED');
  await hub.kill();
  takeOn(brief.metadata.uid);
  expect(await boot()).toEqual(['steady']);
});

test('so is a pod that one list brought and the next one lacked', async () => {
  const brief = await create('brief');
  await hub.client().list(ownPods);
  await forceDelete(brief);
  await hub.client().list(ownPods);
  await hub.stop();
  takeOn(brief.metadata.uid);
  expect(await boot()).toEqual(['steady']);
});

test('a kubelet that resumes from beyond the disk gets no older list, and the next boot still gets one', async () => {
  const { metadata } = await label('lost-in-a-crash');
  await restartOffline(hub);
  const watch = await hub.client().watch(`${ownPods}&resourceVersion=${metadata.resourceVersion}`);
  expect((await hub.client().request(ownPods)).status).toBe(503);
  watch.close();
  await hub.stop();
  expect(await boot()).toEqual(['steady']);
});

test('a pod that comes while the list is being mended after a gap survives a second crash', async () => {
  const { metadata } = await label('lost-in-a-crash');
  const created = await create('new');
  const watch = await hub.client().watch(`${ownPods}&resourceVersion=${metadata.resourceVersion}`);
  await watch.until(({ type }) => type === 'ADDED');
  takeOn(created.metadata.uid);
  expect(await boot()).toEqual(['new', 'steady']);
});

test('a hung disk delays a new pod but does not withhold it', async () => {
  const watch = await listAndWatch();
  const lock = new DatabaseSync(join(hub.rootDir, 'cache/cache.db'));
  lock.exec('PRAGMA busy_timeout = 60000; BEGIN IMMEDIATE');
  const created = await create('new');
  await watch.until(({ type }) => type === 'ADDED');
  takeOn(created.metadata.uid, ['plugins', 'volumes']);
  await hub.kill();
  lock.exec('ROLLBACK');
  expect(await boot()).toEqual(['steady']);
});

test('a list is refused while it lacks a pod that has run, as after kubelet went past the hub', async () => {
  const uid = randomUUID();
  await restartOffline(hub);
  takeOn(uid);
  expect((await hub.client().request(ownPods)).status).toBe(503);
  expect(hub.logs()).toContain(uid);
  await restoreLink(hub);
  await hub.client().list(ownPods);
  await restartOffline(hub);
  await eventually(async () => expect(namesOf(await hub.client().list(ownPods))).toEqual(['steady']));
});
