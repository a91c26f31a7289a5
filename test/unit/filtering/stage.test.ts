import { EventEmitter, on } from 'node:events';
import { afterEach, describe, expect, jest, test } from '@jest/globals';
import { builtInFilters } from '../../../filters/index.ts';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { SILENT } from '../../../src/base/telemetry.ts';
import { defineFilter, type Filter, hidden } from '../../../src/filtering/api.ts';
import { fingerprintOf } from '../../../src/filtering/chain.ts';
import { Filtering, type FilteringOptions } from '../../../src/filtering/filtering.ts';
import { readBody } from '../../../src/kube/body.ts';
import type { ApiRequest, Handler } from '../../../src/kube/handler.ts';
import { compose, statusResponse } from '../../../src/kube/handler.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { parseRequestInfo } from '../../../src/kube/request.ts';
import { failure, UnreachableError } from '../../../src/kube/status.ts';
import { ReportedStatus } from '../../../src/pods/reported-status.ts';
import { Table } from '../../../src/store/table.ts';
import { ListBody } from '../../../src/wire/list.ts';
import { RawObject } from '../../../src/wire/raw-object.ts';
import { bookmark, WatchBody, WatchEvent } from '../../../src/wire/watch.ts';
import { eventually } from '../../support/index.ts';

// These are the faults and orders of events that a real server does not produce on demand.

const headers = { 'content-type': 'application/json' };
const type = { apiVersion: 'v1', kind: 'ConfigMap' };
const object = (name: string, resourceVersion: string) =>
  new RawObject('json', Buffer.from(JSON.stringify({ ...type, metadata: { name, resourceVersion } })));
const list = (resourceVersion: string, ...items: RawObject[]) => {
  const head = { type: { ...type, kind: 'ConfigMapList' }, resourceVersion, continue: '' };
  return { status: 200, headers, body: ListBody.of('json', head, items) };
};

let filtering: Filtering;
let reported: ReportedStatus | undefined;
afterEach(() => {
  filtering.close();
  reported?.close();
  jest.useRealTimers();
});

function start(filter: Filter, lists: Handler, more: Partial<FilteringOptions> = {}) {
  const server = new EventEmitter();
  const selection = [{ filter, enabled: true, agents: filter.agents }];
  reported = more.link && new ReportedStatus(more.store!, more.link);
  filtering = new Filtering({
    reported,
    clock: SYSTEM_CLOCK,
    selection,
    hub: { host: '169.254.2.1', port: 1, nodeName: 'edge', poolTopology: false },
    log: SILENT,
    ...more,
  });
  const handle = compose([filtering.stage, reported?.stage], async (request) =>
    request.verb === 'watch' && !request.url.includes('raw=')
      ? { status: 200, headers, body: new WatchBody('json', on(server, 'event')) }
      : lists(request),
  );
  const ask = (url: string, agent = 'a') =>
    handle({ ...ownRequest('GET', url, { signal: new AbortController().signal }), agent });
  async function watch(agent?: string, query = 'resourceVersion=10') {
    const { body } = await ask(`/api/v1/configmaps?watch=true&${query}`, agent);
    const batches = (body as WatchBody).events[Symbol.asyncIterator]();
    return async (): Promise<WatchEvent[]> => (await batches.next()).value;
  }
  return { handle, ask, watch, send: (event: WatchEvent) => server.emit('event', event) };
}

const stamping = (rewrite = (it: object, signed: boolean) => ({ ...it, signed })) =>
  defineFilter({
    name: 'stamp',
    summary: '',
    resources: ['configmaps'],
    agents: ['a', 'b'],
    inputs: ['clusterSigned'],
    rewrite: (it: object, { clusterSigned }) => rewrite(it, clusterSigned),
  });

const summary = (events: WatchEvent[]) =>
  events.map(({ type, object: it }) => [type, it.meta.name, it.meta.resourceVersion, JSON.parse(`${it.bytes}`).signed]);

/** The two events that correct an object. */
const corrected = (name: string, ...versions: string[]) => versions.map((version) => ['MODIFIED', name, version, true]);

test('an event is filtered once for all the readers of a chain, whatever their agents', async () => {
  const rewrite = jest.fn((it: object, signed: boolean) => ({ ...it, signed }));
  const { watch, send } = start(stamping(rewrite), async () => list('10'));
  const reads = (await Promise.all(['a', 'a', 'b', 'other'].map((agent) => watch(agent)))).map((next) => next());
  const event = new WatchEvent('ADDED', object('x', '11'));
  send(event);
  const [[first], [second], [third], [unfiltered]] = await Promise.all(reads);
  expect(rewrite).toHaveBeenCalledTimes(1);
  expect([first === second, first === third, first === event, unfiltered === event]).toEqual([true, true, false, true]);
});

test('a kept object is filtered once until the chain changes, and counted in every list', async () => {
  const rewrite = jest.fn((it: object, signed: boolean) => ({ ...it, signed }));
  const kept = object('x', '5');
  const { ask } = start(stamping(rewrite), async () => list('10', kept));
  const signed = async () =>
    JSON.parse(`${await readBody((await ask('/api/v1/configmaps')).body, 1e6)}`).items[0].signed;
  expect([await signed(), await signed(), rewrite.mock.calls.length]).toEqual([false, false, 1]);
  filtering.setInput('clusterSigned', true);
  expect([await signed(), await signed(), rewrite.mock.calls.length]).toEqual([true, true, 2]);
  const counts = filtering.metrics().flatMap(({ samples }) => samples);
  expect(counts).toContainEqual({ labels: { filter: 'stamp', result: 'changed' }, value: 4 });
  expect(counts).toContainEqual({ labels: { filter: 'stamp', result: 'failed' }, value: 0 });
});

test('a correction leaves out an object that is newer than the watch, which the watch then delivers', async () => {
  const { watch, send } = start(stamping(), async () => list('12', object('old', '5'), object('new', '12')));
  const next = await watch();
  filtering.setInput('clusterSigned', true);
  expect(summary(await next())).toEqual(corrected('old', '10', '5'));
  send(new WatchEvent('MODIFIED', object('new', '12')));
  expect(summary(await next())).toEqual([['MODIFIED', 'new', '12', true]]);
});

test('a correction never comes from a list that is behind the watch', async () => {
  const { watch } = start(stamping(), async ({ options }) =>
    options.resourceVersion === '0' ? list('8', object('deleted', '5')) : list('10', object('present', '9')),
  );
  const next = await watch();
  filtering.setInput('clusterSigned', true);
  expect(summary(await next())).toEqual(corrected('present', '10', '9'));
});

test('events flow while the list for a correction fails, and the correction comes when it works', async () => {
  let reachable = false;
  const { watch, send } = start(stamping(), async () => {
    if (!reachable) throw new UnreachableError('cut');
    return list('11', object('x', '5'));
  });
  const next = await watch();
  filtering.setInput('clusterSigned', true);
  send(new WatchEvent('ADDED', object('y', '11')));
  expect(summary(await next())).toEqual([['ADDED', 'y', '11', true]]);
  reachable = true;
  expect(summary(await next())).toEqual(corrected('x', '11', '5'));
});

test('an informer that lists again is owed its corrections, since it ignores an unchanged resourceVersion', async () => {
  let version = '10';
  const { ask, watch, send } = start(stamping(), async () => list(version, object('x', '5')));
  await readBody((await ask('/api/v1/configmaps?resourceVersion=0')).body, 1000);
  filtering.setInput('clusterSigned', true);
  version = '20';
  await readBody((await ask('/api/v1/configmaps?resourceVersion=10')).body, 1000);
  expect(summary(await (await watch('a', 'resourceVersion=20'))())).toEqual(corrected('x', '20', '5'));

  version = '30';
  const next = await watch('a', 'resourceVersion=10&sendInitialEvents=true');
  send(bookmark('json', type, version, true));
  await next();
  expect(summary(await next())).toEqual(corrected('x', '30', '5'));
});

test.each([
  ['no object, its end costs no list', 'other', 1],
  ['an object, its end restores that', 'marked', 2],
])('where a filter at work for a while changed %s', async (_, name, listCount) => {
  const lists = jest.fn(async () => list('20'));
  const filter = { ...stamping(), onlyIfContains: ({ clusterSigned }: any) => (clusterSigned ? ['marked'] : []) };
  const { watch, send } = start(filter, lists);
  jest.useFakeTimers();
  const next = await watch();
  for (const signed of [true, false]) {
    filtering.setInput('clusterSigned', signed);
    const batch = next();
    await jest.advanceTimersByTimeAsync(1000);
    send(new WatchEvent('MODIFIED', object(name, '11')));
    await batch;
  }
  expect(lists).toHaveBeenCalledTimes(listCount);
});

test('a caller that may watch but not list gets 410 when the chain changes', async () => {
  const { watch } = start(stamping(), async () => statusResponse(failure(403, 'Forbidden', 'no')));
  const next = await watch();
  filtering.setInput('clusterSigned', true);
  const [event] = await next();
  expect([event.type, JSON.parse(`${event.object.bytes}`).code]).toEqual(['ERROR', 410]);
  expect(await next()).toBeUndefined();
});

test('an input that never answers delays the first requests by a bounded time, and later ones not at all', async () => {
  jest.useFakeTimers();
  const never = (request: ApiRequest) => request.target?.resource !== 'endpoints';
  const { ask } = start(builtInFilters[0], async (request) => (never(request) ? new Promise(() => {}) : list('10')));
  const first = ask('/api/v1/endpoints', 'coredns');
  await jest.advanceTimersByTimeAsync(3000);
  expect([(await first).status, (await ask('/api/v1/endpoints', 'coredns')).status]).toEqual([200, 200]);
  expect(filtering.report().problems.map(({ input, reason }) => `${input} ${reason}`)).toContain('services missing');
});

test.each([
  ['nothing', () => undefined],
  ['a promise', () => Promise.reject(new Error('late'))],
])('a filter that returns %s has failed, and the object passes', async (_, rewrite: any) => {
  const { ask } = start(stamping(rewrite), async () => list('10', object('x', '5')));
  const { items } = JSON.parse(`${await readBody((await ask('/api/v1/configmaps')).body, 1000)}`);
  expect(items).toEqual([{ ...type, metadata: { name: 'x', resourceVersion: '5' } }]);
  expect(filtering.report().filters[0].failures).toBe(1);
});

/** A store, with these rows on its disk. */
function storeWith(rows: Record<string, Record<string, unknown>> = {}) {
  const tables = new Map<string, Table<any>>();
  const changed = jest.fn();
  const table = (name: string) => tables.get(name) ?? tables.set(name, new Table(changed)).get(name)!;
  function open() {
    const earlier = Object.entries(rows).map(
      ([name, values]) => [table(name), new Map(Object.entries(values))] as const,
    );
    for (const [it, values] of earlier) for (const [key, value] of values) if (!it.has(key)) it.restore(key, value);
    for (const [it, values] of earlier) it.announceRestore(values);
    return { table };
  }
  return { table, changed, open };
}

/** What format 1's first hub left after it had corrected x, and had then been restarted without the filter. */
const leftByOlderHub = {
  'filter-flags': { started: true },
  'filter-history': { 'configmaps a': { fingerprint: fingerprintOf([false, [], []]), othersUpTo: '' } },
  'filtered-objects': { 'configmaps /x': { chain: 'gone', zeros: 1 } },
};

test('a client that an older hub left with leading zeros resumes, and gets the real version', async () => {
  const { watch } = start(stamping(), async () => list('10', object('x', '5'), object('y', '6')), {
    selection: [],
    store: storeWith(leftByOlderHub).open(),
  });
  const events = await (await watch('a', 'resourceVersion=010'))();
  expect(summary(events)).toEqual(['10', '5'].map((version) => ['MODIFIED', 'x', version, undefined]));
});

const offline = { online: false, onChange: () => () => {} };
const localEndpoints = builtInFilters.find(({ name }) => name === 'localendpoints')!;
const statusPatch = (podIP: string) => ({
  ...ownRequest('PATCH', '/api/v1/namespaces/shop/pods/till/status', {
    signal: new AbortController().signal,
    json: { status: { podIP } },
  }),
  agent: 'kubelet',
});

describe('a store that opens late', () => {
  test('has a watch corrected that resumed before', async () => {
    const store = storeWith(leftByOlderHub);
    const { watch, send } = start(stamping(), async () => list('11', object('x', '5')), { store });
    filtering.setInput('clusterSigned', true);
    const next = await watch();
    send(new WatchEvent('ADDED', object('y', '11')));
    await next();
    store.open();
    expect(summary(await next())).toEqual(corrected('x', '11', '5'));
  });

  test('brings the agents of yurt-hub-cfg, unless the cluster has said otherwise', async () => {
    for (const reachable of [false, true]) {
      const store = storeWith({ 'live-settings': { home: { cache_agents: 'till' } } });
      const onCacheAgents = jest.fn();
      start(stamping(), async () => (reachable ? list('10') : new Promise(() => {})), {
        store,
        namespace: 'home',
        onCacheAgents,
      });
      if (reachable) await eventually(() => store.table('live-settings').has('home'));
      store.open();
      expect(onCacheAgents).toHaveBeenLastCalledWith(reachable ? [] : ['till']);
      filtering.close();
    }
  });

  test('resumes the correcting of endpoints, and keeps what kubelet has said since', async () => {
    const pods = { 'shop/till': { ips: ['10.0.0.1'] }, 'shop/web': { ips: ['10.0.0.3'] } };
    const store = storeWith({ 'filter-flags': { holding: true }, 'local-pods': pods });
    const { handle } = start(localEndpoints, async () => list('10'), { store, link: { ...offline, online: true } });
    await handle(statusPatch('10.0.0.2'));
    store.open();
    expect(filtering.report().correctingEndpoints).toBe(true);
    expect(Object.fromEntries(store.table('local-pods'))).toEqual({ ...pods, 'shop/till': { ips: ['10.0.0.2'] } });
  });
});

test('a rehearsal is filtered, and changes nothing', async () => {
  const store = storeWith();
  const hiding = stamping((it: any) => (it.metadata.name === 'x' ? hidden : { ...it, signed: true }));
  const selection = [hiding, localEndpoints].map((filter) => ({ filter, enabled: true, agents: ['a'] }));
  const lists = jest.fn(async () => list('10', object('x', '5'), object('y', '6')));
  const { handle, send } = start(hiding, lists, { store, selection, link: offline });
  const rehearse = (url: string) =>
    handle({ ...statusPatch(''), ...parseRequestInfo('GET', url), agent: 'a', rehearsal: true });
  const before = [filtering.metrics(), filtering.report()];
  store.changed.mockClear();

  const { items } = JSON.parse(`${await readBody((await rehearse('/api/v1/configmaps')).body, 1000)}`);
  expect(items).toMatchObject([{ metadata: { name: 'y' }, signed: true }]);
  const { body } = await rehearse('/api/v1/configmaps?watch=true&resourceVersion=10');
  send(new WatchEvent('MODIFIED', object('x', '11')));
  for await (const batch of (body as WatchBody).events) {
    expect(batch.map(({ type }) => type)).toEqual(['DELETED']);
    break;
  }
  await rehearse('/apis/discovery.k8s.io/v1/endpointslices');
  await handle({ ...statusPatch('10.0.0.2'), rehearsal: true });
  expect([filtering.metrics(), filtering.report()]).toEqual(before);
  expect([store.changed.mock.calls, lists.mock.calls.length]).toEqual([[], 3]);
});

describe.each(['application/json', 'application/vnd.kubernetes.protobuf'])('an answer labelled %s', (contentType) => {
  const builtIn = { ...stamping(), fields: { configmaps: ['data'] } };
  const urls = ['configmaps', 'namespaces/a/configmaps/b', 'configmaps?watch=true&raw=1'];
  test.each(['[1, 2]', '"text"', '{"values": [1]}', '{"kind": "Odd", "items": {}}', 'not JSON', '{"a":', ''])(
    'that is %j passes unharmed',
    async (text) => {
      const answer = { status: 200, headers: { 'content-type': contentType }, body: Buffer.from(text) };
      const { ask } = start({ ...builtIn, onlyIf: ({ meta }) => meta.name !== '' }, async () => answer);
      for (const url of urls) expect(`${await readBody((await ask(`/api/v1/${url}`)).body, 1000)}`).toBe(text);
    },
  );
});

test('a filtered watch that breaks ends with an error, so that nothing passes unfiltered', async () => {
  const event = new WatchEvent('ADDED', object('x', '11')).frame;
  const body = Buffer.concat([event, Buffer.from('{"type":"ODD"}\n'), event]);
  const { ask } = start(stamping(), async () => ({ status: 200, headers, body }));
  const text = `${await readBody((await ask('/api/v1/configmaps?watch=true&raw=1')).body, 1000)}`;
  expect(
    text
      .trim()
      .split('\n')
      .map((line) => JSON.parse(line).type),
  ).toEqual(['ADDED', 'ERROR']);
});
