import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { Principals } from '../../../src/auth/principals.ts';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { SILENT } from '../../../src/base/telemetry.ts';
import { Journal } from '../../../src/journal/journal.ts';
import { events } from '../../../src/journal/kinds/events.ts';
import { compose } from '../../../src/kube/handler.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { UnreachableError } from '../../../src/kube/status.ts';
import { NodePods } from '../../../src/pods/node-pods.ts';
import { Table } from '../../../src/store/table.ts';

const EVENTS = '/api/v1/namespaces/shop/events';
const TOKEN = '/api/v1/namespaces/shop/serviceaccounts/till/token';
const PATCH = { method: 'PATCH', headers: { 'content-type': 'application/merge-patch+json' } };
const HOUR = 3_600_000;
const spec = { boundObjectRef: { kind: 'Pod', uid: 'pod' } };
let writes: Journal;

/** The stage over a server whose every answer is `server.answer`: a status, or an error to throw. */
function setUp() {
  const server = {
    answer: 201 as number | Error,
    /** Overrides `answer` for a request, and may take its time. */
    webhook: (_url: string, _name: string): Promise<number> | number | undefined => undefined,
    accepted: [] as string[],
    requests: 0,
  };
  const disk = { full: false };
  const flush = () => (disk.full ? Promise.reject(new Error('no space left')) : Promise.resolve());
  const tables: Record<string, Table<any>> = {};
  const table = (name: string) => (tables[name] ??= new Table(() => {}));
  const store: any = { table, tableNames: [], flush, flushVital: flush };
  const principals = new Principals(store, new NodePods(store, 0), (request) => handle(request), SYSTEM_CLOCK);
  const below = principals.stage(async ({ body, url, rehearsal }) => {
    if (rehearsal) throw new UnreachableError('rehearsed');
    server.requests++;
    if (server.answer instanceof Error) throw server.answer;
    const sent = JSON.parse(String(body));
    const status = (await server.webhook(url, sent.metadata?.name)) ?? server.answer;
    if (status === 201) server.accepted.push(sent.metadata?.name ?? `count ${sent.count}`);
    const answer = { ...sent, status: { token: 'issued', expirationTimestamp: '2031-01-01T00:00:00Z' } };
    return {
      status,
      headers: { 'content-type': 'application/json' },
      body: Buffer.from(JSON.stringify(answer)),
    };
  });
  const link = { online: true, onChange: () => () => {} };
  const cache = { route: (next) => next, record: (next) => next, selects: () => true };
  writes = new Journal({
    kinds: [events],
    cache,
    store,
    principals,
    server: below,
    link,
    log: SILENT,
    clock: SYSTEM_CLOCK,
  });
  const handle = compose([writes.tokens.stage, writes.stage], below);
  const post = (url: string, json: object, { method = 'POST', headers = {}, rehearsal = false } = {}) =>
    handle({ ...ownRequest(method, url, { json, headers, signal: new AbortController().signal }), rehearsal }).then(
      ({ status }) => status,
      ({ status }) => status.code,
    );
  return { server, disk, tables, principals, post, record: (metadata: object) => post(EVENTS, { metadata }) };
}

beforeEach(() => void jest.useFakeTimers());
afterEach(() => {
  writes.close();
  jest.useRealTimers();
});

test("a failing server's token is replayed, but its answer to an Event is passed on", async () => {
  const { server, post, record } = setUp();
  await post(TOKEN, { spec });
  server.answer = 500;
  expect([await post(TOKEN, { spec }), await record({ name: 'first' })]).toEqual([201, 500]);
  expect(writes.report().outbox.events).toBe(0);
});

test('a queued Event that the server fails holds up only its own repeats', async () => {
  const { server, post, record } = setUp();
  server.answer = new UnreachableError('refused');
  for (const name of ['bad', 'queued']) await record({ name });
  server.answer = 201;
  server.webhook = (_, name) => (name === 'bad' ? 500 : undefined);
  await jest.advanceTimersByTimeAsync(1000);
  expect([await post(`${EVENTS}/bad`, { count: 2 }, PATCH), await record({ name: 'online' })]).toEqual([200, 201]);
  await jest.advanceTimersByTimeAsync(60_000);
  expect(server.accepted).toEqual(['queued', 'online']);
  server.webhook = () => undefined;
  await jest.advanceTimersByTimeAsync(60_000);
  expect(server.accepted.slice(2)).toEqual(['bad', 'count 2']);
});

test('a namespace whose webhook hangs holds up no other, and its Events are given up without a flood', async () => {
  const { server, post } = setUp();
  server.answer = new UnreachableError('refused');
  for (let i = 0; i < 100; i++) await post('/api/v1/namespaces/hung/events', { metadata: { name: `hung-${i}` } });
  await post(EVENTS, { metadata: { name: 'elsewhere' } });
  Object.assign(server, { answer: 201, requests: 0 });
  server.webhook = (url) => (url === EVENTS ? undefined : new Promise((fail) => setTimeout(fail, 10_000, 500)));
  await jest.advanceTimersByTimeAsync(5000);
  expect(server.accepted).toEqual(['elsewhere']);
  await jest.advanceTimersByTimeAsync(HOUR);
  expect(writes.report().outbox).toMatchObject({ events: 0, dropped: 100 });
  expect(server.requests).toBeLessThan(250);
  expect(writes.report().outbox.refused).toHaveLength(16);
});

test('a namespace whose Events are rate-limited keeps its order, and holds up no other', async () => {
  const { server, post, record } = setUp();
  server.answer = new UnreachableError('refused');
  for (const name of ['first', 'second']) await record({ name });
  await post('/api/v1/namespaces/calm/events', { metadata: { name: 'elsewhere' } });
  server.answer = 201;
  server.webhook = (url) => (url === EVENTS ? 429 : undefined);
  await jest.advanceTimersByTimeAsync(5000);
  server.webhook = () => undefined;
  await jest.advanceTimersByTimeAsync(60_000);
  expect(server.accepted).toEqual(['elsewhere', 'first', 'second']);
});

test('every reason for a loss has its series before the first loss', () => {
  setUp();
  const { samples } = writes.metrics().find(({ name }) => name === 'outpost_outbox_dropped_total')!;
  expect(samples).toEqual(
    ['full', 'disk', 'refused', 'unauthorized'].map((reason) => ({ labels: { reason }, value: 0 })),
  );
});

test("where the store opens late, the last run's Events go first, even those with a number that is taken", async () => {
  const last = setUp();
  last.server.answer = new UnreachableError('refused');
  await last.post(`${EVENTS}/same`, { count: 1, message: 'earlier' }, PATCH);
  await last.record({ name: 'earlier' });
  writes.close();

  const { server, tables, post } = setUp();
  server.answer = new UnreachableError('refused');
  await post(`${EVENTS}/same`, { count: 2 }, PATCH);
  for (const [key, entry] of last.tables.outbox) if (!tables.outbox.has(key)) tables.outbox.restore(key, entry);
  tables.outbox.announceRestore(last.tables.outbox);
  expect([...tables.outbox.values()].map(({ sequence }) => sequence).sort()).toEqual([1, 2, 3]);
  server.answer = 201;
  await jest.advanceTimersByTimeAsync(60_000);
  expect(server.accepted).toEqual(['count 1', 'earlier', 'count 2']);
  expect(tables.outbox.size).toBe(0);
});

test('a rehearsal gets the answer of an outage, and leaves no trace', async () => {
  const { server, post, record } = setUp();
  const rehearse = (metadata: object) => post(EVENTS, { metadata }, { rehearsal: true });
  const padding = 'x'.repeat(30_000);
  expect([await rehearse({ name: 'a' }), await rehearse({})]).toEqual([201, 503]);
  expect([server.requests, writes.report().outbox.events]).toEqual([0, 0]);
  server.answer = new UnreachableError('refused');
  for (let i = 0; (await record({ name: `e${i}`, padding })) === 201; i++);
  const before = writes.report();
  expect(await rehearse({ name: 'large', padding })).toBe(429);
  expect(writes.report()).toEqual(before);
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
  const { server, principals, post } = setUp();
  principals.pods.keep(new Set(), 10);
  await post(TOKEN, { spec });
  server.answer = 503;
  await jest.advanceTimersByTimeAsync(HOUR);
  expect(await post(TOKEN, { spec })).toBe(201);
});

test('a token is forgotten when the server no longer knows its account, and soon after its pod', async () => {
  const { server, principals, post } = setUp();
  await post(TOKEN, { spec });
  server.answer = 404;
  await post(TOKEN, { spec });
  expect(writes.report().tokens.kept).toBe(0);
  server.answer = 201;
  await post(TOKEN, { spec });
  principals.pods.keep(new Set(), 60);
  expect(writes.report().tokens.kept).toBe(1);
  principals.pods.keep(new Set(), 10);
  expect(writes.report().tokens.kept).toBe(0);
});
