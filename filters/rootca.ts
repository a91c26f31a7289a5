import { type Context, defineFilter, unchanged } from '../src/filtering/api.ts';
import type { ConfigMap, Pod } from '../src/kube/objects.ts';
import { KEEP } from './serviceenv.ts';

const NAME = 'kube-root-ca.crt';
const KEY = 'ca.crt';
/** The bundle for pods whose environment does not name the hub. */
const CLUSTER_FIRST = 'cluster-first.crt';

/**
 * kubelet mounts this ConfigMap's `ca.crt` beside every service account token. Some Java clients trust only the first
 * certificate in it, so that is the CA of whoever answers at the address in the pod's environment.
 */
export const rootCa = defineFilter<ConfigMap | Pod, 'clusterSigned' | 'forwarding'>({
  name: 'rootca',
  summary: "Adds the hub's own CAs to kube-root-ca.crt, so that pods trust the hub.",
  resources: ['configmaps', 'pods'],
  agents: ['kubelet'],
  inputs: ['clusterSigned', 'forwarding'],
  fields: {
    configmaps: ['data'],
    pods: ['metadata.annotations', 'spec.hostNetwork', 'spec.volumes.projected.sources.configMap'],
  },
  onlyIfContains({ resource, hub }) {
    if (resource !== 'pods') return undefined;
    if (!hub.localCa || !hub.redirectsPods) return [];
    return hub.hostNetworkService ? undefined : [KEEP];
  },
  onlyIf: (object, { resource }) => resource === 'pods' || object.meta.name === NAME,
  rewrite: (object, context) =>
    context.resource === 'pods' ? mountClusterFirst(object as Pod, context) : addCas(object as ConfigMap, context),
});

function addCas(
  configMap: ConfigMap,
  { hub, clusterSigned, forwarding }: Context<'clusterSigned' | 'forwarding'>,
): ConfigMap | typeof unchanged {
  const bundle = configMap.data?.[KEY];
  if (!hub.localCa || bundle === undefined || bundle.includes(hub.localCa)) return unchanged;
  const cluster = bundle === '' || bundle.endsWith('\n') ? bundle : `${bundle}\n`;
  // The first has signed the second, so it is enough for every route to the hub.
  const own = (forwarding?.ca ?? '') + hub.localCa;
  const data = {
    ...configMap.data,
    [KEY]: hub.redirectsPods && !clusterSigned ? own + cluster : cluster + own,
    ...(hub.redirectsPods && { [CLUSTER_FIRST]: cluster + hub.localCa }),
  };
  return { ...configMap, data };
}

function mountClusterFirst(pod: Pod, { hub }: Context): Pod | typeof unchanged {
  const goesElsewhere =
    pod.metadata?.annotations?.[KEEP] === 'true' || (pod.spec?.hostNetwork && hub.hostNetworkService);
  if (!goesElsewhere) return unchanged;
  const copy = structuredClone(pod);
  const items = (copy.spec?.volumes ?? [])
    .flatMap(({ projected }) => projected?.sources ?? [])
    .flatMap(({ configMap }) => (configMap?.name === NAME && configMap.items) || [])
    .filter(({ key }) => key === KEY);
  for (const item of items) item.key = CLUSTER_FIRST;
  return items.length > 0 ? copy : unchanged;
}
