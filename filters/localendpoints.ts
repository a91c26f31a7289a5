import { defineFilter, type LocalPod, type SlicePort, unchanged } from '../src/filtering/api.ts';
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
  summary:
    'Gives the endpoints of this node and its peers the IPs and readiness that kubelet reports, around an outage.',
  resources: [ENDPOINT_SLICES],
  agents: ['kube-proxy', 'cilium-agent', 'coredns'],
  inputs: ['localPods', 'peerPods', 'services'],
  fields: {
    [ENDPOINT_SLICES]: [
      'addressType',
      'ports.name',
      'ports.port',
      ...ENDPOINT_FIELDS.map((field) => `endpoints.${field}`),
    ],
  },
  onlyIfContains: ({ hub, localPods, peerPods }) => [
    ...new Set([...peerPods.keys()].map((key) => key.slice(0, key.indexOf('/')))),
    ...new Set([...localPods.values()].flatMap(({ missingFrom = {} }) => [hub.nodeName, ...Object.keys(missingFrom)])),
  ],
  rewrite(original: EndpointSlice, { hub, localPods, peerPods, services }, glimpse) {
    const { namespace } = glimpse;
    const service = glimpse.label(SERVICE_NAME_LABEL) ?? '';
    const alwaysReady = services.get(keyOf({ namespace, name: service }))?.publishesNotReady;
    let slice = original;
    for (const [key, pod] of localPods) {
      const ports = pod.missingFrom?.[service];
      if (!Array.isArray(ports) || !key.startsWith(`${namespace}/`)) continue;
      const targetRef = { kind: 'Pod', namespace, name: key.slice(namespace.length + 1), uid: pod.uid };
      const addresses = pod.ips?.filter((ip) => familyOf(ip) === slice.addressType) ?? [];
      slice = including(slice, { addresses, conditions: { ready: false }, nodeName: hub.nodeName, targetRef }, ports);
    }
    const endpoints = (slice.endpoints ?? []).map((endpoint) => {
      const { nodeName, targetRef: ref } = endpoint;
      // A node is believed only about the pods that the cluster has on that node.
      const key = keyOf({ namespace, name: ref?.name });
      const pod = ref && (nodeName === hub.nodeName ? localPods.get(key) : peerPods.get(`${nodeName}/${key}`));
      const same = pod && (!pod.uid || !ref.uid || pod.uid === ref.uid);
      return same ? correct(endpoint, pod, slice.addressType, alwaysReady ?? false) : endpoint;
    });
    return endpoints.some((it, i) => it !== original.endpoints?.[i]) ? { ...slice, endpoints } : unchanged;
  },
});

/** A slice holds the endpoints that have its ports. That of a Service with no endpoints has no ports yet. */
function including(slice: EndpointSlice, endpoint: Endpoint, ports: SlicePort[]): EndpointSlice {
  const [endpoints, own] = [slice.endpoints ?? [], slice.ports ?? []];
  if (endpoint.addresses.length === 0 || endpoints.some((it) => it.targetRef?.name === endpoint.targetRef?.name))
    return slice;
  if (endpoints.length + own.length === 0) return { ...slice, endpoints: [endpoint], ports };
  const fits =
    own.length === ports.length &&
    own.every(({ name = '', port }) => ports.some((it) => it.name === name && it.port === port));
  return fits ? { ...slice, endpoints: [...endpoints, endpoint] } : slice;
}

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
