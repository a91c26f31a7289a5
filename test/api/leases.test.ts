import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import {
  type Client,
  eventually,
  type Hub,
  outpost,
  protobuf,
  sharedCluster,
  startHub,
  startScheduler,
  toArguments,
} from '../support/index.ts';
import { accountOf, cutLink, restoreLink } from './cache/outage.ts';

const HANDED = 'race reboot rival dead remote rights revoked created deleted labels formats scheduler'.split(' ');
const cluster = sharedCluster();
let hub: Hub;
let namespace: string;
let app: Client;

beforeAll(async () => {
  namespace = await cluster.namespace();
  const flags = { 'offline-leases': HANDED.map((name) => `${namespace}/${name}`), 'heartbeat-interval-seconds': 1 };
  // Only `app` is cached, so the Leases are tried with and without a copy in the cache.
  hub = await startHub({ flags: { ...flags, 'cache-agents': 'app' } });
  app = (await account('app')).client;
});
afterEach(() => restoreLink(hub));
afterAll(() => hub.close());

const collection = () => `/apis/coordination.k8s.io/v1/namespaces/${namespace}/leases`;
const path = (name: string) => `${collection()}/${name}`;
const microTime = (ago = 0) => new Date(Date.now() - ago).toISOString().replace('Z', '123Z');
const specOf = (holderIdentity: string, ago = 0) => ({
  holderIdentity,
  leaseDurationSeconds: 600,
  renewTime: microTime(ago),
});
const lease = (name: string, holder: string, ago = 0) => ({
  apiVersion: 'coordination.k8s.io/v1',
  kind: 'Lease',
  metadata: { namespace, name },
  spec: specOf(holder, ago),
});
const heldBy = (object: any, holder: string, ago = 0) => ({ ...object, spec: specOf(holder, ago) });
const put = (client: Client, body: any) => client.request(path(body.metadata.name), { method: 'PUT', body });
const post = (client: Client, body: any) => client.request(collection(), { method: 'POST', body });
const inCluster = (name: string) => cluster.admin.get(path(name));
const HOUR = 3_600_000;

async function account(name: string, verbs = ['get', 'update', 'create']) {
  const rules = [{ apiGroups: ['coordination.k8s.io'], resources: ['leases'], verbs }];
  const token = await cluster.token(namespace, name);
  const revoke = await cluster.grant(accountOf(namespace, name), rules, namespace);
  return { client: hub.podClient({ token, agent: name }), revoke };
}

async function reportOf(name: string) {
  const { leases } = (await hub.admin('/v1/status')).json();
  return leases.items.find((it: any) => it.name === `${namespace}/${name}`);
}

const reported = (name: string, expected: Record<string, unknown>) =>
  eventually(async () => expect(await reportOf(name)).toMatchObject(expected));

/** Makes `a` the holder through the hub, which sees `app` use each verb. */
async function lead(name: string) {
  await app.create(lease(name, 'a'));
  const held = await app.update(heldBy(await app.get(path(name)), 'a'));
  await reported(name, { held: 'here', candidates: 1 });
  return held;
}

test('offline, one of many updates of a version wins, and its version still works after the return', async () => {
  const before = await lead('race');
  await cutLink(hub);
  const answers = await Promise.all([...'abcdef'].map((holder) => put(app, heldBy(before, holder))));
  expect(answers.map(({ status }) => status).sort()).toEqual([200, 409, 409, 409, 409, 409]);
  expect(answers.find(({ status }) => status === 409)!.json()).toMatchObject({ kind: 'Status', reason: 'Conflict' });
  const won = answers.find(({ status }) => status === 200)!.json();
  expect(await app.get(won)).toEqual(won);
  expect((await post(app, lease('race', 'g'))).json()).toMatchObject({ code: 409, reason: 'AlreadyExists' });
  expect((await put(cluster.admin, won)).status).toBe(409);
  const labels = { lease: `${namespace}/race` };
  expect(await hub.metric('outpost_lease_pending', labels)).toBe(1);
  expect(await hub.metric('outpost_lease_offline_writes_total', { ...labels, outcome: 'conflict' })).toBe(6);
  const { stdout } = await outpost(['status', `--serve-port=${hub.flags['serve-port']}`]);
  expect(stdout).toContain(`${namespace}/race is held on this node; 1 candidate; waits to be written back`);

  await restoreLink(hub);
  await reported('race', { pending: false, returns: { written: 1 } });
  expect((await inCluster('race')).spec).toEqual(won.spec);
  expect((await put(app, heldBy(before, 'g'))).status).toBe(409);

  // The link fails again before the holder has learnt the server's version.
  await cutLink(hub);
  const again = await app.update(heldBy(won, won.spec.holderIdentity));
  await restoreLink(hub);
  const renewed = await app.update(heldBy(again, won.spec.holderIdentity));
  expect(await inCluster('race')).toEqual(renewed);
  expect((await put(app, again)).status).toBe(409);
});

test('the holder outlives kill -9, with a version from before the outage or from during it', async () => {
  const first = await lead('reboot');
  await hub.restart();
  const unsaved = await app.update(heldBy(first, 'a'));
  await hub.kill();
  hub.link.refuse();
  await hub.start();
  const handedOver = await app.update(heldBy(await app.update(heldBy(unsaved, 'a')), 'b'));
  await hub.kill();
  await hub.start();
  expect(await app.get(handedOver)).toEqual(handedOver);
  expect((await put(app, heldBy(unsaved, 'a'))).status).toBe(409);

  await restoreLink(hub);
  await eventually(async () => expect((await inCluster('reboot')).spec).toEqual(handedOver.spec));
  expect((await put(app, heldBy(handedOver, 'b'))).status).toBe(200);
});

test('a live rival in the cluster wins, and one whose term has run out does not', async () => {
  const [contested, abandoned] = [await lead('rival'), await lead('dead')];
  await cutLink(hub);
  const [loser, keeper] = [await app.update(heldBy(contested, 'a')), await app.update(heldBy(abandoned, 'a'))];
  const rival = await cluster.admin.update(heldBy(contested, 'cloud'));
  await cluster.admin.update(heldBy(abandoned, 'cloud', HOUR));

  await restoreLink(hub);
  expect((await put(app, heldBy(loser, 'a'))).status).toBe(409);
  expect(await app.get(rival)).toEqual(rival);
  expect(await reportOf('rival')).toMatchObject({ held: 'elsewhere', returns: { lost: 1, written: 0 } });
  expect((await put(app, heldBy(keeper, 'a'))).status).toBe(200);
  expect((await inCluster('dead')).spec.holderIdentity).toBe('a');
});

test('nobody takes a Lease offline from a holder elsewhere that was live, even one with a slow clock', async () => {
  const expired = await cluster.admin.create(lease('remote', 'cloud', 2 * HOUR));
  await app.get(expired);
  await reported('remote', { held: 'free', candidates: 1 });
  const live = await cluster.admin.update(heldBy(expired, 'cloud', HOUR));
  await app.get(live);
  await cutLink(hub);
  const seen = await app.get(live);
  expect(seen.spec).toEqual(live.spec);
  const refusal = (await put(app, heldBy(seen, 'a'))).json();
  expect(refusal).toMatchObject({ code: 503, message: expect.stringContaining('live holder outside this node') });
});

test('a caller may do offline only what the server last allowed it', async () => {
  await lead('rights');
  const [standby, reader, dismissed, stranger] = await Promise.all([
    account('standby'),
    account('reader', ['get']),
    account('dismissed'),
    account('stranger'),
  ]);
  for (const { client } of [standby, reader, dismissed]) await client.get(path('rights'));
  await stranger.client.request(path('other'));
  await reported('rights', { candidates: 3 });
  await dismissed.revoke();
  const current = await inCluster('rights');
  expect((await put(dismissed.client, current)).status).toBe(403);

  await cutLink(hub);
  const impersonating = app.with({ headers: { 'impersonate-user': 'admin' } });
  for (const client of [dismissed.client, stranger.client, impersonating, hub.podClient(), hub.client()]) {
    expect((await client.request(path('rights'))).status).toBe(503);
    expect((await put(client, heldBy(current, 'x'))).status).toBe(503);
  }
  expect((await reader.client.get(current)).spec).toEqual(current.spec);
  expect((await put(reader.client, heldBy(current, 'x'))).status).toBe(503);
  expect((await app.request(`${path('rights')}?dryRun=All`, { method: 'PUT', body: current })).status).toBe(503);
  expect((await app.request(path('rights'), { method: 'DELETE' })).status).toBe(503);
  expect((await put(standby.client, heldBy(current, 'standby'))).status).toBe(200);
});

test('the write-back has no more rights than its writer has by then', async () => {
  const { client, revoke } = await account('leaver');
  const before = await client.update(heldBy(await lead('revoked'), 'a'));
  await reported('revoked', { candidates: 2 });
  await cutLink(hub);
  await client.update(heldBy(before, 'b'));
  await revoke();
  await restoreLink(hub);
  await reported('revoked', { pending: false, candidates: 1, returns: { refused: 1 } });
  expect(await inCluster('revoked')).toEqual(before);
});

test('a Lease that was missing is created offline, and in the cluster after the return', async () => {
  expect((await app.request(path('created'))).status).toBe(404);
  await reported('created', { held: 'free', candidates: 1 });
  await cutLink(hub);
  expect((await app.request(path('created'))).json()).toMatchObject({ code: 404, reason: 'NotFound' });
  expect((await post(app, lease('not-handed', 'a'))).status).toBe(503);
  const created = await post(app, lease('created', 'a'));
  expect(created.status).toBe(201);
  await restoreLink(hub);
  const renewed = await app.update(heldBy(created.json(), 'a'));
  expect(await inCluster('created')).toEqual(renewed);
});

test('a Lease that was deleted in the cluster during the outage comes back with its holder', async () => {
  const before = await lead('deleted');
  await cutLink(hub);
  const offline = await app.update(heldBy(before, 'a'));
  await cluster.admin.delete(before);
  await restoreLink(hub);
  expect((await app.get(before)).spec).toEqual(offline.spec);
  expect(await reportOf('deleted')).toMatchObject({ held: 'here', returns: { written: 1 } });
});

test('a label that was set in the cluster during the outage stays', async () => {
  const before = await lead('labels');
  await cutLink(hub);
  const offline = await app.update(heldBy(before, 'b'));
  await cluster.admin.patch(before, { metadata: { labels: { team: 'shop' } } });
  await restoreLink(hub);
  expect((await put(app, heldBy(offline, 'b'))).status).toBe(409);
  expect(await app.get(before)).toMatchObject({ metadata: { labels: { team: 'shop' } }, spec: offline.spec });
});

test('JSON and protobuf clients share a Lease, and a malformed one is refused', async () => {
  const before = await lead('formats');
  await cutLink(hub);
  const { metadata } = before;
  for (const [status, body] of [
    [422, { ...before, spec: { leaseDurationSeconds: 0 } }],
    [422, { ...before, spec: { holderIdentity: 7 } }],
    [422, { ...before, spec: { renewTime: 'now' } }],
    [422, { ...before, metadata: { ...metadata, ownerReferences: [{ kind: 1 }] } }],
    [422, { ...before, metadata: { ...metadata, resourceVersion: undefined } }],
    [409, { ...before, metadata: { ...metadata, uid: 'another' } }],
    [400, { ...before, metadata: { ...metadata, name: 'race' } }],
    [503, { ...before, metadata: { ...metadata, annotations: { large: 'x'.repeat(40_000) } } }],
    [503, '{"metadata":'],
  ] as const) {
    expect((await app.request(path('formats'), { method: 'PUT', body })).status).toBe(status);
  }
  const spec = { ...specOf('b'), acquireTime: '2026-03-01T12:00:00.000042Z', leaseTransitions: 0 };
  await app.update({ ...before, metadata: { ...metadata, labels: { team: 'shop' } }, spec });
  const binary = { accept: protobuf, headers: { 'content-type': protobuf } };
  const read = await app.request(path('formats'), binary);
  expect(read.headers['content-type']).toBe(protobuf);
  const written = await app.request(path('formats'), { ...binary, method: 'PUT', body: read.body });
  expect(written.status).toBe(200);

  await restoreLink(hub);
  expect((await app.request(path('formats'), { ...binary, method: 'PUT', body: written.body })).status).toBe(200);
  expect(await inCluster('formats')).toMatchObject({ metadata: { labels: { team: 'shop' } }, spec });
});

// `make stress ONLY=leases` has client-go's default times, a silent link, and a real rival.
test('kube-scheduler keeps its Lease through an outage and the return, and yields to a rival that took over', async () => {
  const timing = { leaseDuration: '600s', renewDeadline: '300s', retryPeriod: '200ms' };
  const scheduler = await startScheduler(app.options, namespace, 'scheduler', timing);
  const renewsOffline = async () => {
    await cutLink(hub);
    const { accepted } = (await reportOf('scheduler')).writes;
    await scheduler.until(async () => (await reportOf('scheduler')).writes.accepted > accepted + 1);
  };
  try {
    await scheduler.until(async () => scheduler.hasLed() && (await reportOf('scheduler')).candidates === 1);
    const { holderIdentity, acquireTime } = (await inCluster('scheduler')).spec;
    await renewsOffline();
    const conflicts = scheduler.conflicts();
    await restoreLink(hub);
    await reported('scheduler', { pending: false });
    const { renewTime } = (await inCluster('scheduler')).spec;
    await scheduler.until(async () => (await inCluster('scheduler')).spec.renewTime > renewTime);
    expect((await inCluster('scheduler')).spec).toMatchObject({ holderIdentity, acquireTime, leaseTransitions: 0 });
    expect(scheduler.conflicts()).toBe(conflicts);

    await renewsOffline();
    const rival = await cluster.admin.patch(path('scheduler'), { spec: specOf('cloud') });
    await restoreLink(hub);
    await scheduler.until(() => scheduler.conflicts() > conflicts);
    expect(await inCluster('scheduler')).toEqual(rival);
  } finally {
    await scheduler.stop();
  }
});

test('doctor warns of a leader that would exit, its fix works, and its rehearsal changes nothing', async () => {
  const { client } = await account('till');
  const warnings = async () => {
    const { stdout } = await outpost(['doctor', '-o', 'json', ...toArguments(hub.flags)]);
    return JSON.parse(stdout).filter(({ message }: any) => message.startsWith('till as'));
  };
  await client.update(heldBy(await client.create(lease('till', 'a')), 'a'));
  const [warning, ...others] = await warnings();
  expect(others).toEqual([]);
  expect(warning).toMatchObject({ level: 'warn', message: expect.stringMatching(/Lease .*\/till.* exits 10 s into/) });

  const named = /`outpost install --offline-leases=([^`]+)`/.exec(warning.fix)![1];
  expect(named.split(',')).toEqual(expect.arrayContaining(hub.flags['offline-leases'] as string[]));
  await hub.restart({ 'offline-leases': named });
  const held = await client.update(heldBy(await client.get(path('till')), 'a'));
  await reported('till', { candidates: 1 });
  const report = await reportOf('till');
  expect(await warnings()).toEqual([]);
  expect(await reportOf('till')).toEqual(report);
  await cutLink(hub);
  expect((await put(client, heldBy(held, 'a'))).status).toBe(200);
});

test.each([
  [
    { 'offline-leases': 'shop/till,kube-node-lease/edge-1' },
    /--offline-leases.*kube-node-lease.*which nodes are alive/,
  ],
  [{ 'offline-leases': 'till' }, /--offline-leases.*"till" is not a Lease's NAMESPACE\/NAME/],
  [{ 'working-mode': 'cloud' }, /--offline-leases needs --working-mode=edge/],
])('the hub does not start with %j', async (flags, message) => {
  const { code, stderr } = await outpost(['serve', ...toArguments({ ...hub.flags, ...flags })]);
  expect(code).not.toBe(0);
  expect(stderr).toMatch(message);
});
