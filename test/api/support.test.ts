import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { configMap, protobuf, type Relay, sharedCluster, startRelay } from '../support/index.ts';

const cluster = sharedCluster();
let link: Relay;
let namespace: string;
let path: string;

beforeAll(async () => {
  link = await startRelay(cluster.url);
  namespace = await cluster.namespace();
  path = `/api/v1/namespaces/${namespace}/configmaps`;
  await cluster.admin.create(configMap({ namespace, name: 'large' }, { key: 'x'.repeat(100_000) }));
});
afterAll(() => link.close());

test('a grant is in force when it resolves, and gone when its revocation does', async () => {
  const client = cluster.client({ token: await cluster.token(namespace, 'reader') });
  const revoke = await cluster.grant(`system:serviceaccount:${namespace}:reader`, [{ resources: ['configmaps'] }]);
  expect((await client.request(path)).status).toBe(200);
  await revoke();
  expect((await client.request(path)).status).toBe(403);
});

test.each(['application/json', protobuf])('the shared cluster streams a list of ConfigMaps as %s', async (accept) => {
  const query = 'sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true';
  const watch = await cluster.admin.watch(`${path}?${query}`, { accept });
  const events = await watch.until(({ type }) => type === 'BOOKMARK');
  watch.close();
  expect(events.map(({ type }) => type)).toEqual(['ADDED', 'BOOKMARK']);
});

test('the relay refuses, cuts at the exact byte, and holds traffic in a black hole', async () => {
  const ask = () => cluster.admin.with({ url: link.url }).list(path);
  link.refuse();
  await expect(ask()).rejects.toThrow('ECONNREFUSED');

  await link.restore();
  link.cutAfter(50_000);
  await expect(ask()).rejects.toThrow();
  expect(link.bytes.down).toBe(50_000);

  await link.restore();
  link.resetCounts();
  link.blackHole();
  const held = ask();
  await cluster.admin.list(path);
  expect(link.bytes).toEqual({ up: 0, down: 0 });
  link.shape({ delay: 10, bitsPerSecond: 8e6 });
  await link.restore();
  expect(await held).toHaveLength(1);
});
