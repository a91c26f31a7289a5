import { type Address, defineFilter, isNamed, podsMustTrustHub, unchanged } from '../src/filtering/api.ts';
import { containerPaths, type Pod, type Service, withEnv } from '../src/kube/objects.ts';
import { HOST, KEEP, PORT } from './serviceenv.ts';

/** kubelet derives every pod's KUBERNETES_SERVICE_* variables from this one Service. */
export const masterService = defineFilter<Service | Pod>({
  name: 'masterservice',
  summary: 'Points the default/kubernetes Service at the hub.',
  resources: ['services', 'pods'],
  agents: ['kubelet'],
  fields: {
    services: ['spec.clusterIP', 'spec.clusterIPs', 'spec.ports.name', 'spec.ports.port'],
    pods: ['metadata.annotations', ...containerPaths('env')],
  },
  onlyIfContains: ({ resource }) => (resource === 'pods' ? [KEEP] : undefined),
  onlyIf: (object, { resource }) => resource === 'pods' || isNamed(object, 'default', 'kubernetes'),
  refusal: podsMustTrustHub,
  rewrite(object, { resource, hub }) {
    if (resource === 'services') return pointAt(object as Service, hub);
    const optedOut = object.metadata?.annotations?.[KEEP] === 'true';
    return (optedOut && hub.apiServer && bypass(object as Pod, hub.apiServer)) || unchanged;
  },
});

function pointAt(service: Service, { host, port }: Address): Service {
  const ports = service.spec?.ports?.map((entry) => (entry.name === 'https' ? { ...entry, port } : entry));
  return { ...service, spec: { ...service.spec, clusterIP: host, clusterIPs: [host], ports } };
}

/** Only variables in its own spec keep a pod from getting those of the rewritten Service. */
function bypass(pod: Pod, { host, port }: Address): Pod | undefined {
  const real = [
    { name: HOST, value: host },
    { name: PORT, value: String(port) },
  ];
  return withEnv(pod, ({ env = [] }) => {
    const missing = real.filter(({ name }) => !env.some((entry) => entry.name === name));
    return missing.length > 0 ? [...missing, ...env] : undefined;
  });
}
