import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { Callers } from '../../../src/cache/callers/callers.ts';
import { createWrites, type Writes } from '../../../src/cache/writes/writes.ts';
import { compose } from '../../../src/kube/handler.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { UnreachableError } from '../../../src/kube/status.ts';
import { SILENT } from '../../../src/telemetry.ts';

const EVENTS = '/api/v1/namespaces/shop/events';
const TOKEN = '/api/v1/namespaces/shop/serviceaccounts/till/token';
const HOUR = 3_600_000;
const spec = { boundObjectRef: { kind: 'Pod', uid: 'pod' } };
let writes: Writes;

/** The stage over a server whose every answer is `server.answer`: a status, or an error to throw. */
function setUp() {
  const server = { answer: 201 as number | Error, accepted: [] as string[] };
  const disk = { full: false };
  const flush = () => (disk.full ? Promise.reject(new Error('no space left')) : Promise.resolve());
  const store: any = { table: () => new Map(), flush };
  const callers = new Callers(store);
  writes = createWrites({ store, callers, log: SILENT, link: { online: true, onChange: () => () => {} } });
  const handle = compose([writes.stage, callers.stage], async ({ body }) => {
    if (server.answer instanceof Error) throw server.answer;
    const sent = JSON.parse(String(body));
    if (server.answer === 201) server.accepted.push(sent.metadata?.name);
    const answer = { ...sent, status: { token: 'issued', expirationTimestamp: '2031-01-01T00:00:00Z' } };
    return {
      status: server.answer,
      headers: { 'content-type': 'application/json' },
      body: Buffer.from(JSON.stringify(answer)),
    };
  });
  const post = (url: string, json: object) =>
    handle(ownRequest('POST', url, { json, signal: new AbortController().signal })).then(
      ({ status }) => status,
      ({ status }) => status.code,
    );
  return { server, disk, callers, post, record: (metadata: object) => post(EVENTS, { metadata }) };
}

beforeEach(() => void jest.useFakeTimers());
afterEach(() => {
  writes.close();
  jest.useRealTimers();
});

test('a server that is up but failing counts as offline, and new Events stay behind those that wait', async () => {
  const { server, post, record } = setUp();
  await post(TOKEN, { spec });
  server.answer = 500;
  expect([await post(TOKEN, { spec }), await record({ name: 'first' })]).toEqual([201, 201]);
  await jest.advanceTimersByTimeAsync(60_000);
  server.answer = 201;
  await record({ name: 'second' });
  await jest.advanceTimersByTimeAsync(60_000);
  expect(server.accepted.slice(1)).toEqual(['first', 'second']);
});

test('an Event that may have arrived is queued only if its name would reveal the duplicate', async () => {
  const { server, record } = setUp();
  server.answer = new UnreachableError('reset', { sent: true });
  expect([await record({ generateName: 'unnamed-' }), await record({ name: 'named' })]).toEqual([503, 201]);
});

test('an Event that cannot be put on disk is not promised, and a full disk fails none online', async () => {
  const { server, disk, record } = setUp();
  server.answer = new UnreachableError('refused');
  await record({ name: 'waits' });
  disk.full = true;
  expect(await record({ name: 'lost' })).toBe(503);
  expect(writes.report().outbox).toMatchObject({ events: 1, dropped: 1 });
  server.answer = 201;
  expect(await record({ name: 'online' })).toBe(201);
  expect(server.accepted).toEqual(['online']);
});

test("no outage is too long for an Event, but the server's own failures are not tried for ever", async () => {
  const { server, record } = setUp();
  server.answer = new UnreachableError('refused');
  await record({ name: 'waits' });
  await jest.advanceTimersByTimeAsync(HOUR / 30);
  expect(writes.report().outbox).toMatchObject({ events: 1, dropped: 0 });
  server.answer = 500;
  await jest.advanceTimersByTimeAsync(HOUR);
  expect(writes.report().outbox).toMatchObject({ events: 0, dropped: 1 });
});

test('a pod that started just before an outage keeps its token, though no list had it yet', async () => {
  const { server, callers, post } = setUp();
  callers.pods.keep(new Set(), 10);
  await post(TOKEN, { spec });
  server.answer = 503;
  await jest.advanceTimersByTimeAsync(HOUR);
  expect(await post(TOKEN, { spec })).toBe(201);
});

test('a token is forgotten when the server no longer knows its account, and soon after its pod', async () => {
  const { server, callers, post } = setUp();
  await post(TOKEN, { spec });
  server.answer = 404;
  await post(TOKEN, { spec });
  expect(writes.report().tokens.kept).toBe(0);
  server.answer = 201;
  await post(TOKEN, { spec });
  callers.pods.keep(new Set(), 60);
  expect(writes.report().tokens.kept).toBe(1);
  callers.pods.keep(new Set(), 10);
  expect(writes.report().tokens.kept).toBe(0);
});
