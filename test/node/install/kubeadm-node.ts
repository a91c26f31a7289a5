import { readFileSync } from 'node:fs';
import { binary, type ControlPlane, paths, type Rig } from '../../support/node/index.ts';

export const kubeadmDropIn = '/etc/systemd/system/kubelet.service.d/10-kubeadm.conf';

/** Starts systemd, and under it kubelet from an enabled unit that is laid out as kubeadm's is. */
export async function startKubeletUnit(rig: Rig) {
  const kubelet = await binary('kubelet');
  await rig.startSystemd();
  await rig.write(
    '/etc/systemd/system/kubelet.service',
    `[Unit]
StartLimitIntervalSec=0
[Service]
ExecStart=${kubelet}
Restart=always
RestartSec=1
[Install]
WantedBy=multi-user.target
`,
  );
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
  await rig.sh('systemctl daemon-reload; systemctl enable --now kubelet.service');
}

/**
 * Gives a node under systemd a software TPM, whose memory is in /var/lib/NAME. The kernel here may have no driver for
 * one, so /dev/tpmrm0 is a terminal that leads to it. Like the real device, it does not belong to root.
 */
export async function startTpm(rig: Rig, name = 'tpm') {
  await rig.sh(`mkdir -p /var/lib/${name}; rm -f /dev/tpmrm0`);
  const swtpm = `swtpm chardev --tpm2 --fd 3 --tpmstate dir=/var/lib/${name} --flags not-need-init\\,startup-clear`;
  const device = 'PTY,link=/dev/tpmrm0,rawer,user=nobody,group=nogroup,mode=660';
  const tpm = rig.spawn(['socat', device, `EXEC:${swtpm},fdin=3,fdout=3`], name);
  await tpm.until(() => rig.run(['test', '-c', '/dev/tpmrm0']), 50);
  return tpm;
}

/** '0' while the service is not running. */
export async function mainPid(rig: Rig, service: string) {
  return (await rig.run(['systemctl', 'show', '--property=MainPID', '--value', service])).trim();
}

/** For `kubeadmJoin`: the controllers that approve and sign a new node's certificate. */
export const joinControllers = [
  'bootstrap-signer-controller',
  'certificatesigningrequest-approving-controller',
  'certificatesigningrequest-signing-controller',
  'root-ca-certificate-publisher-controller',
];

/** Has the real kubeadm prepare a cluster in the rig's cloud as `init` would, and join the node to it. */
export async function kubeadmJoin(rig: Rig, cluster: ControlPlane, kubeletConfig: object) {
  const kubeadm = await binary('kubeadm');
  const endpoint = `${rig.cloud.address}:${cluster.ports[0]}`;
  const token = 'abcdef.0123456789abcdef';
  const apiVersion = 'kubeadm.k8s.io/v1beta4';
  // Without a version, kubeadm would ask the internet for one.
  const kubernetesVersion = (await rig.run([kubeadm, 'version', '--output=short'])).trim().replace(/[-+].*/, '');
  const documents = [
    { apiVersion, kind: 'InitConfiguration', bootstrapTokens: [{ token }], nodeRegistration: { name: rig.nodeName } },
    { apiVersion, kind: 'ClusterConfiguration', kubernetesVersion, controlPlaneEndpoint: endpoint },
    kubeletConfig,
  ];
  await rig.write('/run/init.yaml', documents.map((document) => JSON.stringify(document)).join('\n---\n'));
  await rig.write('/run/admin.conf', readFileSync(cluster.kubeconfig(undefined, `https://${endpoint}`), 'utf8'));
  for (const phase of [['upload-config', 'all'], ['bootstrap-token']]) {
    await rig.run([kubeadm, 'init', 'phase', ...phase, '--config=/run/init.yaml', '--kubeconfig=/run/admin.conf']);
  }
  const discovery = [`--token=${token}`, '--discovery-token-unsafe-skip-ca-verification'];
  await rig.run([kubeadm, 'join', endpoint, ...discovery, `--node-name=${rig.nodeName}`, '--skip-phases=preflight']);
}
