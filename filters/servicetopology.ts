import { type Context, defineFilter, type Glimpse, unchanged } from '../src/filtering/api.ts';
import { ENDPOINT_SLICES, type EndpointSlice, type Endpoints, SERVICE_NAME_LABEL } from '../src/kube/objects.ts';

type Known = Context<'services' | 'pool' | 'poolNodes'>;

/** Edge sites often cannot reach each other, so a Service's endpoints elsewhere are dead ends. */
export const serviceTopology = defineFilter({
  name: 'servicetopology',
  summary: "Keeps an annotated Service's traffic on this node or in this node's pool.",
  resources: [ENDPOINT_SLICES, 'endpoints'],
  agents: ['kube-proxy', 'cilium-agent', 'coredns', 'nginx-ingress-controller'],
  inputs: ['services', 'pool', 'poolNodes'],
  fields: { [ENDPOINT_SLICES]: ['endpoints.nodeName'], endpoints: ['subsets'] },
  onlyIfContains: ({ services }) => ([...services.values()].some(({ topology }) => topology) ? undefined : []),
  onlyIf: (object, known) => nodesFor(object, known) !== undefined,
  rewrite(object: Partial<EndpointSlice> | Endpoints, known, glimpse) {
    const nodes = nodesFor(glimpse, known);
    const near = <T extends { nodeName?: string }>(all: T[]): T[] => all.filter((e) => nodes?.has(e.nodeName ?? ''));
    if ('endpoints' in object && object.endpoints) return { ...object, endpoints: near(object.endpoints) };
    if (!('subsets' in object && object.subsets)) return unchanged;
    const subsets = object.subsets.map((subset) => ({
      ...subset,
      addresses: subset.addresses && near(subset.addresses),
      notReadyAddresses: subset.notReadyAddresses && near(subset.notReadyAddresses),
    }));
    // A subset with no address is not a valid one.
    return { ...object, subsets: subsets.filter((s) => s.addresses?.length || s.notReadyAddresses?.length) };
  },
});

/** The nodes whose endpoints stay; undefined for all. */
function nodesFor(object: Glimpse, known: Known): ReadonlySet<string> | undefined {
  const { hub, resource, services, pool, poolNodes } = known;
  const service = resource === 'endpoints' ? object.meta.name : object.label(SERVICE_NAME_LABEL);
  const topology = services.get(`${object.namespace}/${service}`)?.topology;
  if (topology === undefined || (topology === 'pool' && !hub.poolTopology)) return undefined;
  return topology === 'node' || pool === '' ? new Set([hub.nodeName]) : poolNodes;
}
