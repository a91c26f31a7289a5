import { isDeepStrictEqual } from 'node:util';
import { defineFilter, unchanged } from '../src/filtering/api.ts';
import { keyOf, type Pod } from '../src/kube/objects.ts';
import { servesCalico } from './calicoconfig.ts';

/** Felix takes routes and policy from `status.podIPs`. With host-local, a reboot changes them unknown to the cluster. */
export const calicoAddresses = defineFilter({
  name: 'calicoaddresses',
  summary: 'Shows Felix the addresses that kubelet reports for the pods of this node and its peers, around an outage.',
  resources: ['pods'],
  agents: ['calico-node', 'calico-typha'],
  inputs: ['localPods', 'peerPods'],
  fields: { pods: ['metadata.uid', 'spec.nodeName', 'status.podIP', 'status.podIPs'] },
  enabledByDefault: servesCalico,
  onlyIfContains: ({ hub, localPods, peerPods }) => [
    ...(localPods.size > 0 ? [hub.nodeName] : []),
    ...new Set([...peerPods.keys()].map((key) => key.slice(0, key.indexOf('/')))),
  ],
  rewrite(pod: Pod, { hub, localPods, peerPods }, glimpse) {
    const [node, key] = [pod.spec?.nodeName, keyOf(glimpse.meta)];
    // A node is believed only about the pods that the cluster has on that node.
    const { uid, ips = [] } = (node === hub.nodeName ? localPods.get(key) : peerPods.get(`${node}/${key}`)) ?? {};
    const podIPs = ips.map((ip) => ({ ip }));
    if (uid !== pod.metadata?.uid || ips.length === 0 || isDeepStrictEqual(podIPs, pod.status?.podIPs))
      return unchanged;
    return { ...pod, status: { ...pod.status, podIP: ips[0], podIPs } };
  },
});
