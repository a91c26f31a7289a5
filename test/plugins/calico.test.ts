import { join } from 'node:path';
import { afterAll, expect, test } from '@jest/globals';
import { readIpam } from '../support/calico/ipam.ts';
import { eventually } from '../support/index.ts';
import { calico, calicoDir, rebootOffline, sandboxes, untilAnnotationsAgree } from './calico-site.ts';
import { PluginSite, patiently } from './site.ts';

let site: PluginSite;

afterAll(() => site?.stop());

/** Waits until the blocks hold each pod's address under its sandbox's handle, and there is no other pod's handle. */
function untilIpamAgrees() {
  return eventually(async () => {
    const expected = Object.entries(await sandboxes(site)).map(([pod, { address, sandbox }]) => {
      return { pod, address, handle: `k8s-pod-network.${sandbox}` };
    });
    const { allocations, handles } = await readIpam(site.admin, 'k8s-pod-network');
    expect(new Set(allocations)).toEqual(new Set(expected));
    expect(handles.sort()).toEqual(expected.map(({ handle }) => handle).sort());
  }, patiently);
}

test('with calico-ipam, pods keep their addresses and policy through offline reboots, and IPAM agrees after', async () => {
  site = await PluginSite.open({
    ...calico,
    manifest: join(calicoDir, 'calico-vxlan.yaml'),
    env: { ...calico.env, CALICO_IPV4POOL_VXLAN: 'Always' },
  });
  const [first, second] = site.rigs;
  const before = await site.addresses();

  // The flag is on, and gives a pod's author nothing. On the first node the plugin does not run until the reboot.
  expect(await second.read('/etc/cni/net.d/10-calico.conflist')).toContain('"ip_addrs_no_ipam": true');
  const thief = site.pod(second, 'thief', { 'cni.projectcalico.org/ipAddrsNoIpam': `["${before['friend-edge-1']}"]` });
  await site.ready(second, await site.admin.create(thief));
  expect(Object.values(before)).not.toContain(await site.addressOf(second, 'thief'));
  await site.admin.delete(thief);
  await untilIpamAgrees();

  await rebootOffline(site);
  expect(await site.addresses()).toEqual(before);

  await first.restoreLink();
  await untilIpamAgrees();
  await untilAnnotationsAgree(site);
  await site.untilPodsAgree();
  await site.untilAdmitted(['friend']);

  // The plugin itself can free an allocation that the hub has renamed.
  const web = site.pod(first, 'web');
  await site.admin.delete(web);
  await eventually(async () => {
    const { allocations, handles } = await readIpam(site.admin, 'k8s-pod-network');
    expect(allocations.map(({ pod }) => pod)).not.toContain(web.metadata.name);
    expect([allocations.length, handles.length]).toEqual([5, 5]);
  }, patiently);
}, 1_200_000);
