import { chmodSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { uptime } from 'node:os';
import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import { judgeClients } from '../../../src/doctor/clients.ts';
import { checkEviction } from '../../../src/doctor/eviction.ts';
import { checkDisk, checkKey, checkKubelet } from '../../../src/doctor/host.ts';
import { programsOf } from '../../../src/doctor/programs.ts';
import { describeVerdict, judgeReboot } from '../../../src/doctor/reboot.ts';
import { tempDir } from '../../support/index.ts';

function pod(name: string, spec: object = {}, metadata: object = {}, phase = 'Running'): any {
  const defaults = { containers: [{ name: 'app' }], dnsPolicy: 'Default', restartPolicy: 'Always' };
  return { metadata: { namespace: 'shop', name, ...metadata }, spec: { ...defaults, ...spec }, status: { phase } };
}

const lines = (findings: { level: string; message: string }[]) => findings.map((it) => `${it.level} ${it.message}`);

const surroundings = { hub: { host: '169.254.2.1', port: 10268 }, servers: [], proxyFor: () => undefined };

async function reboot(...pods: object[]) {
  const readiness = { node: {}, hasServices: true, pods: pods.map((it) => ({ pod: it, uncached: [] })) };
  return lines(describeVerdict(await judgeReboot({ readiness }, undefined, surroundings)));
}

test('a network plugin that must write stops every pod that needs its network', async () => {
  const agent = pod('calico', { hostNetwork: true, containers: [{ name: 'calico-node' }] });
  expect(await reboot(agent, pod('a'), pod('b'), pod('host', { hostNetwork: true }))).toEqual([
    'fail shop/a, shop/b would not start: Calico must write to the API server before it gives a pod a network',
  ]);
});

test('an init container that always pulls stops its pod, unless no reboot would start that pod again', async () => {
  const spec = { initContainers: [{ name: 'init', imagePullPolicy: 'Always' }] };
  const over = [pod('once', { ...spec, restartPolicy: 'Never' }), pod('done', spec, {}, 'Succeeded')];
  expect(await reboot(pod('a', spec), ...over)).toEqual(['fail shop/a would not start: imagePullPolicy is Always']);
});

test("pods that use the cluster's DNS need a server of it on the node", async () => {
  const users = [
    pod('a', { dnsPolicy: 'ClusterFirst' }),
    pod('host', { dnsPolicy: 'ClusterFirst', hostNetwork: true }),
  ];
  expect(await reboot(...users)).toEqual([
    'ok every pod (2) would start with no uplink',
    'warn no DNS server runs on this node, so shop/a could not look up a Service',
  ]);
  expect(await reboot(...users, pod('dns', {}, { labels: { 'k8s-app': 'kube-dns' } }))).toHaveLength(1);
});

const tolerating = (name: string, tolerationSeconds?: number) =>
  pod(name, { tolerations: [{ key: 'node.kubernetes.io/unreachable', operator: 'Exists', tolerationSeconds }] });
const autonomous = (duration: string) => ({
  metadata: {
    labels: { 'openyurt.io/is-edge-worker': 'true' },
    annotations: { 'node.openyurt.io/autonomy-duration': duration },
  },
});

test('eviction is told by pod and time, and blames the controller where the Node asks for longer', () => {
  const daemon = pod('daemon', {}, { ownerReferences: [{ kind: 'DaemonSet' }] });
  expect(lines(checkEviction({}, [daemon, tolerating('stays'), pod('done', {}, {}, 'Succeeded')]))).toEqual([
    'ok no pod would be evicted, however long the outage',
  ]);
  const findings = checkEviction(autonomous('2h'), [tolerating('b', 7200), tolerating('a', 300)]);
  expect(lines(findings)).toEqual([
    'warn shop/a would be evicted about 5m50s into an outage',
    'warn shop/b would be evicted about 2h50s into an outage, as the Node asks',
  ]);
  expect(findings[0]).toMatchObject({
    fix: expect.stringMatching(/^the Node asks for longer: deploy the controller/),
  });
  expect(checkEviction(autonomous('3 days'), [])).toMatchObject([{ message: expect.stringContaining('"3 days"') }]);
});

test('a root directory that is in memory, or open to others, is found', () => {
  const dir = mkdtempSync('/dev/shm/outpost-');
  chmodSync(dir, 0o755);
  const found = lines(checkDisk(dir));
  rmSync(dir, { recursive: true });
  expect(found).toEqual(
    expect.arrayContaining([`fail ${dir} is in memory, so a reboot empties it`, `warn other users can enter ${dir}`]),
  );
});

test('a plain key is a warning only where a TPM could seal it', () => {
  expect(lines([checkKey('tpm', true), checkKey('plain', true), checkKey('plain', false)])).toEqual([
    "ok the TPM seals the cache's key",
    expect.stringMatching(/^warn the cache's key lies beside it/),
    expect.stringMatching(/^ok there is no TPM: the cache's key lies beside it/),
  ]);
});

test('kubelet must name the hub, without a bootstrap kubeconfig', async () => {
  const kubeconfig = join(tempDir(), 'kubelet.conf');
  writeFileSync(kubeconfig, 'server: http://127.0.0.1:10261\n');
  const check = (port: number, bootstraps: boolean) =>
    checkKubelet({ kubeconfig, bootstraps, unit: 'absent.service' } as any, { host: '127.0.0.1', port });
  expect(await check(10261, false)).toMatchObject([{ level: 'ok' }]);
  expect(await check(1026, false)).toMatchObject([
    { level: 'fail', message: expect.stringContaining('not name the hub') },
  ]);
  expect(await check(10261, true)).toMatchObject([{ level: 'fail', message: expect.stringContaining('overwrite') }]);
});

describe('a client that the hub could not serve', () => {
  const nothing = { processes: [], detours: [], flows: [], pluginFiles: [] };
  const judge = (client: object, clients: any[] = []) => {
    const unserved = [{ address: '10.77.0.2', why: 'no CA', open: 0, at: uptime(), ...client }];
    const problems = judgeClients(programsOf([], clients, [], undefined), nothing, { ...surroundings, unserved });
    return problems.map(({ client, role }) => `${client}: ${role ?? 'application'}`);
  };

  test('is named by its address for a while, and not once its pod has gone', () => {
    expect(judge({})).toEqual(['a client at 10.77.0.2: application']);
    expect(judge({ at: uptime() - 3600 })).toEqual([]);
    expect(judge({ podUid: 'gone' })).toEqual([]);
  });

  test("fails the reboot if it is the network plugin's program, however long ago, until the hub has answered that", () => {
    const plugin = { executable: '/opt/cni/bin/calico', at: uptime() - 3600 };
    expect(judge(plugin)).toEqual(['the program /opt/cni/bin/calico: the network plugin']);
    const outcomes = [{ agent: 'calico', kind: 'get pods', at: uptime(), write: false, refused: false }];
    expect(judge(plugin, [{ holder: { user: 'calico-cni-plugin' }, outcomes }])).toEqual([]);
  });
});

test("an owner's name that is shell code stays out of the fix", () => {
  const fixWith = (name: string) => {
    const owned = pod('a', {}, { uid: 'a', ownerReferences: [{ kind: 'DaemonSet', name, controller: true }] });
    const outcomes = [{ agent: 'till', kind: 'get pods', at: 1, write: false, refused: true }];
    const programs = programsOf([owned], [{ holder: { pod: { uid: 'a' } }, outcomes } as any], [], undefined);
    return judgeClients(programs, { processes: [], detours: [], flows: [], pluginFiles: [] }, surroundings)[0].fix;
  };
  expect(fixWith('till')).toContain('kubectl -n shop patch daemonset/till -p');
  expect(fixWith('till; reboot')).not.toContain('reboot');
});
