import { readFileSync } from 'node:fs';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import {
  binary,
  type Daemon,
  endpoint,
  endpointSlice,
  eventually,
  type Rig,
  service,
  startRig,
  toArguments,
  writeKubeconfig,
} from '../support/node/index.ts';

const web = service({ namespace: 'default', name: 'web' });
const [near, far] = ['10.244.0.10', '10.244.9.10'];
const user = 'system:serviceaccount:kube-system:kube-proxy';
let rig: Rig;
let hub: Daemon;

const setTopology = (value: string | null) =>
  rig.cluster.admin.patch(web, { metadata: { annotations: { 'openyurt.io/topologyKeys': value } } });

/** Where kube-proxy's rules send the Service's traffic. */
const expectBackends = (addresses: string[]) =>
  eventually(async () => {
    const rules = await rig.sh('iptables-save -t nat');
    const backends = [...rules.matchAll(/default\/web:http.*--to-destination ([\d.]+):8080/g)].map(([, ip]) => ip);
    expect(backends.sort()).toEqual(addresses);
  });

beforeAll(async () => {
  rig = await startRig();
  const { admin } = rig.cluster;
  await rig.cluster.grant(user, [
    { resources: ['services', 'nodes'] },
    { apiGroups: ['discovery.k8s.io', 'networking.k8s.io'], resources: ['endpointslices', 'servicecidrs'] },
  ]);
  const endpoints = [endpoint(near, rig.nodeName), endpoint(far, 'edge-2')];
  await admin.createAll([web, endpointSlice(web.metadata, endpoints)]);
  hub = await rig.startHub();
  await rig.startKubelet();
  await eventually(async () => expect(await rig.nodeReadiness()).toBe('True'));

  const token = await rig.cluster.token('kube-system', 'kube-proxy');
  const ca = await rig.read('/var/lib/outpost/pki/ca.crt');
  await rig.write(
    '/etc/kube-proxy.conf',
    readFileSync(writeKubeconfig({ url: 'https://169.254.2.1:10268', ca, token }), 'utf8'),
  );
  const flags = {
    kubeconfig: '/etc/kube-proxy.conf',
    'hostname-override': rig.nodeName,
    // Otherwise it would change settings of the whole kernel.
    'conntrack-max-per-core': 0,
    'conntrack-tcp-timeout-established': 0,
    'conntrack-tcp-timeout-close-wait': 0,
    'oom-score-adj': 0,
    // No resync may come to the help of a correction.
    'config-sync-period': '1000h',
  };
  rig.spawn([await binary('kube-proxy'), ...toArguments(flags)]);
  await expectBackends([near, far]);
}, 300_000);

afterAll(() => rig?.stop());

test("kube-proxy's rules follow a topology annotation as it is added and removed", async () => {
  await setTopology('kubernetes.io/hostname');
  await expectBackends([near]);
  await setTopology(null);
  await expectBackends([near, far]);
  await setTopology('kubernetes.io/hostname');
  await expectBackends([near]);
});

test('they follow it for the slice that has changed last, whose version is that of the watch', async () => {
  const moved = [endpoint('10.244.0.11', rig.nodeName), endpoint(far, 'edge-2')];
  await rig.cluster.admin.patch(endpointSlice(web.metadata), { endpoints: moved });
  await expectBackends(['10.244.0.11']);
  await setTopology(null);
  await expectBackends(['10.244.0.11', far]);
  await setTopology('kubernetes.io/hostname');
  await rig.cluster.admin.patch(endpointSlice(web.metadata), { endpoints: [endpoint(near, rig.nodeName), moved[1]] });
  await expectBackends([near]);
});

test('they follow a restart of the hub with other settings', async () => {
  await hub.stop('SIGTERM');
  hub = await rig.startHub({ 'disabled-resource-filters': 'servicetopology' });
  await expectBackends([near, far]);
  await hub.stop('SIGTERM');
  hub = await rig.startHub();
  await expectBackends([near]);
});
