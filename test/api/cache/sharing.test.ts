import { afterAll, beforeAll, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import {
  type Client,
  configMap,
  eventually,
  type Hub,
  protobuf,
  service,
  sharedCluster,
  startHub,
  times,
  unique,
  type Watch,
} from '../../support/index.ts';
import { accountOf, cutLink, namesOf, restartOffline, restoreLink, storedViews, streaming } from './outage.ts';

const cluster = sharedCluster();
const { admin } = cluster;
const seed = Number(process.env.SEED ?? 1);
const json = 'application/json';
let hub: Hub;

/** A namespace with Services, and a reader that may read those. */
async function scene(count = 3) {
  const ns = await cluster.namespace();
  const revoke = await cluster.grant(accountOf(ns), [{ resources: ['services', 'configmaps'] }], ns);
  const objects = await admin.createAll(
    times(count, (i) => service({ namespace: ns, name: `web-${i}`, labels: { tier: 'front' } }, { clusterIP: 'None' })),
  );
  const reader = hub.podClient({ token: await cluster.token(ns), agent: 'coredns' });
  const services = `/api/v1/namespaces/${ns}/services`;
  await eventually(async () => expect(await reader.list(`${services}?resourceVersion=0`)).toHaveLength(count));
  return { ns, revoke, objects, reader, services };
}

const readers = (labels = {}) => hub.metric('outpost_shared_readers', { resource: 'services', ...labels });
const text = (events: Watch['events']) => events.map(({ bytes }) => bytes.toString('latin1'));

beforeAll(async () => {
  hub = await startHub({ flags: { 'pool-scope-resources': '/v1/configmaps', 'enable-resource-filter': false } });
});
afterAll(() => hub.close());

test.each([json, protobuf])(
  'readers in %s get the events that the server would send them, from one watch',
  async (accept) => {
    const { ns, objects, reader, services } = await scene();
    await eventually(async () =>
      expect((await reader.request(`${services}?resourceVersion=0`, { accept })).text).toContain('web-2'),
    );
    const from = (await admin.json(services)).metadata.resourceVersion;
    const queries = [
      '',
      '&labelSelector=tier%3Dfront',
      '&fieldSelector=metadata.name%3Dweb-0',
      '&fieldSelector=spec.clusterIP%3DNone',
    ];
    const open = (client: Client) =>
      Promise.all(queries.map((query) => client.watch(`${services}?resourceVersion=${from}${query}`, { accept })));
    const [shared, real] = await Promise.all([open(reader), open(admin)]);
    expect(await readers({ encoding: accept === json ? 'json' : 'protobuf' })).toBe(queries.length);

    await admin.patch(objects[0], { metadata: { labels: { tier: 'back' } } });
    await admin.create(service({ namespace: ns, name: 'new' }));
    await scene(1);
    await admin.delete(objects[1]);
    await admin.patch(objects[0], { metadata: { labels: { tier: 'front', mark: 'the-last' } } });
    for (const watch of [...shared, ...real]) await watch.next(({ bytes }) => bytes.includes('the-last'));
    expect(shared.map(({ events }) => text(events))).toEqual(real.map(({ events }) => text(events)));
    expect(shared[1].events.map(({ type }) => type)).toEqual(['DELETED', 'DELETED', 'ADDED']);
    for (const watch of [...shared, ...real]) watch.close();
    await eventually(async () => (await readers()) === 0);
  },
);

test('lists, pages and streaming lists are served with no download, and a watch ends on a bookmark', async () => {
  const { ns, objects, reader, services } = await scene(40);
  const { metadata, items } = await reader.json(`${services}?resourceVersion=0`);
  expect(items).toEqual(await admin.list(services));
  const downloaded = () => hub.metric('outpost_uplink_body_bytes_total', { agent: 'coredns', resource: 'services' });
  const before = await downloaded();

  const first = await reader.json(`${services}?limit=30&resourceVersion=${metadata.resourceVersion}`);
  await admin.delete(objects[9]);
  await eventually(async () => expect(await reader.list(`${services}?resourceVersion=0`)).toHaveLength(39));
  const second = await reader.json(`${services}?limit=30&continue=${first.metadata.continue}`);
  expect([...first.items, ...second.items]).toEqual(items);

  const watch = await reader.watch(`${services}?${streaming}&resourceVersion=0&timeoutSeconds=1`);
  expect(await watch.ended).toBeUndefined();
  expect(watch.events.map(({ type }) => type)).toEqual([...times(39, () => 'ADDED'), 'BOOKMARK', 'BOOKMARK']);
  expect(await downloaded()).toBe(before);
  await eventually(async () =>
    expect((await storedViews(hub)).filter((view) => view.namespace === ns)).toMatchObject([{ state: 'shared' }]),
  );
});

test('a read of the latest state has every write before it, though the shared watch lags', async () => {
  const { ns } = await scene(0);
  const label = unique('label');
  hub.link.shape({ delay: 20 });
  for (let count = 1; count <= 4; count++) {
    await admin.create(
      service({ namespace: ns, name: `web-${count}`, labels: { [label]: '' } }, { clusterIP: 'None' }),
    );
    expect(await hub.client().list(`/api/v1/services?labelSelector=${label}`)).toHaveLength(count);
  }
  hub.link.shape();
});

test('a reader gets only what the server allows it, online and offline', async () => {
  const [mine, theirs, revoked] = await Promise.all([scene(), scene(), scene()]);
  const any = (path: string) => `${path}?resourceVersion=0`;
  for (const path of [theirs.services, '/api/v1/services'])
    expect((await mine.reader.request(any(path))).status).toBe(403);
  expect((await mine.reader.with({ token: undefined }).request(any(mine.services))).status).toBe(403);
  expect((await mine.reader.with({ token: 'invalid' }).request(any(mine.services))).status).toBe(401);
  await revoked.revoke();
  await eventually(async () => (await revoked.reader.request(any(revoked.services))).status === 403);
  await expect(revoked.reader.watch(any(revoked.services))).rejects.toMatchObject({ status: 403 });

  await restartOffline(hub);
  expect(await mine.reader.list(mine.services)).toEqual(await admin.list(mine.services));
  expect(await mine.reader.get(mine.objects[0])).toEqual(mine.objects[0]);
  for (const path of [theirs.services, `${theirs.services}/web-0`, '/api/v1/services'])
    expect((await mine.reader.request(path)).status).toBe(503);
  expect((await revoked.reader.request(revoked.services)).status).toBe(503);
  await restoreLink(hub);
});

test('where the node may not read a resource, its readers pass through', async () => {
  const { ns, reader } = await scene(0);
  const maps = `/api/v1/namespaces/${ns}/configmaps?resourceVersion=0`;
  await admin.create(configMap({ namespace: ns, name: 'first' }));
  expect(namesOf(await reader.list(maps))).toEqual(['first']);
  const { shared } = (await hub.admin('/v1/status')).json().cache;
  expect(shared).toContainEqual(
    expect.objectContaining({ resource: 'configmaps', problem: expect.stringContaining('forbidden') }),
  );
});

test('a reader that stalls delays nobody, and is cut off with no event skipped', async () => {
  const { objects, reader, services } = await scene(1);
  const path = `${services}?resourceVersion=${(await admin.json(services)).metadata.resourceVersion}`;
  const [stalled, lively] = await Promise.all([reader.watch(path), reader.watch(path)]);
  stalled.response.pause();
  const rounds = 120;
  for (let round = 0; round < rounds; round++) {
    await admin.patch(objects[0], { metadata: { annotations: { round: `${round}`, padding: 'x'.repeat(200_000) } } });
    await lively.next();
  }
  stalled.response.resume();
  await stalled.ended;
  expect(stalled.events.length).toBeLessThan(rounds);
  expect(text(stalled.events)).toEqual(text(lively.events.slice(0, stalled.events.length)));
  lively.close();
  await admin.delete(objects[0]);
});

/** Lists and watches as client-go does. */
function informer(client: Client, path: string) {
  const objects = new Map<string, any>();
  const stop = new AbortController();
  const { signal } = stop;
  const keep = ({ kind: _kind, apiVersion: _apiVersion, ...object }: any) => objects.set(object.metadata.name, object);
  void (async () => {
    let version = '0';
    let listed = false;
    while (!signal.aborted) {
      try {
        if (!listed) {
          const list = await client.json(`${path}&resourceVersion=${version}`, { signal });
          objects.clear();
          list.items.forEach(keep);
          version = list.metadata.resourceVersion;
          listed = true;
        }
        const watch = await client.watch(`${path}&resourceVersion=${version}&allowWatchBookmarks=true`, { signal });
        while (listed) {
          const { type, object } = await watch.next();
          if (type === 'DELETED') objects.delete(object.metadata.name);
          else if (type === 'ADDED' || type === 'MODIFIED') keep(object);
          if (type === 'ERROR') listed = false;
          else version = object.metadata.resourceVersion;
        }
      } catch {
        await new Promise((resolve) => setTimeout(resolve, 100));
      }
    }
  })();
  return { path, stop, state: () => [...objects.keys()].sort().map((name) => objects.get(name)) };
}

test('under random writes, cuts, restarts and readers coming and going, each reader ends in the state of the server', async () => {
  const { ns, reader, services } = await scene(0);
  const selectors = ['', 'tier%3Dfront', 'tier!%3Dfront', 'tier%20in%20(back,cache)'];
  const informers = selectors.map((selector) => informer(reader, `${services}?labelSelector=${selector}`));
  const step = fc.tuple(fc.nat(39), fc.nat(7), fc.constantFrom('front', 'back', 'cache'));
  let online = true;
  for (const [dice, index, tier] of await fc.sample(fc.noBias(step), {
    seed,
    numRuns: 150 * Number(process.env.FUZZ_SCALE ?? 1),
  })) {
    const object = service({ namespace: ns, name: `web-${index}`, labels: { tier } }, { clusterIP: 'None' });
    if (dice < 24) await admin.apply(object);
    else if (dice < 31) await admin.delete(object).catch(() => {});
    else if (dice < 34) informers.push(informer(reader, `${services}?labelSelector=${selectors[index % 4]}`));
    else if (dice < 36) informers.length > 2 && informers.splice(index % informers.length, 1)[0].stop.abort();
    else if (dice < 37) hub.link.dropConnections();
    else if (dice < 39) {
      await (online ? cutLink(hub) : restoreLink(hub));
      online = !online;
    } else {
      await (index % 2 ? hub.kill() : hub.stop());
      await hub.start();
    }
  }
  await restoreLink(hub);
  for (const { path, state, stop } of informers) {
    await eventually(async () => expect(state()).toEqual(await admin.list(path)));
    stop.abort();
  }
});
