// The API servers restart in turn, and etcd is compacted and restored, online and behind the hub's back.
import assert from 'node:assert/strict';
import { cpSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { cutLink, restartOffline, restoreLink } from '../api/cache/outage.ts';
import { eventually, startCluster, startRelay } from '../support/index.ts';
import { decodeList } from './decode.ts';
import { assertSound, repeat, report, size } from './scenario.ts';
import { openScene } from './scene.ts';

// Without the watch cache, a compaction takes a watch's history with it.
const cluster = await startCluster({ apiServers: size(2, 1), streaming: ['configmaps', 'pods'] });
const scene = await openScene('servers', { cluster });
const { hub, informers } = scene;
const relists = () => informers.reduce((sum, { seen }) => sum + seen.filter(({ type }) => type === 'LIST').length, 0);
const change = (count: number) => repeat(count, 1, () => scene.change());

async function recovers(what: string, fault: () => Promise<unknown>) {
  const before = relists();
  await fault();
  await restoreLink(hub);
  await scene.settle();
  await change(20);
  await scene.settle();
  await scene.saved();
  await restartOffline(hub, { 'server-addr': undefined });
  await scene.assertCovered();
  await restoreLink(hub);
  await change(10);
  await scene.settle();
  assertSound(hub);
  report(`${what}, lists made again by ${informers.length} readers`, relists() - before);
}

const turns = size(6, 0);
if (turns > 0) {
  await recovers(`${turns} restarts in turn`, async () => {
    const second = await startRelay(cluster.urls[1]);
    await hub.restart({ 'server-addr': `${hub.link.url},${second.url}` });
    for (let turn = 0; turn < turns; turn++) {
      const [down, other] = [turn % 2, 1 - (turn % 2)];
      scene.writer = cluster.admin.with({ url: cluster.urls[other] });
      scene.churn();
      await cluster.apiServers[down].stop();
      await repeat(20, 1, async () => {
        const { status, headers } = await hub.client().request(scene.path('configmaps'));
        assert.deepEqual([status, headers['cache-status']], [200, undefined]);
      });
      await cluster.startApiServer(down);
      await eventually(async () => (await hub.metric('outpost_upstream_server_up')) === 2);
      await scene.settle();
    }
  });
  scene.writer = cluster.admin;
  await cluster.apiServers[1].stop();
}

await recovers('etcd compacted during an outage', async () => {
  await cutLink(hub);
  await change(30);
  const { version } = decodeList(await scene.truth(informers[1].question));
  const body = JSON.stringify({ revision: version, physical: true });
  assert((await fetch(`${cluster.etcdUrl}/v3/kv/compaction`, { method: 'POST', body })).ok);
});

/** The server's versions go back, and stay below the readers' for a while. */
async function restore(meanwhile: () => Promise<unknown>) {
  const [data, backup] = ['etcd', 'backup'].map((name) => join(cluster.dir, name));
  cluster.etcd.signal('SIGSTOP');
  cpSync(data, backup, { recursive: true });
  cluster.etcd.signal('SIGCONT');
  await change(100);
  await scene.settle();
  await Promise.all([cluster.apiServers[0].stop(), cluster.etcd.stop()]);
  await meanwhile();
  rmSync(data, { recursive: true });
  cpSync(backup, data, { recursive: true });
  rmSync(backup, { recursive: true });
  await cluster.startEtcd();
  await cluster.startApiServer();
}

await recovers('etcd restored', () => restore(() => cutLink(hub)));
for (let round = size(1, 0); round > 0; round--) {
  await recovers('etcd restored and the hub restarted', () => restore(() => restartOffline(hub)));
}
await cluster.stop();
