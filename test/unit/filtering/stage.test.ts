import { EventEmitter, on } from 'node:events';
import { afterEach, expect, jest, test } from '@jest/globals';
import { builtInFilters } from '../../../filters/index.ts';
import { defineFilter, type Filter } from '../../../src/filtering/api.ts';
import { Filtering } from '../../../src/filtering/filtering.ts';
import { readBody } from '../../../src/kube/body.ts';
import type { ApiRequest, Handler } from '../../../src/kube/handler.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { failure, statusResponse, UnreachableError } from '../../../src/kube/status.ts';
import { SILENT } from '../../../src/telemetry.ts';
import { ListBody } from '../../../src/wire/list.ts';
import { RawObject } from '../../../src/wire/raw-object.ts';
import { bookmark, WatchBody, WatchEvent } from '../../../src/wire/watch.ts';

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
afterEach(() => {
  filtering.close();
  jest.useRealTimers();
});

function start(filter: Filter, lists: Handler) {
  const server = new EventEmitter();
  const selection = [{ filter, enabled: true, agents: filter.agents }];
  filtering = new Filtering({ selection, hub: { host: '169.254.2.1', port: 1, nodeName: 'edge' }, log: SILENT });
  const handle = filtering.stage(async (request) =>
    request.verb === 'watch'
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
  return { ask, watch, send: (event: WatchEvent) => server.emit('event', event) };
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
  filtering.setClusterSigned(true);
  expect([await signed(), await signed(), rewrite.mock.calls.length]).toEqual([true, true, 2]);
  const counts = filtering.metrics().flatMap(({ samples }) => samples);
  expect(counts).toContainEqual({ labels: { filter: 'stamp', result: 'changed' }, value: 4 });
});

test('a correction leaves out an object that is newer than the watch, which the watch then delivers', async () => {
  const { watch, send } = start(stamping(), async () => list('12', object('old', '5'), object('new', '12')));
  const next = await watch();
  filtering.setClusterSigned(true);
  expect(summary(await next())).toEqual([['MODIFIED', 'old', '010', true]]);
  send(new WatchEvent('MODIFIED', object('new', '12')));
  expect(summary(await next())).toEqual([['MODIFIED', 'new', '12', true]]);
});

test('a correction never comes from a list that is behind the watch', async () => {
  const { watch } = start(stamping(), async ({ options }) =>
    options.resourceVersion === '0' ? list('8', object('deleted', '5')) : list('10', object('present', '9')),
  );
  const next = await watch();
  filtering.setClusterSigned(true);
  expect(summary(await next())).toEqual([['MODIFIED', 'present', '010', true]]);
});

test('events flow while the list for a correction fails, and the correction comes when it works', async () => {
  let reachable = false;
  const { watch, send } = start(stamping(), async () => {
    if (!reachable) throw new UnreachableError('cut');
    return list('11', object('x', '5'));
  });
  const next = await watch();
  filtering.setClusterSigned(true);
  send(new WatchEvent('ADDED', object('y', '11')));
  expect(summary(await next())).toEqual([['ADDED', 'y', '11', true]]);
  reachable = true;
  expect(summary(await next())).toEqual([['MODIFIED', 'x', '011', true]]);
});

test('an informer that lists again is owed its corrections, since it ignores an unchanged resourceVersion', async () => {
  let version = '10';
  const { ask, watch, send } = start(stamping(), async () => list(version, object('x', '5')));
  await readBody((await ask('/api/v1/configmaps?resourceVersion=0')).body, 1000);
  filtering.setClusterSigned(true);
  version = '20';
  await readBody((await ask('/api/v1/configmaps?resourceVersion=10')).body, 1000);
  expect(summary(await (await watch('a', 'resourceVersion=20'))())).toEqual([['MODIFIED', 'x', '020', true]]);

  version = '30';
  const next = await watch('a', 'resourceVersion=10&sendInitialEvents=true');
  send(bookmark('json', type, version, true));
  await next();
  expect(summary(await next())).toEqual([['MODIFIED', 'x', '030', true]]);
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
    filtering.setClusterSigned(signed);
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
  filtering.setClusterSigned(true);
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
