import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import {
  addNode,
  installController,
  leaderLabel,
  poolLabel,
  setReady,
  startController,
} from '../../support/controller.ts';
import {
  type Client,
  type ControlPlane,
  configMap,
  eventually,
  projectRoot,
  startCluster,
  times,
  unique,
} from '../../support/index.ts';
import { embedController } from './embedded.ts';

const CONFIG_MAPS = '/api/v1/namespaces/kube-system/configmaps';
const ROLE = '/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system/roles/outpost-sites';
const MANIFEST = `--filename=${join(projectRoot, 'config/controller-sites.yaml')}`;
const managed = { 'app.kubernetes.io/managed-by': 'outpost-controller' };

let cluster: ControlPlane;
let kubeconfig: string;
let replicas: Awaited<ReturnType<typeof startController>>[] = [];
let edge: Client;

beforeAll(async () => {
  cluster = await startCluster();
  kubeconfig = await installController(cluster);
  edge = cluster.client(await cluster.nodeCertificate('edge'));
  // As in a cluster that has had the controller for a while: the manifest for sites comes while it runs.
  replicas = await Promise.all([startController({ kubeconfig }), startController({ kubeconfig })]);
  for (const { daemon } of replicas) await daemon.until(() => daemon.logs().includes('keeping no rosters'));
  await cluster.kubectl(['apply', MANIFEST]);
  for (const { metric } of replicas) await eventually(async () => (await metric('sites_enabled')) === 1);
});
afterAll(async () => {
  await Promise.all(replicas.map(({ daemon }) => daemon.stop()));
  await cluster?.stop();
});

const member = (pool: string, id: string | number, address?: string, labels = {}) =>
  addNode(cluster, { name: `${pool}-${id}`, labels: { [poolLabel]: pool, ...labels } }, address);
const candidate = (pool: string, id: number) => member(pool, id, `10.0.0.${id}`, { [leaderLabel]: 'true' });
const relabel = (name: string, labels: object) =>
  cluster.admin.patch(`/api/v1/nodes/${name}`, { metadata: { labels } });
const read = (name: string) => cluster.admin.get(`${CONFIG_MAPS}/${name}`);
const exists = async (name: string) => (await cluster.admin.request(`${CONFIG_MAPS}/${name}`)).status === 200;
const rosterIs = (pool: string, nodes: string) =>
  eventually(async () => expect((await read(`outpost-site-${pool}`)).data).toEqual({ nodes }));
const leadersOf = (pool: string, ids: number[]) => ids.map((id) => `${pool}-${id}/10.0.0.${id}`).join();
const leadersAre = (pool: string, ids: number[]) =>
  eventually(async () => expect((await read(`leader-hub-${pool}`)).data.leaders).toBe(leadersOf(pool, ids)));
const nodeLists = async (name: string) =>
  (await edge.request(`${CONFIG_MAPS}?fieldSelector=metadata.name=${name}`)).status;

/** Resolves once a later change has been acted on, and with it all earlier ones. */
async function caughtUp() {
  const pool = unique('sentinel');
  await candidate(pool, 1);
  await leadersAre(pool, [1]);
}

test('without the manifest it says so in one line, and it needs no restart once that is applied', () => {
  const lines = replicas[0].daemon.logs().split('\n');
  expect(lines.filter((line) => line.includes('controller-sites.yaml'))).toHaveLength(1);
  expect(lines.filter((line) => line.includes('the controller has started'))).toHaveLength(1);
});

test('a roster lists a pool of two or more by name, Ready or not, and goes with the pool', async () => {
  const pool = unique('shop');
  await member(pool, 'b', 'fd00::2');
  await caughtUp();
  expect(await exists(`outpost-site-${pool}`)).toBe(false);
  await member(pool, 'a', '10.0.0.1');
  await member(pool, 'c', '10.0.0.3,forged/10.0.0.4');
  await rosterIs(pool, `${pool}-a/10.0.0.1,${pool}-b/fd00::2`);

  const written = await read(`outpost-site-${pool}`);
  for (const id of ['a', 'b']) await setReady(cluster, `${pool}-${id}`, false);
  await caughtUp();
  expect(await read(`outpost-site-${pool}`)).toEqual(written);
  expect(await exists(`leader-hub-${pool}`)).toBe(false);

  await cluster.admin.delete(`/api/v1/nodes/${pool}-a`);
  await eventually(async () => !(await exists(`outpost-site-${pool}`)));
});

test('a roster that somebody edits or deletes is put right', async () => {
  const pool = unique('shop');
  await Promise.all([candidate(pool, 1), candidate(pool, 2)]);
  await rosterIs(pool, leadersOf(pool, [1, 2]));
  await cluster.admin.patch(`${CONFIG_MAPS}/outpost-site-${pool}`, { data: { nodes: 'x/10.9.9.9', more: '' } });
  await rosterIs(pool, leadersOf(pool, [1, 2]));
  await cluster.admin.delete(`${CONFIG_MAPS}/outpost-site-${pool}`);
  await rosterIs(pool, leadersOf(pool, [1, 2]));
});

test('a pool of 33 nodes, or with a capital in its name, gets one log line and no roster', async () => {
  const pool = unique('depot');
  await Promise.all(times(32, (id) => member(pool, id)));
  await eventually(async () => (await read(`outpost-site-${pool}`)).data.nodes.split(',').length === 32);
  for (const id of [32, 33]) await candidate(pool, id);
  for (const id of [1, 2]) await member(unique('odd'), id, undefined, { [poolLabel]: 'Shop_7' });
  await leadersAre(pool, [32, 33]);
  await eventually(async () => !(await exists(`outpost-site-${pool}`)));
  const logged = (name: string) => replicas[0].daemon.logs().split(`"pool":"${name}"`).length - 1;
  await eventually(() => expect([logged(pool), logged('Shop_7')]).toEqual([1, 1]));
});

test('two leaders are elected, keep their places, and go at once with their label or their pool', async () => {
  const pool = unique('shop');
  await member(pool, 0);
  await candidate(pool, 3);
  await leadersAre(pool, [3]);
  await candidate(pool, 2);
  await leadersAre(pool, [3, 2]);
  await candidate(pool, 1);
  await caughtUp();
  expect(await read(`leader-hub-${pool}`)).toMatchObject({
    metadata: { labels: { 'openyurt.io/configmap-name': `leader-hub-${pool}` } },
    data: {
      leaders: leadersOf(pool, [3, 2]),
      'pool-scoped-metadata': '/v1/services,discovery.k8s.io/v1/endpointslices',
      'enable-leader-election': 'true',
      interconnectivity: 'true',
    },
  });
  await relabel(`${pool}-3`, { [leaderLabel]: null });
  await leadersAre(pool, [2, 1]);
  await relabel(`${pool}-2`, { [poolLabel]: null });
  await leadersAre(pool, [1]);
  await relabel(`${pool}-1`, { [leaderLabel]: 'false' });
  await eventually(async () => !(await exists(`leader-hub-${pool}`)));
});

test("another controller's list of leaders is left alone, and nodes may read it", async () => {
  const pool = unique('shop');
  const name = `leader-hub-${pool}`;
  const foreign = await cluster.admin.create(configMap({ namespace: 'kube-system', name }, { leaders: 'x/10.9.9.9' }));
  await candidate(pool, 1);
  await eventually(async () => (await nodeLists(name)) === 200);
  await caughtUp();
  expect(await read(name)).toEqual(foreign);
  await cluster.admin.delete(foreign);
  await leadersAre(pool, [1]);
});

test("nodes may read the pools' ConfigMaps by name and no others, also when no pool is left", async () => {
  const pool = unique('shop');
  await member(pool, 1);
  await eventually(async () => (await nodeLists(`outpost-site-${pool}`)) === 200);
  (await edge.watch(`${CONFIG_MAPS}?fieldSelector=metadata.name=leader-hub-${pool}`)).close();
  expect([await nodeLists('kubeadm-config'), (await edge.request(CONFIG_MAPS)).status]).toEqual([403, 403]);

  const role = await cluster.admin.get(ROLE);
  await cluster.kubectl(['apply', MANIFEST]);
  expect((await cluster.admin.get(ROLE)).rules).toEqual(role.rules);

  await cluster.admin.delete('/api/v1/nodes');
  await eventually(async () => (await nodeLists(`outpost-site-${pool}`)) === 403);
  await eventually(async () => expect((await cluster.admin.get(ROLE)).rules ?? []).toEqual([]));
  expect([await nodeLists('kubeadm-config'), (await edge.request(CONFIG_MAPS)).status]).toEqual([403, 403]);
  for (const { metric } of replicas) expect(await metric('failures_total')).toBe(0);
});

test("the admission policy keeps the controller's account to its own ConfigMaps and to narrow grants", async () => {
  const account = cluster.client({ token: await cluster.token('kube-system', 'outpost-controller') });
  const named = (name: string, labels = {}) => configMap({ namespace: 'kube-system', name, labels });
  const denied = (write: Promise<unknown>) => expect(write).rejects.toThrow(/403.*outpost-controller may/);
  await eventually(() => denied(account.create(named('other', managed), `${CONFIG_MAPS}?dryRun=All`)));
  await denied(account.create(named('outpost-site-unlabelled')));
  for (const name of [unique('coredns'), unique('leader-hub')]) {
    const foreign = await cluster.admin.create(named(name));
    await denied(account.update(named(name, managed)));
    await denied(account.delete(foreign));
  }
  const rule = {
    apiGroups: [''],
    resources: ['configmaps'],
    resourceNames: ['leader-hub-a'],
    verbs: ['list', 'watch'],
  };
  for (const wider of [
    { resourceNames: [] },
    { resourceNames: ['leader-hub-a', 'kubeadm-config'] },
    { verbs: ['update'] },
    { resources: ['pods'] },
  ]) {
    await denied(account.patch(ROLE, { rules: [{ ...rule, ...wider }] }));
  }
  const resourceNames = times(10_000, (i) => `leader-hub-shop-${i}`);
  const fleet = await account.patch(`${ROLE}?dryRun=All`, { rules: [{ ...rule, resourceNames }] });
  expect(fleet.rules[0].resourceNames).toHaveLength(10_000);
});

describe('beside the other replicas', () => {
  test('one whose watch of Nodes has stalled does not undo their work', async () => {
    const [pool, later] = [unique('shop'), unique('shop')];
    await Promise.all([candidate(pool, 1), member(pool, 2, '10.0.0.2')]);
    await eventually(async () => (await nodeLists(`outpost-site-${pool}`)) === 200);
    for (const { idle } of replicas) await idle();
    const stale = await embedController(kubeconfig);
    stale.stall();
    try {
      await eventually(
        () => stale.metric('sites_enabled') === 1 && stale.metric('waiting') === 0 && stale.watching() === 2,
      );
      await member(pool, 3, '10.0.0.3');
      await candidate(later, 1);
      // It has asked the server about the roster, the leaders and the Role.
      await eventually(() => new Set(stale.nodeLists.filter((url) => url.includes('labelSelector'))).size === 3);
      await caughtUp();
      await rosterIs(pool, leadersOf(pool, [1, 2, 3]));
      expect(stale.metric('site_writes_total')).toBe(0);
    } finally {
      stale.stop();
    }
  });

  test('an outage of the whole site changes no leader, but a leader that alone stays away is replaced', async () => {
    const pool = unique('shop');
    for (const id of [1, 2, 3]) await candidate(pool, id);
    await leadersAre(pool, [1, 2]);
    const hasty = await embedController(kubeconfig);
    try {
      const elected = await read(`leader-hub-${pool}`);
      for (const id of [1, 2, 3]) await setReady(cluster, `${pool}-${id}`, false);
      await hasty.sees(cluster);
      hasty.advance(3_600_000);
      for (const id of [3, 2]) await setReady(cluster, `${pool}-${id}`, true);
      await hasty.sees(cluster);
      await caughtUp();
      expect(await read(`leader-hub-${pool}`)).toEqual(elected);

      // The change makes it set its timer again, for what is left of the 30 s.
      hasty.advance(29_000);
      await member(pool, 4);
      await leadersAre(pool, [2, 3]);
      expect(hasty.metric('site_writes_total')).toBeGreaterThan(0);
    } finally {
      hasty.stop();
    }
  });
});
