import { defineFilter, isNamed, podsMustTrustHub, unchanged } from '../src/filtering/api.ts';
import { ENDPOINT_SLICES, type EndpointSlice, familyOf } from '../src/kube/objects.ts';

/** Reaches pods that dial the ClusterIP or `kubernetes.default`, whatever their environment says. */
export const forwardKubeSvcTraffic = defineFilter({
  name: 'forwardkubesvctraffic',
  summary: "Sends traffic for the default/kubernetes Service's ClusterIP to the hub.",
  resources: [ENDPOINT_SLICES],
  agents: ['kube-proxy', 'cilium-agent'],
  inputs: ['clusterSigned', 'forwarding'],
  // `endpoints` is replaced unread.
  fields: { [ENDPOINT_SLICES]: ['addressType', 'ports.name', 'ports.port'] },
  onlyIfContains: ({ clusterSigned, forwarding }) => (forwarding || clusterSigned ? undefined : []),
  onlyIf: (slice) => isNamed(slice, 'default', 'kubernetes'),
  enabledByDefault: ({ servingCert, workingMode, isEnabled }) =>
    workingMode !== 'cloud' && (servingCert === 'cluster' || (servingCert === 'local' && isEnabled('rootca'))),
  refusal: podsMustTrustHub,
  rewrite(slice: EndpointSlice, { hub, forwarding }) {
    // Every pod trusts a cluster-signed certificate, so that can do without the port that relays.
    const { port } = forwarding ?? hub;
    if (slice.addressType !== familyOf(hub.host)) return unchanged;
    return {
      ...slice,
      endpoints: [{ addresses: [hub.host], conditions: { ready: true } }],
      ports: slice.ports?.map((entry) => (entry.name === 'https' ? { ...entry, port } : entry)),
    };
  },
});
