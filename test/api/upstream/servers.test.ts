import { cpSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { type ControlPlane, configMap, eventually, startCluster } from '../../support/index.ts';
import { connect } from './connect.ts';

const maps = '/api/v1/namespaces/default/configmaps';
let cluster: ControlPlane;

beforeAll(async () => {
  cluster = await startCluster({ apiServers: 2 });
});
afterAll(() => cluster?.stop());

test("a broken aggregated API's 503 is passed on, and is no outage", async () => {
  const spec = { group: 'broken.example', version: 'v1', groupPriorityMinimum: 1, versionPriority: 1 };
  const broken = await cluster.admin.create({
    apiVersion: 'apiregistration.k8s.io/v1',
    kind: 'APIService',
    metadata: { name: 'v1.broken.example' },
    spec: { ...spec, service: { namespace: 'default', name: 'absent' }, insecureSkipTLSVerify: true },
  });
  const hub = connect([cluster.url], { cluster });
  await eventually(async () => expect((await hub.ask('/apis/broken.example/v1/things')).status).toBe(503));
  expect(hub.log.lines).toEqual([]);
  await cluster.admin.delete(broken);
});

test('while the API servers restart in turn, no read fails and a watch misses nothing', async () => {
  const hub = connect(cluster.urls, { cluster, lbMode: 'priority' });
  const watch = await hub.watch(`${maps}?resourceVersion=${(await hub.ask(maps)).json().metadata.resourceVersion}`);
  const names: string[] = [];
  const churn = async (server: number) => {
    const name = `m${names.length}`;
    names.push(name);
    await cluster.admin.with({ url: cluster.urls[server] }).create(configMap({ namespace: 'default', name }));
    expect((await hub.ask(`${maps}/${name}`)).status).toBe(200);
    await watch.next(({ object }) => object.metadata.name === name);
  };
  for (const [down, other] of [
    [0, 1],
    [1, 0],
  ]) {
    await Promise.all([cluster.apiServers[down].stop(), churn(other)]);
    await churn(other);
    if (down === 0) await cluster.startApiServer(down);
    await eventually(() => hub.report().servers[0].up);
    await churn(other);
  }
  expect(watch.events.map(({ object }) => object.metadata.name)).toEqual(names);
  expect(hub.report().outages).toBe(0);
});

test('after an etcd restore, watches from a version that no longer exists end with 410', async () => {
  const [data, backup] = ['etcd', 'backup'].map((name) => join(cluster.dir, name));
  const hub = connect([cluster.url], { cluster });
  cluster.etcd.signal('SIGSTOP');
  cpSync(data, backup, { recursive: true });
  cluster.etcd.signal('SIGCONT');
  const watch = await hub.watch(`${maps}?resourceVersion=${(await hub.ask(maps)).json().metadata.resourceVersion}`);
  await cluster.admin.createAll(
    Array.from({ length: 100 }, (_, i) => configMap({ namespace: 'default', name: `lost${i}` })),
  );
  await eventually(() => watch.events.length === 100);
  const version = watch.events[99].object.metadata.resourceVersion;

  await Promise.all([cluster.apiServers[0].stop(), cluster.etcd.stop()]);
  const waiting = hub.watch(`${maps}?resourceVersion=${version}`, { waitForLink: true });
  rmSync(data, { recursive: true });
  cpSync(backup, data, { recursive: true });
  await cluster.startEtcd();
  await cluster.startApiServer(0);

  for (const ended of [watch, await waiting]) {
    await ended.ended;
    expect(ended.events.at(-1)).toMatchObject({
      type: 'ERROR',
      object: { code: 410, message: expect.stringContaining('restored') },
    });
  }
});
