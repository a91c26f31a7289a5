import { readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import {
  type Cluster,
  type ControlPlane,
  createAuthority,
  eventually,
  type Hub,
  node,
  outpost,
  sharedCluster,
  startCluster,
  startHub,
  unique,
  writeKubeconfig,
} from '../../support/index.ts';

const cluster = sharedCluster();
let rebuilt: ControlPlane;
let hub: Hub;

beforeAll(async () => {
  rebuilt = await startCluster();
});
afterAll(() => rebuilt?.stop());
afterEach(() => hub.close());

const kubeconfig = () => String(hub.flags.kubeconfig);
const noted = () => JSON.parse(readFileSync(join(hub.rootDir, 'cache/membership'), 'utf8'));
const ownNode = () => hub.client().request(`/api/v1/nodes?fieldSelector=metadata.name=${hub.nodeName}`);
const queued = () => hub.metric('outpost_outbox_events');

/** A hub that is offline, with its Node in the cache and an Event in the outbox. */
async function member() {
  hub = await startHub();
  const registered = await cluster.admin.create(node({ name: hub.nodeName }));
  await ownNode();
  hub.link.refuse();
  await ownNode();
  await hub.client().create(event());
  await expectCache();
  return registered;
}

function event() {
  const metadata = { namespace: 'default', name: unique('event') };
  return { apiVersion: 'v1', kind: 'Event', metadata, involvedObject: { kind: 'Node', name: hub.nodeName } };
}

async function logIn({ to = cluster as Cluster, ca = to.ca, url = hub.link.url, notAfter = undefined as any } = {}) {
  writeKubeconfig({ url, ca, ...(await to.nodeCertificate(hub.nodeName, { notAfter })) }, kubeconfig());
}

async function expectCache() {
  expect(await ownNode()).toMatchObject({ status: 200, text: expect.stringContaining(hub.nodeName) });
  expect(await queued()).toBe(1);
}

test('a new certificate, an expired one, a CA rotation and a file that is away for a moment keep the cache', async () => {
  await member();
  const next = await createAuthority('next');
  const { pid } = hub;
  for (const [ca, count] of [
    [cluster.ca + next.cert, 2],
    [next.cert, 1],
  ] as const) {
    await logIn({ ca });
    await eventually(() => expect(noted().authorities).toHaveLength(count));
  }
  renameSync(kubeconfig(), `${kubeconfig()}.away`);
  await eventually(() => hub.logs().includes('keeping the last ones'));
  await logIn({ ca: next.cert, notAfter: new Date(Date.now() - 1000) });
  await eventually(async () => (await hub.metric('outpost_credentials_usable')) === 0);
  await expectCache();
  expect(hub.pid).toBe(pid);
  await hub.restart();
  await expectCache();
});

test('a cache from a version that noted no membership is kept', async () => {
  await member();
  await hub.stop();
  rmSync(join(hub.rootDir, 'cache/membership'));
  await hub.start();
  await expectCache();
  expect(noted().nodeName).toBe(hub.nodeName);
});

test("with another cluster's credentials the hub stops, and starts with nothing of the old one", async () => {
  await member();
  await logIn({ to: rebuilt, url: rebuilt.url });
  expect(await hub.daemon.exited).toBe(0);
  await rebuilt.admin.create(node({ name: hub.nodeName }));
  await hub.start();
  expect(hub.logs()).toContain('discarded the cache');
  expect(await queued()).toBe(0);
  expect((await outpost(['cache', 'ls', 'nodes', '--agent=kubelet', `--root-dir=${hub.rootDir}`])).stdout).toContain(
    'No views',
  );
  expect(JSON.stringify(await rebuilt.admin.get('/api/v1/events'))).not.toContain(hub.nodeName);
});

test('while no server settles the doubt nothing is served or lost, and the same Node keeps its cache', async () => {
  await member();
  await hub.stop();
  // As after a CA was replaced in one step.
  writeFileSync(join(hub.rootDir, 'cache/membership'), JSON.stringify({ ...noted(), authorities: ['sha256:0'] }));
  hub.launch();
  await eventually(() => hub.logs().includes('nothing is served'));
  await expect(ownNode()).rejects.toThrow('ECONNREFUSED');
  await hub.link.restore();
  await eventually(async () => (await hub.admin('/v1/readyz')).status === 200);
  hub.link.refuse();
  expect((await ownNode()).text).toContain(hub.nodeName);
  expect(hub.logs()).not.toContain('discarded');
});

test('without credentials the hub stops; the same ones bring the cache back, and a new join does not', async () => {
  const registered = await member();
  const text = readFileSync(kubeconfig());
  rmSync(kubeconfig());
  expect(await hub.daemon.exited).toBe(0);
  const departed = JSON.stringify(noted());
  writeFileSync(kubeconfig(), text);
  await hub.start();
  await expectCache();

  await hub.stop();
  writeFileSync(join(hub.rootDir, 'cache/membership'), departed);
  await cluster.admin.delete(registered);
  await logIn();
  await hub.link.restore();
  await hub.start();
  expect(hub.logs()).toContain('discarded the cache');
  expect(await queued()).toBe(0);
});

test('a doubt does not cost a cache whose key is out of reach while the link is down', async () => {
  await member();
  await hub.stop();
  const file = (name: string) => join(hub.rootDir, 'cache', name);
  writeFileSync(file('membership'), JSON.stringify({ ...noted(), departed: 'other credentials' }));
  renameSync(file('key'), file('key.away'));
  await hub.link.restore();
  hub.link.reset();
  hub.link.resetCounts();
  hub.launch();
  await eventually(() => hub.link.connections > 1);
  await hub.stop();
  expect(hub.logs()).not.toContain('discarded');
  renameSync(file('key.away'), file('key'));
  await hub.link.restore();
  await hub.start();
  hub.link.refuse();
  expect((await ownNode()).text).toContain(hub.nodeName);
});
