import { deepEqual } from 'node:assert';
import { resolve } from 'node:path';
import { eventually } from '../support/index.ts';
import { type Plugin, type PluginSite, patiently, podRange } from './site.ts';

export const calicoDir = resolve(process.env.CALICO!);

/** What Calico's images do, with the programs built by hand. */
export const calico: Omit<Plugin, 'manifest'> = {
  programs: { calico: calicoDir },
  scripts: {
    'install-cni': 'mkdir -p /opt/cni/bin; cp /calico/calico /calico/calico-ipam /opt/cni/bin; exec /calico/install',
    'calico-node': `ln -s /calico/calico-node /bin/
      calico-node -startup
      calico-node -allocate-tunnel-addrs -allocate-tunnel-addrs-run-once
      export FELIX_FELIXHOSTNAME=$NODENAME FELIX_DATASTORETYPE=$DATASTORE_TYPE
      for part in node-services felix; do while sleep 1; do calico-node -$part || true; done & done
      wait`,
  },
  env: {
    IP_AUTODETECTION_METHOD: 'interface=eth0',
    CALICO_IPV4POOL_CIDR: podRange,
    FELIX_USAGEREPORTINGENABLED: 'false',
    FELIX_XDPENABLED: 'false',
    FELIX_IPTABLESBACKEND: 'NFT',
    FELIX_NFTABLESMODE: 'Disabled',
  },
  hubFlags: { 'network-plugin': 'calico' },
};

export function admitOnlyFriends({ admin }: PluginSite) {
  const role = (role: string) => ({ podSelector: { matchLabels: { role } } });
  return admin.create({
    apiVersion: 'networking.k8s.io/v1',
    kind: 'NetworkPolicy',
    metadata: { namespace: 'default', name: 'only-friends' },
    spec: { ...role('web'), ingress: [{ from: [role('friend')] }] },
  });
}

/** By the pod's name: its true address, and the ID of its running sandbox. */
export async function sandboxes(site: PluginSite) {
  const addresses = await site.addresses();
  const found: Record<string, { address: string; sandbox: string }> = {};
  for (const rig of site.rigs) {
    const containers = JSON.parse(
      await rig.run(['runc', '--root=/run/containerd/runc/k8s.io', 'list', '--format=json']),
    );
    for (const { id, status, annotations } of containers) {
      const name = annotations['io.kubernetes.cri.sandbox-name'];
      const isSandbox = status === 'running' && annotations['io.kubernetes.cri.container-type'] === 'sandbox';
      if (isSandbox && name in addresses) found[name] = { address: addresses[name], sandbox: id };
    }
  }
  return found;
}

/** Waits until each pod's annotations name its true address and sandbox. */
export async function untilAnnotationsAgree(site: PluginSite) {
  await eventually(async () => {
    const recorded = (await site.admin.list('/api/v1/namespaces/default/pods')).map(({ metadata }) => {
      const { 'cni.projectcalico.org/podIPs': ips, 'cni.projectcalico.org/containerID': sandbox } =
        metadata.annotations;
      return [metadata.name, { address: ips.replace('/32', ''), sandbox }];
    });
    deepEqual(Object.fromEntries(recorded), await sandboxes(site));
  }, patiently);
}

/** Policy must hold on each node and between them, after one node's offline reboot and after both nodes'. */
export async function rebootOffline(site: PluginSite) {
  await site.untilAdmitted(['friend', 'stranger']);
  await admitOnlyFriends(site);
  await site.untilAdmitted(['friend']);
  await site.untilStored();
  await site.untilDoctorPasses();

  await site.rigs[0].cutLink();
  await site.reboot([site.rigs[0]]);
  await site.untilAdmitted(['friend']);
  await site.reboot(site.rigs);
  await site.untilAdmitted(['friend']);
}
