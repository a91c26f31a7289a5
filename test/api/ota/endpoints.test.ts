import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { conditionOf, setConditions } from '../../support/daemon-sets.ts';
import {
  Client,
  type ClientOptions,
  eventually,
  type Hub,
  outpost,
  pod,
  sharedCluster,
  startHub,
  unique,
} from '../../support/index.ts';
import { accountOf, cutLink, namesOf, restartOffline, restoreLink, storedViews } from '../cache/outage.ts';

const cluster = sharedCluster();
const waiting = { type: 'PodNeedUpgrade', status: 'True', message: 'controllerrevision: new' };
const images = (status: string, revision: string, reason?: string) => ({
  type: 'PodImageReady',
  status,
  reason,
  message: `controllerrevision: ${revision}`,
});
let hub: Hub;
let namespace: string;

const admin = (options: Partial<ClientOptions> = {}, on = hub) => new Client({ url: on.adminUrl, ...options });
const post = (action: string, { metadata }: any, options?: Partial<ClientOptions>, on = hub) =>
  admin(options, on).request(`/openyurt.io/v1/namespaces/${namespace}/pods/${metadata.name}/${action}`, {
    method: 'POST',
  });
const isTerminating = async (one: object) => (await cluster.admin.get(one)).metadata.deletionTimestamp !== undefined;

async function daemonPod(conditions: object[] = [waiting], { kind = 'DaemonSet', nodeName = hub.nodeName } = {}) {
  const ownerReferences = [{ apiVersion: 'apps/v1', kind, name: 'till', uid: 'uid', controller: true }];
  const metadata = { namespace, name: unique('till'), ownerReferences };
  const created = await cluster.admin.create(pod(metadata, { nodeName }));
  await setConditions(cluster, created, { type: 'Ready', status: 'True' }, ...conditions);
  // The node may read its pod a moment after it is created.
  const node = cluster.client(await cluster.nodeCertificate(nodeName));
  await eventually(() => node.get(created));
  return created;
}

async function tokenThatMay(verb: string, resource: string, scope: string | null = namespace) {
  const account = unique('account');
  await cluster.grant(accountOf(namespace, account), [{ resources: [resource], verbs: [verb] }], scope ?? undefined);
  return { token: await cluster.token(namespace, account) };
}

beforeAll(async () => {
  namespace = await cluster.namespace('ota');
  hub = await startHub({ flags: { 'ota-upgrades': true } });
});
afterAll(() => hub?.close());

test('upgrade deletes a pod that waits, once', async () => {
  const one = await daemonPod();
  const { status, text } = await post('upgrade', one);
  expect([status, text]).toEqual([200, `Start updating pod ${namespace}/${one.metadata.name}`]);
  expect(await isTerminating(one)).toBe(true);
  expect(await post('upgrade', one)).toMatchObject({ status: 403, text: expect.stringContaining('terminating') });
});

test.each([
  ['is up to date', [{ ...waiting, status: 'False' }], {}, 403, 'waits for no upgrade'],
  ['has no condition', [], {}, 403, 'waits for no upgrade'],
  ["is a ReplicaSet's", [waiting], { kind: 'ReplicaSet' }, 400, "not a DaemonSet's"],
  ['is on another node', [waiting], { nodeName: 'elsewhere' }, 403, 'not on the node'],
])('a pod that %s is left alone', async (_, conditions, options, status, why) => {
  const one = await daemonPod(conditions, options);
  for (const action of ['upgrade', 'imagepull'])
    expect(await post(action, one)).toMatchObject({ status, text: expect.stringContaining(why) });
  expect(await isTerminating(one)).toBe(false);
});

test('once images have been asked for, upgrade waits until those of the same revision are there', async () => {
  const one = await daemonPod([waiting, images('False', 'new', 'PullImageFail')]);
  const refusal = (why: string) => ({ status: 403, text: expect.stringContaining(why) });
  expect(await post('upgrade', one)).toMatchObject(refusal('could not be pulled'));
  expect((await post('imagepull', one)).text).toBe(
    `Image pre-pull requested for pod ${namespace}/${one.metadata.name}`,
  );
  const asked = await cluster.admin.get(one);
  expect(conditionOf(asked, 'PodImageReady')).toMatchObject({ status: 'False', message: 'controllerrevision: new' });
  expect(asked.status.conditions).toHaveLength(3);
  expect(await post('upgrade', one)).toMatchObject(refusal('still being pulled'));
  await setConditions(cluster, one, images('True', 'old', 'PullImageSuccess'));
  expect(await post('upgrade', one)).toMatchObject(refusal('have changed'));
  await setConditions(cluster, one, images('True', 'new', 'PullImageSuccess'));
  expect((await post('upgrade', one)).status).toBe(200);
});

test('a token is served only what the server lets that token do', async () => {
  const one = await daemonPod();
  const [lister, puller, deleter] = await Promise.all([
    tokenThatMay('list', 'pods', null),
    tokenThatMay('patch', 'pods/status'),
    tokenThatMay('delete', 'pods'),
  ]);
  const unknown = { token: 'unknown' };
  for (const [caller, status] of [
    [puller, 403],
    [unknown, 401],
  ] as const) {
    expect((await admin(caller).request('/pods')).status).toBe(status);
    expect((await post('upgrade', one, caller)).status).toBe(status);
  }
  expect((await post('imagepull', one, deleter)).status).toBe(403);
  // A stranger does not learn whether a pod is here.
  expect((await post('upgrade', { metadata: { name: 'absent' } }, lister)).text).toContain('does not let this token');
  expect(await isTerminating(one)).toBe(false);

  expect(namesOf(await admin(lister).list('/pods'))).toContain(one.metadata.name);
  expect((await post('imagepull', one, puller)).status).toBe(200);
  expect((await post('upgrade', await daemonPod(), deleter)).status).toBe(200);
});

test('a caller with no token must be a trusted program, and the endpoints are off by default', async () => {
  const other = await startHub({ flags: { 'ota-upgrades': true, 'trusted-executables': 'kubelet' } });
  const one = await daemonPod([waiting], { nodeName: other.nodeName });
  const statuses = async () => [
    (await admin({}, other).request('/pods')).status,
    (await post('upgrade', one, {}, other)).status,
    (await post('imagepull', one, {}, other)).status,
    (await admin({}, other).request('/v1/token', { method: 'PUT', body: {} })).status,
  ];
  try {
    expect(await statuses()).toEqual([401, 401, 401, 401]);
    await other.restart({ 'ota-upgrades': undefined, 'trusted-executables': process.execPath });
    expect(await statuses()).toEqual([404, 405, 405, 405]);
    expect(await isTerminating(one)).toBe(false);
  } finally {
    await other.close();
  }
});

test('a trusted program is not the node under a DNS name or an empty token, and a GET upgrades nothing', async () => {
  const one = await daemonPod();
  for (const headers of [{ host: 'shop.example' }, { authorization: '' }])
    expect((await post('upgrade', one, { headers })).status).toBe(401);
  const path = `/openyurt.io/v1/namespaces/${namespace}/pods/${one.metadata.name}/upgrade`;
  expect((await admin().request(path)).status).toBe(405);
  expect(await isTerminating(one)).toBe(false);
});

test('outpost upgrade pulls, releases, and says why it cannot', async () => {
  const [one, other] = [await daemonPod(), await daemonPod()];
  const run = (...args: string[]) => outpost(['upgrade', `--kubeconfig=${hub.flags.kubeconfig}`, ...args]);
  expect((await run(`pod/${one.metadata.name}`, '--pull')).stdout).toContain('pre-pull requested');
  expect(await run(one.metadata.name, '-n', namespace)).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('still being pulled'),
  });
  expect((await run(other.metadata.name, `--namespace=${namespace}`)).code).toBe(0);
  expect([await isTerminating(one), await isTerminating(other)]).toEqual([false, true]);
});

test("after an offline restart /pods is the node's last list, for the node alone, and nothing is upgraded", async () => {
  const lister = await tokenThatMay('list', 'pods', null);
  const one = await daemonPod();
  const online = await admin().get('/pods');
  expect(online.kind).toBe('PodList');
  await eventually(async () => JSON.stringify(await storedViews(hub)).includes('pods'));
  const later = await daemonPod();
  const stored = ['cache', 'get', 'pods', '--root-dir', hub.rootDir, '-o', 'json'];
  await eventually(async () => (await outpost(stored)).stdout.includes(later.metadata.name));
  await restartOffline(hub);
  await cutLink(hub);
  try {
    const items = await admin().list('/pods');
    expect(items).toEqual(expect.arrayContaining(online.items));
    expect(namesOf(items)).toContain(later.metadata.name);
    expect((await admin(lister).request('/pods')).status).toBe(503);
    for (const action of ['upgrade', 'imagepull']) expect((await post(action, one)).status).toBe(503);
    const { code, stderr } = await outpost(['upgrade', `--kubeconfig=${hub.flags.kubeconfig}`, one.metadata.name]);
    expect([code, stderr]).toEqual([1, expect.stringContaining('when the link is back')]);
  } finally {
    await restoreLink(hub);
  }
});
