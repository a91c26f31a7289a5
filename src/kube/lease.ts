import type { Target } from './request.ts';

export const LEASES = { group: 'coordination.k8s.io', version: 'v1', resource: 'leases' };

/** The Leases in it are the nodes' heartbeats. */
export const NODE_LEASE_NAMESPACE = 'kube-node-lease';

/** Whether it is a Lease, or a namespace's collection of them, of the kind that elects a leader. */
export function isElection(target: Target | undefined): target is Target {
  if (target?.resource !== LEASES.resource || target.group !== LEASES.group) return false;
  return target.version === LEASES.version && !target.subresource && target.namespace !== NODE_LEASE_NAMESPACE;
}

/** Whether the text is `NAMESPACE/NAME`, with names that a Lease can have. */
export function isLeaseKey(text: string): boolean {
  return /^[a-z\d]([a-z\d-]{0,61}[a-z\d])?\/[a-z\d]([a-z\d.-]{0,251}[a-z\d])?$/.test(text);
}
