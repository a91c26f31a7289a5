import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { queuedWriteOf, type WriteKind } from '../../../src/journal/kind.ts';
import { events } from '../../../src/journal/kinds/events.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { bufferResponse } from '../../../src/wire/framing.ts';
import { configMap, eventually, sharedCluster, tempDir, unique } from '../../support/index.ts';
import { cacheInProcess } from '../cache/in-process.ts';

const cluster = sharedCluster();
const MERGE = { 'content-type': 'application/merge-patch+json' };
let hub: Awaited<ReturnType<typeof cacheInProcess>>;
let rootDir: string;
let namespace: string;
let user: string;
let token: string;
let revoke: () => Promise<void>;
let queuesOnline: boolean;

const path = (name: string) => `/api/v1/namespaces/${namespace}/configmaps/${name}`;
const stored = async (name: string) => (await cluster.admin.get(path(name))).data;

/** A till's patches of its stock. Delivery first writes into a ledger how many of them the last one stands for. */
const stock: WriteKind = {
  name: 'stock',
  holdsAuthor: true,
  matches: ({ verb, target }) => verb === 'patch' && target?.resource === 'configmaps',
  isFor: (principal) => !principal.user.endsWith(':other'),
  scopeOf: ({ namespace }) => namespace,
  queuesOnline: () => queuesOnline,
  async draft(write, { cached, waiting }) {
    const object = await cached<object>(write.url);
    const note = Number(waiting().at(-1)?.note ?? 0) + 1;
    const body = Buffer.from(JSON.stringify({ ...object, ...JSON.parse(write.body.toString()) }));
    const queued = { ...queuedWriteOf(write, write.body, write.target.name), sets: 'data', note };
    return object && { queued, receipt: { status: 200, headers: { 'content-type': 'application/json' }, body } };
  },
  async deliver(write, { call, send }) {
    await call('PATCH', path('ledger'), { data: { patches: String(write.note) } }, MERGE);
    await send(write);
  },
};

async function start(kinds = [events, stock], online = true) {
  hub = await cacheInProcess({ rootDir, cacheAgents: ['till'] }, unique('node'), kinds);
  hub.setOnline(online);
}
async function restartOffline(kinds?: WriteKind[]) {
  await hub.cache.close();
  await start(kinds, false);
}

async function ask(name: string, data?: object, { as = token, rehearsal = false } = {}) {
  const caller = as ? ({ kind: 'token', authorization: `Bearer ${as}` } as const) : undefined;
  const options = { caller, json: data && { data }, headers: MERGE, signal: new AbortController().signal };
  const request = { ...ownRequest(data ? 'PATCH' : 'GET', path(name), options), agent: 'till', rehearsal };
  try {
    const { status, body } = await bufferResponse(await hub.handle(request));
    return { status, ...JSON.parse(body.toString()), code: status };
  } catch (error: any) {
    return { code: error.status.code };
  }
}
const outbox = () => hub.cache.report().outbox;
const waiting = () => outbox().kinds.find(({ kind }) => kind === 'stock')?.waiting;
const account = async (name: string) => {
  const revoke = await cluster.grant(
    `system:serviceaccount:${namespace}:${name}`,
    [{ resources: ['configmaps'], verbs: ['get', 'patch'] }],
    namespace,
  );
  return { revoke, token: await cluster.token(namespace, name) };
};

beforeEach(async () => {
  queuesOnline = false;
  rootDir = tempDir();
  namespace = await cluster.namespace();
  user = `system:serviceaccount:${namespace}:till`;
  ({ token, revoke } = await account('till'));
  await cluster.admin.createAll(['stock', 'ledger'].map((name) => ({ ...configMap({ namespace, name }), data: {} })));
  await start();
  await ask('stock');
  await ask('stock', { apples: '9' });
});
afterEach(() => hub.cache.close());

test('a kind answers from the cache, keeps the last write, and delivers it in its own way after a restart', async () => {
  hub.setOnline(false);
  expect(await ask('stock', { apples: '8' })).toMatchObject({ metadata: { name: 'stock' }, data: { apples: '8' } });
  await ask('stock', { apples: '7' });
  expect((await ask('stock')).data).toEqual({ apples: '9' });
  expect((await ask('ledger', { never: 'read' })).code).toBe(503);
  await restartOffline();
  expect([waiting(), outbox().events]).toEqual([1, 0]);

  hub.setOnline(true);
  await eventually(() => waiting() === 0);
  expect([await stored('stock'), await stored('ledger')]).toEqual([{ apples: '7' }, { patches: '2' }]);
  hub.setOnline(false);
  expect((await ask('stock')).data).toEqual({ apples: '7' });
});

test('only a caller that the kind is for, and from which the server has accepted such a write, may queue one', async () => {
  const [reader, other] = [(await account('reader')).token, (await account('other')).token];
  for (const as of [reader, other]) await ask('stock', undefined, { as });
  expect((await ask('stock', { apples: '9' }, { as: other })).code).toBe(200);
  await cluster.grant(`system:node:${hub.nodeName}`, [{ resources: ['configmaps'] }], namespace);
  expect((await ask('stock', undefined, { as: '' })).code).toBe(200);
  hub.setOnline(false);
  for (const rehearsal of [true, false]) {
    for (const as of [reader, other, '']) expect((await ask('stock', { a: '1' }, { as, rehearsal })).code).toBe(503);
  }
  const before = hub.cache.report();
  expect((await ask('stock', { apples: '1' }, { rehearsal: true })).code).toBe(200);
  // doctor asks without a body.
  const bodiless = (as: string) => {
    const options = {
      caller: { kind: 'token', authorization: `Bearer ${as}` } as const,
      signal: new AbortController().signal,
    };
    return hub.handle({ ...ownRequest('PATCH', path('stock'), options), rehearsal: true });
  };
  expect((await bodiless(token)).status).toBe(200);
  await expect(bodiless(reader)).rejects.toMatchObject({ status: { code: 503 } });
  expect(hub.cache.report()).toMatchObject({ outbox: before.outbox, hits: before.hits });
});

test("the author's requests wait for the delivery, under a new token too, and are answered offline after a new cut", async () => {
  const renewed = await cluster.token(namespace, 'till');
  hub.setOnline(false);
  await ask('stock', { apples: '8' });
  let release = () => {};
  const released = new Promise<void>((resolve) => (release = resolve));
  hub.between.intercept = async (request, send) => {
    if (request.method === 'PATCH') await released;
    return send(request);
  };
  hub.setOnline(true);
  const cut = ask('stock');
  expect((await hub.ask('/version')).status).toBe(200);
  hub.setOnline(false);
  expect((await cut).data).toEqual({ apples: '9' });

  hub.setOnline(true);
  const held = [ask('stock'), ask('stock', undefined, { as: renewed })];
  expect((await hub.ask('/version')).status).toBe(200);
  release();
  for (const answer of await Promise.all(held)) expect(answer.data).toEqual({ apples: '8' });
});

test("the author's requests wait until a crash could no longer repeat the delivery", async () => {
  hub.setOnline(false);
  await ask('stock', { apples: '8' });
  let save = () => {};
  jest.spyOn(hub.cache.store, 'flushVital').mockReturnValueOnce(new Promise((resolve) => (save = resolve)));
  hub.setOnline(true);
  await eventually(() => waiting() === 0);
  hub.sent.length = 0;
  const held = ask('stock', { apples: '7' });
  await hub.ask('/version');
  expect(hub.sent.map(({ url }) => url)).toEqual(['/version']);
  save();
  expect((await held).code).toBe(200);
});

test('a write that needs its delivery is queued while the link is up', async () => {
  queuesOnline = true;
  await ask('stock', { apples: '8' });
  expect((await ask('ledger')).data).toEqual({ patches: '1' });
});

test('a write that the server refuses in the end is reported, without its body and after a restart', async () => {
  hub.setOnline(false);
  await ask('stock', { apples: 'confidential' });
  await revoke();
  hub.setOnline(true);
  await eventually(() => waiting() === 0);
  await restartOffline();
  expect(outbox().refused).toEqual([
    { kind: 'stock', user, method: 'PATCH', path: path('stock'), status: 403, at: expect.any(String) },
  ]);
  expect((await ask('stock', { apples: '7' })).code).toBe(503);
});

test('a hub without the kind reports its writes, and has none in the table that earlier versions deliver', async () => {
  hub.setOnline(false);
  await ask('stock', { apples: '8' });
  await restartOffline([events]);
  expect(outbox().kinds).toContainEqual({ kind: 'stock', waiting: 1, enabled: false });
  expect(['outbox', 'outbox-credentials'].map((name) => hub.cache.store.table(name).size)).toEqual([0, 0]);
});
