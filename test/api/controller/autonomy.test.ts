import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import {
  durationAnnotation,
  edgeLabel,
  installController,
  poolLabel,
  startController,
} from '../../support/controller.ts';
import { shopNode } from '../../support/fleet.ts';
import { type ControlPlane, eventually, node, outpost, pod, startCluster, unique } from '../../support/index.ts';

const UNREACHABLE = 'node.kubernetes.io/unreachable';
const NOT_READY = 'node.kubernetes.io/not-ready';
/** What pods tolerate here by default, in place of five minutes. */
const USUAL = 3;

let cluster: ControlPlane;
let kubeconfig: string;
let replicas: Awaited<ReturnType<typeof startController>>[] = [];
let heartbeat: NodeJS.Timeout;
/** The nodes whose kubelet runs. */
const alive = new Set<string>();

beforeAll(async () => {
  cluster = await startCluster({
    apiServerFlags: { 'default-not-ready-toleration-seconds': USUAL, 'default-unreachable-toleration-seconds': USUAL },
    controllers: ['node-lifecycle-controller', 'taint-eviction-controller'],
    controllerFlags: {
      'node-monitor-period': '500ms',
      'node-monitor-grace-period': '8s',
      'node-eviction-rate': 100,
      'unhealthy-zone-threshold': 1,
    },
  });
  kubeconfig = await installController(cluster);
  replicas = await Promise.all([startController({ kubeconfig }), startController({ kubeconfig })]);
  heartbeat = setInterval(() => Promise.allSettled([...alive].map(reportReady)), 1000);
  // With no node left that is ready, Kubernetes blames itself and evicts nothing.
  await newNode();
});
afterAll(async () => {
  clearInterval(heartbeat);
  await Promise.all(replicas.map(({ daemon }) => daemon.stop()));
  await cluster?.stop();
});

// Only the first test needs it, and on a busy machine it might take the later tests' nodes for silent.
afterEach(() => cluster.controllerManager!.stop());

function reportReady(name: string) {
  const conditions = [{ type: 'Ready', status: 'True', lastHeartbeatTime: new Date() }];
  return cluster.admin.patch(`/api/v1/nodes/${name}/status`, { status: { conditions } });
}

async function newNode(duration?: string, labels: Record<string, string> = edgeLabel) {
  const name = unique('node');
  await cluster.admin.create(node({ name, labels, annotations: duration ? { [durationAnnotation]: duration } : {} }));
  await reportReady(name);
  alive.add(name);
  return name;
}

const setDuration = (name: string, duration: string | null) =>
  cluster.admin.patch(`/api/v1/nodes/${name}`, { metadata: { annotations: { [durationAnnotation]: duration } } });
const newPod = (nodeName: string, spec = {}, metadata = {}) =>
  cluster.admin.create(pod({ namespace: 'default', name: unique('pod'), ...metadata }, { nodeName, ...spec }));
const toleration = (key: string | undefined, tolerationSeconds?: number) => ({
  key,
  operator: 'Exists',
  effect: 'NoExecute',
  tolerationSeconds,
});
const isEvicted = async (object: object) => (await cluster.admin.get(object)).metadata.deletionTimestamp !== undefined;
const isUntouched = async (object: any) =>
  (await cluster.admin.get(object)).metadata.generation === object.metadata.generation;

const tolerates = (object: object, expected: (number | undefined)[]) =>
  eventually(async () => {
    const now = await cluster.admin.get(object);
    expect(now.spec.tolerations.map(({ tolerationSeconds }: any) => tolerationSeconds)).toEqual(expected);
    return now;
  });

const isUnreachable = async (name: string) =>
  (await cluster.admin.get(`/api/v1/nodes/${name}`)).spec.taints?.some(
    ({ key, effect }: any) => key === UNREACHABLE && effect === 'NoExecute',
  ) ?? false;

test("an autonomous node's pods outlive an outage in which another node's are evicted", async () => {
  const [autonomous, forever, plain, late] = [
    await newNode('1h'),
    await newNode('0'),
    await newNode(),
    await newNode(),
  ];
  const kept = [
    await newPod(autonomous),
    await newPod(forever),
    await newPod(autonomous, { tolerations: [toleration(undefined, 1)] }),
  ];
  const evicted = await newPod(plain);
  const [rescued, witness] = [
    await newPod(late, { tolerations: [toleration(UNREACHABLE, 12)] }),
    await newPod(plain, { tolerations: [toleration(UNREACHABLE, 14)] }),
  ];
  await tolerates(kept[0], [3600, 3600]);
  await tolerates(kept[1], [undefined, undefined]);
  await tolerates(kept[2], [3600, 3600, 1]);

  for (const name of [autonomous, forever, plain, late]) alive.delete(name);
  for (const name of [autonomous, forever, late]) await eventually(() => isUnreachable(name));
  // Its countdown has begun.
  await setDuration(late, '1h');
  await eventually(() => isEvicted(evicted));
  await eventually(() => isEvicted(witness));
  await tolerates(rescued, [3600, 3600]);
  expect(await Promise.all([...kept, rescued].map(isEvicted))).toEqual([false, false, false, false]);
  const { status } = await cluster.admin.get(`/api/v1/nodes/${autonomous}`);
  expect(status.conditions.find(({ type }: any) => type === 'Ready').status).toBe('Unknown');

  await setDuration(autonomous, null);
  await eventually(() => isEvicted(kept[0]));
  expect(await isEvicted(kept[1])).toBe(false);
});

test('tolerations follow the annotation, are never shortened, and are restored when it goes', async () => {
  const name = await newNode();
  const usual = await newPod(name, {}, { annotations: { team: 'till' } });
  const patient = await newPod(name, { tolerations: [toleration(NOT_READY, 600), toleration(UNREACHABLE, 7200)] });
  await setDuration(name, '1h');
  await tolerates(usual, [3600, 3600]);
  await tolerates(patient, [3600, 7200]);
  await setDuration(name, '0');
  await tolerates(patient, [undefined, undefined]);
  await setDuration(name, '5m');
  await tolerates(patient, [600, 7200]);
  await tolerates(usual, [300, 300]);
  await setDuration(name, null);
  const restored = await tolerates(usual, [USUAL, USUAL]);
  expect([restored.spec, restored.metadata.annotations]).toEqual([usual.spec, { team: 'till' }]);
});

test('DaemonSet pods, mirror pods and the pods of a node without the label are left alone', async () => {
  const [edge, cloud] = [await newNode('1h'), await newNode('1h', {})];
  const owner = { apiVersion: 'apps/v1', kind: 'DaemonSet', name: 'agent', uid: 'some-uid' };
  const left = [
    await newPod(edge, {}, { ownerReferences: [owner] }),
    await newPod(edge, {}, { annotations: { 'kubernetes.io/config.mirror': 'hash' } }),
    await newPod(cloud),
  ];
  await tolerates(await newPod(edge), [3600, 3600]);
  expect(await Promise.all(left.map(isUntouched))).toEqual([true, true, true]);
});

test('a malformed duration gives one Event on the node and changes nothing', async () => {
  const [name, other] = [await newNode('1h'), await newNode('1h')];
  const extended = await tolerates(await newPod(name), [3600, 3600]);
  await setDuration(name, '3 days');
  const events = () => cluster.admin.list(`/api/v1/events?fieldSelector=involvedObject.name=${name},type=Warning`);
  await eventually(async () => (await events()).length > 0);
  await tolerates(await newPod(other), [3600, 3600]);
  expect(await events()).toMatchObject([
    { reason: 'MalformedAutonomyDuration', message: expect.stringContaining('"3 days"') },
  ]);
  expect(await isUntouched(extended)).toBe(true);
});

test('the controller exports what `outpost fleet` prints', async () => {
  const report = { offlineReboot: 'blocked', reasons: ['bypass'] };
  await cluster.admin.create(shopNode('away', { pool: 'north', silentFor: 600, autonomy: '30m', report }));
  const cloud = await newNode(undefined, {});
  await tolerates(await newPod('away'), [1800, 1800]);
  const lines = await eventually(async () => {
    const args = ['fleet', `--kubeconfig=${cluster.kubeconfig()}`, '-o', 'json', '-l', `${poolLabel}=north`];
    const [{ eviction, downSince }] = JSON.parse((await outpost(args)).stdout);
    const at = Date.parse(eviction.at) / 1000;
    expect(at).toBe(Date.parse(downSince) / 1000 + 1800);
    const lines = (await replicas[0].metrics()).split('\n');
    expect(lines).toContain(`outpost_fleet_node_eviction_timestamp_seconds{node="away",pool="north"} ${at}`);
    return lines;
  });
  expect(lines).toContain('outpost_fleet_node_reboot_reason{node="away",pool="north",reason="bypass"} 1');
  expect(lines.filter((line) => line.includes(cloud))).toEqual([]);
});

test('a replica that starts when all is right writes nothing, and stops cleanly', async () => {
  await tolerates(await newPod(await newNode('1h')), [3600, 3600]);
  for (const replica of replicas) await replica.idle();
  const late = await startController({ kubeconfig });
  replicas.push(late);
  await late.idle();
  expect(await late.metric('pods')).toBeGreaterThan(0);
  expect(await late.metric('pod_writes_total')).toBe(0);
  expect(await Promise.all(replicas.map((replica) => replica.metric('failures_total')))).toEqual([0, 0, 0]);
  expect(await late.daemon.stop('SIGTERM')).toBe(0);
});
