// An installed node under the real systemd: to and from the first release, reboots with a TPM, and a new cluster.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { joinControllers, kubeadmJoin, mainPid, startKubeletUnit, startTpm } from '../node/install/kubeadm-node.ts';
import {
  attempt,
  binary,
  eventually,
  outpostCommand,
  paths,
  projectRoot,
  run,
  secret,
  startCluster,
  startRig,
  tempDir,
  unique,
} from '../support/node/index.ts';
import { report } from './scenario.ts';

/** It binds kubelet's port itself, and knows only a plain key. */
const FIRST_RELEASE = '8a21b91';
const cacheDir = '/var/lib/outpost/cache';

const first = await buildFirstRelease();
const rig = await startRig({ kubeletConfig: { nodeLeaseDurationSeconds: 4 } });
const outpost = (...args: string[]) => rig.run([...outpostCommand, ...args]);
const status = async () => JSON.parse(await rig.run(['curl', '-sf', 'http://127.0.0.1:10267/v1/status']));
const patiently = <T>(check: () => Promise<T>) => eventually(check, { timeout: 180_000 });
const renewing = () => patiently(async () => (await status()).traffic.leaseRenewals > 0);
const cacheFiles = async () => (await rig.run(['ls', cacheDir])).split('\n');
const holders = async (port: number) => (await rig.sh(`ss -Hltnp src 127.0.0.1:${port}`)).match(/(?<=\(")\w+/g) ?? [];

async function buildFirstRelease() {
  const dir = tempDir('release');
  const archive = await attempt(['git', 'archive', `--output=${dir}/source.tar`, FIRST_RELEASE], { cwd: projectRoot });
  assert.equal(archive.code, 0, `this needs commit ${FIRST_RELEASE}; in a shallow clone, run git fetch --unshallow`);
  await run(['tar', '-xf', 'source.tar'], { cwd: dir });
  await run(['npm', 'ci', '--ignore-scripts', '--no-audit', '--no-fund'], { cwd: dir });
  await run([process.execPath, 'build.mjs'], { cwd: dir });
  return join(dir, 'dist/outpost.js');
}

/** With the link cut, so that nothing could have filled it again. */
async function assertCacheReadBy(command: string[]) {
  const { cache } = await patiently(status);
  assert.deepEqual([cache.problem, cache.damaged], [undefined, 0]);
  assert.match(await rig.run([...command, 'cache', 'get', 'secrets']), /till-key/);
}

async function reboot(tpm: string) {
  await rig.powerOff();
  await rig.boot();
  await rig.startSystemd();
  return startTpm(rig, tpm);
}

async function step(what: string, work: () => Promise<unknown>) {
  const start = performance.now();
  await work().catch(async (error) => {
    console.log((await rig.attempt(['journalctl', '--unit=outpost*', '--lines=60'])).stdout);
    console.log((await rig.attempt(['journalctl', '--unit=kubelet', '--lines=15'])).stdout);
    throw error;
  });
  report(what, Math.round((performance.now() - start) / 1000), ' s');
}

await startKubeletUnit(rig);
await startTpm(rig);
await rig.cluster.admin.create(secret({ namespace: 'default', name: 'till-key' }, { key: 'old cluster' }));
const till = rig.pod({ name: 'till' }, { volumes: { key: { secret: { secretName: 'till-key' } } } });

await step('the first release is installed', async () => {
  await patiently(async () => (await rig.nodeReadiness()) === 'True');
  await rig.run([first, 'install']);
  await rig.podReady(await rig.cluster.admin.create(till));
  await patiently(() => assertCacheReadBy([first]));
  await rig.cutLink();
  await patiently(async () => !(await status()).link.online);
});
const kubelet = await mainPid(rig, 'kubelet');

await step('an upgrade that fails gives it back its port and its key', async () => {
  const units = () => rig.sh('cd /etc/systemd/system; find . ! -type d | sort | xargs cksum');
  const before = await units();
  // kubelet has that port.
  const failed = await rig.attempt([...outpostCommand, 'install', '--serve-port=10248']);
  assert.match(failed.stdout, /seal the cache's key/);
  assert.match(failed.stderr, /exited as it started. Rolled back.\n/);
  await assertCacheReadBy([first]);
  assert.equal(await units(), before);
  assert.deepEqual(await holders(10261), ['node']);
});

async function upgrade() {
  await outpost('install');
  await assertCacheReadBy(outpostCommand);
  assert((await holders(10261)).includes('systemd'));
  assert.deepEqual(
    (await cacheFiles()).filter((name) => name.startsWith('key')),
    ['key.tpm'],
  );
}
await step('an upgrade seals the key, and hands the port to systemd', upgrade);

await step("the first release's own install goes back to it, and the next upgrade forward", async () => {
  await rig.run([first, 'install']);
  await assertCacheReadBy([first]);
  assert.deepEqual(await holders(10261), ['node']);
  await upgrade();
  assert.equal(await mainPid(rig, 'kubelet'), kubelet);
});

await step('with a TPM that fails after a reboot, the hub proxies and keeps the cache', async () => {
  const another = await reboot('another-tpm');
  await patiently(async () => assert.match((await status()).cache.problem, /TPM does not unseal.*fails its check/));
  await rig.restoreLink();
  await renewing();
  await rig.cutLink();
  await another.stop();
});

await step('with its own TPM, the pod starts after a reboot with no link', async () => {
  await reboot('tpm');
  assert.equal(await patiently(() => rig.inPod(till, 'cat /key/key')), 'old cluster');
  await rig.restoreLink();
  await renewing();
});

await step(
  'systemd takes the port before any ordinary service starts, and kubelet does not start without it',
  async () => {
    const since = async (unit: string) =>
      Number(await rig.run(['systemctl', 'show', '--property=ActiveEnterTimestampMonotonic', '--value', unit]));
    assert((await since('outpost.socket')) <= (await since('basic.target')));

    await rig.sh('systemctl stop kubelet outpost.socket outpost');
    const other = rig.spawn(['socat', 'TCP-LISTEN:10261,bind=127.0.0.1,reuseaddr', '/dev/null']);
    await other.until(async () => (await holders(10261)).length > 0);
    assert.notEqual((await rig.attempt(['systemctl', 'start', 'kubelet'])).code, 0);
    assert(other.running, 'something connected to the other program');
    await other.stop();
    await renewing();
  },
);

await step('a new proxy-port moves the socket and kubelet, and a taken one is rolled back', async () => {
  const other = rig.spawn(['socat', 'TCP-LISTEN:10300,bind=127.0.0.1', '/dev/null']);
  await other.until(async () => (await holders(10300)).length > 0);
  assert.match((await rig.attempt([...outpostCommand, 'install', '--proxy-port=10300'])).stderr, /Rolled back.\n/);
  await renewing();
  await other.stop();
  await outpost('install', '--proxy-port=10300');
  assert((await holders(10300)).includes('systemd'));
  assert.deepEqual(await holders(10261), []);
});

let old = till;
const kubeletConfig = JSON.parse(await rig.read(paths.kubeletConfig));
for (const [what, authority] of [
  ['a cluster rebuilt with the same CA', rig.cluster.authority],
  ['one with a new CA', undefined],
] as const) {
  await step(`after kubeadm reset the node joins ${what}, and ends behind the hub with nothing old`, async () => {
    const cluster = await startCluster({ site: rig.cloud, controllers: joinControllers, authority });
    await rig.run([await binary('kubeadm'), 'reset', '--force']);
    await kubeadmJoin(rig, cluster, kubeletConfig);
    await patiently(async () => {
      assert.match(await rig.read(`/proc/${await mainPid(rig, 'kubelet')}/cmdline`), /\/etc\/outpost\/kubelet.conf/);
      assert.equal(await mainPid(rig, 'outpost-rejoin'), '0');
    });
    await renewing();
    await assert.rejects(rig.containerOf(old));
    const cached = await rig.attempt([...outpostCommand, 'cache', 'get', 'pods']);
    assert.match(cached.stderr, /the cache has no pods/);
    assert.doesNotMatch(await outpost('cache', 'ls'), /till-key/);
    const fresh = await cluster.admin.create(rig.pod({ name: unique('fresh') }));
    await patiently(async () => assert.match(await outpost('cache', 'get', 'pods'), /fresh/));
    await patiently(() => rig.containerOf(fresh));
    old = fresh;
    await cluster.stop();
  });
}

await step('uninstall leaves no unit, port or key', async () => {
  await outpost('uninstall', '--force');
  assert.equal(await rig.sh(`find /etc/systemd/system ${cacheDir} ! -type d -path '*outpost*'`), '');
  assert.deepEqual(await holders(10300), []);
});
await rig.stop();
