import { once } from 'node:events';
import { type ClientHttp2Session, connect as connectHttp2 } from 'node:http2';
import { connect } from 'node:net';
import { PassThrough } from 'node:stream';
import { gzipSync } from 'node:zlib';
import { afterEach, describe, expect, test } from '@jest/globals';
import { keepSlabsSmall } from '../../../src/base/runtime-tuning.ts';
import { WatchCache } from '../../../src/cache/views/watch-cache.ts';
import { type Handler, header } from '../../../src/kube/handler.ts';
import { Budget } from '../../../src/server/budget.ts';
import { COSTS, LIMITS } from '../../../src/server/limits.ts';
import { contentTypeOf } from '../../../src/wire/encoding.ts';
import { bufferResponse, frameList, frameWatch } from '../../../src/wire/framing.ts';
import { ListBody } from '../../../src/wire/list.ts';
import { WatchEvent } from '../../../src/wire/watch.ts';
import { eventually, protobuf, times } from '../../support/index.ts';
import { bytesOf, chunked, podListHead, smallPod } from '../wire/cases.ts';
import { echo, type Front, startFront } from './front.ts';

const MIB = 1 << 20;

function budgetOf(limit: number) {
  const budget = new Budget(limit);
  const cut: string[] = [];
  function open(name: string, bytes: number, { address = name[0], token = name[0], accepted = true } = {}) {
    const account = budget.open({ address, token, accepted, cuttable: true, cut: () => cut.push(name) }, bytes);
    budget.enforce();
    return account;
  }
  return { budget, cut, open };
}

describe('past the budget', () => {
  test('the pod that holds the most loses its largest request, though another asked for the room', () => {
    const { budget, cut, open } = budgetOf(100);
    for (const [name, bytes] of Object.entries({ a1: 20, a2: 25, a3: 20, b1: 30 })) open(name, bytes);
    open('c1', 10);
    expect([cut, budget.bytes]).toEqual([['a2'], 80]);
  });

  test('made-up tokens do not turn the cut on a neighbour at the same address', () => {
    const { cut, open } = budgetOf(100);
    open('kube-proxy', 30, { address: 'host' });
    for (let i = 0; i < 8; i++) open(`made-up ${i}`, 10, { address: 'host', token: `${i}`, accepted: false });
    expect(cut).toEqual(['made-up 7']);
  });
});

test('what many requests hold counts once, until the last has let go', () => {
  const { budget, cut, open } = budgetOf(100);
  const [event, readers] = [{}, times(10, (i) => open(`${i}`, 1))];
  for (const reader of readers) reader.hold(event, 80);
  for (const reader of readers.slice(1)) reader.close();
  expect([cut, budget.bytes]).toEqual([[], 81]);
  readers[0].close();
  readers[0].hold(event, 80);
  expect(budget.bytes).toBe(0);
});

test('a node whose 110 pods each keep a connection and five watches takes under 70% of the budget', () => {
  expect(110 * (COSTS.tlsConnection + 5 * COSTS.watch)).toBeLessThan(0.7 * LIMITS.memoryBytes);
});

describe('the meter counts', () => {
  const metered = () => budgetOf(Number.POSITIVE_INFINITY).open('pod', 0);
  const json = { 'content-type': contentTypeOf('json') };
  const large = smallPod('json', 'a', 'x'.repeat(MIB));

  test.each([
    ['an answer that is collected', (response: any) => bufferResponse(response), '{"a":"'],
    ['an unfinished item', (response: any) => bytesOf(frameList(response)!.body), '{"items":[{"a":"'],
    ['an unfinished event', (response: any) => bytesOf(frameWatch(response)!.body), '{"object":{"a":"'],
  ])('%s, as inflated, until it is given up', async (_, read, start) => {
    const [meter, body] = [metered(), new PassThrough()];
    const reading = read({ status: 200, headers: { ...json, 'content-encoding': 'gzip' }, body, meter });
    body.write(gzipSync(start + 'x'.repeat(3 * MIB)));
    await eventually(() => meter.bytes > 3 * MIB);
    body.destroy(new Error('reset'));
    await expect(reading).rejects.toThrow('reset');
    expect(meter.bytes).toBe(0);
  });

  test('a quiet watch in gzip at 64 KiB, with no large buffer and no last event behind it', async () => {
    keepSlabsSmall();
    const [meter, body] = [metered(), new PassThrough()];
    const headers = { ...json, 'content-encoding': 'gzip' };
    const batches = frameWatch({ status: 200, headers, body, meter })!.body.events[Symbol.asyncIterator]();
    body.write(gzipSync(new WatchEvent('ADDED', smallPod('json', 'a')).frame));
    const { value: batch } = await batches.next();
    expect(batch[0].frame.buffer.byteLength).toBeLessThanOrEqual(16 << 10);
    void batches.next();
    expect([batch, meter.bytes]).toEqual([[], 64 << 10]);
  });

  test("a view's objects against a slow reader, once the view has let them go", async () => {
    const [meter, content] = [metered(), new WatchCache()];
    for (const key of 'abc') content.put(key, large);
    const chunks = ListBody.of('json', podListHead, [large, large, large], meter, content)[Symbol.asyncIterator]();
    const mebibytes = () => Math.floor(meter.bytes / MIB);
    await chunks.next();
    expect(mebibytes()).toBe(0);
    content.put('a', undefined);
    content.notify();
    expect(mebibytes()).toBe(1);
    content.close();
    expect(mebibytes()).toBe(3);
    await chunks.return!();
    expect(meter.bytes).toBe(0);
  });
});

describe('at the listeners', () => {
  let front: Front;
  const sessions: ClientHttp2Session[] = [];
  const start = async (handle?: Handler) => (front = await startFront({ handle }));
  afterEach(() => {
    for (const session of sessions.splice(0)) session.destroy();
    return front.listeners.close();
  });

  /** Asks, and allows the hub to send nothing of the answers. */
  function leaveUnread(count: number, path: string, headers = {}) {
    const session = connectHttp2(front.secureUrl, { ca: front.ca, settings: { initialWindowSize: 0 } });
    sessions.push(session.on('error', () => {}));
    const head = { ':path': path, authorization: 'Bearer bad', ...headers };
    return times(count, () => session.request(head).on('error', () => {}));
  }
  const uncut = () => front.seen.filter(({ signal }) => !signal.aborted);

  test('unread answers stay within the budget, and another pod and the node are served', async () => {
    await start(async () => ({ status: 200, headers: {}, body: Buffer.alloc(4 * MIB) }));
    const streams = leaveUnread(40, '/api/v1/namespaces/a/configmaps/b');
    await Promise.all(streams.map((stream) => new Promise((done) => stream.on('response', done).on('close', done))));
    expect(uncut().length * 4 * MIB).toBeLessThan(LIMITS.memoryBytes);
    for (const client of [front.secure.with({ token: 'good' }), front.plain]) {
      expect((await client.request('/api')).body.length).toBe(4 * MIB);
    }
  });

  test('a read that is cut before its answer gets 429, and a write that has left is broken off', async () => {
    await start(async (request) => {
      request.meter!.hold({}, LIMITS.memoryBytes);
      return echo(request);
    });
    const pod = front.secure.with({ token: 'bad' });
    const { status, headers } = await pod.request('/api');
    expect([status, headers['retry-after']]).toEqual([429, '1']);
    await expect(pod.request('/api/v1/x', { method: 'POST', body: {} })).rejects.toThrow('hang up');
  });

  test('heads that never end count, and close their connections', async () => {
    await start();
    let closed = 0;
    const head = `GET /api HTTP/1.1\r\nBig: ${'x'.repeat(60 << 10)}`;
    for (let i = 0; i < 900; i++) {
      const socket = connect(front.proxyPort, '127.0.0.1').on('error', () => {});
      await once(
        socket.resume().on('close', () => closed++),
        'connect',
      );
      socket.write(head);
    }
    await eventually(() => (900 - closed) * head.length <= LIMITS.memoryBytes);
    expect((await front.plain.json('/api')).caller.kind).toBe('node');
  });

  test('a pod reads a list larger than the budget, in JSON where protobuf would have to be held', async () => {
    await start(async ({ headers, meter }) => {
      const encoding = header(headers, 'accept') === protobuf ? 'protobuf' : 'json';
      const item = smallPod(encoding, 'a', 'x'.repeat(MIB));
      const body = chunked(await bytesOf(ListBody.of(encoding, podListHead, Array(50).fill(item))), [64 << 10]);
      const list = frameList({ status: 200, headers: { 'content-type': contentTypeOf(encoding) }, body, meter })!;
      return { ...list, body: list.body.rewrite((it) => it) };
    });
    const pods = await front.secure.with({ token: 'good', accept: protobuf }).request('/api/v1/pods');
    expect([pods.headers['content-type'], pods.json().items.length]).toEqual(['application/json', 50]);
    expect((await front.plain.request('/api/v1/pods', { accept: protobuf })).headers['content-type']).toBe(protobuf);
  });
});
