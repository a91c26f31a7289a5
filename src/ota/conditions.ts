import type { Pod, PodCondition } from 'kubernetes-types/core/v1.d.ts';
import type { ObjectMeta, OwnerReference } from 'kubernetes-types/meta/v1.d.ts';
import type { Handler } from '../kube/handler.ts';
import { callJson, type OwnRequestOptions } from '../kube/own-request.ts';

/** True on a pod whose DaemonSet has a newer template. The controller sets it. */
export const NEED_UPGRADE = 'PodNeedUpgrade';
/** False with no reason asks for the new images. The controller answers with one of the two reasons. */
export const IMAGE_READY = 'PodImageReady';
export const PULLED = 'PullImageSuccess';
export const PULL_FAILED = 'PullImageFail';

const REVISION_PREFIX = 'controllerrevision: ';

/** An upgrade that waits for somebody on site to release it. */
export interface WaitingUpgrade {
  /** The hash of the DaemonSet's new template. */
  readonly revision: string;
  /** Absent where nobody has asked for them. `outdated`: they were asked for with an earlier revision. */
  readonly images?: 'pulling' | 'pulled' | 'failed' | 'outdated';
}

/** Sets a condition, or removes it. */
export type ConditionChange = PodCondition | { readonly type: string; readonly $patch: 'delete' };

export function revisionMessage(revision: string, detail?: string): string {
  return `${REVISION_PREFIX}${revision}${detail ? `; ${detail}` : ''}`;
}

export function revisionIn({ message = '' }: PodCondition): string {
  return message.startsWith(REVISION_PREFIX) ? message.slice(REVISION_PREFIX.length).replace(/;.*/s, '') : '';
}

export function conditionOf({ status }: Pod, type: string): PodCondition | undefined {
  return status?.conditions?.find((condition) => condition.type === type);
}

export function daemonSetOf({ ownerReferences = [] }: ObjectMeta = {}): OwnerReference | undefined {
  return ownerReferences.find(({ kind, apiVersion, controller }) => {
    return controller && kind === 'DaemonSet' && apiVersion === 'apps/v1';
  });
}

export function asksForImages({ status, reason }: PodCondition): boolean {
  return status === 'False' && reason !== PULL_FAILED;
}

export function waitingUpgrade(pod: Pod): WaitingUpgrade | undefined {
  const need = conditionOf(pod, NEED_UPGRADE);
  if (need?.status !== 'True' || pod.metadata?.deletionTimestamp || !daemonSetOf(pod.metadata)) return undefined;
  const revision = revisionIn(need);
  const images = conditionOf(pod, IMAGE_READY);
  if (!images) return { revision };
  if (asksForImages(images)) return { revision, images: 'pulling' };
  if (images.status !== 'True') return { revision, images: 'failed' };
  return { revision, images: revisionIn(images) === revision ? 'pulled' : 'outdated' };
}

export function podUrl({ namespace = '', name = '' }: ObjectMeta): string {
  return `/api/v1/namespaces/${encodeURIComponent(namespace)}/pods/${encodeURIComponent(name)}`;
}

/** Leaves the pod's other conditions alone. It gets 409 if the pod has changed since `resourceVersion`. */
export function changeConditions(
  handle: Handler,
  pod: ObjectMeta,
  changes: readonly ConditionChange[],
  options: Pick<OwnRequestOptions, 'signal' | 'caller'>,
): Promise<unknown> {
  // The server merges a condition into the old one, whose reason would otherwise stay.
  const conditions = changes.map((change) => ('$patch' in change ? change : { reason: null, ...change }));
  return callJson(handle, 'PATCH', `${podUrl(pod)}/status`, {
    ...options,
    headers: { 'content-type': 'application/strategic-merge-patch+json' },
    json: { metadata: { resourceVersion: pod.resourceVersion }, status: { conditions } },
  });
}
