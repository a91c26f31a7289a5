// The real DaemonSet and Job controllers. The test plays the scheduler and the kubelets; `make stress` has real nodes.
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { addNode, installController, setReady, startController } from '../../support/controller.ts';
import {
  bindDaemonPods,
  conditionOf,
  daemonPods,
  daemonSet,
  maxUnavailableAnnotation,
  setConditions,
  strategyAnnotation,
} from '../../support/daemon-sets.ts';
import { type ControlPlane, eventually, outpost, pathOf, startCluster, unique } from '../../support/index.ts';

let cluster: ControlPlane;
let controller: Awaited<ReturnType<typeof startController>>;

const imageOf = (pod: any) => pod.spec.containers[0].image;
const containers = (image: string) => [{ name: 'app', image }];

/** As the node lifecycle controller would. */
async function setOnline(node: string, online: boolean) {
  await setReady(cluster, node, online);
  const taints = online ? null : [{ key: 'node.kubernetes.io/unreachable', effect: 'NoSchedule' }];
  await cluster.admin.patch(`/api/v1/nodes/${node}`, { spec: { taints } });
}

/** A DaemonSet with the image `v1`, running on nodes of its own. */
async function deploy(count: number, annotations: Record<string, string>) {
  const namespace = await cluster.namespace();
  const nodes = Array.from({ length: count }, (_, index) => `${namespace}-${index}`);
  for (const name of nodes) {
    await addNode(cluster, { name, labels: { fleet: namespace } });
    await setOnline(name, true);
  }
  const spec = {
    containers: containers('v1'),
    nodeSelector: { fleet: namespace },
    imagePullSecrets: [{ name: 'key' }],
    runtimeClassName: 'sandbox',
  };
  const set = await cluster.admin.create(daemonSet(namespace, 'till', annotations, spec));
  const offline = new Set<string>();
  const fleet = {
    set,
    nodes,
    offline,
    /** The most nodes that were seen without a Ready pod. */
    worst: 0,
    pods: () => daemonPods(cluster, set),
    release: (image: string) =>
      cluster.admin.patch(set, { spec: { template: { spec: { containers: containers(image) } } } }),
    /** Lets the online nodes stop and start pods, until they have these images. `bad` never becomes Ready. */
    until: (...images: string[]) =>
      eventually(async () => {
        await bindDaemonPods(cluster);
        const pods = await fleet.pods();
        const busy = nodes.filter((node) => !offline.has(node) && !isUp(pods[node]));
        fleet.worst = Math.max(fleet.worst, busy.length);
        for (const pod of busy.map((node) => pods[node]).filter(Boolean)) {
          if (pod.metadata.deletionTimestamp) await cluster.admin.delete(pod);
          else if (imageOf(pod) !== 'bad') await setConditions(cluster, pod, { type: 'Ready', status: 'True' });
        }
        expect(nodes.map((node) => imageOf(pods[node])).sort()).toEqual(images);
        return busy.every((node) => imageOf(pods[node]) === 'bad' && !pods[node].metadata.deletionTimestamp);
      }),
  };
  await fleet.until(...nodes.map(() => 'v1'));
  fleet.worst = 0;
  return fleet;
}

const isUp = (pod: any) => pod && !pod.metadata.deletionTimestamp && conditionOf(pod, 'Ready')?.status === 'True';

beforeAll(async () => {
  cluster = await startCluster({ controllers: ['daemonset-controller', 'job-controller'] });
  const metadata = { name: 'sandbox' };
  await cluster.admin.create({ apiVersion: 'node.k8s.io/v1', kind: 'RuntimeClass', metadata, handler: 'runsc' });
  const kubeconfig = await installController(cluster, ['controller.yaml', 'daemonset-strategies.yaml']);
  controller = await startController({ kubeconfig, 'daemonset-strategies': true });
});
afterAll(async () => {
  await controller?.daemon.stop();
  await cluster?.stop();
});

test('AdvancedRollingUpdate goes past an offline node, one pod at a time, and catches up when it returns', async () => {
  const fleet = await deploy(3, { [strategyAnnotation]: 'advancedrollingupdate' });
  const [away] = fleet.nodes;
  fleet.offline.add(away);
  await setOnline(away, false);
  await fleet.release('v2');
  await fleet.until('v1', 'v2', 'v2');
  expect((await fleet.pods())[away].metadata.deletionTimestamp).toBeUndefined();
  fleet.offline.clear();
  await setOnline(away, true);
  await fleet.until('v2', 'v2', 'v2');
  expect(fleet.worst).toBe(1);
});

test('a bad template stops at max-unavailable, and a rollback replaces only its pods', async () => {
  const fleet = await deploy(3, { [strategyAnnotation]: 'AdvancedRollingUpdate', [maxUnavailableAnnotation]: '2' });
  const before = await controller.metric('rollout_deletions_total');
  await fleet.release('bad');
  await fleet.until('bad', 'bad', 'v1');
  await fleet.release('v1');
  await fleet.until('v1', 'v1', 'v1');
  expect([fleet.worst, (await controller.metric('rollout_deletions_total')) - before]).toEqual([2, 4]);
});

test('a node that is still Ready, but has stopped renewing its Lease, keeps its pod', async () => {
  const fleet = await deploy(2, { [strategyAnnotation]: 'AdvancedRollingUpdate' });
  const pods = await fleet.pods();
  // The one whose turn is first.
  const [silent] = fleet.nodes.toSorted((a, b) => (pods[a].metadata.name < pods[b].metadata.name ? -1 : 1));
  const metadata = { namespace: 'kube-node-lease', name: silent };
  await cluster.admin.create({
    apiVersion: 'coordination.k8s.io/v1',
    kind: 'Lease',
    metadata,
    spec: { leaseDurationSeconds: 1 },
  });
  const written = Date.now();
  await eventually(() => Date.now() - written > 500);
  await fleet.release('v2');
  await fleet.until('v1', 'v2');
  expect((await fleet.pods())[silent].metadata).toEqual(pods[silent].metadata);
});

test('OTA marks old pods and deletes none, until a rollback or the end of the strategy takes the mark away', async () => {
  const fleet = await deploy(2, { [strategyAnnotation]: 'ota' });
  await setOnline(fleet.nodes[0], false);
  const marks = (status?: string) =>
    eventually(async () => {
      const found = Object.values(await fleet.pods()).map((pod) => conditionOf(pod, 'PodNeedUpgrade'));
      expect(found.map((it) => it?.status)).toEqual([status, status]);
      return found[0];
    });
  await marks('False');
  await fleet.release('v2');
  const { message } = await marks('True');
  const revisions = await cluster.admin.list(
    `/apis/apps/v1/namespaces/${fleet.set.metadata.namespace}/controllerrevisions`,
  );
  expect(message).toBe(
    `controllerrevision: ${revisions.find((it) => it.revision === 2).metadata.labels['controller-revision-hash']}`,
  );
  await fleet.release('v1');
  await marks('False');
  await cluster.admin.patch(fleet.set, { metadata: { annotations: { [strategyAnnotation]: null } } });
  await marks();
  expect(Object.values(await fleet.pods()).every(isUp)).toBe(true);
});

test('a request for images is answered by a Job on that node, which goes afterwards', async () => {
  const fleet = await deploy(1, { [strategyAnnotation]: 'OTA' });
  const { namespace } = fleet.set.metadata;
  const [node] = fleet.nodes;
  const pod = (await fleet.pods())[node];
  const kubeconfig = cluster.kubeconfig(await cluster.nodeCertificate(node));
  const upgrade = (...flags: string[]) =>
    outpost(['upgrade', pod.metadata.name, '-n', namespace, `--kubeconfig=${kubeconfig}`, ...flags]);
  const condition = (type: string, expected: object) =>
    eventually(async () => expect(conditionOf(await cluster.admin.get(pod), type)).toMatchObject(expected));
  async function pull(status: object, expected: object) {
    expect((await upgrade('--pull')).code).toBe(0);
    const pulls = `/api/v1/namespaces/${namespace}/pods?labelSelector=outpost/image-pull`;
    const puller = await eventually(async () => (await cluster.admin.list(pulls))[0] ?? false);
    expect(puller.spec).toMatchObject({
      nodeName: node,
      containers: [{ image: 'v2' }],
      imagePullSecrets: [{ name: 'key' }],
      runtimeClassName: 'sandbox',
      automountServiceAccountToken: false,
    });
    const path = pathOf({ apiVersion: 'v1', kind: 'Pod', ...puller });
    await cluster.admin.patch(`${path}/status`, { status: { containerStatuses: [{ name: 'image-0', ...status }] } });
    await condition('PodImageReady', expected);
    await eventually(
      async () => (await cluster.admin.list(`/apis/batch/v1/namespaces/${namespace}/jobs`)).length === 0,
    );
    // As the garbage collector would.
    await cluster.admin.delete(path);
    await eventually(async () => (await cluster.admin.list(pulls)).length === 0);
  }
  await fleet.release('v2');
  await condition('PodNeedUpgrade', { status: 'True' });
  await pull(
    { state: { waiting: { reason: 'ErrImagePull', message: 'no such image' } } },
    { status: 'False', reason: 'PullImageFail', message: expect.stringContaining('no such image') },
  );
  await pull(
    { imageID: 'sha256:1', state: { terminated: { reason: 'StartError', exitCode: 128 } } },
    { status: 'True', reason: 'PullImageSuccess' },
  );
  expect((await upgrade()).code).toBe(0);
  await fleet.until('v2');
});

test("the marks of a pull on somebody's Job make the controller delete neither that Job nor another", async () => {
  const fleet = await deploy(1, { [strategyAnnotation]: 'OTA' });
  const { namespace, name: asker } = (await fleet.pods())[fleet.nodes[0]].metadata;
  const spec = { suspend: true, template: { spec: { containers: containers('v1'), restartPolicy: 'Never' } } };
  const addJob = (name: string, label?: string) => {
    const marks = label && { labels: { 'outpost/image-pull': label }, annotations: { 'outpost/image-pull': asker } };
    return cluster.admin.create({ apiVersion: 'batch/v1', kind: 'Job', metadata: { namespace, name, ...marks }, spec });
  };
  await addJob('backup');
  await addJob('decoy', 'backup');
  await addJob('report', 'report');
  // A pull that nobody waits for is deleted, which shows that the controller has seen the others.
  await addJob('outpost-pull-old', 'outpost-pull-old');
  await eventually(async () => {
    const jobs = await cluster.admin.list(`/apis/batch/v1/namespaces/${namespace}/jobs`);
    expect(jobs.map((job) => job.metadata.name)).toEqual(['backup', 'decoy', 'report']);
  });
});

test('without its RBAC the controller exits, naming what it lacks', async () => {
  const kubeconfig = cluster.kubeconfig(await cluster.certificate(unique('controller')));
  const { code, stderr } = await outpost(['controller', `--kubeconfig=${kubeconfig}`, '--daemonset-strategies']);
  expect([code, stderr]).toEqual([
    1,
    expect.stringMatching(/daemonsets.*controllerrevisions.*pods\/status.*jobs.*leases/),
  ]);
});
