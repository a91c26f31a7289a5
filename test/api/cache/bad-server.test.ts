import { once } from 'node:events';
import { createSecureServer } from 'node:http2';
import { gzipSync } from 'node:zlib';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import {
  configMap,
  freePort,
  type Hub,
  issue,
  prepareHub,
  protobuf,
  sharedCluster,
  times,
} from '../../support/index.ts';
import { cutLink, restoreLink } from './outage.ts';

const cluster = sharedCluster();
const json = 'application/json';
let hub: Hub;
let maps: string;
let server: ReturnType<typeof createSecureServer>;
let reply: { status?: number; type: string; body: Buffer; gzip?: boolean; broken?: boolean };

/** A real server sends none of this on demand, so this one sends damaged copies of its answers. */
beforeAll(async () => {
  const ns = await cluster.namespace();
  maps = `/api/v1/namespaces/${ns}/configmaps`;
  await cluster.admin.createAll(times(3, (i) => configMap({ namespace: ns, name: `map-${i}` })));
  const identity = await issue(cluster.authority, 'kube-apiserver', { hosts: ['127.0.0.1'] });
  server = createSecureServer({ ...identity, allowHTTP1: true }, (request, response) => {
    if (!request.url.startsWith(maps))
      return void response.writeHead(request.url.startsWith('/api/') ? 403 : 200).end();
    response.writeHead(reply.status ?? 200, {
      'content-type': reply.type,
      ...(reply.gzip && { 'content-encoding': 'gzip' }),
    });
    if (reply.broken) response.write(reply.body, () => request.socket.destroy());
    else response.end(reply.body);
  });
  const port = await freePort();
  await once(server.listen(port, '127.0.0.1'), 'listening');
  hub = await prepareHub();
  hub.link.target = `https://127.0.0.1:${port}`;
  await hub.start();
});

afterAll(async () => {
  await hub.close();
  server.close();
});

test.each([json, protobuf])('a malformed or truncated body in %s is not kept', async (type) => {
  const kubelet = hub.client({ accept: type });
  for (const path of [maps, `${maps}/map-0`]) {
    const { body } = await cluster.admin.request(path, { accept: type });
    reply = { type, body };
    expect((await kubelet.request(path)).body).toEqual(body);

    const changed = Buffer.from(body.toString('latin1').replaceAll('value', 'wrong'), 'latin1');
    const half = changed.subarray(0, changed.length >> 1);
    const damaged = [
      { body: half },
      { body: half, broken: true },
      { body: changed.subarray(0, -3) },
      { body: Buffer.from('<html>Sign in to the hotspot</html>') },
      { body: gzipSync(changed).subarray(0, -6), gzip: true },
    ];
    for (const [index, damage] of damaged.entries()) {
      reply = { type, ...damage };
      const outcome = await kubelet.request(path).then(
        (answer) => (answer.status >= 500 || answer.headers['cache-status'] ? 'failed' : answer.body),
        () => 'failed',
      );
      // A filter rewrites kubelet's ConfigMaps, so a list can pass only if it has no items.
      const passes = path === maps ? damage.body.includes('<html>') : !damage.broken && !damage.gzip;
      expect([path, index, outcome]).toEqual([path, index, passes ? damage.body : 'failed']);
      await restoreLink(hub);
    }
  }
  await cutLink(hub);
  // An object that the hub cannot read may have told the client something, so the older one is not given.
  expect((await kubelet.request(`${maps}/map-0`)).status).toBe(503);
  expect((await kubelet.request(`${maps}/map-1`)).body).toEqual(
    (await cluster.admin.request(`${maps}/map-1`, { accept: type })).body,
  );
  await restoreLink(hub);
});

test('a list or watch that stops being one passes as it is, where no filter rewrites it', async () => {
  const coredns = hub.client({ agent: 'coredns' });
  reply = { type: json, body: Buffer.from('{"kind":"Rows","items":[{},1]}') };
  expect((await coredns.request(maps)).body).toEqual(reply.body);

  const object = { kind: 'ConfigMap', apiVersion: 'v1', metadata: { name: 'a', resourceVersion: '9' } };
  const event = `${JSON.stringify({ type: 'ADDED', object })}\n`;
  reply = { type: json, body: Buffer.from(`${event}${'{"rows":[]}\n'.repeat(20_000)}${event}`) };
  const { body } = await coredns.request(`${maps}?watch=true&allowWatchBookmarks=true&resourceVersion=8`);
  expect(body.equals(reply.body)).toBe(true);
});

test('an answer to a get that is no object passes as it is, where no filter rewrites it', async () => {
  reply = { type: json, body: Buffer.from('[1, 2]') };
  expect((await hub.client({ agent: 'coredns' }).request(`${maps}/rows`)).body).toEqual(reply.body);
});

test("a server's 500 falls back on the cache, and a 429 does not", async () => {
  const kubelet = hub.client();
  const { body } = await cluster.admin.request(maps);
  reply = { type: json, body };
  await kubelet.list(maps);
  const status = (code: number) => ({
    status: code,
    type: json,
    body: Buffer.from(JSON.stringify({ kind: 'Status', apiVersion: 'v1', code })),
  });
  reply = status(500);
  expect(await kubelet.request(maps)).toMatchObject({ status: 200, body, headers: { 'cache-status': 'outpost; hit' } });
  expect((await kubelet.request(`${maps}?fieldSelector=unknown%3Dx`)).status).toBe(500);
  reply = status(429);
  expect((await kubelet.request(maps)).status).toBe(429);
});

test('a list whose items have no names, as metrics APIs send, is passed on and not kept', async () => {
  const list = { kind: 'ValueList', apiVersion: 'v1', metadata: {}, items: [{ value: '1' }, { value: '2' }] };
  const path = `${maps}?fieldSelector=metric%3Dload`;
  reply = { type: json, body: Buffer.from(JSON.stringify(list)) };
  expect(await hub.client().json(path)).toEqual(list);
  await cutLink(hub);
  expect((await hub.client().request(path)).status).toBe(503);
});
