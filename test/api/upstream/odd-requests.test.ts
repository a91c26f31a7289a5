import { setMaxListeners } from 'node:events';
import { Readable } from 'node:stream';
import { beforeAll, expect, test } from '@jest/globals';
import { readBody } from '../../../src/kube/body.ts';
import { StatusError } from '../../../src/kube/status.ts';
import { configMap, eventually, sharedCluster, times, unique } from '../../support/index.ts';
import { asking, connect, connectByRelay, startImpostor } from './connect.ts';

const cluster = sharedCluster();
const BAD_GATEWAY = { name: 'ConnectionError', status: { code: 502 } };
const WATCH = '/api/v1/pods?watch=1&resourceVersion=5&allowWatchBookmarks=1';
const bearer = (token: string) => ({ kind: 'token', authorization: `Bearer ${token}` }) as const;
const headers = (count: number, size: number) => Object.fromEntries(times(count, (i) => [`x-${i}`, 'x'.repeat(size)]));
let namespace: string;
let maps: string;
let reader: ReturnType<typeof bearer>;
let stranger: ReturnType<typeof bearer>;

beforeAll(async () => {
  namespace = await cluster.namespace();
  maps = `/api/v1/namespaces/${namespace}/configmaps`;
  const rules = [{ apiGroups: [''], resources: ['configmaps'], verbs: ['list', 'watch'] }];
  await cluster.grant(`system:serviceaccount:${namespace}:reader`, rules, namespace);
  reader = bearer(await cluster.token(namespace, 'reader'));
  stranger = bearer(await cluster.token(namespace, 'stranger'));
});

const ODD: [string, number, object, string?][] = [
  ['90 headers of 700 bytes', 403, { headers: headers(90, 700) }],
  ['one header of 60 KB', 403, { headers: headers(1, 60_000) }],
  ['2,000 empty headers', 403, { headers: headers(2000, 0) }],
  ['more headers than the server takes', 431, { headers: headers(20, 60_000) }],
  ['a header that HTTP/2 allows once, twice', 403, { headers: { etag: ['a', 'b'] } }],
  ['a header with space around it', 403, { headers: { 'x-odd': ' a\t' } }],
  ['a header that is not ASCII', 403, { headers: { 'x-odd': '\xff\xfe' } }],
  ['a header with a control character', 400, { headers: { 'x-odd': 'a\x7fb' } }],
  ['an Audit-Id of 60 KB, which the server repeats', 403, { headers: { 'audit-id': 'x'.repeat(60_000) } }],
  ['a body', 403, { body: Buffer.alloc(50_000) }],
  ['a URL of 60 KB', 403, {}, `&x=${'x'.repeat(60_000)}`],
  ['a URL that is not ASCII', 403, {}, '&x=\xff'],
  ['no token', 403, { caller: { kind: 'anonymous' } }],
  ['a bad token', 401, { caller: bearer('bad') }],
  ['a password', 403, { caller: { kind: 'token', authorization: 'Basic YTpi' } }],
];

test.each(ODD)("a request with %s gets %i, and leaves others' connection alone", async (_, status, odd, query = '') => {
  const { ask, watch, relay, log } = await connectByRelay();
  const name = unique('map');
  const { resourceVersion } = (await ask(maps, { caller: reader })).json().metadata;
  const follow = () => watch(`${maps}?resourceVersion=${resourceVersion}`, { caller: reader });
  const bystander = await follow();
  for (const verb of ['watch=0', 'watch=1']) {
    // With this the server has accepted the token, so that its watches may share the bystander's connection.
    await ask('/version', { caller: stranger });
    const answer = await ask(`${maps}?${verb}${query}`, { caller: stranger, ...odd }).catch(({ status }) => ({
      status: status.code,
    }));
    expect(answer.status).toBe(status);
  }
  const { connections } = relay;
  const later = await follow();
  await cluster.admin.create(configMap({ namespace, name }));
  for (const open of [bystander, later]) await open.next(({ object }) => object.metadata.name === name);
  expect(relay.connections).toBe(connections);
  expect(log.lines).toEqual([]);
});

test.concurrent("watches that are dropped as fast as they are opened cost nobody else's", async () => {
  const { ask, open, send, log } = connect([cluster.url]);
  const name = unique('map');
  const from = `${maps}?resourceVersion=${(await ask(maps, { caller: reader })).json().metadata.resourceVersion}`;
  // It is not resumed, so it would end with its connection.
  const bystander = await asking(send).watch(from, { caller: reader });
  for (let round = 0; round < 20; round++) {
    const leaving = new AbortController();
    setMaxListeners(100, leaving.signal);
    const opening = times(90, () => open(`${from}&watch=1`, { caller: reader, signal: leaving.signal }));
    await new Promise(setImmediate);
    leaving.abort();
    await Promise.allSettled(opening);
  }
  await cluster.admin.create(configMap({ namespace, name }));
  await bystander.next(({ object }) => object.metadata.name === name);
  expect(log.lines).toEqual([]);
});

test.concurrent("an upload that breaks off, or is not as long as it says, is the caller's fault", async () => {
  const { ask, log } = connect([cluster.url]);
  const post = { method: 'POST', caller: reader };
  const broken = Readable.from([1, 2]).map((part) =>
    part === 1 ? Buffer.from('{') : Promise.reject(new Error('cut')),
  );
  await expect(ask(maps, { ...post, body: broken })).rejects.toMatchObject(BAD_GATEWAY);
  const short = { ...post, headers: { 'content-length': '100' }, body: Readable.from([Buffer.from('{}')]) };
  await expect(ask(maps, short)).rejects.toMatchObject({ status: { code: 400 } });
  expect(log.lines).toEqual([]);
});

test.concurrent('an answer that the server aborts, before its headers or in its body, is a 502', async () => {
  const { url } = await startImpostor((request, response) => {
    const abort = () => (request.stream ? request.stream.close(2) : request.socket.destroy());
    if (request.url.includes('late')) response.write(Buffer.alloc(200_000), abort);
    else abort();
  });
  const { ask, log } = connect([url]);
  for (const path of ['/early', '/late', WATCH]) await expect(ask(path)).rejects.toMatchObject(BAD_GATEWAY);
  await expect(ask('/early', { method: 'POST', json: {} })).rejects.toMatchObject({ ...BAD_GATEWAY, sent: true });
  expect(log.lines).toEqual([]);
});

test.concurrent("a gateway's 502 for one request is passed on", async () => {
  const { url } = await startImpostor((_, response) => response.writeHead(502).end('header too big'));
  const { ask, log } = connect([url]);
  expect(await ask('/version')).toMatchObject({ status: 502, text: 'header too big' });
  expect(log.lines).toEqual([]);
});

test.concurrent('a write whose stream the server refuses is sent again', async () => {
  const { url } = await startImpostor((request, response) =>
    request.stream ? request.stream.close(7) : response.end(),
  );
  expect((await connect([url]).ask('/api/v1/nodes', { method: 'POST', json: {} })).status).toBe(200);
});

test.concurrent.each(['reset', 'ended'])('a watch that is %s whenever it is opened is given up', async (how) => {
  const { url, requests } = await startImpostor((request, response) => {
    if (!request.url.includes('watch=')) return response.writeHead(403).end();
    response.writeHead(200, { 'content-type': 'application/json' });
    response.write('\n', () => (how === 'reset' ? request.stream.close(2) : response.end()));
  });
  const { open, log } = connect([url]);
  const outcome = await readBody((await open(WATCH)).body, 1000).catch((error) => error);
  expect(outcome instanceof StatusError && outcome.status.code).toBe(how === 'reset' && 502);
  expect(requests.filter(({ url }) => url.includes('watch='))).toHaveLength(11);
  expect(log.lines).toEqual([]);
});

test.concurrent("a connection that is reset just after the server's GOAWAY is closed", async () => {
  for (let i = 0; i < 30; i++) {
    const { ask, relay, report } = await connectByRelay();
    await ask(WATCH, { caller: stranger });
    // The GOAWAY comes with the 401, and each round cuts the connection at another moment around it.
    const asking = ask(WATCH, { caller: bearer('bad') }).catch(() => undefined);
    const { down } = relay.bytes;
    while (relay.bytes.down === down) await new Promise(setImmediate);
    for (let turn = 0; turn < i % 5; turn++) await new Promise(setImmediate);
    relay.refuse();
    await asking;
    await eventually(() => report().servers[0].connections === 0);
  }
});
