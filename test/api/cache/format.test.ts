import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { DatabaseSync } from 'node:sqlite';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import {
  type Client,
  eventually,
  type Hub,
  outpost,
  prepareHub,
  protobuf,
  sharedCluster,
  tempDir,
} from '../../support/index.ts';
import { namesOf, restoreLink } from './outage.ts';

/** Every version must start offline on the store of the first, since nobody can visit a node after an upgrade. */
const key = 'the key of the store in format-1.sql';
const listedAt = '211';
const podUid = '66693211-2728-4a70-8fc8-53f540dd6c4d';
/** A directory that kubelet had, of a pod that had left. */
const leftover = '00000000-0000-4000-8000-000000000000';

const { admin } = sharedCluster();
const base = '/api/v1/namespaces/default';
let hub: Hub;
let reader: Client;

beforeAll(async () => {
  const kubeletRoot = tempDir();
  mkdirSync(join(kubeletRoot, 'pods', leftover), { recursive: true });
  hub = await prepareHub({ nodeName: 'format-1', flags: { 'kubelet-root-dir': kubeletRoot } });
  const directory = join(hub.rootDir, 'cache');
  mkdirSync(directory);
  writeFileSync(join(directory, 'key'), key);
  const file = new DatabaseSync(join(directory, 'cache.db'));
  file.exec(readFileSync(new URL('format-1.sql', import.meta.url), 'utf8'));
  file.close();
  hub.link.refuse();
  await hub.start();
  reader = hub.podClient({ token: 'known-token', agent: 'coredns' });
});
afterAll(() => hub.close());

test('nothing in it counts as damaged', async () => {
  expect(await outpost(['cache', 'verify', '--root-dir', hub.rootDir])).toMatchObject({ code: 0 });
});

test.each(['application/json', protobuf])("a known token's view in %s has its objects and events", async (accept) => {
  const { status, headers, text } = await reader.request(`${base}/configmaps`, { accept });
  expect([status, headers['content-type']]).toEqual([200, accept]);
  expect(text.match(/added|changed|later|listed|removed/g)).toEqual(['added', 'changed', 'later', 'listed']);
  const watch = await reader.watch(`${base}/configmaps?resourceVersion=${listedAt}`, { accept });
  const events = await watch.until(({ bytes }) => bytes.includes('removed'));
  expect(events.map(({ type }) => type)).toEqual(['ADDED', 'MODIFIED', 'DELETED']);
  watch.close();
});

test("it has kubelet's pods, a document and a 404", async () => {
  const pods = await hub.client().request('/api/v1/pods?fieldSelector=spec.nodeName%3Dformat-1', { accept: protobuf });
  expect(pods.text).toContain(podUid);
  expect(await reader.get('/version')).toMatchObject({ gitVersion: 'v1.34.3' });
  expect((await reader.request(`${base}/services/absent`)).json()).toMatchObject({ code: 404, reason: 'NotFound' });
});

test('the reader of a shared view gets what it was allowed, and no more', async () => {
  expect(namesOf(await reader.list(`${base}/services?fieldSelector=metadata.name%3Dkubernetes`))).toEqual([
    'kubernetes',
  ]);
  expect((await reader.request(`${base}/services`)).status).toBe(503);
});

test("a pod's token is given again, and opens the pod's views even once it has expired", async () => {
  const spec = { boundObjectRef: { kind: 'Pod', apiVersion: 'v1', name: 'web', uid: podUid } };
  const { status } = await hub.client().create({ spec }, `${base}/serviceaccounts/default/token`);
  const pod = reader.with({ token: status.token });
  expect(await pod.get(`${base}/configmaps/listed`)).toMatchObject({ data: { key: 'value' } });
});

test('an accepted author may still queue, and the queued Event is delivered', async () => {
  await reader.create({ apiVersion: 'v1', kind: 'Event', metadata: { namespace: 'default', name: 'another' } });
  await restoreLink(hub);
  const event = await eventually(() => admin.get(`${base}/events/from-format-1`));
  await admin.delete(event);
  expect(event.reason).toBe('Queued');
});
