import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import {
  Client,
  type ControlPlane,
  eventually,
  type Hub,
  prepareHub,
  secret,
  startCluster,
} from '../../support/index.ts';
import { accountOf } from '../cache/outage.ts';

const CSRS = '/apis/certificates.k8s.io/v1/certificatesigningrequests';
const tokens = {
  good: 'goodaa.0123456789abcdef',
  neverApproved: 'waitaa.0123456789abcdef',
  powerless: 'noneaa.0123456789abcdef',
};
let cluster: ControlPlane;
let hub: Hub;

const give = (body: unknown, token?: string) =>
  new Client({ url: hub.adminUrl, token }).request('/v1/token', { method: 'POST', body });
const whoAmI = async () => {
  const review = { apiVersion: 'authentication.k8s.io/v1', kind: 'SelfSubjectReview' };
  return (await hub.client().create(review)).status.userInfo.username;
};
const requests = async () => (await cluster.admin.list(CSRS)).length;

async function start({ expired }: { expired: boolean }) {
  hub = await prepareHub({ cluster, flags: { 'ota-upgrades': true } });
  const life = expired ? { notAfter: new Date(Date.now() - 60_000) } : {};
  await hub.start({ kubeconfig: cluster.kubeconfig(await cluster.nodeCertificate(hub.nodeName, life), hub.link.url) });
}

beforeAll(async () => {
  cluster = await startCluster({
    controllers: ['certificatesigningrequest-approving-controller', 'certificatesigningrequest-signing-controller'],
  });
  for (const token of Object.values(tokens)) {
    const [id, rest] = token.split('.');
    const data = { 'token-id': id, 'token-secret': rest, 'usage-bootstrap-authentication': 'true' };
    const stored = secret({ namespace: 'kube-system', name: `bootstrap-token-${id}` }, data);
    await cluster.admin.create({ ...stored, type: 'bootstrap.kubernetes.io/token' });
    await eventually(() => cluster.client({ token }).get('/api'));
  }
  const rule = (resource: string) => ({
    apiGroups: ['certificates.k8s.io'],
    resources: [resource],
    verbs: ['create', 'get'],
  });
  await cluster.grant('system:bootstrap:waitaa', [rule('certificatesigningrequests')]);
  await cluster.grant('system:bootstrap:goodaa', [
    rule('certificatesigningrequests'),
    rule('certificatesigningrequests/nodeclient'),
  ]);
});
afterEach(() => hub?.close());
afterAll(() => cluster?.stop());

test('a token brings back a node whose certificate has expired, even after one that led nowhere', async () => {
  await start({ expired: true });
  await expect(whoAmI()).rejects.toThrow('expired');
  const before = await requests();
  expect((await give({ jointoken: tokens.neverApproved })).status).toBe(200);
  await eventually(async () => (await requests()) > before);
  // Nothing in the body but the token counts.
  const extras = { server: 'https://127.0.0.1:1', nodeName: 'another' };
  expect((await give({ jointoken: tokens.good, ...extras })).status).toBe(200);
  expect(await eventually(whoAmI)).toBe(`system:node:${hub.nodeName}`);
  await hub.restart();
  expect(await whoAmI()).toBe(`system:node:${hub.nodeName}`);
  expect(hub.logs()).not.toContain('0123456789abcdef');
});

test('credentials that work are never replaced, and a bad token is refused without being quoted', async () => {
  await start({ expired: false });
  const before = await requests();
  expect(await give({ jointoken: tokens.good })).toMatchObject({
    status: 200,
    text: expect.stringContaining('not used'),
  });
  const bad = [tokens.powerless, 'absent.0123456789abcdef', `${tokens.good}\n`, 7, undefined];
  for (const body of [...bad.map((jointoken) => ({ jointoken })), `{"jointoken":"${tokens.good}`, 'null']) {
    const { status, text } = await give(body);
    expect([status, text]).toEqual([400, expect.not.stringContaining('0123456789abcdef')]);
  }
  expect((await give({ jointoken: 'x'.repeat(5000) })).status).toBe(413);
  expect([await requests(), existsSync(join(hub.rootDir, 'pki/client.pem'))]).toEqual([before, false]);
  expect(await whoAmI()).toBe(`system:node:${hub.nodeName}`);
});

test("a caller's own token needs the right for this very node", async () => {
  await start({ expired: true });
  const callerFor = async (node: string) => {
    const rule = { resources: ['nodes/token'], resourceNames: [node], verbs: ['update'] };
    await cluster.grant(accountOf('default', node), [rule]);
    return cluster.token('default', node);
  };
  expect((await give({ jointoken: tokens.good }, await callerFor('another'))).status).toBe(403);
  expect((await give({ jointoken: tokens.good }, await callerFor(hub.nodeName))).status).toBe(200);
  await eventually(whoAmI);
});

test('a hub that knows no CA yet does not go looking for one with the token', async () => {
  hub = await prepareHub({ cluster, flags: { 'ota-upgrades': true, kubeconfig: undefined } });
  await hub.start({
    'node-name': hub.nodeName,
    'server-addr': hub.link.url,
    'join-token': tokens.powerless,
    'discovery-token-unsafe-skip-ca-verification': true,
  });
  expect(await give({ jointoken: tokens.good })).toMatchObject({
    status: 503,
    text: expect.stringContaining('CA is not known'),
  });
});
