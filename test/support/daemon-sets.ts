import type { Cluster } from './cluster.ts';

export const strategyAnnotation = 'apps.openyurt.io/update-strategy';
export const maxUnavailableAnnotation = 'apps.openyurt.io/max-unavailable';

/** A DaemonSet that Kubernetes itself never updates. `spec` is its pods'. */
export function daemonSet(namespace: string, name: string, annotations: Record<string, string>, spec: object) {
  const labels = { app: name };
  return {
    apiVersion: 'apps/v1',
    kind: 'DaemonSet',
    metadata: { namespace, name, annotations },
    spec: {
      selector: { matchLabels: labels },
      updateStrategy: { type: 'OnDelete' },
      template: { metadata: { labels }, spec },
    },
  };
}

/** Stands in for the scheduler: binds each DaemonSet's new pod to the node that it was made for. */
export async function bindDaemonPods({ admin }: Cluster) {
  for (const { metadata, spec } of await admin.list('/api/v1/pods?fieldSelector=spec.nodeName%3D')) {
    const [term] = spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms;
    const binding = { metadata: { name: metadata.name }, target: { name: term.matchFields[0].values[0] } };
    await admin.create(binding, `/api/v1/namespaces/${metadata.namespace}/pods/${metadata.name}/binding`);
  }
}

/** A DaemonSet's pods, by their nodes. */
export async function daemonPods({ admin }: Cluster, { metadata }: any): Promise<Record<string, any>> {
  const pods = await admin.list(`/api/v1/namespaces/${metadata.namespace}/pods?labelSelector=app%3D${metadata.name}`);
  return Object.fromEntries(pods.map((pod) => [pod.spec.nodeName, { apiVersion: 'v1', kind: 'Pod', ...pod }]));
}

export const conditionOf = (pod: any, type: string) => pod.status.conditions?.find((it: any) => it.type === type);

export function setConditions({ admin }: Cluster, { metadata }: any, ...conditions: object[]) {
  const path = `/api/v1/namespaces/${metadata.namespace}/pods/${metadata.name}/status`;
  return admin.patch(path, { status: { conditions } }, 'strategic-merge-patch+json');
}
