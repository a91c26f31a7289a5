import type { ControllerRevisionList } from 'kubernetes-types/apps/v1.d.ts';
import type { PodSpec, PodTemplateSpec } from 'kubernetes-types/core/v1.d.ts';
import type { Handler } from '../../kube/handler.ts';
import { callJson } from '../../kube/own-request.ts';
import { daemonSetOf } from '../../ota/conditions.ts';
import { type DaemonSetState, HASH_LABEL } from './state.ts';

/** The template that a DaemonSet's new pods are made from. */
export interface Revision {
  readonly hash: string;
  readonly spec: PodSpec;
}

/** The hash is that of a Go value's printout, so it is read from kube-controller-manager's record, never computed. */
export async function currentRevision(handle: Handler, set: DaemonSetState, signal: AbortSignal): Promise<Revision> {
  const labelSelector = Object.entries(set.labels)
    .map(([label, value]) => `${label}=${value}`)
    .join();
  const url = `/apis/apps/v1/namespaces/${set.namespace}/controllerrevisions?${new URLSearchParams({ labelSelector })}`;
  const { items } = await callJson<ControllerRevisionList>(handle, 'GET', url, { signal });
  // A rollback gives the old revision the highest number.
  const [latest] = items
    .filter(({ metadata }) => daemonSetOf(metadata)?.uid === set.uid)
    .sort((a, b) => b.revision - a.revision);
  const hash = latest?.metadata?.labels?.[HASH_LABEL];
  const spec = (latest?.data as { spec?: { template?: PodTemplateSpec } } | undefined)?.spec?.template?.spec;
  if (!hash || !spec) throw new Error('the DaemonSet has no ControllerRevision');
  return { hash, spec };
}
