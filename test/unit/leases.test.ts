import { expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../src/base/clock.ts';
import { Notifier } from '../../src/base/notifier.ts';
import { SILENT } from '../../src/base/telemetry.ts';
import { ownRequest } from '../../src/kube/own-request.ts';
import { UnreachableError } from '../../src/kube/status.ts';
import { arbitrate } from '../../src/leases/arbitrate.ts';
import { leaseIn, leaseResponse } from '../../src/leases/lease.ts';
import { openLeases } from '../../src/leases/leases.ts';
import { Table } from '../../src/store/table.ts';
import { dice } from '../stress/scenario.ts';

const PATH = '/apis/coordination.k8s.io/v1/namespaces/shop/leases/till';
const place = { namespace: 'shop', name: 'till' };
const heldBy = (lease: any, holderIdentity: string) => ({ ...lease, spec: { holderIdentity } });

/** The stage in front of a server and a disk that fail on demand. `a` holds the Lease, and the link is down. */
async function offlineStage(noticeSeconds = 4.4) {
  const link = Object.assign(new Notifier<[boolean]>(), { online: true });
  const world = {
    lease: heldBy({ metadata: { ...place, resourceVersion: '1' } }, ''),
    flush: async () => {},
    afterWrite: () => {},
  };
  const server = async ({ method, body }: any) => {
    if (!link.online) throw new UnreachableError('cut');
    const answer = (status: number, json: object) => {
      return { status, headers: { 'content-type': 'application/json' }, body: Buffer.from(JSON.stringify(json)) };
    };
    if (method === 'POST') return answer(201, { status: { allowed: true } });
    if (method === 'GET') return answer(200, world.lease);
    const { metadata, spec } = JSON.parse(body);
    if (metadata.resourceVersion !== world.lease.metadata.resourceVersion) return answer(409, {});
    world.lease = { metadata: { ...metadata, resourceVersion: String(+metadata.resourceVersion + 1) }, spec };
    world.afterWrite();
    return answer(200, world.lease);
  };
  const table = new Table(() => {});
  const store = { table: () => table, flushVital: () => world.flush() };
  const principals = { known: () => ({ owner: 'app' }) };
  const parts: any = { store, principals, server, link, noticeSeconds, log: SILENT, clock: SYSTEM_CLOCK };
  const leases = openLeases(['shop/till'], parts)!;
  const ask = async (method: string, json?: object) => {
    const signal = new AbortController().signal;
    const { status, body } = await leases.stage(server)(ownRequest(method, PATH, { json, signal }));
    return status === 200 ? JSON.parse(String(body)) : status;
  };
  const held = await ask('PUT', heldBy(await ask('GET'), 'a'));
  link.online = false;
  return { leases, link, world, ask, held, table, parts };
}

test('a write that the disk does not take is refused, and nobody ever reads it', async () => {
  const { world, ask, held } = await offlineStage();
  const flushing = new Promise<(error: Error) => void>((resolve) => {
    world.flush = () => new Promise((_, reject) => resolve(reject));
  });
  const write = ask('PUT', heldBy(held, 'b'));
  const fail = await flushing;
  const read = ask('GET');
  fail(new Error('the disk is full'));
  await expect(write).rejects.toMatchObject({ status: { code: 503 } });
  expect(await read).toMatchObject(held);
  world.flush = async () => {};
  expect((await ask('PUT', heldBy(held, 'c'))).spec.holderIdentity).toBe('c');
});

test("a write-back whose answer is lost does not make this node's earlier holder a rival", async () => {
  const { leases, link, world, ask, held } = await offlineStage();
  const second = await ask('PUT', heldBy(held, 'b'));
  world.afterWrite = () => {
    link.online = false;
    throw new UnreachableError('cut', { sent: true });
  };
  link.online = true;
  const third = await ask('PUT', heldBy(second, 'c'));
  expect(world.lease.spec.holderIdentity).toBe('b');

  world.afterWrite = () => {};
  link.online = true;
  expect(await ask('PUT', third)).toEqual(world.lease);
  expect(world.lease.spec.holderIdentity).toBe('c');
  leases.close();
});

test("a holder that has moved to another node under the same name is not taken for this node's", async () => {
  const { leases, link, world, ask } = await offlineStage();
  const readAfterRenewal = (second: number) => {
    const spec = { holderIdentity: 'a', renewTime: `2026-03-01T12:00:0${second}.000000Z` };
    world.lease = { metadata: { ...place, resourceVersion: `1${second}` }, spec };
    return ask('GET');
  };
  link.online = true;
  await readAfterRenewal(0);
  expect(leases.report().items[0].held).toBe('here');
  const lease = await readAfterRenewal(2);
  link.online = false;
  expect(await ask('PUT', heldBy(lease, 'standby'))).toBe(503);
});

test("a Lease that is no longer named is forgotten, with its writer's credential", async () => {
  const { ask, held, table, parts } = await offlineStage();
  await ask('PUT', held);
  expect(table.size).toBe(1);
  expect(openLeases([], parts)).toBeUndefined();
  expect(table.size).toBe(0);
});

test('heartbeat settings that would outlast a leader are reported', async () => {
  expect((await offlineStage()).leases.report().problem).toBeUndefined();
  expect((await offlineStage(10.4)).leases.report().problem).toContain('10.4 s');
});

test('whatever update is accepted offline reads the same in JSON and in protobuf', () => {
  const { below, pick } = dice('leases');
  const time = () => new Date(below(2 ** 32) * 1000).toISOString().replace('000Z', `${100_000 + below(900_000)}Z`);
  const odd = () => pick([null, undefined, '', 'é"\n', 0, -1, 1.5, 2 ** 31, true, [], [7], {}, { a: 1 }, time()]);
  const mostly = (value: unknown) => (below(8) === 0 ? odd() : value);
  const cluster = { metadata: { ...place, resourceVersion: '1' }, spec: {} };
  let accepted = 0;
  for (let round = 0; round < 1000; round++) {
    const spec = {
      holderIdentity: mostly(`holder-${round}`),
      leaseDurationSeconds: mostly(1 + below(1000)),
      acquireTime: mostly('2026-03-01T12:00:00.000001Z'),
      renewTime: mostly(time()),
      leaseTransitions: mostly(below(3)),
    };
    const metadata = mostly({ ...cluster.metadata, labels: mostly({ a: 'b' }), finalizers: mostly(['c']) });
    const body = Buffer.from(JSON.stringify({ metadata, spec: mostly(spec) }));
    const given = leaseIn({ headers: { 'content-type': 'application/json' }, body });
    const result = given && arbitrate({ cluster, rights: {} }, 'update', given, place, round);
    if (!result || 'code' in result) continue;
    accepted++;
    for (const encoding of ['json', 'protobuf'] as const) {
      const { metadata: read, spec } = leaseIn(leaseResponse(200, result, encoding))!;
      expect([read.resourceVersion, spec]).toEqual([result.metadata.resourceVersion, given.spec]);
    }
  }
  expect(accepted).toBeGreaterThan(200);
});
