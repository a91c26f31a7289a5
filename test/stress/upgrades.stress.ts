// Both DaemonSet strategies on two real nodes, under the real kube-controller-manager, while one node is offline.
import assert from 'node:assert/strict';
import { installController, startController } from '../support/controller.ts';
import { bindDaemonPods, conditionOf, daemonPods, daemonSet, strategyAnnotation } from '../support/daemon-sets.ts';
import { eventually, image, outpostCommand, paths, type Rig, startRigs } from '../support/node/index.ts';
import { report } from './scenario.ts';

const patiently = { timeout: 180_000, interval: 500 };
const rigs = await startRigs(['here', 'away'], {
  controllers: ['daemonset-controller', 'job-controller', 'garbage-collector-controller', 'node-lifecycle-controller'],
  controllerFlags: { 'node-monitor-grace-period': '30s', 'node-monitor-period': '2s' },
});
const [here, away] = rigs;
const { cluster } = here;

const specOf = (version: string, container = {}) => {
  const { spec } = here.pod({ name: '' }, { container: { env: [{ name: 'VERSION', value: version }], ...container } });
  return { ...spec, nodeName: undefined };
};
const release = (set: object, version: string, container?: object) =>
  cluster.admin.patch(set, { spec: { template: { spec: specOf(version, container) } } });
const podOf = async (set: object, rig: Rig) => (await daemonPods(cluster, set))[rig.nodeName];
const runs = (set: object, rig: Rig, version: string) =>
  eventually(async () => {
    await bindDaemonPods(cluster);
    const pod = await podOf(set, rig);
    assert.equal(conditionOf(pod, 'Ready')?.status, 'True');
    assert.equal((await rig.inPod(pod, 'echo $VERSION')).trim(), version);
  }, patiently);
const hasCondition = (rig: Rig, type: string, status: string, reason?: string) =>
  eventually(async () => {
    const found = conditionOf(await podOf(ota, rig), type);
    assert.deepEqual([found?.status, found?.reason], [status, reason]);
  }, patiently);
const curl = (rig: Rig, path: string, ...flags: string[]) =>
  rig.run(['curl', '-s', ...flags, `http://127.0.0.1:10267${path}`]);
const post = async (rig: Rig, action: string) => {
  const path = `/openyurt.io/v1/namespaces/default/pods/${(await podOf(ota, rig)).metadata.name}/${action}`;
  return Number(await curl(rig, path, '-XPOST', '-o/dev/null', '-w%{http_code}'));
};

await cluster.applyShippedRbac();
const kubeconfig = await installController(cluster, ['controller.yaml', 'daemonset-strategies.yaml']);
const controller = await startController({ kubeconfig, 'daemonset-strategies': true });
for (const rig of rigs) {
  await rig.startHub({ 'ota-upgrades': true, 'trusted-executables': 'kubelet,curl' });
  await rig.startKubelet();
}
const [rolling, ota] = await cluster.admin.createAll([
  daemonSet('default', 'rolling', { [strategyAnnotation]: 'AdvancedRollingUpdate' }, specOf('1')),
  daemonSet('default', 'ota', { [strategyAnnotation]: 'OTA' }, specOf('1')),
]);
for (const set of [rolling, ota]) for (const rig of rigs) await runs(set, rig, '1');

// The two share an uplink, so a rule in its own network takes this one offline alone.
await away.run(['iptables', '-I', 'OUTPUT', '-d', away.cloud.address, '-j', 'DROP']);
await eventually(async () => assert.equal(await away.nodeReadiness(), 'Unknown'), patiently);
const left = await Promise.all([rolling, ota].map((set) => podOf(set, away)));
const containers = await Promise.all(left.map((pod) => away.containerOf(pod)));

const released = performance.now();
await release(rolling, '2');
await runs(rolling, here, '2');
report('AdvancedRollingUpdate reaches the online node after', (performance.now() - released) / 1000, ' s');

// An image that cannot be had keeps the old pod running.
await release(ota, '2', { image: 'images.invalid/absent:2' });
await hasCondition(here, 'PodNeedUpgrade', 'True');
assert.equal(await post(here, 'imagepull'), 200);
await hasCondition(here, 'PodImageReady', 'False', 'PullImageFail');
assert.equal(await post(here, 'upgrade'), 403);

const { message } = conditionOf(await podOf(ota, here), 'PodNeedUpgrade');
await release(ota, '2', { image });
await eventually(async () => conditionOf(await podOf(ota, here), 'PodNeedUpgrade').message !== message, patiently);
assert.equal(await post(here, 'imagepull'), 200);
await hasCondition(here, 'PodImageReady', 'True', 'PullImageSuccess');
await eventually(async () => (await cluster.admin.list('/apis/batch/v1/jobs')).length === 0, patiently);
await runs(ota, here, '1');
await eventually(async () => assert.match(await here.run([...outpostCommand, 'pods']), /ota-\w+ .* Pulled\n/));
assert.equal(await post(here, 'upgrade'), 200);
await runs(ota, here, '2');

assert.equal(await post(away, 'upgrade'), 503);
assert.equal(JSON.parse(await curl(away, '/pods')).items.length, 2);
for (const [index, pod] of left.entries()) {
  assert.equal((await cluster.admin.get(pod)).metadata.deletionTimestamp, undefined);
  assert.equal(await away.containerOf(pod), containers[index]);
}

await away.run(['iptables', '-D', 'OUTPUT', '-d', away.cloud.address, '-j', 'DROP']);
const back = performance.now();
await runs(rolling, away, '2');
report('the other node catches up after its return by', (performance.now() - back) / 1000, ' s');
await runs(ota, away, '1');
await hasCondition(away, 'PodNeedUpgrade', 'True');
assert.match(await away.run([...outpostCommand, 'pods']), /ota-\w+ .* Waiting\n/);
await away.run([...outpostCommand, 'upgrade', left[1].metadata.name, `--kubeconfig=${paths.kubeconfig}`]);
await runs(ota, away, '2');

await controller.daemon.stop();
await away.powerOff();
await here.stop();
