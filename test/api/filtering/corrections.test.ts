import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import {
  configMap,
  eventually,
  type Hub,
  injectedEnv,
  pod,
  prepareHub,
  service,
  sharedCluster,
  unique,
} from '../../support/index.ts';
import { type Events, encodings, grantReads, readerOf } from './reading.ts';

const { admin } = sharedCluster();
let hub: Hub;
let home: string;

beforeAll(async () => {
  home = await sharedCluster().namespace();
  hub = await prepareHub({ flags: { namespace: home } });
  await grantReads(hub);
  await hub.start();
});
afterAll(() => hub?.close());

const versionOf = (object: any): string => object.metadata.resourceVersion;
const touch = (object: any) => admin.patch(object, { metadata: { labels: { step: unique('step') } } });
const brief = async (events: Events) => {
  const { type, name, version } = await events.next();
  return [type, name, version];
};

describe.each(encodings)('a correction in %s', (_, accept) => {
  /** A pod that serviceenv changes, and a newer one that it does not, for an agent that has no filter yet. */
  async function prepare() {
    const [namespace, agent] = [await hub.cluster.namespace(), unique('agent')];
    const target = await admin.create(pod({ namespace, name: 'target' }, { env: injectedEnv }));
    const other = await admin.create(pod({ namespace, name: 'other' }));
    const reader = readerOf(hub, agent, accept);
    const path = `/api/v1/namespaces/${namespace}/pods`;
    const filter = () => admin.apply(configMap({ namespace: home, name: 'yurt-hub-cfg' }, { serviceenv: agent }));
    const { resourceVersion } = await reader.list(path);

    /** What a client that is cut at this version hears of the other pod next. It is there once the hub has seen the cut. */
    async function resume(events: Events, version: string) {
      events.close();
      await reader.list(`${path}?limit=1&labelSelector=none`);
      const resumed = await reader.watch(path, version);
      const newer = await touch(other);
      // The correction comes again, and may end by repeating the object that the list's version belongs to.
      const repeats = ({ type, version: at }: any) => type === 'MODIFIED' && at === resourceVersion;
      const event = await resumed.until((it) => it.name !== 'target' && !repeats(it));
      resumed.close();
      return event.type === 'ERROR'
        ? event.object.code
        : event.version === versionOf(newer)
          ? 'news'
          : `${event.type} ${event.version}`;
    }
    return { target, other, reader, path, filter, resume, listed: resourceVersion };
  }

  test("leaves the object's own version, with which an update succeeds, and a bookmark where the watch was", async () => {
    const { target, reader, path, filter, listed } = await prepare();
    const events = await reader.watch(`${path}?allowWatchBookmarks=true`, listed);
    await filter();
    const first = await events.until(({ type }) => type !== 'BOOKMARK');
    const second = await events.next();
    expect([first.name, second.name, second.version]).toEqual(['target', 'target', versionOf(target)]);
    expect(first.version).toMatch(/^[1-9]/);
    expect(Number(first.version)).toBeGreaterThanOrEqual(Number(listed));
    expect(await brief(events)).toEqual(['BOOKMARK', '', first.version]);
    events.close();
    const body = { ...target, metadata: { ...target.metadata, resourceVersion: second.version } };
    expect((await admin.request(`${path}/target`, { method: 'PUT', body })).status).toBe(200);
  });

  test('is sent again to a client that is cut after its first event', async () => {
    const { target, reader, path, filter, listed } = await prepare();
    const events = await reader.watch(path, listed);
    await filter();
    const { version } = await events.next();
    events.close();
    const resumed = await reader.watch(path, version);
    expect((await resumed.correction()).version).toBe(versionOf(target));
    resumed.close();
  });

  test.each(['while the hub runs', 'across a crash'])(
    "gives no old event to a client that resumes from the object's version, %s",
    async (when) => {
      const { reader, path, filter, resume, listed } = await prepare();
      const events = await reader.watch(path, listed);
      await filter();
      const { version } = await events.correction();
      if (when === 'across a crash') await hub.kill().then(() => hub.start());
      expect(await resume(events, version)).toBe('news');
    },
  );

  test('takes a client without bookmarks back to its last event, and has one list again that may have missed some', async () => {
    const { target, other, reader, path, filter, resume, listed } = await prepare();
    const events = await reader.watch(path, listed);
    const versions = [versionOf(await touch(target)), versionOf(await touch(other))];
    await events.until(({ name }) => name === 'other');
    await filter();
    expect((await events.correction()).version).toBe(versions[0]);
    expect(await brief(events)).toEqual(['MODIFIED', 'other', versions[1]]);
    expect(await resume(events, versions[0])).toBe(410);
  });

  test('of the newest object goes by way of an earlier version, never a later one', async () => {
    const { target, reader, path, filter, listed } = await prepare();
    const events = await reader.watch(path, listed);
    const version = versionOf(await touch(target));
    await events.next();
    await filter();
    expect(Number((await events.next()).version)).toBeLessThan(Number(version));
    expect(await brief(events)).toEqual(['MODIFIED', 'target', version]);
    events.close();
  });
});

describe.each(encodings)('a Service that a list in %s hid', (_, accept) => {
  const discard = (value: string) => ({ 'svc.openyurt.io/discard': value });

  async function prepare() {
    const namespace = await hub.cluster.namespace();
    const create = (name: string, value = 'true') =>
      admin.create(
        service(
          { namespace, name, annotations: discard(value) },
          { type: 'LoadBalancer', allocateLoadBalancerNodePorts: false },
        ),
      );
    const [shown, edited, deleted] = await Promise.all(['shown', 'edited', 'deleted'].map((name) => create(name)));
    const held = await create('held', 'false');
    const reader = readerOf(hub, 'kube-proxy', accept);
    const path = `/api/v1/namespaces/${namespace}/services`;
    const { names, resourceVersion } = await reader.list(path);
    expect(names).toEqual(['held']);

    async function expectChanges(events: Events) {
      await touch(edited);
      await admin.delete(deleted);
      const out = await admin.patch(shown, { metadata: { annotations: discard('false') } });
      const gone = await admin.patch(held, { metadata: { annotations: discard('true') } });
      expect(await brief(events)).toEqual(['ADDED', 'shown', versionOf(out)]);
      expect(await brief(events)).toEqual(['DELETED', 'held', versionOf(gone)]);
      events.close();
    }
    return { watch: (from = resourceVersion) => reader.watch(path, from), held, expectChanges };
  }

  test('comes out as ADDED, and sends nothing while it stays hidden', async () => {
    const { watch, expectChanges } = await prepare();
    await expectChanges(await watch());
  });

  test('does so on a later watch too, after a restart of the hub', async () => {
    const { watch, held, expectChanges } = await prepare();
    const first = await watch();
    await touch(held);
    const { version } = await first.next();
    await hub.restart();
    first.close();
    await expectChanges(await eventually(() => watch(version)));
  });
});
