import { join, resolve } from 'node:path';
import { afterAll, expect, test } from '@jest/globals';
import { calico, calicoDir, rebootOffline, untilAnnotationsAgree } from './calico-site.ts';
import { PluginSite } from './site.ts';

let site: PluginSite;

afterAll(() => site?.stop());

test('with Canal, whose IPAM is host-local, policy follows the new addresses through offline reboots', async () => {
  site = await PluginSite.open({
    ...calico,
    manifest: join(calicoDir, 'canal.yaml'),
    programs: { ...calico.programs, flannel: resolve(process.env.FLANNEL!) },
    scripts: { ...calico.scripts, 'kube-flannel': 'exec /flannel/flanneld --ip-masq --kube-subnet-mgr' },
  });
  const before = await site.addresses();
  await rebootOffline(site);
  for (const [name, address] of Object.entries(await site.addresses())) expect(address).not.toBe(before[name]);

  await site.rigs[0].restoreLink();
  await site.untilPodsAgree();
  await untilAnnotationsAgree(site);
  await site.untilAdmitted(['friend']);
}, 1_200_000);
