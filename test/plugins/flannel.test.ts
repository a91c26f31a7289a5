import { join, resolve } from 'node:path';
import { afterAll, expect, test } from '@jest/globals';
import { PluginSite } from './site.ts';

const dir = resolve(process.env.FLANNEL!);
const everybody = ['friend', 'stranger'];
let site: PluginSite;

afterAll(() => site?.stop());

test("with Flannel, pods reach each other after one node's offline reboot, both nodes', and the return", async () => {
  site = await PluginSite.open({
    manifest: join(dir, 'kube-flannel.yml'),
    programs: { flannel: dir },
    scripts: {
      'install-cni-plugin': 'cp -f /flannel/flannel /opt/cni/bin/',
      'install-cni': 'cp -f /etc/kube-flannel/cni-conf.json /etc/cni/net.d/10-flannel.conflist',
      'kube-flannel': 'exec /flannel/flanneld --ip-masq --kube-subnet-mgr --healthz-port=8081',
    },
  });
  await site.untilAdmitted(everybody);
  const before = await site.addresses();
  await site.untilStored();
  await site.untilDoctorPasses();

  await site.rigs[0].cutLink();
  await site.reboot([site.rigs[0]]);
  await site.untilAdmitted(everybody);
  await site.reboot(site.rigs);
  await site.untilAdmitted(everybody);
  expect(await site.addresses()).not.toEqual(before);

  await site.rigs[0].restoreLink();
  await site.untilPodsAgree();
  await site.untilAdmitted(everybody);
}, 1_200_000);
