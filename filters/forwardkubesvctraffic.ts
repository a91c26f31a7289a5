import { defineFilter, isNamed, unchanged } from '../src/filtering/api.ts';
import { ENDPOINT_SLICES, type EndpointSlice, familyOf } from '../src/kube/objects.ts';

/** Reaches pods that dial the ClusterIP or `kubernetes.default`, whatever their environment says. */
export const forwardKubeSvcTraffic = defineFilter({
  name: 'forwardkubesvctraffic',
  summary: "Sends traffic for the default/kubernetes Service's ClusterIP to the hub.",
  resources: [ENDPOINT_SLICES],
  agents: ['kube-proxy', 'cilium-agent'],
  inputs: ['clusterSigned'],
  // `endpoints` is replaced unread.
  fields: { [ENDPOINT_SLICES]: ['addressType', 'ports.name', 'ports.port'] },
  onlyIfContains: ({ clusterSigned }) => (clusterSigned ? undefined : []),
  onlyIf: (slice) => isNamed(slice, 'default', 'kubernetes'),
  enabledByDefault: ({ servingCert, workingMode }) => servingCert === 'cluster' && workingMode !== 'cloud',
  refusal: ({ servingCert }) =>
    servingCert === 'local'
      ? "it would break running pods that have not loaded the hub's own CA. Use --serving-cert=cluster"
      : undefined,
  rewrite(slice: EndpointSlice, { hub }) {
    if (slice.addressType !== familyOf(hub.host)) return unchanged;
    return {
      ...slice,
      endpoints: [{ addresses: [hub.host], conditions: { ready: true } }],
      ports: slice.ports?.map((entry) => (entry.name === 'https' ? { ...entry, port: hub.port } : entry)),
    };
  },
});
