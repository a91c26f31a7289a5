import { once } from 'node:events';
import { connect as connectHttp2, constants } from 'node:http2';
import { connect } from 'node:net';
import { PassThrough, type Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { afterEach, describe, expect, test } from '@jest/globals';
import type { Handler } from '../../../src/kube/handler.ts';
import { UnreachableError } from '../../../src/kube/status.ts';
import { COSTS, LIMITS } from '../../../src/server/limits.ts';
import { formatMetrics } from '../../../src/server/metrics.ts';
import { eventually } from '../../support/index.ts';
import { echo, type Front, startFront } from './front.ts';

const WATCH = '/api/v1/pods?watch=true';
let front: Front;
const start = async (handle?: Handler) => (front = await startFront({ handle }));
afterEach(() => front.listeners.close());

const streaming = (body: AsyncIterable<Buffer>) => async () => ({ status: 200, headers: {}, body });
/** Holds whatever asks for pods open until its client leaves. */
const holding: Handler = async (request) => {
  if (request.target?.resource !== 'pods') return echo(request);
  await once(request.signal, 'abort');
  throw request.signal.reason;
};

type Options = { method?: string; body?: Buffer; headers?: Record<string, string> };
type Opened = { status: number; body: Readable; leave(): void };
const session = () => connectHttp2(front.secureUrl, { ca: front.ca }).on('error', () => {});
const overHttp1 = (port: 'plain' | 'secure') => async (path: string, options?: Options) => {
  const response = await front[port].open(path, options);
  return { status: response.statusCode!, body: response, leave: () => void response.destroy() };
};
const protocols: Record<string, (path: string, options?: Options) => Promise<Opened>> = {
  'plain HTTP/1.1': overHttp1('plain'),
  'HTTP/1.1 over TLS': overHttp1('secure'),
  async 'HTTP/2'(path, { method = 'GET', body, headers } = {}) {
    const stream = session().request({ ':path': path, ':method': method, ...headers });
    if (body) stream.end(body);
    const [response] = await once(stream, 'response');
    return { status: response[':status'], body: stream, leave: () => stream.close(constants.NGHTTP2_CANCEL) };
  },
};

describe.each(Object.entries(protocols))('%s', (_name, open) => {
  test("a watch's headers come before any event, each event comes at once, and leaving aborts it", async () => {
    const events = new PassThrough();
    await start(streaming(events));
    const { status, body, leave } = await open(WATCH);
    expect(status).toBe(200);
    for (const event of ['one\n', 'two\n']) {
      events.write(event);
      expect(`${(await once(body, 'data'))[0]}`).toBe(event);
    }
    expect(front.seen[0].signal.aborted).toBe(false);
    leave();
    await eventually(() => front.seen[0].signal.aborted && front.listeners.report().openRequests === 0);
  });

  test('a stream that ends by itself aborts its signal too', async () => {
    await start(streaming(new PassThrough().end('all')));
    expect(await text((await open(WATCH)).body)).toBe('all');
    expect(front.seen[0].signal.aborted).toBe(true);
  });

  test('a body is pulled no faster than its client reads', async () => {
    const chunk = Buffer.alloc(1 << 20);
    let pulled = 0;
    async function* large() {
      for (; pulled < 96; pulled++) yield chunk;
    }
    await start(streaming(large()));
    let received = 0;
    let lead = 0;
    for await (const part of (await open('/api/v1/pods')).body) {
      received += part.length;
      lead = Math.max(lead, pulled - received / chunk.length);
    }
    expect(received).toBe(96 * chunk.length);
    expect(lead).toBeLessThan(48);
  });

  test("past the limit on pods' stalled answers the surplus is cut off", async () => {
    const chunk = Buffer.alloc(1 << 20);
    async function* large() {
      for (let count = 0; count < 96; count++) yield chunk;
    }
    await start(() => streaming(large())());
    const opened: Opened[] = [];
    const headers = { authorization: 'Bearer stalling' };
    while (opened.length < LIMITS.stalledAnswers + 2) {
      opened.push(await open(WATCH, { headers }));
      opened.at(-1)!.body.on('error', () => {});
    }
    await eventually(() => expect(front.seen.filter(({ signal }) => signal.aborted)).toHaveLength(2));
    for (const { leave } of opened) leave();
  });

  test('a body that throws breaks the answer, where a clean end would pass for a whole list', async () => {
    const list = new PassThrough();
    list.write('half');
    await start(streaming(list));
    const { body } = await open('/api/v1/pods');
    list.destroy(new UnreachableError('cut'));
    await expect(text(body)).rejects.toThrow();
    expect(front.seen[0].signal.aborted).toBe(true);
  });

  test("the hub's errors are Status objects, up to a list's first byte", async () => {
    await start(async ({ verb }) => {
      if (verb === 'get') throw new TypeError('a bug');
      return {
        status: 200,
        headers: {},
        body: new PassThrough().on('error', () => {}).destroy(new UnreachableError('cut')),
      };
    });
    for (const [path, code] of Object.entries({ '/api/v1/pods': 503, '/version': 500, '/api/v1/../x': 400 })) {
      const { status, body } = await open(path);
      expect([status, JSON.parse(await text(body))]).toMatchObject([code, { kind: 'Status', code }]);
    }
  });

  test('request bodies arrive whole, and one over the limit gets 413', async () => {
    await start();
    const post = (size: number) => open('/api/v1/x', { method: 'POST', body: Buffer.alloc(size) });
    for (const size of [1, 60_000, 3 << 20]) expect(JSON.parse(await text((await post(size)).body)).bytes).toBe(size);
    expect((await post(LIMITS.bodyBytes + 1)).status).toBe(413);
  });

  test('stopping ends a watch cleanly', async () => {
    await start(streaming(new PassThrough()));
    const rest = text((await open(WATCH)).body);
    await front.listeners.close();
    expect(await rest).toBe('');
  });
});

test('stopping lets a request that is under way finish', async () => {
  const gate = new PassThrough();
  await start(async (request) => (await once(gate, 'open')) && echo(request));
  const answer = front.plain.request('/api');
  await eventually(() => front.seen.length === 1);
  const closed = front.listeners.close();
  gate.emit('open');
  expect((await answer).status).toBe(200);
  await closed;
});

test('an HTTP/2 body that is reset halfway is never taken for whole', async () => {
  const outcomes: Promise<unknown>[] = [];
  await start((request) => {
    const answer = echo(request);
    outcomes.push(answer);
    return answer;
  });
  const controller = new AbortController();
  const stream = session().request({ ':path': '/api/v1/x', ':method': 'POST' }, { signal: controller.signal });
  stream.on('error', () => {}).write('half');
  await eventually(() => front.seen.length === 1);
  controller.abort();
  await expect(outcomes[0]).rejects.toBeDefined();
  await eventually(() => front.listeners.report().openRequests === 0);
});

describe('limits', () => {
  const hold = (path: string, count: number, token: (i: number) => string) => {
    let current = session();
    for (let i = 0; i < count; i++) {
      if (i % 100 === 99) current = session();
      current.request({ ':path': path, authorization: `Bearer ${token(i)}` }).on('error', () => {});
    }
    return eventually(() => front.seen.length === count);
  };

  test('a caller at its limit gets 429, and other callers do not', async () => {
    await start(holding);
    await hold('/api/v1/pods', LIMITS.requests, () => 'greedy');
    const refused = await front.secure.with({ token: 'greedy' }).request('/api');
    expect([refused.status, refused.headers['retry-after'], refused.json().reason]).toEqual([
      429,
      '1',
      'TooManyRequests',
    ]);
    expect((await front.secure.with({ token: 'modest' }).request('/api')).status).toBe(200);
  });

  test('made-up tokens stop at the budget, and the node is exempt', async () => {
    await start(holding);
    const room = Math.floor(LIMITS.memoryBytes / COSTS.request);
    const statuses: unknown[] = [];
    let made = 0;
    for (const current of [session(), session()]) {
      for (let i = 0; i < LIMITS.streamsPerSession; i++) {
        const stream = current.request({ ':path': '/api/v1/pods', authorization: `Bearer made-up-${made++}` });
        stream.on('error', () => {}).on('response', (headers) => statuses.push(headers[':status']));
        stream.resume();
      }
    }
    await eventually(() => statuses.length >= 2 * LIMITS.streamsPerSession - room);
    expect(new Set(statuses)).toEqual(new Set([429]));
    expect((await front.plain.request('/api/v1/nodes?watch=true')).status).toBe(200);
  });

  test("a flood of idle connections costs its own oldest, and none of the node's", async () => {
    await start();
    const kubelet = connect(front.proxyPort, '127.0.0.1');
    const ask = async () =>
      kubelet.write('GET /api HTTP/1.1\r\nHost: localhost\r\n\r\n') && `${await once(kubelet, 'data')}`;
    await ask();
    let closed = 0;
    for (let i = 0; i < LIMITS.idleConnections.plain + 50; i++) {
      await once(
        connect(front.proxyPort, '127.0.0.1')
          .resume()
          .on('close', () => closed++),
        'connect',
      );
    }
    await eventually(() => closed === 50);
    expect(await ask()).toContain('"kind":"node"');
    expect((await front.plain.json('/api')).caller.kind).toBe('node');
  });

  test('oversized headers are refused', async () => {
    await start();
    const { status } = await front.plain.request('/api', { headers: { big: 'x'.repeat(LIMITS.headerBytes) } });
    expect([status, front.seen.length]).toEqual([431, 0]);
  });

  test('pipelined requests are all released when their connection goes', async () => {
    await start(holding);
    const socket = connect(front.proxyPort, '127.0.0.1');
    socket.write(`GET ${WATCH} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer a\r\n\r\n`.repeat(5));
    await eventually(() => front.seen.length === 5);
    socket.destroy();
    await eventually(() => front.seen.every(({ signal }) => signal.aborted));
    expect(front.listeners.report().openRequests).toBe(0);
  });

  test('endless User-Agents make few labels, and leave room for kubelet', async () => {
    await start();
    const pod = front.secure.with({ token: 'a' });
    for (let i = 0; i < 100; i++)
      await pod.request('/api/v1/secrets', { headers: { 'user-agent': i ? `a${i}` : 'a"} 1' } });
    await front.plain.with({ agent: 'Kubelet/v1' }).request('/api/v1/nodes');
    const metrics = await formatMetrics(front.listeners.metrics());
    expect(metrics.match(/^outpost_served_bytes_total/gm)).toHaveLength(33);
    expect(metrics).toMatch(/^outpost_served_bytes_total\{agent="kubelet",resource="nodes"\} \d+$/m);
    expect(metrics).toContain('outpost_request_duration_seconds_bucket{verb="list",le="+Inf"} 101');
  });
});
