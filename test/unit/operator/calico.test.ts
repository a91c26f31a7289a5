import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { type CalicoSights, calicoObstacles } from '../../../src/doctor/calico.ts';
import { Changes } from '../../../src/install/changes.ts';
import { adviseOnCalico, restoreCniConfigs } from '../../../src/install/cni.ts';
import { adaptCniConfig } from '../../../src/kube/calico.ts';
import { cniTemplate, filledIn } from '../../support/calico/node.ts';
import { tempDir } from '../../support/index.ts';

const hubUrl = 'https://169.254.2.1:10268';
const original = filledIn(cniTemplate());
const adapted = filledIn(adaptCniConfig(cniTemplate(), hubUrl)!);
const hostLocal = filledIn(cniTemplate({ ipam: { type: 'host-local' } }));

function nodeWith(config: string) {
  const [dir, printed] = [tempDir(), [] as string[]];
  const file = join(dir, '10-calico.conflist');
  writeFileSync(file, config);
  const options = { dryRun: false, timeout: 0, signal: new AbortController().signal, clock: SYSTEM_CLOCK };
  return { dir, file, printed, changes: new Changes({ ...options, print: (line) => printed.push(line) }) };
}

test.each([
  ['with host-local', hostLocal],
  ['with etcd', cniTemplate({ datastore_type: 'etcdv3' })],
  ['that has been adapted', adapted],
  ['of another plugin', '{"plugins":[null,{"type":"flannel"}]}'],
  ['that is no JSON', '{"type":"calico"'],
])('a CNI configuration %s is left alone', (_, config) => {
  expect(adaptCniConfig(config, hubUrl)).toBeUndefined();
});

test("taking the hub's flag out gives back the configuration as it was, with its own server and features", async () => {
  const own = { kubernetes: { k8s_api_root: 'https://10.96.0.1:443' }, feature_control: { floating_ips: true } };
  for (const template of [cniTemplate(), cniTemplate(own)]) {
    const { dir, file, changes } = nodeWith(filledIn(adaptCniConfig(template, hubUrl)!));
    await restoreCniConfigs(changes, dir);
    expect(JSON.parse(readFileSync(file, 'utf8'))).toEqual(JSON.parse(filledIn(template)));
  }
});

test.each([
  ['the setting', 'none', hostLocal, [expect.stringContaining('--network-plugin=calico')]],
  ["a restart of Calico's pod", 'calico', original, [expect.stringContaining("delete this node's calico-node")]],
  ['nothing once that is done', 'calico', adapted, []],
  ['nothing for another plugin', 'none', '{"type":"flannel"}', []],
])('install suggests %s', (_, setting, config, expected) => {
  const { dir, changes, printed } = nodeWith(config);
  adviseOnCalico(setting, changes, dir);
  expect(printed).toEqual(expected);
});

const typha = { FELIX_TYPHAK8SSERVICENAME: 'calico-typha' };

function obstacles(sights: Partial<CalicoSights>, podIPs = '10.244.0.7/32') {
  const node = { metadata: { annotations: { 'projectcalico.org/IPv4Address': '192.0.2.5/24' } } };
  const all = { cniConfig: adapted, variables: {}, cidrs: ['192.0.2.5/24'], typhas: [], ...sights };
  const pod = { metadata: { annotations: { 'cni.projectcalico.org/podIPs': podIPs } } };
  return calicoObstacles('calico', { node, pods: [] }, all)(pod).map(({ why }) => why);
}

test.each<[string, Partial<CalicoSights>]>([
  ['does not take addresses from the hub', { cniConfig: original }],
  ['its datastore is not Kubernetes', { cniConfig: cniTemplate({ datastore_type: 'etcdv3' }) }],
  ['192.0.2.5/24, which is no longer its address', { cidrs: ['192.0.2.6/24'] }],
  ['CALICO_K8S_NODE_REF', { variables: { CALICO_K8S_NODE_REF: 'edge-1' } }],
  ['198.51.100.1 is on another site', { variables: typha, typhas: ['198.51.100.1'] }],
  ['connected to none on this site', { variables: typha }],
])('doctor names the obstacle "%s"', (expected, sights) => {
  expect(obstacles(sights)).toEqual([expect.stringContaining(expected)]);
});

test('doctor passes a Typha on the LAN, and a pod with no address only where host-local can give it one', () => {
  expect(obstacles({ variables: typha, typhas: ['192.0.2.9'] })).toEqual([]);
  expect(obstacles({ cniConfig: hostLocal }, '')).toEqual([]);
  expect(obstacles({}, '')).toEqual([expect.stringContaining('no address')]);
});
