import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { loadAll } from 'js-yaml';
import { binary } from '../binaries.ts';
import { run } from '../daemon.ts';
import { tempDir } from '../scratch.ts';
import type { Rig } from './rig.ts';

/**
 * Has kubeadm write kube-proxy's ConfigMap, account and RBAC, and runs its DaemonSet's pod on the node. `config` holds
 * fields of the KubeProxyConfiguration, and `moreEnv` variables for its container. Returns the pod, and does not wait for it.
 */
export async function deployKubeProxy(rig: Rig, config: object = {}, moreEnv: object[] = []) {
  const objects = await kubeadmManifests(rig, config);
  const daemonSet = objects.find(({ kind }) => kind === 'DaemonSet');
  for (const object of objects) if (object !== daemonSet) await rig.cluster.admin.create(object);

  const { containers, volumes, ...spec } = daemonSet.spec.template.spec;
  const { command, env, securityContext } = containers[0];
  const pod = rig.pod(
    { namespace: 'kube-system', name: 'kube-proxy' },
    { ...spec, container: { env: [...env, ...moreEnv], securityContext } },
  );
  const [container] = pod.spec.containers;
  container.command = ['kube-proxy', ...command.slice(1)];
  // Debian's iptables is a link that leads through /etc/alternatives.
  pod.spec.volumes.push(named(volumes), { name: 'alternatives', hostPath: { path: '/etc/alternatives' } });
  container.volumeMounts.push(named(containers[0].volumeMounts), {
    name: 'alternatives',
    mountPath: '/etc/alternatives',
  });
  return rig.cluster.admin.create(pod);
}

/** Runs the pod that `deployKubeProxy` returned on another node too. */
export function copyKubeProxy({ apiVersion, kind, metadata, spec }: any, { cluster, nodeName }: Rig) {
  return cluster.admin.create({
    apiVersion,
    kind,
    metadata: { namespace: metadata.namespace, name: `${metadata.name}-${nodeName}` },
    spec: { ...spec, nodeName },
  });
}

const named = (list: any[]) => list.find(({ name }) => name === 'kube-proxy');

async function kubeadmManifests({ cluster, cloud }: Rig, config: object) {
  const kubeadm = await binary('kubeadm');
  const apiVersion = 'kubeadm.k8s.io/v1beta4';
  const documents = [
    {
      apiVersion,
      kind: 'InitConfiguration',
      localAPIEndpoint: { advertiseAddress: cloud.address, bindPort: cluster.ports[0] },
    },
    {
      apiVersion,
      kind: 'ClusterConfiguration',
      kubernetesVersion: (await run([kubeadm, 'version', '-o', 'short'])).trim(),
      networking: { podSubnet: '10.244.0.0/16' },
    },
    {
      apiVersion: 'kubeproxy.config.k8s.io/v1alpha1',
      kind: 'KubeProxyConfiguration',
      // Otherwise it would change settings of the whole kernel.
      conntrack: { maxPerCore: 0, tcpEstablishedTimeout: '0s', tcpCloseWaitTimeout: '0s' },
      oomScoreAdj: 0,
      ...config,
    },
  ];
  const file = join(tempDir('kubeadm'), 'config.yaml');
  writeFileSync(file, documents.map((document) => JSON.stringify(document)).join('\n---\n'));
  const phase = ['init', 'phase', 'addon', 'kube-proxy', '--print-manifest'];
  const flags = [
    `--config=${file}`,
    `--kubeconfig=${cluster.kubeconfig(undefined, `https://127.0.0.1:${cluster.ports[0]}`)}`,
  ];
  return (loadAll(await run([...cloud.enter, kubeadm, ...phase, ...flags])) as any[]).filter(Boolean);
}
