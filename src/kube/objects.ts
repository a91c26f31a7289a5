import type { Container, EnvVar, Pod, PodSpec } from 'kubernetes-types/core/v1.d.ts';
import type { Endpoint } from 'kubernetes-types/discovery/v1.d.ts';

export type {
  ConfigMap,
  Container,
  Endpoints,
  EnvVar,
  Pod,
  PodStatus,
  Service,
} from 'kubernetes-types/core/v1.d.ts';
export type { Endpoint, EndpointSlice } from 'kubernetes-types/discovery/v1.d.ts';

export const ENDPOINT_SLICES = 'endpointslices.discovery.k8s.io';
/** The label that ties an EndpointSlice to its Service. */
export const SERVICE_NAME_LABEL = 'kubernetes.io/service-name';

const CONTAINER_LISTS = ['containers', 'initContainers', 'ephemeralContainers'] as const;

/** The path of a field in every kind of container. */
export function containerPaths(field: string): string[] {
  return CONTAINER_LISTS.map((list) => `spec.${list}.${field}`);
}

/** The pod with another `env` in each container that `envOf` gives one for; undefined when it gives none. */
export function withEnv(pod: Pod, envOf: (container: Container) => EnvVar[] | undefined): Pod | undefined {
  let spec = pod.spec as PodSpec;
  for (const list of CONTAINER_LISTS) {
    const before: Container[] = pod.spec?.[list] ?? [];
    const after = before.map((container) => {
      const env = envOf(container);
      return env ? { ...container, env } : container;
    });
    if (after.some((container, i) => container !== before[i])) spec = { ...spec, [list]: after };
  }
  return spec === pod.spec ? undefined : { ...pod, spec };
}

/** `NAMESPACE/NAME` */
export function keyOf({ namespace = '', name = '' }: { namespace?: string; name?: string } = {}): string {
  return `${namespace}/${name}`;
}

/** What tells an endpoint from others across a change of its address. */
export function endpointId({ targetRef, addresses }: Endpoint): string {
  return targetRef?.uid ?? addresses[0] ?? '';
}

/** An absent condition counts as true. */
export function isReady({ conditions }: Endpoint): boolean {
  return conditions?.ready !== false;
}

/** A Service that publishes unready addresses has endpoints that are ready and yet do not answer. */
export function isServing(endpoint: Endpoint): boolean {
  return isReady(endpoint) && endpoint.conditions?.serving !== false;
}

/** An EndpointSlice's `addressType` for this address. */
export function familyOf(ip: string): 'IPv4' | 'IPv6' {
  return ip.includes(':') ? 'IPv6' : 'IPv4';
}

/** The names of the `kubernetes` Service. Some clients ask for one rather than for the address in their environment. */
export const SERVICE_NAMES = [
  'kubernetes',
  'kubernetes.default',
  'kubernetes.default.svc',
  'kubernetes.default.svc.cluster.local',
];
