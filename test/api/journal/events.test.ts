import { afterAll, afterEach, beforeAll, beforeEach, expect, test } from '@jest/globals';
import {
  type Client,
  collectionOf,
  configMap,
  eventually,
  freePort,
  type Hub,
  outpost,
  pathOf,
  protobuf,
  sharedCluster,
  startHub,
  times,
} from '../../support/index.ts';

const cluster = sharedCluster();
let hub: Hub;
let namespace: string;

beforeAll(async () => {
  hub = await startHub();
});
afterAll(() => hub.close());
beforeEach(async () => {
  namespace = await cluster.namespace();
});
afterEach(() => reconnect());

const event = (name: string, more = {}) => ({
  apiVersion: 'v1',
  kind: 'Event',
  metadata: { namespace, name },
  involvedObject: { kind: 'Pod', namespace, name: 'till' },
  reason: 'Pulled',
  count: 1,
  ...more,
});

const newStyleEvent = (name: string) => ({
  apiVersion: 'events.k8s.io/v1',
  kind: 'Event',
  metadata: { namespace, name },
  regarding: { kind: 'Pod', namespace, name: 'till' },
  eventTime: '2030-01-01T00:00:00.000000Z',
  reportingController: 'example.com/till',
  reportingInstance: 'till',
  type: 'Normal',
  reason: 'Opened',
  action: 'Open',
});

const post = async (client: Client, body: object, query = '') =>
  (await client.request(`${collectionOf(body)}${query}`, { method: 'POST', body })).status;
const repeat = (client: Client, object: object, patch: object) =>
  client.patch(object, patch, 'strategic-merge-patch+json');
const dropped = (reason: string) => hub.metric('outpost_outbox_dropped_total', { reason });

/** What the server has, in the order of the last writes. */
async function stored() {
  const events = await cluster.admin.list(`/api/v1/namespaces/${namespace}/events`);
  return events.sort((a, b) => a.metadata.resourceVersion - b.metadata.resourceVersion);
}
const storedNames = async () => (await stored()).map(({ metadata }) => metadata.name);

async function reconnect() {
  await hub.link.restore();
  await eventually(() => hub.client({ agent: 'probe' }).get('/version'));
  await eventually(async () => (await hub.metric('outpost_outbox_events')) === 0);
}

/** A pod's client, whose Events in both groups the server has accepted. */
async function author(account: string, tokenSpec?: object) {
  const rules = [{ apiGroups: ['', 'events.k8s.io'], resources: ['events'], verbs: ['create', 'patch'] }];
  const revoke = await cluster.grant(`system:serviceaccount:${namespace}:${account}`, rules, namespace);
  const client = hub.podClient({ token: await cluster.token(namespace, account, tokenSpec), agent: 'coredns' });
  // A cached agent's read returns only once the hub knows who is asking.
  await client.get('/version');
  for (const first of [event('first'), newStyleEvent('first')]) await cluster.admin.delete(await client.create(first));
  return { client, revoke };
}

test('Events of both groups and encodings arrive in order after kill -9', async () => {
  const { client } = await author('till');
  const encoded = await cluster.admin.request(`${collectionOf(event(''))}?dryRun=All`, {
    method: 'POST',
    body: event('encoded'),
    accept: protobuf,
  });
  hub.link.refuse();
  const names = times(12, (i) => `event-${99 - i}`);
  for (const [i, name] of names.entries()) {
    expect(await (i % 3 ? post(hub.client(), event(name)) : post(client, newStyleEvent(name)))).toBe(201);
  }
  const options = { method: 'POST', body: encoded.body, accept: protobuf, headers: { 'content-type': protobuf } };
  expect(await hub.client().request(collectionOf(event('')), options)).toMatchObject({
    status: 201,
    body: encoded.body,
  });
  await hub.kill();
  await hub.start();
  expect(await post(hub.client(), event('after-restart'))).toBe(201);
  expect(await storedNames()).toEqual([]);

  await reconnect();
  expect(await storedNames()).toEqual([...names, 'encoded', 'after-restart']);
  expect(await hub.metric('outpost_outbox_delivered_total')).toBe(14);
  expect(hub.logs()).not.toContain(client.options.token);
});

test('repeats are folded into one patch, and bring back an Event that has expired meanwhile', async () => {
  const { client } = await author('till');
  await hub.client().create(event('kept'));
  await cluster.admin.delete(await hub.client().create(event('expired')));
  hub.link.refuse();
  await hub.client().create(event('new'));
  await client.create(newStyleEvent('series'));
  for (let count = 2; count <= 5; count++) {
    for (const name of ['kept', 'expired', 'new']) {
      expect(await repeat(hub.client(), event(name), { count })).toMatchObject({
        kind: 'Event',
        metadata: { name },
        count,
      });
    }
    await repeat(client, newStyleEvent('series'), {
      series: { count, lastObservedTime: '2030-01-01T00:01:00.000000Z' },
    });
  }
  expect(await hub.metric('outpost_outbox_events')).toBe(6);

  await reconnect();
  expect((await stored()).map(({ count, series }) => count ?? series.count)).toEqual([5, 5, 5, 5]);
});

test('an Event whose answer was lost is there once', async () => {
  const losses = await hub.metric('outpost_outbox_dropped_total');
  hub.link.refuse();
  await hub.client().create(event('twice'));
  const generated = await hub.client().create(event('', { metadata: { namespace, generateName: 'generated-' } }));
  for (const arrived of [event('twice'), generated]) await cluster.admin.create(arrived);
  await reconnect();
  expect(await storedNames()).toEqual(['twice', expect.stringMatching(/^generated-\w+$/)]);
  expect(await hub.metric('outpost_outbox_dropped_total')).toBe(losses);
});

test('only the node, and authors where the server has accepted them, may queue', async () => {
  const { client } = await author('till');
  const stranger = hub.podClient({ token: await cluster.token(namespace, 'stranger'), agent: 'kubelet' });
  expect(await post(stranger, event('refused'))).toBe(403);
  hub.link.refuse();
  expect(await post(stranger, event('a'))).toBe(503);
  expect(await post(hub.podClient({ agent: 'kubelet' }), event('b'))).toBe(503);
  expect(await post(client.with({ headers: { 'impersonate-user': 'ann' } }), event('c'))).toBe(503);
  expect(await post(client, event('d', { metadata: { namespace: 'default', name: 'd' } }))).toBe(503);
  expect(await hub.metric('outpost_outbox_events')).toBe(0);
});

test('every other write gets 503', async () => {
  hub.link.refuse();
  const node = hub.client();
  const jsonPatch = { method: 'PATCH', body: [], headers: { 'content-type': 'application/json-patch+json' } };
  const statuses = [
    await post(node, configMap({ namespace, name: 'a' })),
    await post(node, event('a'), '?dryRun=All'),
    await post(node, event('')),
    await post(node, event('a', { message: 'x'.repeat(100_000) })),
    (await node.request(collectionOf(event('')), { method: 'POST', body: '{"metadata":' })).status,
    (await node.request(pathOf(event('a')), jsonPatch)).status,
    (await node.request(pathOf(event('a')), { method: 'DELETE' })).status,
  ];
  expect(statuses).toEqual(times(7, () => 503));
});

test("Events go under their author's identity: one that has lost the right is refused, and counted", async () => {
  const { client, revoke } = await author('till');
  hub.link.refuse();
  await client.create(event('of-the-pod'));
  await hub.client().create(event('of-the-node'));
  await revoke();
  await reconnect();
  expect(await storedNames()).toEqual(['of-the-node']);
  expect(await dropped('refused')).toBe(1);
  const { stdout } = await outpost(['status', `--serve-port=${hub.flags['serve-port']}`]);
  expect(stdout).toMatch(/REFUSED ON DELIVERY.*\nPOST \S+\/of-the-pod +events +system:serviceaccount:\S+:till +403/);
  hub.link.refuse();
  expect(await post(client, event('again'))).toBe(503);
});

test("Events whose token has died wait for their author's next one, and hold up nobody else", async () => {
  const anchor = await cluster.admin.create({
    apiVersion: 'v1',
    kind: 'Secret',
    metadata: { namespace, name: 'anchor' },
  });
  const { client } = await author('till', { boundObjectRef: { apiVersion: 'v1', kind: 'Secret', name: 'anchor' } });
  hub.link.refuse();
  await client.create(event('waits'));
  await hub.client().create(event('passes'));
  await cluster.admin.delete(anchor);
  // The server remembers a good token for ten seconds.
  const direct = cluster.client({ token: client.options.token });
  await eventually(async () => (await direct.request('/version')).status === 401);
  await hub.link.restore();
  await eventually(async () => expect(await storedNames()).toEqual(['passes']));

  await client.with({ token: await cluster.token(namespace, 'till') }).create(event('follows'));
  await reconnect();
  expect((await storedNames()).sort()).toEqual(['follows', 'passes', 'waits']);
});

test("an author that fills its share is turned away and counted, and the others' shares are untouched", async () => {
  const [noisy, quiet] = [await author('noisy'), await author('quiet')];
  hub.link.refuse();
  const statuses = [];
  for (let i = 0; i < 10; i++)
    statuses.push(await post(noisy.client, event(`noise-${i}`, { message: 'x'.repeat(30_000) })));
  expect(statuses).toEqual([...times(6, () => 201), ...times(4, () => 429)]);
  expect(await dropped('full')).toBe(4);
  expect([await post(quiet.client, event('quiet')), await post(hub.client(), event('node'))]).toEqual([201, 201]);
  await reconnect();
  expect(await storedNames()).toHaveLength(8);
});

test("a dead webhook fails one namespace's Events as it would directly, and holds up no others", async () => {
  const hooked = await cluster.namespace();
  const failing = (name: string) =>
    event(name, { metadata: { namespace: hooked, name }, involvedObject: { kind: 'Pod', namespace: hooked } });
  const webhook = await cluster.admin.create({
    apiVersion: 'admissionregistration.k8s.io/v1',
    kind: 'ValidatingWebhookConfiguration',
    metadata: { name: hooked },
    webhooks: [
      {
        name: 'dead.cluster.invalid',
        clientConfig: { url: `https://127.0.0.1:${await freePort()}` },
        rules: [{ apiGroups: [''], apiVersions: ['v1'], resources: ['events'], operations: ['CREATE'] }],
        namespaceSelector: { matchLabels: { 'kubernetes.io/metadata.name': hooked } },
        admissionReviewVersions: ['v1'],
        sideEffects: 'None',
      },
    ],
  });
  await eventually(async () => (await post(cluster.admin, failing('probe'), '?dryRun=All')) === 500);
  expect(await post(hub.client(), failing('online'))).toBe(500);
  hub.link.refuse();
  for (const queued of [failing('offline'), event('queued')]) await hub.client().create(queued);
  await hub.link.restore();
  await eventually(async () => expect(await storedNames()).toEqual(['queued']));
  await hub.client().create(event('later'));
  expect(await storedNames()).toEqual(['queued', 'later']);

  await cluster.admin.delete(webhook);
  await reconnect();
  await cluster.admin.get(pathOf(failing('offline')));
});
