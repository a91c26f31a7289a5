import { defineFilter, type LocalPod, unchanged } from '../src/filtering/api.ts';
import {
  ENDPOINT_SLICES,
  type Endpoint,
  type EndpointSlice,
  familyOf,
  keyOf,
  SERVICE_NAME_LABEL,
} from '../src/kube/objects.ts';

const ENDPOINT_FIELDS = ['addresses', 'conditions', 'nodeName', 'targetRef.name', 'targetRef.uid'];

/** A cluster that cannot hear kubelet keeps the IPs from before a reboot, and then marks the node's pods unready. */
export const localEndpoints = defineFilter({
  name: 'localendpoints',
  summary: "Gives this node's endpoints the IPs and readiness that kubelet reports, around an outage.",
  resources: [ENDPOINT_SLICES],
  agents: ['kube-proxy', 'cilium-agent', 'coredns'],
  inputs: ['localPods', 'services'],
  fields: { [ENDPOINT_SLICES]: ['addressType', ...ENDPOINT_FIELDS.map((field) => `endpoints.${field}`)] },
  onlyIfContains: ({ hub, localPods }) => (localPods.size > 0 ? [hub.nodeName] : []),
  rewrite(slice: EndpointSlice, { hub, localPods, services }, glimpse) {
    const { namespace } = glimpse;
    const alwaysReady = services.get(keyOf({ namespace, name: glimpse.label(SERVICE_NAME_LABEL) }))?.publishesNotReady;
    const endpoints = (slice.endpoints ?? []).map((endpoint) => {
      const { nodeName, targetRef: ref } = endpoint;
      const pod = nodeName === hub.nodeName && ref && localPods.get(keyOf({ namespace, name: ref.name }));
      const same = pod && (!pod.uid || !ref.uid || pod.uid === ref.uid);
      return same ? correct(endpoint, pod, slice.addressType, alwaysReady ?? false) : endpoint;
    });
    return endpoints.some((endpoint, i) => endpoint !== slice.endpoints[i]) ? { ...slice, endpoints } : unchanged;
  },
});

/** The conditions are derived as the EndpointSlice controller derives them; an absent one counts as true. */
function correct(endpoint: Endpoint, pod: LocalPod, family: string, alwaysReady: boolean): Endpoint {
  let result = endpoint;
  const ip = pod.ips?.find((address) => familyOf(address) === family);
  if (ip && ip !== endpoint.addresses[0]) result = { ...result, addresses: [ip] };
  if (pod.ready === undefined) return result;
  const { ready: wasReady = true, serving: wasServing = wasReady, terminating } = endpoint.conditions ?? {};
  const ready = alwaysReady || (pod.ready && !terminating);
  if (ready === wasReady && pod.ready === wasServing) return result;
  return { ...result, conditions: { ...endpoint.conditions, ready, serving: pod.ready } };
}
