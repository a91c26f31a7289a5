import { afterEach, describe, expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../src/base/clock.ts';
import { SILENT } from '../../src/base/telemetry.ts';
import { Annotator, type Health } from '../../src/doctor/annotation.ts';
import { setAutonomyCondition } from '../../src/kube/fleet.ts';
import { createUpstream } from '../../src/upstream/upstream.ts';
import { durationAnnotation, poolLabel } from '../support/controller.ts';
import { type Shop, shopNode, tolerating } from '../support/fleet.ts';
import { eventually, node, outpost, pod, sharedCluster, unique } from '../support/index.ts';

const cleanUp: (() => unknown)[] = [];
afterEach(async () => {
  for (const close of cleanUp.splice(0).reverse()) await close();
});

const fleet = (args: string[], kubeconfig = sharedCluster().kubeconfig()) =>
  outpost(['fleet', `--kubeconfig=${kubeconfig}`, ...args]);
const conditionOf = (node: any, type: string) => node.status.conditions.find((it: any) => it.type === type);

describe('the command', () => {
  /** Nodes named `POOL-KEY` in a pool of their own, and the arguments that select them. */
  async function addPool(shops: Record<string, Shop>) {
    const pool = unique('pool');
    await sharedCluster().admin.createAll(
      Object.entries(shops).map(([key, shop]) => shopNode(`${pool}-${key}`, { pool, ...shop })),
    );
    return { pool, only: ['-l', `${poolLabel}=${pool}`] };
  }

  test('prints a row for each node, the worst first', async () => {
    const cluster = sharedCluster();
    const { pool, only } = await addPool({
      fine: {},
      odd: { report: '\u001b[2J' },
      old: { report: '{"version":"0.0.9","offlineReboot":"blocked","reasons":["pull-always","no-dns"]}' },
      away: { silentFor: 3 * 3600, autonomy: '0' },
      late: { silentFor: 600 },
    });
    await cluster.admin.create({
      ...node({ name: `${pool}-cloud`, labels: { [poolLabel]: pool } }),
      status: shopNode('').status,
    });
    const namespace = await cluster.namespace();
    const ownerReferences = [{ apiVersion: 'apps/v1', kind: 'DaemonSet', name: 'agent', uid: 'uid' }];
    await cluster.admin.createAll([
      pod({ namespace, name: 'till' }, { nodeName: `${pool}-away`, tolerations: tolerating() }),
      pod({ namespace, name: 'agent', ownerReferences }, { nodeName: `${pool}-away`, tolerations: tolerating(1) }),
      pod({ namespace, name: 'stock' }, { nodeName: `${pool}-late`, tolerations: tolerating(1859) }),
    ]);
    await eventually(async () => {
      const { stdout, stderr, code } = await fleet(only);
      expect({ stderr, code }).toEqual({ stderr: '', code: 1 });
      expect(stdout.replaceAll(pool, 'P').replace(/ {2,}/g, '|').split('\n')).toEqual([
        'NODE|STATE|POOL|VERSION|LINK|AUTONOMY|EVICTION|OFFLINE REBOOT|ALSO',
        'P-late|FAIL|P|0.1.0|down 10m|3d|in 20m|ready|-',
        'P-old|FAIL|P|0.0.9|up|3d|-|blocked (pull-always, no-dns)|-',
        'P-away|WARN|P|0.1.0|down 3h|forever|never|ready|-',
        'P-odd|WARN|P|-|up|3d|-|-|report-unreadable',
        'P-fine|ok|P|0.1.0|up|3d|-|ready|-',
        'P-cloud|no hub|P|-|up|off|-|-|-',
        '',
      ]);
    });
  });

  test('needs only to list Nodes, and exits with 1 for a warning only if strict', async () => {
    const cluster = sharedCluster();
    const { only } = await addPool({ away: { silentFor: 60 } });
    const user = unique('viewer');
    const kubeconfig = cluster.kubeconfig(await cluster.certificate(user));
    expect(await fleet(only, kubeconfig)).toEqual({
      code: 1,
      stdout: '',
      stderr: expect.stringMatching(/^outpost: nodes is forbidden/),
    });
    await cluster.grant(user, [{ resources: ['nodes'], verbs: ['list'] }]);
    const { stdout, stderr, code } = await outpost(['fleet', '-o', 'json', ...only], {
      env: { KUBECONFIG: kubeconfig },
    });
    expect(stderr).toMatch(/^outpost: cannot tell when pods will be evicted: pods is forbidden/);
    expect(JSON.parse(stdout)).toMatchObject([{ level: 'warn', link: 'down', eviction: { state: 'unknown' } }]);
    expect([code, (await fleet([...only, '--strict'], kubeconfig)).code]).toEqual([0, 1]);
  });
});

describe('the hub', () => {
  /** An annotator with the node's own credentials. `cached` stands for what kubelet's watch has brought. */
  async function annotating() {
    const cluster = sharedCluster();
    const nodeName = unique('edge');
    const created = await cluster.admin.create(shopNode(nodeName, { report: null, silentFor: 60 }));
    const credential = await cluster.nodeCertificate(nodeName);
    const state = { health: { disk: 'ok' } as Health, cached: created, ahead: 0 };
    const clock = {
      ...SYSTEM_CLOCK,
      now: () => SYSTEM_CLOCK.now() + state.ahead,
      date: () => Date.now() + state.ahead,
    };
    const credentials = { current: () => credential, rejected() {} };
    const servers = [new URL(cluster.url)];
    const { send, link, close } = createUpstream({
      cluster: { servers, ca: cluster.ca },
      credentials,
      log: SILENT,
      clock: SYSTEM_CLOCK,
    });
    cleanUp.push(close);
    const requests: string[] = [];
    const annotator = new Annotator({
      nodeName,
      link,
      log: SILENT,
      clock,
      send: (request) => send(request).finally(() => requests.push(request.method)),
      evidence: async () => ({ readiness: { node: state.cached, hasServices: false, pods: [] } }),
      surroundings: () => ({ hub: { host: '127.0.0.1', port: 1 }, servers: [], proxyFor: () => undefined }),
      health: () => state.health,
    });
    /** A minute later. */
    const check = async () => {
      state.ahead += 60_000;
      await annotator.check();
      const node = await cluster.admin.get(created);
      const { status, reason } = conditionOf(node, 'Autonomy');
      const report = JSON.parse(node.metadata.annotations['outpost/verdict']);
      return { node, report, autonomy: `${status} ${reason}`, requests: requests.splice(0) };
    };
    return { cluster, created, state, check, send };
  }

  test("keeps Yurthub's Autonomy condition, and never touches Ready", async () => {
    const { cluster, created, state, check, send } = await annotating();
    const on = 'True autonomy enabled successfully';
    expect(await check()).toMatchObject({ autonomy: on, requests: ['PATCH', 'PATCH'] });
    state.health = { disk: 'failing' };
    for (const autonomy of [on, on, on, 'Unknown cache failed']) expect(await check()).toMatchObject({ autonomy });
    state.health = { disk: 'damaged' };
    expect(await check()).toMatchObject({ autonomy: on });
    state.cached = await cluster.admin.patch(created, { metadata: { annotations: { [durationAnnotation]: null } } });
    const { autonomy, node } = await check();
    expect(autonomy).toBe('False autonomy disabled');
    expect(conditionOf(node, 'Ready')).toEqual(conditionOf(created, 'Ready'));

    const removed = await setAutonomyCondition(send, created.metadata.name, null);
    expect(removed.status?.conditions).toEqual(created.status.conditions);
  });

  test('writes only on change, even with no current Node in its cache, and keeps the time of the verdict', async () => {
    const { state, check } = await annotating();
    const { report } = await check();
    expect((await check()).requests).toEqual([]);
    state.cached = undefined;
    expect((await check()).requests).toEqual([]);
    state.ahead += 600_000;
    expect((await check()).requests).toEqual(['GET']);
    state.health = { disk: 'ok', lastOutage: { from: '2027-01-01T00:00:00Z', to: '2027-01-02T00:00:00Z' } };
    expect(await check()).toMatchObject({ report: { ...report, ...state.health }, requests: ['PATCH'] });
  });
});
