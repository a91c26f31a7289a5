import { SettingError } from '../../base/setting-error.ts';
import { isLeaseKey, NODE_LEASE_NAMESPACE } from '../../kube/lease.ts';
import { kind, listOf } from './kinds.ts';

const lease = kind('namespace/name', "a Lease's NAMESPACE/NAME", (text) => {
  if (text.startsWith(`${NODE_LEASE_NAMESPACE}/`)) {
    const why = `the Leases in ${NODE_LEASE_NAMESPACE} tell the cluster which nodes are alive`;
    throw new SettingError(`${JSON.stringify(text)} is never renewed offline: ${why}`);
  }
  return isLeaseKey(text) ? text : undefined;
});

export const leaseSettings = {
  offlineLeases: listOf(
    lease,
    "Leases that this node's applications may hold offline. A replica on another node can then lead at the same time.",
  ),
};
