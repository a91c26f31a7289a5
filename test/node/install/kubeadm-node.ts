import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { binary, paths, projectRoot, type Rig } from '../../support/node/index.ts';

export const kubeadmDropIn = '/etc/systemd/system/kubelet.service.d/10-kubeadm.conf';

/** Gives the node a stand-in for systemctl, and starts kubelet from a unit that is laid out as kubeadm's is. */
export async function startKubeletUnit(rig: Rig) {
  const kubelet = await binary('kubelet');
  const standIn = readFileSync(join(projectRoot, 'test/node/install/systemctl.sh'), 'utf8');
  await rig.write('/usr/local/bin/systemctl', standIn, '755');
  await rig.write('/usr/local/bin/journalctl', '#!/bin/sh\ntail -n 5 /var/log/outpost.log\n', '755');
  await rig.write('/etc/systemd/system/kubelet.service', `[Service]\nExecStart=${kubelet}\nRestart=always\n`);
  await rig.write(
    kubeadmDropIn,
    `[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=${paths.bootstrapKubeconfig} --kubeconfig=${paths.kubeconfig}"
Environment="KUBELET_CONFIG_ARGS=--config=${paths.kubeletConfig}"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=${kubelet} $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
`,
  );
  await rig.write('/var/lib/kubelet/kubeadm-flags.env', `KUBELET_KUBEADM_ARGS="--hostname-override=${rig.nodeName}"\n`);
  await rig.write('/etc/default/kubelet', `KUBELET_EXTRA_ARGS="--node-ip=${rig.address}"\nNO_PROXY=shop.invalid\n`);
  await rig.sh('mkdir -p /etc/systemd/system/multi-user.target.wants; systemctl daemon-reload');
  await rig.sh('systemctl restart kubelet.service');
}
