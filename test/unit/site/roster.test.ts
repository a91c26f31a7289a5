import { afterEach, expect, test } from '@jest/globals';
import { statusResponse } from '../../../src/kube/handler.ts';
import { failure } from '../../../src/kube/status.ts';
import { Roster } from '../../../src/site/roster.ts';
import { Table } from '../../../src/store/table.ts';
import { ListBody } from '../../../src/wire/list.ts';
import { eventually } from '../../support/eventually.ts';

const settings = { sitePeers: [], siteLeaders: [], multiplexerPort: 10269, namespace: 'kube-system' };
let closing: AbortController;

/** A roster of the pool `shop`, whose server has no ConfigMaps, or refuses to tell. */
function rosterWith(status: 200 | 403, saved: Table<any>) {
  closing = new AbortController();
  const world = { now: 0, requests: 0 };
  const handle = async ({ verb }: any): Promise<any> => {
    world.requests++;
    if (verb === 'watch') return new Promise<never>(() => {});
    if (status === 403) return statusResponse(failure(403, 'Forbidden', 'no'));
    const head = { type: { apiVersion: 'v1', kind: 'ConfigMapList' }, resourceVersion: '1', continue: '' };
    return { status, headers: { 'content-type': 'application/json' }, body: ListBody.of('json', head, []) };
  };
  const roster = new Roster(settings, saved);
  roster.setPool({ handle, clock: { now: () => world.now, date: Date.now }, signal: closing.signal }, 'shop');
  return { roster, world };
}

function restore(saved: Table<any>, pool: string) {
  for (const list of ['nodes', 'leaders']) saved.restore(list, { pool, members: 'a/10.0.0.1' });
  saved.announceRestore(new Map(saved));
  return saved;
}

afterEach(() => closing.abort());

test('a node that may no longer read its lists forgets them, though not at the first refusal', async () => {
  const { roster, world } = rosterWith(403, restore(new Table(() => {}), 'shop'));
  await eventually(() => roster.forbidden.size === 2);
  expect([roster.nodes.length, roster.leaders.length]).toEqual([1, 1]);
  world.now += 30_000;
  await eventually(() => expect([roster.nodes, roster.leaders]).toEqual([[], []]));
});

test.each([
  ['of another pool', 403, 'depot'],
  ['that have been deleted', 200, 'shop'],
] as const)('a store that opens late does not bring back lists %s', async (_, status, pool) => {
  const saved = new Table(() => {});
  const { roster, world } = rosterWith(status, saved);
  await eventually(() => world.requests >= 4);
  restore(saved, pool);
  expect([roster.nodes, roster.leaders]).toEqual([[], []]);
});
