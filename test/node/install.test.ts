import { cpSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, jest, test } from '@jest/globals';
import { adaptCniConfig } from '../../src/kube/calico.ts';
import { cniTemplate, filledIn } from '../support/calico/node.ts';
import {
  eventually,
  injectedEnv,
  outpostCommand,
  paths,
  projectRoot,
  publicName,
  type Rig,
  startRig,
  tempDir,
} from '../support/node/index.ts';
import { kubeadmDropIn, mainPid, startKubeletUnit, startTpm } from './install/kubeadm-node.ts';

jest.setTimeout(300_000);

// These tests are one node's life, in order.
const rootDir = '/var/lib/out post 100%';
const settingsFile = '/etc/outpost/outpost.yaml';
const dropIn = '/etc/systemd/system/kubelet.service.d/zz-outpost.conf';
const graceSeconds = 12;
let rig: Rig;
let till: any;
let batch: any;
let untouched: string;

const outpost = (...args: string[]) => rig.attempt([...outpostCommand, ...args]);
const systemctl = (...args: string[]) => rig.run(['systemctl', ...args]);
const pidOf = (unit: string) => mainPid(rig, unit);
const exists = async (path: string) => (await rig.attempt(['test', '-e', path])).code === 0;
const hostOf = async (pod: any) => (await rig.inPod(pod, 'echo $KUBERNETES_SERVICE_HOST')).trim();
const kubeletIsBehindHub = async () =>
  (await rig.read(`/proc/${await pidOf('kubelet')}/cmdline`)).includes('/outpost/');
/** Every file that an install could touch, with its checksum. */
const files = () =>
  rig.sh(`find /etc/outpost /etc/kubernetes /etc/systemd/system /opt/outpost ! -type d -print0 2>/dev/null |
    sort -z | xargs -0 sh -c 'cksum "$@" 2>&1 || true' sh`);

async function succeed(...args: string[]) {
  const result = await outpost(...args);
  expect(result).toMatchObject({ code: 0, stderr: '' });
  return result.stdout;
}

async function expectNodeAsItWas() {
  expect(await files()).toBe(untouched);
  expect(await pidOf('outpost')).toBe('0');
  expect(await rig.sh('ss -Hltn sport 10261')).toBe('');
  expect(await exists('/sys/class/net/hub-dummy0')).toBe(false);
  expect(await kubeletIsBehindHub()).toBe(false);
}

/** The command of a later release. */
function laterRelease(version: string) {
  const dir = tempDir('release');
  for (const part of ['dist', 'config']) cpSync(join(projectRoot, part), join(dir, part), { recursive: true });
  symlinkSync(join(projectRoot, 'node_modules'), join(dir, 'node_modules'));
  const manifest = JSON.parse(readFileSync(join(projectRoot, 'package.json'), 'utf8'));
  writeFileSync(join(dir, 'package.json'), JSON.stringify({ ...manifest, version }));
  return (...args: string[]) => rig.attempt([process.execPath, join(dir, 'dist/outpost.js'), ...args]);
}

/** Signals an install that would never finish, once it has printed `line`. Resolves to its exit code. */
async function interruptInstall(signal: string, line: string, logName: string) {
  const script = 'echo $$ >/run/install.pid; exec "$@" install --trusted-executables=nothing';
  const installing = rig.spawn(['sh', '-c', script, 'sh', ...outpostCommand], logName);
  await installing.until(() => rig.logs(logName).includes(line));
  await rig.sh(`kill -${signal} $(cat /run/install.pid)`);
  return installing.exited;
}

/** Each of its containers notes in /var/lib/stops/NAME what happens to it as it stops. */
function podWithHooks() {
  const volumes = { stops: { hostPath: { path: '/var/lib/stops', type: 'DirectoryOrCreate' } } };
  const pod = rig.pod({ name: 'till' }, { volumes, terminationGracePeriodSeconds: 20 });
  const container = (name: string, preStop: object, script = '') => ({
    ...pod.spec.containers[0],
    name,
    env: injectedEnv,
    command: ['sh', '-c', `trap 'echo TERM >>/stops/${name}; exit' TERM; ${script} sleep 2147483647 & wait`],
    lifecycle: { preStop },
  });
  const cgi = 'printf \'#!/bin/sh\\necho "hook $QUERY_STRING" >>/stops/web; echo\\n\' >/tmp/cgi-bin/drain';
  const serve = `mkdir /tmp/cgi-bin; ${cgi}; chmod +x /tmp/cgi-bin/drain; httpd -p 8080 -h /tmp;`;
  pod.spec.containers = [
    container('main', { exec: { command: ['sh', '-c', 'echo hook >>/stops/main; exit 3'] } }),
    {
      ...container('web', { httpGet: { port: 'http', path: '/cgi-bin/drain?now' } }, serve),
      ports: [{ name: 'http', containerPort: 8080 }],
    },
  ];
  return pod;
}

async function hubStatus() {
  return JSON.parse(await rig.run(['curl', '-sf', 'http://127.0.0.1:10267/v1/status']));
}

beforeAll(async () => {
  rig = await startRig({
    kubeletConfig: { nodeLeaseDurationSeconds: 4, syncFrequency: '2s' },
    controllers: ['node-lifecycle-controller'],
    controllerFlags: { 'node-monitor-grace-period': `${graceSeconds}s`, 'node-monitor-period': '1s' },
  });
  await startKubeletUnit(rig);
  await rig.cluster.serviceAccount('default', 'default');
  till = await rig.cluster.admin.create(podWithHooks());
  batch = await rig.cluster.admin.create(rig.pod({ name: 'batch' }, { restartPolicy: 'Never' }));
  await Promise.all([till, batch].map((pod) => rig.podReady(pod)));
  untouched = await files();
});

afterAll(() => rig?.stop());

test('a dry run shows every change and the containers that would restart, and makes none', async () => {
  const kubelet = await pidOf('kubelet');
  const shown = await succeed('install', '--dry-run', '--restart-pods');
  for (const line of [
    `| kubeconfig: ${paths.kubeconfig}`,
    'would write /etc/systemd/system/outpost.service',
    `would write ${dropIn}`,
    '$KUBELET_EXTRA_ARGS $OUTPOST_KUBELET_ARGS\n',
    '--kubeconfig=/etc/outpost/kubelet.conf --bootstrap-kubeconfig=',
    'would run systemctl restart kubelet.service',
    'kubelet itself would restart no container.',
    'would restart default/till',
    'Leaving default/batch to finish',
  ]) {
    expect(shown).toContain(line);
  }
  await rig.write(
    '/run/retag.yaml',
    `filter-rules:
      - {name: retag, resource: pods, agents: [kubelet], fieldSelector: metadata.name=till,
         patch: [{op: replace, path: /spec/containers/0/image, value: "mirror.invalid/till"}]}`,
  );
  expect(await succeed('install', '--dry-run', '--config=/run/retag.yaml')).toContain(
    'would restart these containers:\n  default/till (main)\nThese',
  );
  await expectNodeAsItWas();
  expect(await pidOf('kubelet')).toBe(kubelet);
  expect(await exists('/var/lib/outpost')).toBe(false);
});

test("it refuses k3s, RKE2, Yurthub's port or kubeconfig, and a wrong setting before it changes anything", async () => {
  await rig.sh('for name in k3s-agent rke2; do cp /bin/sleep /run/$name; done');
  for (const [command, complaint] of [
    [['/run/k3s-agent', '600'], 'this node runs k3s'],
    [['/run/rke2', '600'], 'this node runs RKE2'],
    [['busybox', 'httpd', '-f', '-p', '127.0.0.1:10261', '-h', '/opt'], 'port 10261. If it is Yurthub'],
  ] as [string[], string][]) {
    const other = rig.spawn(command);
    await eventually(async () => expect((await outpost('install', '--dry-run')).stderr).toContain(complaint));
    expect(await outpost('install')).toMatchObject({ code: 1, stdout: '' });
    await other.stop();
  }
  const kubeconfig = await rig.read(paths.kubeconfig);
  await rig.run(['cp', paths.hubKubeconfig, paths.kubeconfig]);
  expect(await outpost('install')).toMatchObject({ code: 2, stderr: expect.stringContaining('such as Yurthub') });
  await rig.write(paths.kubeconfig, kubeconfig, '600');
  expect(await outpost('install', '--disabled-resource-filters=rootca')).toMatchObject({ code: 2, stdout: '' });
  await expectNodeAsItWas();
});

test('it rolls back when no lease renewal passes through', async () => {
  const container = await rig.containerOf(till);
  // kubelet is then anonymous. On a slow machine one of the earlier waits may time out first.
  const { code, stderr } = await eventually(async () => {
    const result = await outpost('install', '--trusted-executables=nothing', '--timeout=5s');
    return result.stdout.includes('lease renewal') && result;
  });
  expect(code).toBe(1);
  expect(stderr).toContain("waiting until kubelet's lease renewal passes through the hub. Rolled back.");
  await expectNodeAsItWas();
  expect(await rig.containerOf(till)).toBe(container);
});

test('it rolls back when its terminal goes away', async () => {
  expect(await interruptInstall('HUP', 'lease renewal', 'hung-up')).toBe(1);
  expect(rig.logs('hung-up')).toContain('interrupted. Rolled back.');
  await expectNodeAsItWas();
});

test("uninstall --purge removes what those rollbacks left, and no file of anybody else's", async () => {
  await rig.write('/var/lib/outpost/pki/theirs.key', '');
  expect(await exists('/var/lib/outpost/pki/local.pem')).toBe(true);
  await succeed('uninstall', '--purge');
  expect(await rig.sh("find /etc /opt /var/lib/outpost -path '*outpost*'")).toBe(
    '/var/lib/outpost\n/var/lib/outpost/pki\n/var/lib/outpost/pki/theirs.key\n',
  );
  await expectNodeAsItWas();
});

test('it puts kubelet behind a confined hub, discards an old cache, and names the pods with the old address', async () => {
  const container = await rig.containerOf(till);
  const kubeconfig = await rig.read(paths.kubeconfig);
  for (const name of ['cache.db.damaged', 'theirs']) await rig.write(`${rootDir}/cache/${name}`, '');
  const shown = await succeed('install', `--root-dir=${rootDir}`, '--annotate-node');

  expect(shown).toContain('until they restart:\n  default/batch (main)\n  default/till (main, web)\n');
  expect(await kubeletIsBehindHub()).toBe(true);
  expect(await rig.read(paths.kubeconfig)).toBe(kubeconfig);
  expect(await exists(`${rootDir}/cache/cache.db.damaged`)).toBe(false);
  expect(await rig.read(`/proc/${await pidOf('outpost')}/status`)).toMatch(/CapEff:\t0+81406\n.*NoNewPrivs:\t1/s);
  expect(await rig.read(`/proc/${await pidOf('outpost')}/environ`)).toContain('NO_PROXY=shop.invalid');
  expect(await rig.containerOf(till)).toBe(container);
  expect(await hostOf(till)).toBe(publicName);
  const verified = await rig.attempt([
    'systemd-analyze',
    'verify',
    '--man=no',
    'outpost.service',
    'outpost.socket',
    'outpost-rejoin.service',
    'kubelet.service',
  ]);
  expect(verified).toEqual({ code: 0, stdout: '', stderr: '' });
});

test('an install with nothing to change restarts nothing, and a hub that runs with other settings is restarted', async () => {
  const pids = () => Promise.all(['outpost', 'kubelet'].map(pidOf));
  const [before, settings] = [await pids(), await rig.read(settingsFile)];
  expect(await succeed('install', '--annotate-node')).toMatch(/^Nothing has changed/);
  expect(await pids()).toEqual(before);

  await rig.write(settingsFile, `${settings}cache-agents: [by-hand]\n`, '600');
  await systemctl('restart', 'outpost');
  await eventually(hubStatus);
  await rig.write(settingsFile, settings, '600');
  await succeed('install');
  expect((await hubStatus()).cache.agents).not.toContain('by-hand');
  expect(await pidOf('kubelet')).toBe(before[1]);
});

test("nobody can take kubelet's port while the hub is down, and systemd brings a crashed hub back", async () => {
  const [hub, kubelet] = [await pidOf('outpost'), await pidOf('kubelet')];
  // Holds the next start back, so that the hub is surely down.
  const hold = '/run/systemd/system/outpost.service.d/hold.conf';
  await rig.write(hold, `[Service]\nExecStartPre=/bin/sh -c 'while [ -e ${hold} ]; do sleep 0.1; done'\n`);
  await rig.sh(`systemctl daemon-reload; kill -KILL ${hub}`);
  await eventually(async () => (await pidOf('outpost')) === '0');
  const other = await rig.attempt([
    'timeout',
    '20',
    'socat',
    'TCP-LISTEN:10261,bind=127.0.0.1,reuseaddr,reuseport',
    '-',
  ]);
  expect(other.stderr).toContain('Address already in use');

  await rig.sh(`rm ${hold}; systemctl daemon-reload`);
  await eventually(async () => (await hubStatus()).traffic.leaseRenewals > 0);
  expect(await pidOf('kubelet')).toBe(kubelet);
});

test("once the node has a TPM, install seals the cache's key with it and keeps the cache", async () => {
  expect(await rig.sh('systemctl show -p After outpost')).toContain('modprobe@tpm.service');
  await startTpm(rig);
  const [key, file] = [
    await rig.read(`${rootDir}/cache/key`),
    await rig.run(['ls', '-i', `${rootDir}/cache/cache.db`]),
  ];
  expect(await succeed('install')).toContain("seal the cache's key with the TPM");
  expect(await exists(`${rootDir}/cache/key`)).toBe(false);
  expect((await rig.attempt(['grep', '-rlF', key.trim(), rootDir, '/etc/outpost'])).stdout).toBe('');
  expect(await rig.run(['ls', '-i', `${rootDir}/cache/cache.db`])).toBe(file);
  expect((await hubStatus()).cache).toMatchObject({ damaged: 0 });
  expect(await succeed('cache', 'get', 'pods')).toContain('till');

  // As a power cut may leave it.
  await rig.write(`${rootDir}/cache/key.old`, key);
  await succeed('install');
  expect(await exists(`${rootDir}/cache/key.old`)).toBe(false);
});

test('an install that was killed half way is finished by the next, here with a plugin that writes its key and a cache', async () => {
  const { cert, key } = await rig.cluster.nodeCertificate(rig.nodeName);
  const apiVersion = 'client.authentication.k8s.io/v1';
  const status = { clientCertificateData: cert, clientKeyData: key };
  await rig.write('/var/lib/kubelet/login.json', { apiVersion, kind: 'ExecCredential', status }, '600');
  const written = '/var/lib/kubelet/pki/renewed.key /root/.plugin-cache';
  const args = ['-ec', `touch ${written}; cat /var/lib/kubelet/login.json`];
  const exec = { apiVersion, command: 'sh', args, interactiveMode: 'Never' };
  const kubeconfig = { ...JSON.parse(await rig.read(paths.kubeconfig)), users: [{ name: 'default', user: { exec } }] };
  await rig.write('/var/lib/kubelet/plugin.conf', kubeconfig);

  await interruptInstall('KILL', 'lease renewal', 'killed');
  await succeed('install', '--trusted-executables=kubelet,curl', '--kubeconfig=/var/lib/kubelet/plugin.conf');
  // The command ran the plugin too, outside the sandbox.
  await rig.sh(`rm ${written}; systemctl restart outpost`);
  await eventually(async () => (await hubStatus()).traffic.leaseRenewals > 0);
  expect(await hubStatus()).toMatchObject({ nodeName: rig.nodeName, credentials: { kind: 'exec' } });
  await rig.sh(`ls ${written}`);
});

test('--restart-pods moves the pods that kubelet would start again, after their preStop hooks, and leaves the others', async () => {
  const [kubelet, job] = [await pidOf('kubelet'), await rig.containerOf(batch)];
  const shown = await succeed('install', '--restart-pods');
  expect(shown).toContain('until they restart:\n  default/batch (main)\n');
  expect(shown).toContain('The preStop hook of default/till (main) failed: exit code 3');
  expect(await rig.sh('cd /var/lib/stops; cat main web')).toBe('hook\nTERM\nhook now\nTERM\n');
  expect(await hostOf(till)).toBe('169.254.2.1');
  expect(await rig.inPod(till, 'kubectl auth whoami')).toContain('system:serviceaccount:default:default');
  expect(await rig.containerOf(batch)).toBe(job);
  expect(await pidOf('kubelet')).toBe(kubelet);
});

test('doctor passes the node, and the hub publishes that', async () => {
  const shown = await eventually(() => succeed('doctor'));
  expect(shown).toMatch(/^ok +kubelet +it goes through the hub/m);
  expect(shown).toMatch(/^ok +reboot /m);
  expect(shown).toMatch(/^WARN +eviction +default\/batch, default\/till would be evicted about 5m50s into/m);
  const { metadata } = await eventually(
    async () => {
      const node = await rig.cluster.admin.get(`/api/v1/nodes/${rig.nodeName}`);
      expect(node.status.conditions).toContainEqual(expect.objectContaining({ type: 'Autonomy', status: 'False' }));
      return node.metadata.annotations['outpost/verdict']?.includes('"ready"') === true && node;
    },
    { timeout: 150_000 },
  );
  const { version, credentials } = await hubStatus();
  const report = JSON.parse(metadata.annotations['outpost/verdict']);
  expect(report).toMatchObject({ version, disk: 'ok' });
  expect(report.certificateExpires).toBe(credentials.expires?.replace('.000', ''));
});

test("doctor finds an image that is not on the node, and a change to kubelet's unit that the drop-in hides", async () => {
  const pod = await rig.cluster.admin.create(rig.pod({ name: 'new' }, { container: { image: 'absent.invalid/new' } }));
  const unit = await rig.read(kubeadmDropIn);
  await rig.write(kubeadmDropIn, unit.replace('$KUBELET_EXTRA_ARGS', '$& -v=1'));
  await eventually(async () => {
    const { code, stdout } = await outpost('doctor');
    expect(stdout).toMatch(/^FAIL +reboot +default\/new would not start: the image absent.invalid\/new is not on/m);
    expect(stdout).toMatch(/^WARN +kubelet +the command in kubelet.service has changed/m);
    expect(code).toBe(1);
  });
  await rig.write(kubeadmDropIn, unit);
  await rig.cluster.admin.delete(pod);
});

test('an upgrade checks the settings first, and goes back to the release before it if the hub does not start', async () => {
  const upgrade = laterRelease('8.0.0');
  const retagging = await upgrade('install', '--dry-run', '--config=/run/retag.yaml');
  expect(retagging.stdout).toContain('would restart these containers:\n  default/till (main)\n');
  const [settings, hub, { version }] = [await rig.read(settingsFile), await pidOf('outpost'), await hubStatus()];
  await rig.write(settingsFile, `${settings}enabled-resource-filters: [nonsense]\n`);
  expect(await upgrade('install')).toMatchObject({ code: 2, stdout: '' });
  expect(await pidOf('outpost')).toBe(hub);

  await rig.write(settingsFile, settings);
  const keyless = await upgrade('install', '--cache-key-file=/run/absent');
  expect(keyless.stderr).toMatch(/cannot save its cache: .*\/run\/absent.* Rolled back/);
  await eventually(hubStatus);

  // kubelet has that port.
  await rig.write(settingsFile, `${settings}serve-port: 10248\n`);
  const failed = await upgrade('install');
  expect(failed).toMatchObject({ code: 1, stderr: expect.stringContaining('exited as it started. Rolled back.') });
  expect(failed.stdout).toContain('10248');
  expect(await eventually(hubStatus)).toMatchObject({ version });
  expect(await rig.read(settingsFile)).toBe(settings);
  expect(await rig.read(`${settingsFile}.rejected`)).toContain('10248');
  await rig.run(['rm', `${settingsFile}.rejected`]);
});

test('an upgrade works offline, keeps the cache, the CA and kubelet running, and an uninstall there is refused', async () => {
  const [ca, kubelet] = [await rig.read(`${rootDir}/pki/ca.crt`), await pidOf('kubelet')];
  await rig.cutLink();
  await eventually(async () => !(await hubStatus()).link.online);
  // kubelet's ConfigMaps are cached in protobuf, and this field is known only in JSON.
  const rule = '{name: late, resource: configmaps, agents: [kubelet], patch: [{op: add, path: /later, value: 1}]}';
  await rig.write(settingsFile, `${await rig.read(settingsFile)}filter-rules: [${rule}]\n`, '600');
  const [upgraded, refused] = [await laterRelease('9.0.0')('install'), await outpost('uninstall', '--restart-pods')];
  expect(upgraded).toMatchObject({ code: 0, stderr: '', stdout: expect.stringContaining('late waits for the link') });
  expect(refused).toMatchObject({
    code: 1,
    stdout: '',
    stderr: expect.stringContaining('cannot reach the API server'),
  });

  expect(await rig.sh('ls /opt/outpost')).toMatch(/^9\.0\.0-\w+\ncurrent\n$/);
  expect(await hubStatus()).toMatchObject({ version: '9.0.0' });
  expect(await rig.read(`${rootDir}/pki/ca.crt`)).toBe(ca);
  expect(await pidOf('kubelet')).toBe(kubelet);
  const pods = `http://127.0.0.1:10261/api/v1/pods?fieldSelector=spec.nodeName=${rig.nodeName}`;
  const asKubelet = ['-A', 'kubelet', '-H', 'Accept: application/vnd.kubernetes.protobuf'];
  expect(await rig.run(['curl', '-sf', ...asKubelet, pods])).toContain('till');
  await rig.restoreLink();
});

test('with the hub up and kubelet stopped, the node turns NotReady on time', async () => {
  const lease = `/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/${rig.nodeName}`;
  await eventually(async () => (await hubStatus()).traffic.leaseRenewals > 0 && (await rig.nodeReadiness()) === 'True');
  await systemctl('stop', 'kubelet.service');
  const stoppedAt = Date.now();
  await eventually(async () => (await rig.nodeReadiness()) === 'Unknown');

  // The controller counts from the last renewal, so nobody renewed for kubelet and nothing held the verdict back.
  expect(Date.parse((await rig.cluster.admin.get(lease)).spec.renewTime)).toBeLessThan(stoppedAt);
  expect((await hubStatus()).link.online).toBe(true);
  await systemctl('restart', 'kubelet.service');
  await eventually(async () => (await rig.nodeReadiness()) === 'True');
});

test("uninstall refuses while a container or a CNI file names the hub, and then restores the node and Calico's flag", async () => {
  const cniFile = '/etc/cni/net.d/plugin.d/kubeconfig';
  await rig.write(cniFile, 'server: https://[169.254.2.1]:10268\n');
  const [calicoFile, calicoConfig] = ['/etc/cni/net.d/10-calico.conflist', filledIn(cniTemplate())];
  await rig.write(calicoFile, adaptCniConfig(calicoConfig, 'https://169.254.2.1:10268')!);
  const refused = await outpost('uninstall');
  expect(refused).toMatchObject({
    code: 1,
    stdout: expect.stringContaining(`  default/till (main, web)\n  ${calicoFile}\n  ${cniFile}\n`),
  });
  expect(await kubeletIsBehindHub()).toBe(true);

  const half = await outpost('uninstall', '--restart-pods');
  expect(half).toMatchObject({ code: 1, stdout: expect.stringContaining(`without it:\n  ${cniFile}\n`) });
  expect(JSON.parse(await rig.read(calicoFile))).toEqual(JSON.parse(calicoConfig));
  await rig.run(['rm', calicoFile]);
  expect(await hostOf(till)).toBe(publicName);
  expect(await pidOf('outpost')).not.toBe('0');

  await succeed('uninstall', '--force');
  expect(await rig.run(['ls', `${rootDir}/cache`])).toBe('theirs\n');
  const { metadata, status } = await rig.cluster.admin.get(`/api/v1/nodes/${rig.nodeName}`);
  expect(metadata.annotations).not.toHaveProperty(['outpost/verdict']);
  expect(status.conditions.map(({ type }: any) => type)).not.toContain('Autonomy');
  await rig.run(['rm', settingsFile]);
  await expectNodeAsItWas();
  expect(await succeed('uninstall')).toContain('not installed');
});
