import { randomBytes } from 'node:crypto';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { gunzipSync } from 'node:zlib';
import { beforeAll, expect, test } from '@jest/globals';
import { readBody } from '../../../src/kube/body.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { StatusError, UnreachableError } from '../../../src/kube/status.ts';
import { configMap, eventually, sharedCluster, times, unique } from '../../support/index.ts';
import { connect, connectByRelay, startImpostor } from './connect.ts';

const cluster = sharedCluster();
const anonymous = { caller: { kind: 'anonymous' } } as const;
const LOG = '/api/v1/namespaces/a/pods/b/log?follow=true';
let namespace: string;
let maps: string;

beforeAll(async () => {
  namespace = await cluster.namespace();
  maps = `/api/v1/namespaces/${namespace}/configmaps`;
  await cluster.admin.createAll(
    times(10, (i) => configMap({ namespace, name: `big-${i}` }, { key: randomBytes(30_000).toString('hex') })),
  );
});

test.concurrent('each caller is who it would be directly, on new and on resumed TLS sessions', async () => {
  const name = unique('node');
  const { whoAmI, relay, watch, report } = await connectByRelay({ credential: await cluster.nodeCertificate(name) });
  const caller = { kind: 'token', authorization: `Bearer ${await cluster.token(namespace)}` } as const;
  for (let round = 0; round < 3; round++) {
    expect(await whoAmI()).toBe(`system:node:${name}`);
    await watch('/api/v1/services');
    expect(await whoAmI({ caller })).toBe(`system:serviceaccount:${namespace}:default`);
    expect(await whoAmI(anonymous)).toContain('"system:anonymous"');
    await expect(watch('/api/v1/services', { caller })).rejects.toThrow('403');
    await expect(watch('/api/v1/services', anonymous)).rejects.toThrow('403');
    relay.refuse();
    await eventually(() => report().servers[0].connections === 0);
    await relay.restore();
    await eventually(async () => (await whoAmI()) === `system:node:${name}`);
  }
});

test.concurrent("the node's token goes with the node's requests alone", async () => {
  const { whoAmI } = connect([cluster.url], { credential: { token: await cluster.token(namespace) } });
  expect(await whoAmI()).toBe(`system:serviceaccount:${namespace}:default`);
  expect(await whoAmI(anonymous)).toContain('"system:anonymous"');
});

test.concurrent('a small answer comes whole, with the bytes that the server sent', async () => {
  const { body, headers } = await connect([cluster.url]).open(`/api/v1/namespaces/${namespace}`);
  expect(body).toEqual((await cluster.admin.request(`/api/v1/namespaces/${namespace}`)).body);
  expect(headers).not.toHaveProperty('transfer-encoding');
});

test.concurrent('a large list crosses the link compressed, and is inflated only for a client that needs it', async () => {
  const { ask, open, relay, report } = await connectByRelay();
  const plain = await ask(maps, { headers: { 'accept-encoding': 'gzip;q=0' } });
  expect(plain.headers['content-encoding']).toBeUndefined();
  expect(plain.json().items).toHaveLength(10);
  expect(relay.bytes.down).toBeLessThan(plain.text.length * 0.7);
  await eventually(() => expect(report().uplink).toEqual({ received: relay.bytes.down, sent: relay.bytes.up }));
  expect(report().received).toEqual([{ agent: 'outpost', resource: 'configmaps', bytes: expect.any(Number) }]);
  expect(report().received[0].bytes).toBeGreaterThan(relay.bytes.down * 0.9);

  const packed = await open(maps, { headers: { 'accept-encoding': 'gzip' } });
  expect(JSON.parse(gunzipSync(await readBody(packed.body, 1e7)).toString()).items).toEqual(plain.json().items);
});

test.concurrent.each(['reset', 'blackHole'] as const)('a list cut short by %s throws', async (how) => {
  const { ask, relay } = await connectByRelay();
  relay.cutAfter(200_000, how);
  await expect(ask(maps)).rejects.toThrow(UnreachableError);
});

test.concurrent('a read cut before any of it was passed on is asked again unseen', async () => {
  const { ask, relay, log } = await connectByRelay();
  relay.cutAfter(20_000, 'dropConnections');
  expect((await ask(maps)).json().items).toHaveLength(10);
  expect(log.lines).toEqual([]);
});

test.concurrent("a streamed body arrives, and its own failure is not the link's", async () => {
  const { ask, link } = connect([cluster.url]);
  const options = { method: 'POST', headers: { 'content-type': 'application/json' } };
  const json = JSON.stringify(configMap({ name: 'streamed' }));
  const parts = [json.slice(0, 20), json.slice(20)].map((part) => Buffer.from(part));
  expect((await ask(`${maps}?dryRun=All`, { ...options, body: Readable.from(parts) })).status).toBe(201);
  const tooLarge = new StatusError(413, 'RequestEntityTooLarge', 'too large');
  const failing = Readable.from(parts).map((part) => (part === parts[0] ? part : Promise.reject(tooLarge)));
  await expect(ask(maps, { ...options, body: failing })).rejects.toBe(tooLarge);
  await expect(ask(maps, { headers: { 'x-odd': 'a\nb' } })).rejects.toMatchObject({ status: { code: 400 } });
  await expect(ask(`${maps}?watch=1`, { headers: { upgrade: 'a' } })).rejects.toMatchObject({ status: { code: 400 } });
  expect(link.online).toBe(true);
});

test.concurrent('200 watches share two connections, and a burst of reads a few more', async () => {
  const { watch, ask, relay } = await connectByRelay();
  const { resourceVersion } = (await cluster.admin.get(`${maps}?limit=1`)).metadata;
  await Promise.all(
    times(200, (i) => watch(`${maps}?fieldSelector=metadata.name=m${i}&resourceVersion=${resourceVersion}`)),
  );
  await eventually(() => relay.openConnections === 2);
  const answers = await Promise.all(times(100, () => ask('/version')));
  expect(answers.every(({ status }) => status === 200)).toBe(true);
  await eventually(() => relay.openConnections === 3);
});

test.concurrent('a client that leaves cancels its request, before the answer or during it', async () => {
  const closed: string[] = [];
  const { url, requests } = await startImpostor((request, response) => {
    response.on('close', () => closed.push(request.url));
    if (!request.url.includes('silent')) response.write('a');
  });
  const { open } = connect([url]);
  for (const path of ['/silent', LOG, '/api/v1/pods?watch=1&allowWatchBookmarks=1', '/api/v1/silent?watch=1']) {
    const leaving = new AbortController();
    const reading = open(path, { signal: leaving.signal }).then(({ body }) => readBody(body, 100));
    const request = await eventually(() => requests.find(({ url }) => url.startsWith(path)) ?? false);
    leaving.abort();
    await expect(reading).rejects.toMatchObject({ name: 'AbortError' });
    await eventually(() => closed.includes(request.url));
  }
});

test.concurrent.each([LOG, '/api/v1/pods?watch=1&allowWatchBookmarks=1&sendInitialEvents=1'])(
  'a stalled reader of %s holds back its sender and nobody else',
  async (path) => {
    const total = 64 << 20;
    const written: number[] = [];
    const { url } = await startImpostor((_, response) => {
      const at = written.push(0) - 1;
      const chunks = Readable.from(times(total >> 16, () => 0)).map(() => {
        written[at] += 1 << 16;
        return Buffer.alloc(1 << 16);
      });
      chunks.pipe(response);
    });
    const { open } = connect([url]);
    const size = async (body: any) => Readable.from(body).reduce((sum: number, chunk: Buffer) => sum + chunk.length, 0);
    const stalled = await open(path);
    expect(await size((await open(path)).body)).toBe(total);
    expect(written[0]).toBeLessThan(total / 3);
    expect(await size(stalled.body)).toBe(total);
  },
);

test.concurrent('followed logs leave room for other requests, and a download does not take the lease its connection', async () => {
  const { url, requests } = await startImpostor((request, response) =>
    /log|services/.test(request.url) ? response.write(Buffer.alloc(request.url === LOG ? 1 : 100_000)) : response.end(),
  );
  const { open, ask } = connect([url]);
  const renew = async () => {
    await ask('/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/n', { method: 'PUT', json: {} });
    return requests.findLast(({ method }) => method === 'PUT')!.socket.remotePort;
  };
  const port = await renew();
  await Promise.all([open('/api/v1/services'), ...times(40, () => open(LOG))]);
  expect(await renew()).toBe(port);
});

test.concurrent('a watch whose stream is reset throws, and one behind an HTTP/1.1 front end works', async () => {
  const { url } = await startImpostor((request, response) => response.write('a', () => request.stream.close(8)));
  const { body } = await connect([url]).send(
    ownRequest('GET', '/api/v1/pods?watch=1', { signal: new AbortController().signal }),
  );
  await expect(readBody(body, 100)).rejects.toMatchObject({ status: { code: 502 } });

  const old = await startImpostor((request, response) => response.end(`${request.httpVersion} ${request.url}`), {
    ALPNCallback: () => 'http/1.1',
  });
  const answer = await connect([`${old.url}/k8s/clusters/c1/`]).ask('/api/v1/pods?watch=1');
  expect(answer.text).toBe('1.1 /k8s/clusters/c1/api/v1/pods?watch=1');
});

test.concurrent("the node's writes go over HTTP/2, more at once than one session carries too", async () => {
  const { url } = await startImpostor(async (request, response) =>
    response.end(`${request.httpVersion} ${await text(request)}`),
  );
  const { ask } = connect([url]);
  const write = async () => (await ask('/api/v1/nodes', { method: 'POST', json: 7 })).text;
  expect(await write()).toBe('2.0 7');
  expect(new Set(await Promise.all(times(250, write)))).toEqual(new Set(['2.0 7']));
});

test.concurrent('a reset in the middle of busy watches ends them, though node:http2 may miss it', async () => {
  const { url } = await startImpostor((_, response) => {
    Readable.from(times(1000, () => Buffer.alloc(16_000))).pipe(response.on('error', () => {}));
  });
  const cut = async (after: number) => {
    const { relay, send } = await connectByRelay({ target: url });
    const watch = ownRequest('GET', '/api/v1/pods?watch=1', { signal: AbortSignal.timeout(60_000) });
    const answers = await Promise.all(times(3, () => send(watch)));
    relay.cutAfter(after, 'dropConnections');
    return Promise.all(answers.map(({ body }) => readBody(body, 1e8).catch(({ name }) => name)));
  };
  const endings = await Promise.all(times(24, (i) => cut(300_000 + i * 50_000)));
  expect(new Set(endings.flat())).toEqual(new Set(['ConnectionError']));
});
