import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import {
  type Client,
  configMap,
  eventually,
  type Hub,
  node,
  pod,
  protobuf,
  sharedCluster,
  startHub,
  tempDir,
  unique,
} from '../../support/index.ts';

const cluster = sharedCluster();
const clockFile = join(tempDir(), 'clock-offset');
const apiAudience = 'https://kubernetes.default.svc';
const YEAR = 365 * 86_400_000;
let hub: Hub;
let namespace: string;
let settings: string;

beforeAll(async () => {
  const preload = join(tempDir(), 'clock.cjs');
  const offset = `Number(require('node:fs').readFileSync(${JSON.stringify(clockFile)}, 'utf8'))`;
  writeFileSync(preload, `const now = Date.now, offset = ${offset}; Date.now = () => now() + offset;`);
  writeFileSync(clockFile, '0');
  hub = await startHub({ env: { NODE_OPTIONS: `--require=${preload}` } });
  namespace = await cluster.namespace();
  await cluster.admin.create(node({ name: hub.nodeName }));
  await cluster.admin.create(configMap({ namespace, name: 'settings' }));
  settings = `/api/v1/namespaces/${namespace}/configmaps/settings`;
  const rules = [{ resources: ['configmaps'] }, { resources: ['serviceaccounts/token'], verbs: ['create'] }];
  await cluster.grant(`system:serviceaccount:${namespace}:default`, rules, namespace);
});
afterAll(() => hub.close());
afterEach(async () => {
  await hub.link.restore();
  if (readFileSync(clockFile, 'utf8') !== '0') await restartWithClock(0);
  await online();
});

const online = () => eventually(() => hub.client({ agent: 'probe' }).get('/version'));
const tokenPath = () => `/api/v1/namespaces/${namespace}/serviceaccounts/default/token`;
const read = (token: string, headers = {}) => hub.podClient({ token, agent: 'coredns', headers }).request(settings);
const statusOf = async (token: string) => (await read(token)).status;

function restartWithClock(offset: number) {
  writeFileSync(clockFile, String(offset));
  return hub.restart();
}

/** The spec of the TokenRequest that kubelet would send for a new pod. */
async function newPod() {
  const sources = ['vault', apiAudience].map((audience, i) => ({
    serviceAccountToken: { path: `token-${i}`, audience },
  }));
  const spec = { nodeName: hub.nodeName, volumes: [{ name: 'scratch', projected: { sources } }] };
  const { name, uid } = (await cluster.admin.create(pod({ namespace, name: unique('pod') }, spec))).metadata;
  return { expirationSeconds: 600, boundObjectRef: { kind: 'Pod', apiVersion: 'v1', name, uid } };
}

const ask = (spec: object, client = hub.client(), query = '') =>
  client.request(`${tokenPath()}${query}`, { method: 'POST', body: { spec } });
// The server learns a moment late that the pod is this node's.
const issue = async (spec: object) => (await eventually(() => hub.client().create({ spec }, tokenPath()))).status;

test('offline, and after a restart, the node gets the token last issued for the same pod and audiences', async () => {
  const [first, second, third] = [await newPod(), await newPod(), await newPod()];
  await issue(first);
  const specs = [first, second, { ...first, audiences: ['vault'] }];
  const issued = [];
  for (const spec of specs) issued.push((await issue(spec)).token);
  hub.link.refuse();
  await hub.restart();

  const answers = await Promise.all(specs.map((spec) => ask(spec)));
  expect(answers.map((answer) => answer.json().status.token)).toEqual(issued);
  expect(answers[0]).toMatchObject({ status: 201, headers: { 'cache-status': 'outpost; hit' } });
  expect((await ask(third)).status).toBe(503);
  expect((await ask({ ...second, audiences: ['vault'] })).status).toBe(503);
  expect((await ask(first, hub.client(), '?dryRun=All')).status).toBe(503);
  expect(await hub.metric('outpost_tokens_replayed_total')).toBe(3);
  for (const token of issued) expect(hub.logs()).not.toContain(token);
});

test('a request in protobuf is answered in protobuf', async () => {
  const spec = await newPod();
  await issue(spec);
  const field = (number: number, ...parts: (string | Buffer)[]) => {
    const content = Buffer.concat(parts.map((part) => Buffer.from(part)));
    return Buffer.concat([Buffer.from([(number << 3) | 2, content.length]), content]);
  };
  const { name, uid } = spec.boundObjectRef;
  const message = field(2, field(3, field(1, 'Pod'), field(2, 'v1'), field(3, name), field(4, uid)));
  const type = field(1, field(1, 'authentication.k8s.io/v1'), field(2, 'TokenRequest'));
  const body = Buffer.concat([Buffer.from('k8s\0'), type, field(2, message)]);
  const post = (client = hub.client(), bytes: Buffer = body) =>
    client.request(tokenPath(), {
      method: 'POST',
      body: bytes,
      accept: protobuf,
      headers: { 'content-type': protobuf },
    });
  expect((await post()).status).toBe(201);
  hub.link.refuse();

  const replayed = await post();
  expect(replayed).toMatchObject({ status: 201, headers: { 'content-type': protobuf } });
  expect(replayed.text).toContain((await ask(spec)).json().status.token);
  expect((await post(cluster.admin, replayed.body)).status).toBe(201);
});

test("nobody but the node gets the node's token offline, and a caller that is not cached gets none", async () => {
  const spec = await newPod();
  const { token } = await issue(spec);
  expect((await ask(spec, hub.client({ token, agent: 'curl' }))).status).toBe(201);
  hub.link.refuse();
  const others = [
    hub.client({ token, agent: 'curl' }),
    hub.client({ token }),
    hub.podClient(),
    hub.client({ headers: { 'impersonate-user': 'ann' } }),
  ];
  for (const client of others) expect((await ask(spec, client)).status).toBe(503);
  expect((await ask(spec)).json().status.token).toBe(token);
});

test("a token that a pod gets is known before its first use, and is that caller's offline until the server refuses it", async () => {
  const user = (name: string) => `system:serviceaccount:${namespace}:${name}`;
  const path = `/api/v1/namespaces/${namespace}/serviceaccounts/plugin/token`;
  const rules = [{ resources: ['serviceaccounts/token'], verbs: ['create'] }];
  const revoke = await cluster.grant(user('daemon'), rules, namespace);
  await cluster.grant(user('plugin'), [{ resources: ['configmaps'] }], namespace);
  expect(await statusOf(await cluster.token(namespace, 'plugin'))).toBe(200);
  const daemon = hub.podClient({ token: await cluster.token(namespace, 'daemon'), agent: 'flanneld' });
  const other = hub.podClient({ token: await cluster.token(namespace), agent: 'flanneld' });
  const get = async (client: Client, spec: object) => {
    const answer = await client.request(path, { method: 'POST', body: { spec } });
    return answer.status === 201 ? answer.json().status.token : answer.status;
  };
  const day = { expirationSeconds: 86_400 };
  // TokenRequest { spec { expirationSeconds: 86400 } }
  const type = Buffer.from('\n\x28\n\x18authentication.k8s.io/v1\x12\x0cTokenRequest').toString('hex');
  const body = Buffer.from(`6b387300${type}120612042080a305`, 'hex');
  const inProtobuf = () =>
    daemon.request(path, { method: 'POST', body, accept: protobuf, headers: { 'content-type': protobuf } });

  const short = [];
  for (let i = 0; i < 16; i++) short.push(await get(daemon, { expirationSeconds: 600 + i }));
  const forVault = await get(other, { audiences: ['vault'] });
  const ofUncached = await get(other.with({ agent: 'curl' }), {});
  await get(daemon, day);
  const last = /eyJ[\w-]+\.[\w-]+\.[\w-]+/.exec((await inProtobuf()).text)![0];
  hub.link.refuse();
  await hub.restart();

  expect(await get(daemon, day)).toBe(last);
  expect(await inProtobuf()).toMatchObject({ status: 201, text: expect.stringContaining(last) });
  expect(await Promise.all([last, ofUncached, forVault].map(statusOf))).toEqual([200, 200, 503]);
  expect([await get(daemon, { expirationSeconds: 600 }), await get(daemon, { expirationSeconds: 615 })]).toEqual([
    503,
    short[15],
  ]);
  const impersonating = daemon.with({ headers: { 'impersonate-user': 'ann' } });
  expect([await get(other, day), await get(impersonating, day), await get(daemon, {})]).toEqual([503, 503, 503]);
  expect(hub.logs()).not.toContain(last);

  await revoke();
  await hub.link.restore();
  await eventually(async () => (await get(daemon, {})) === 403);
  hub.link.refuse();
  expect(await get(daemon, day)).toBe(503);
});

test('the last token that a pod on the node got is honoured past its expiry, and the one before it is not', async () => {
  const daemon = hub.podClient({ token: (await issue(await newPod())).token, agent: 'flanneld' });
  const renew = async () => (await ask({ expirationSeconds: 3600 }, daemon)).json().status.token;
  const tokens = [await renew(), await renew()];
  expect(await statusOf(await cluster.token(namespace))).toBe(200);
  hub.link.refuse();
  await restartWithClock(5 * YEAR);
  expect(await Promise.all(tokens.map(statusOf))).toEqual([503, 200]);
  expect(await renew()).toBe(tokens[1]);
});

test("a replayed token is due by the node's clock, so kubelet asks again until it gets a fresh one", async () => {
  const spec = await newPod();
  const { token } = await issue(spec);
  hub.link.refuse();
  await restartWithClock(-YEAR);
  const { status } = (await ask(spec)).json();
  expect(status.token).toBe(token);
  expect(Date.parse(status.expirationTimestamp)).toBeLessThanOrEqual(Date.now() - YEAR);

  await hub.link.restore();
  await eventually(async () => (await issue(spec)).token !== token);
});

test("a pod's views outlive the rotation of its token, but a token for another audience opens nothing", async () => {
  const spec = await newPod();
  expect(await statusOf(await cluster.token(namespace))).toBe(200);
  const [unused, forVault] = [await issue(spec), await issue({ ...spec, audiences: ['vault'] })];
  const named = await issue({ ...spec, audiences: [apiAudience] });
  hub.link.refuse();
  expect(await statusOf(unused.token)).toBe(200);
  expect(await statusOf(named.token)).toBe(200);
  expect(await statusOf(forVault.token)).toBe(503);
  expect(await statusOf(await cluster.token(namespace))).toBe(503);
  expect((await read(unused.token, { 'impersonate-user': 'ann' })).status).toBe(503);
});

test('an expired token is honoured offline only if kubelet got it here, and a wrong clock loses none', async () => {
  const tokens = [(await issue(await newPod())).token, await cluster.token(namespace)];
  const statuses = () => Promise.all(tokens.map(statusOf));
  expect(await statuses()).toEqual([200, 200]);
  hub.link.refuse();
  await restartWithClock(5 * YEAR);
  expect(await statuses()).toEqual([200, 503]);
  await restartWithClock(0);
  expect(await statuses()).toEqual([200, 200]);
});

test('a 401 withdraws a token', async () => {
  const spec = await newPod();
  const { token } = await issue(spec);
  expect(await statusOf(await cluster.token(namespace))).toBe(200);
  await cluster.admin.delete(`/api/v1/namespaces/${namespace}/pods/${spec.boundObjectRef.name}`);
  await eventually(async () => (await statusOf(token)) === 401);
  hub.link.refuse();
  expect(await statusOf(token)).toBe(503);
});

test('a malformed header, which the server serves as anonymous, is nobody', async () => {
  const client = hub.podClient({ agent: 'coredns', headers: { authorization: 'Nonsense' } });
  expect((await client.request('/version')).status).toBe(200);
  hub.link.refuse();
  expect((await client.request('/version')).status).toBe(503);
});
