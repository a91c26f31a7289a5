import { containersOf } from '../install/pods.ts';
import type { Pod } from '../kube/objects.ts';

/** The clients that all pods depend on. Any other is an application. */
export type Role = 'kubelet' | 'kube-proxy' | 'DNS' | 'the network plugin';

/** By the name of a container, a process or a User-Agent. Each of these keeps a watch open for as long as it works. */
const DAEMONS = new Map<string, Role>([
  ['kube-proxy', 'kube-proxy'],
  ...[
    'flanneld',
    'kube-flannel',
    'calico-node',
    'cilium-agent',
    'kube-router',
    'antrea-agent',
    'kindnetd',
    'aws-node',
  ].map((name) => [name, 'the network plugin'] as const),
]);
/** These run for a moment, whenever a pod starts. */
const PLUGIN_PROGRAMS = ['calico', 'calico-ipam', 'multus', 'whereabouts', 'istio-cni'];

/** The role of a client that must be seen to use the hub, since it cannot work without the API. */
export function daemonRole(pod: Pod | undefined, names: readonly string[]): Role | undefined {
  if (pod && isDnsServer(pod)) return 'DNS';
  return [...containersOf(pod).map(({ name }) => name), ...names].flatMap((name) => DAEMONS.get(name) ?? [])[0];
}

/** `names` are those of its processes or, where none is known, its User-Agents. */
export function roleOf(pod: Pod | undefined, names: readonly string[]): Role | undefined {
  const configuresCni = pod?.spec?.volumes?.some(({ hostPath }) => hostPath?.path.startsWith('/etc/cni'));
  const isPlugin = configuresCni || names.some((name) => PLUGIN_PROGRAMS.includes(name));
  return daemonRole(pod, names) ?? (isPlugin ? 'the network plugin' : undefined);
}

/** NodeLocal DNSCache does not count: it only forwards, and starts empty. */
export function isDnsServer({ metadata }: Pod): boolean {
  return ['kube-dns', 'coredns'].includes(metadata?.labels?.['k8s-app'] ?? '');
}
