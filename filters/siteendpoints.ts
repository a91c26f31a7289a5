import { defineFilter, type Outage, unchanged } from '../src/filtering/api.ts';
import {
  ENDPOINT_SLICES,
  type Endpoint,
  type EndpointSlice,
  endpointId,
  isReady,
  isServing,
  keyOf,
  SERVICE_NAME_LABEL,
} from '../src/kube/objects.ts';

const HEADLESS_LABEL = 'service.kubernetes.io/headless';
const ENDPOINT_FIELDS = ['addresses', 'conditions', 'nodeName', 'targetRef.name', 'targetRef.uid'];

/** How likely an endpoint is to answer. A Service is served by the best kind that it has ready. */
const REACH = { silentPeer: 0, elsewhere: 1, onSite: 2 };

/** With the uplink down, other sites cannot be reached, and the cluster takes this site's pods for unready. */
export const siteEndpoints = defineFilter({
  name: 'siteendpoints',
  summary:
    "Keeps a Service's traffic on this site during an outage, and its endpoints ready until their nodes have reported.",
  resources: [ENDPOINT_SLICES],
  agents: ['kube-proxy', 'cilium-agent', 'coredns'],
  inputs: ['outage', 'peerPods', 'services'],
  fields: { [ENDPOINT_SLICES]: ENDPOINT_FIELDS.map((field) => `endpoints.${field}`) },
  onlyIfContains: ({ outage }) => (outage ? undefined : []),
  enabledByDefault: ({ workingMode }) => workingMode !== 'cloud',
  rewrite(slice: EndpointSlice, { hub, outage: current, peerPods, services }, glimpse) {
    const outage = current as Outage;
    const { wasReady = [], readyInSiblings = [] } = outage.slices.get(keyOf(glimpse.meta)) ?? {};
    const given = slice.endpoints ?? [];
    const isEmpty = readyInSiblings.length === 0 && !given.some(isReady);

    /** Its kubelet's own report, which `localendpoints` has applied, has the last word. */
    const isHeld = (endpoint: Endpoint): boolean => {
      const { nodeName = '', conditions, targetRef } = endpoint;
      if (isReady(endpoint) || conditions?.terminating || nodeName === hub.nodeName) return false;
      const report = peerPods.get(`${nodeName}/${keyOf({ namespace: glimpse.namespace, name: targetRef?.name })}`);
      if (report?.ready !== undefined) return false;
      return (isEmpty || outage.livePeers.has(nodeName)) && wasReady.includes(endpointId(endpoint));
    };
    const held = given.map((it) =>
      isHeld(it) ? { ...it, conditions: { ...it.conditions, ready: true, serving: true } } : it,
    );

    // A headless Service's DNS records name its members, and do not spread load.
    const isHeadless = glimpse.label(HEADLESS_LABEL) !== undefined;
    const service = keyOf({ namespace: glimpse.namespace, name: glimpse.label(SERVICE_NAME_LABEL) });
    const namesDeadMembers = isHeadless && services.get(service)?.publishesNotReady;
    const prefersSite = outage.long && !isHeadless;
    const reachOf = (node = ''): number => {
      // With other sites out of reach, a silent peer is no worse than they are: it may be only its hub that is down.
      if (prefersSite) return node === hub.nodeName || outage.livePeers.has(node) ? REACH.onSite : REACH.elsewhere;
      return outage.silentPeers.has(node) && !namesDeadMembers ? REACH.silentPeer : REACH.elsewhere;
    };
    const best = Math.max(
      ...[...held.filter(isServing).map(({ nodeName }) => nodeName), ...readyInSiblings].map(reachOf),
    );
    const endpoints = held.filter(({ nodeName }) => reachOf(nodeName) >= best);
    const same = endpoints.length === given.length && endpoints.every((it, i) => it === given[i]);
    return same ? unchanged : { ...slice, endpoints };
  },
});
