// The chart and the image on three real nodes: from `helm install` to an uninstall that leaves nothing.
import assert from 'node:assert/strict';
import { appendFileSync, cpSync } from 'node:fs';
import { join } from 'node:path';
import { OWN_ARCHITECTURE } from '../../packaging/conda.ts';
import { writeImage } from '../../packaging/image.ts';
import { mainPid, startKubeletUnit } from '../node/install/kubeadm-node.ts';
import { chart, helm } from '../support/chart.ts';
import { durationAnnotation, edgeLabel } from '../support/controller.ts';
import { binary, Daemon, eventually, projectRoot, type Rig, startRigs, tempDir } from '../support/node/index.ts';
import { report } from './scenario.ts';

const REPOSITORY = 'images.invalid/kube-outpost';
const OUTPOST = '/usr/local/bin/outpost';
const HUB_ADDRESS = '169.254.2.1';

const images = [await buildImage('1'), await buildImage('2')];
const rigs = await startRigs(['core-1', 'edge-1', 'edge-2'], {
  kubeletConfig: { nodeLeaseDurationSeconds: 8 },
  controllers: ['daemonset', 'deployment', 'replicaset', 'garbage-collector', 'node-lifecycle'].map(
    (name) => `${name}-controller`,
  ),
});
const [core, ...edges] = rigs;
const [shop, neighbour] = edges;
const { cluster } = core;
const { admin } = cluster;
const scheduler = new Daemon([
  ...[...core.cloud.enter, await binary('kube-scheduler'), '--leader-elect=false', '--secure-port=0'],
  `--kubeconfig=${cluster.kubeconfig(undefined, core.serverUrl)}`,
]).start();

const patiently = <T>(check: () => Promise<T>) => eventually(check, { timeout: 300_000, interval: 500 });
const onEdges = <T>(work: (rig: Rig) => Promise<T>) => Promise.all(edges.map(work));
const status = async (rig: Rig) => JSON.parse(await rig.run(['curl', '-sf', 'http://127.0.0.1:10267/v1/status']));
const hubOf = (rig: Rig) => mainPid(rig, 'outpost');
const settingsOf = (rig: Rig) => rig.read('/etc/outpost/outpost.yaml');
const releaseOf = (rig: Rig) => rig.run(['readlink', '/opt/outpost/current']);
const nodeOf = (rig: Rig) => admin.get(`/api/v1/nodes/${rig.nodeName}`);
const podsOf = async (name: string): Promise<any[]> =>
  (await admin.get(`/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name=${name}`)).items;
const installerOn = async (rig: Rig) =>
  (await podsOf('outpost-installer')).find(({ spec }) => spec.nodeName === rig.nodeName);
const upgrade = (values: object) => helm(['upgrade', 'outpost', chart, '--reuse-values'], { cluster, values });
const apiAddress = async () => (await shop.inPod(till, 'echo $KUBERNETES_SERVICE_HOST')).trim();

/** Each tag is another build of the program. */
async function buildImage(tag: string) {
  const [source, work] = [tempDir('source'), tempDir('image')];
  for (const part of ['package.json', 'dist', 'config']) {
    cpSync(join(projectRoot, part), join(source, part), { recursive: true });
  }
  appendFileSync(join(source, 'dist/program.js'), `// ${tag}\n`);
  const file = join(work, 'image.tar');
  const node = { major: 26, architecture: OWN_ARCHITECTURE, from: 'conda-forge', mirror: '' } as const;
  await writeImage(file, `${REPOSITORY}:${tag}`, source, { ...node, work, say: () => {} });
  return file;
}

/** Until every selected node has a Ready pod of the present template. */
function rolledOut() {
  return patiently(async () => {
    const { metadata, status: it } = await admin.get(
      '/apis/apps/v1/namespaces/kube-system/daemonsets/outpost-installer',
    );
    assert.deepEqual([it.observedGeneration, it.updatedNumberScheduled, it.numberReady], [metadata.generation, 2, 2]);
  });
}

/** All that the node has changed of the directories where the hub keeps things, and its units, ports and interfaces. */
function traces(rig: Rig) {
  return rig.sh(`cd ${rig.disk}; find etc opt | sort; find usr ! -type d; ls var/lib; ls /run | grep outpost || true
    systemctl list-units --all --plain --no-legend 'outpost*'
    ip -o link show type dummy; ip -o link show type bridge; ss -Hltn '( sport >= 10261 and sport <= 10271 )'`);
}

async function step(what: string, work: () => Promise<unknown>) {
  const start = performance.now();
  await work().catch(async (error) => {
    console.log(await cluster.kubectl(['describe', 'pods', '--namespace=kube-system']));
    for (const rig of edges) console.log((await rig.attempt(['journalctl', '--unit=outpost*', '--lines=40'])).stdout);
    throw error;
  });
  report(what, Math.round((performance.now() - start) / 1000), ' s');
}

for (const rig of rigs) {
  for (const image of images) await rig.run(['ctr', '--namespace=k8s.io', 'images', 'import', image]);
  await startKubeletUnit(rig);
}
// In place of kube-proxy, for the controller's pod.
await core.sh(`iptables -t nat -A PREROUTING -d 10.96.0.1 -p tcp -j DNAT --to ${new URL(core.serverUrl).host}`);
for (const rig of rigs) await patiently(async () => (await rig.nodeReadiness()) === 'True');
const metadata = { labels: edgeLabel, annotations: { [durationAnnotation]: '72h' } };
await onEdges((rig) => admin.patch(`/api/v1/nodes/${rig.nodeName}`, { metadata }));
const till = shop.pod({ name: 'till' }, { script: 'echo open for business; exec sleep 2147483647' });
await shop.podReady(await admin.create(till));
const untouched = await onEdges(traces);

await step('helm install puts the edge nodes and their pods behind hubs, and the controller elsewhere', async () => {
  await helm(['install', 'outpost', chart], { cluster, values: { image: { repository: REPOSITORY, tag: '1' } } });
  await rolledOut();
  assert.equal(await apiAddress(), HUB_ADDRESS);
  for (const rig of edges) {
    assert((await status(rig)).traffic.leaseRenewals > 0);
    assert.equal((await installerOn(rig)).status.initContainerStatuses[0].restartCount, 0);
    assert.match(await rig.run(['/opt/outpost/current/bin/node', '--version']), /^v26\./);
    assert.doesNotMatch(await rig.read(`/proc/${await hubOf(rig)}/maps`), / \/usr\/.*lib(atomic|stdc|gcc|ssl)/);
    await patiently(async () => 'outpost/verdict' in (await nodeOf(rig)).metadata.annotations);
  }
  assert.equal(await core.sh('ls /opt /etc | grep outpost || true'), '');

  const controller = await core.podReady(
    (await podsOf('outpost-controller')).map((it) => ({ ...it, kind: 'Pod', apiVersion: 'v1' }))[0],
  );
  assert.equal(controller.spec.nodeName, core.nodeName);
  const metrics = await core.run(['curl', '-sf', `http://${controller.status.podIP}:10271/metrics`]);
  assert.match(metrics, /^outpost_controller_nodes\{autonomy="on"\} 2$/m);
  assert.match(metrics, /^outpost_fleet_node_link_up\{.*node="edge-1".* 1$/m);
});

await step('a new image and a new setting upgrade one node after the other', async () => {
  const [before, kubelet, container] = [
    await releaseOf(shop),
    await mainPid(shop, 'kubelet'),
    await shop.containerOf(till),
  ];
  await upgrade({ image: { tag: '2' }, hub: { settings: { 'cache-agents': ['till'] } } });
  await rolledOut();
  for (const rig of edges) {
    assert.notEqual(await releaseOf(rig), before);
    assert.match(await settingsOf(rig), /^cache-agents:\n- till$/m);
    assert.match(await rig.run(['ls', '/opt/outpost']), /^\S+\ncurrent\n$/);
  }
  const runs = await onEdges(async (rig) => (await installerOn(rig)).status.initContainerStatuses[0].state.terminated);
  const [first, second] = runs.sort((a, b) => a.startedAt.localeCompare(b.startedAt));
  assert(first.finishedAt <= second.startedAt);
  assert.deepEqual([await mainPid(shop, 'kubelet'), await shop.containerOf(till)], [kubelet, container]);
});

await step('a bad value is rolled back on the first node, and reaches no other', async () => {
  const [hubs, settings, release] = [await onEdges(hubOf), await onEdges(settingsOf), await releaseOf(shop)];
  // kubelet has that port.
  await upgrade({ image: { tag: '1' }, hub: { settings: { 'serve-port': 10248 } } });
  const failure = (restarts: number) =>
    patiently(async () => {
      const pods = await podsOf('outpost-installer');
      const pod = pods.find(({ status: it }) => it.initContainerStatuses?.[0].restartCount >= restarts);
      const { message } = pod.status.initContainerStatuses[0].lastState.terminated;
      assert.match(message, /exited as it started. Rolled back.\n.*attempt 1 failed/);
      return edges.findIndex((rig) => rig.nodeName === pod.spec.nodeName);
    });
  const tried = await failure(1);
  hubs[tried] = await hubOf(edges[tried]);
  await failure(2);
  assert.deepEqual([await onEdges(hubOf), await onEdges(settingsOf)], [hubs, settings]);
  assert.deepEqual(await onEdges(releaseOf), [release, release]);
  await patiently(async () => (await status(edges[tried])).traffic.leaseRenewals > 0);

  await helm(['rollback', 'outpost'], { cluster });
  await rolledOut();
  assert.deepEqual(await onEdges(hubOf), hubs);
});

await step('an upgrade comes to its end when its pod is deleted', async () => {
  await upgrade({ hub: { settings: { 'cache-max-size': '300Mi' } } });
  const busy = await eventually(
    () => Promise.any(edges.map((rig) => rig.sh('grep 300Mi /etc/outpost/outpost.yaml').then(() => rig))),
    { timeout: 300_000 },
  );
  await cluster.kubectl(['delete', 'pod', '--namespace=kube-system', '--now', (await installerOn(busy)).metadata.name]);
  await rolledOut();
  const log = await busy.sh('journalctl --identifier=outpost-installer --output=cat --lines=3');
  assert.match(log, /Nothing has changed/);
});

await step('after a reboot with no link the pod starts, even where the installer cannot', async () => {
  const id = (await installerOn(shop)).status.containerStatuses[0].imageID;
  await shop.run(['ctr', '--namespace=k8s.io', 'images', 'remove', `${REPOSITORY}:2`, id]);
  await patiently(async () => assert.match(await shop.run([OUTPOST, 'doctor']), /would start with no uplink/));
  const installer = await installerOn(neighbour);
  await shop.cutLink();
  await onEdges(async (rig) => {
    await rig.powerOff();
    await rig.boot(rig.podSubnet(1));
    await rig.startSystemd();
  });
  assert.equal(await patiently(apiAddress), HUB_ADDRESS);
  await patiently(() => neighbour.containerOf(installer));
  assert.equal(await neighbour.sh('journalctl --identifier=outpost-installer --quiet'), '');
  const refused = await neighbour.attempt([OUTPOST, 'install', '--require-link', '--cache-max-size=1Gi']);
  assert.match(refused.stderr, /could not read its Node/);
  assert.match(await settingsOf(neighbour), /300Mi/);
});

await step('the on-site commands work with the link still cut', async () => {
  const outpost = (...args: string[]) => shop.run([OUTPOST, ...args]);
  await patiently(async () => assert.match(await outpost('pods'), /\btill +1\/1 +Running/));
  assert.equal(await outpost('logs', 'till'), 'open for business\n');
  const before = await shop.containerOf(till);
  await outpost('restart', 'till', '--timeout=3m');
  assert.notEqual(await shop.containerOf(till), before);
  assert.match(await outpost('events', '--for', 'till'), /queued/);
});

await step('with daemonSetStrategies, an upgrade passes over an offline node, which follows later', async () => {
  await shop.run(['ctr', '--namespace=k8s.io', 'images', 'import', images[1]]);
  await neighbour.powerOff();
  await shop.restoreLink();
  await patiently(async () => (await status(shop)).traffic.leaseRenewals > 0);
  await upgrade({ daemonSetStrategies: true, otaUpgrades: true });
  await patiently(async () => assert.match(await settingsOf(shop), /ota-upgrades: true/));
  assert.equal((await installerOn(neighbour)).metadata.deletionTimestamp, undefined);
  await neighbour.boot(neighbour.podSubnet(2));
  await neighbour.startSystemd();
  await rolledOut();
  assert.match(await settingsOf(neighbour), /ota-upgrades: true/);
});

await step('one value uninstalls, and with helm uninstall nothing is left', async () => {
  await upgrade({ uninstall: true, daemonSetStrategies: false, otaUpgrades: false });
  await rolledOut();
  assert.equal(await apiAddress(), '10.96.0.1');
  await helm(['uninstall', 'outpost'], { cluster });
  assert.deepEqual(await onEdges(traces), untouched);
  for (const rig of edges) {
    const node = await nodeOf(rig);
    assert.doesNotMatch(JSON.stringify([node.metadata.annotations, node.status.conditions]), /outpost|Autonomy/);
    assert.equal(await rig.nodeReadiness(), 'True');
  }
  const kinds =
    'all,serviceaccounts,secrets,configmaps,roles,rolebindings,clusterroles,clusterrolebindings,controllerrevisions';
  await patiently(async () =>
    assert.doesNotMatch(await cluster.kubectl(['get', kinds, '--all-namespaces', '--output=name']), /outpost/),
  );
});

await scheduler.stop();
await onEdges((rig) => rig.powerOff());
await core.stop();
