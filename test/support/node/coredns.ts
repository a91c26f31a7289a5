import { realpathSync } from 'node:fs';
import { dirname } from 'node:path';
import { binary } from '../binaries.ts';
import { configMap } from '../fixtures.ts';
import type { Rig } from './rig.ts';

/** Fields of the KubeletConfiguration that send pods to this server. */
export const clusterDns = { clusterDNS: ['10.96.0.10'], clusterDomain: 'cluster.local' };

/** Runs CoreDNS on the node behind the Service kube-dns. Returns the pod, and does not wait for it. */
export async function deployCoreDns(rig: Rig) {
  const { cluster } = rig;
  const [namespace, name, labels] = ['kube-system', 'coredns', { 'k8s-app': 'kube-dns' }];
  await cluster.serviceAccount(namespace, name);
  await cluster.grant(`system:serviceaccount:${namespace}:${name}`, [
    { resources: ['services', 'endpoints', 'pods', 'namespaces'] },
    { apiGroups: ['discovery.k8s.io'], resources: ['endpointslices'] },
  ]);
  const volumes = {
    coredns: { hostPath: { path: dirname(realpathSync(await binary('coredns'))) } },
    config: { configMap: { name } },
  };
  const script = 'exec /coredns/coredns -conf /config/Corefile';
  const ports = [{ name: 'dns', port: 53, protocol: 'UDP' }];
  const [, , pod] = await cluster.admin.createAll([
    configMap({ namespace, name }, { Corefile: '.:53 {\n  errors\n  kubernetes cluster.local\n}\n' }),
    {
      apiVersion: 'v1',
      kind: 'Service',
      metadata: { namespace, name: 'kube-dns' },
      spec: { clusterIP: clusterDns.clusterDNS[0], selector: labels, ports },
    },
    rig.pod({ namespace, name, labels }, { script, volumes, serviceAccountName: name, dnsPolicy: 'Default' }),
  ]);
  return pod;
}
