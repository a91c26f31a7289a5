import type { Pod } from 'kubernetes-types/core/v1.d.ts';
import type { ObjectMeta } from 'kubernetes-types/meta/v1.d.ts';
import type { Clock } from '../base/clock.ts';
import type { Caller, Handler } from '../kube/handler.ts';
import { keyOf } from '../kube/objects.ts';
import { callJson } from '../kube/own-request.ts';
import { StatusError } from '../kube/status.ts';
import {
  changeConditions,
  conditionOf,
  daemonSetOf,
  IMAGE_READY,
  NEED_UPGRADE,
  podUrl,
  revisionMessage,
  type WaitingUpgrade,
  waitingUpgrade,
} from './conditions.ts';

/** kubelet may write the pod's status between the check and the write. */
const ATTEMPTS = 3;

export interface ActionContext {
  /** To the server, past the cache: a release must not rest on an old state. */
  readonly send: Handler;
  readonly nodeName: string;
  /** Whose credentials the write is sent with. The pod is read as the node. */
  readonly caller: Caller;
  readonly clock: Clock;
  readonly signal: AbortSignal;
}

/** Deletes a pod that waits for an upgrade, so that its DaemonSet makes the new one. Returns what to tell the caller. */
export async function releaseUpgrade(context: ActionContext, target: ObjectMeta): Promise<string> {
  const { send, caller, signal } = context;
  await onWaitingPod(context, target, (pod, upgrade) => {
    const obstacle = imagesObstacle(pod, upgrade);
    if (obstacle) throw new StatusError(403, 'Forbidden', `the new images of pod ${keyOf(target)} ${obstacle}`);
    const { uid, resourceVersion } = pod.metadata ?? {};
    const json = { preconditions: { uid, resourceVersion } };
    return callJson(send, 'DELETE', podUrl(target), { json, caller, signal });
  });
  return `Start updating pod ${keyOf(target)}`;
}

/** Asks the controller to have this node pull a waiting pod's new images. Returns what to tell the caller. */
export async function requestImages(context: ActionContext, target: ObjectMeta): Promise<string> {
  const { send, caller, clock, signal } = context;
  await onWaitingPod(context, target, async (pod, { revision, images }) => {
    // A new request would start the pull again.
    if (images === 'pulling') return;
    const lastTransitionTime = new Date(clock.date()).toISOString();
    const request = { type: IMAGE_READY, status: 'False', message: revisionMessage(revision), lastTransitionTime };
    await changeConditions(send, pod.metadata ?? {}, [request], { caller, signal });
  });
  return `Image pre-pull requested for pod ${keyOf(target)}`;
}

async function onWaitingPod(
  { send, nodeName, signal }: ActionContext,
  target: ObjectMeta,
  write: (pod: Pod, upgrade: WaitingUpgrade) => Promise<unknown>,
): Promise<void> {
  const refusal = (code: 400 | 403, why: string): StatusError =>
    new StatusError(code, code === 400 ? 'BadRequest' : 'Forbidden', `pod ${keyOf(target)} ${why}`);
  for (let attempt = 1; ; attempt++) {
    const pod = await callJson<Pod>(send, 'GET', podUrl(target), { signal }).catch((error) => {
      // A node may not read another node's pod, nor learn that one does not exist.
      if (!hasCode(error, 403, 404)) throw error;
    });
    if (pod?.spec?.nodeName !== nodeName) throw refusal(403, `is not on the node ${nodeName}`);
    if (!daemonSetOf(pod.metadata)) throw refusal(400, "is not a DaemonSet's, and only those are upgraded");
    if (pod.metadata?.deletionTimestamp) throw refusal(403, 'is terminating already');
    const upgrade = waitingUpgrade(pod);
    if (!upgrade) throw refusal(403, `waits for no upgrade: its condition ${NEED_UPGRADE} is not True`);
    try {
      await write(pod, upgrade);
      return;
    } catch (error) {
      if (attempt === ATTEMPTS || !hasCode(error, 409)) throw error;
    }
  }
}

/** Whoever asked for the images beforehand does not want the old pod stopped without them. */
function imagesObstacle(pod: Pod, { images }: WaitingUpgrade): string | undefined {
  if (images === 'pulling') return 'are still being pulled; try again later';
  if (images === 'outdated') return 'have changed since they were pulled; pull them again';
  if (images !== 'failed') return undefined;
  return `could not be pulled (${conditionOf(pod, IMAGE_READY)?.message}); pull them again`;
}

function hasCode(error: unknown, ...codes: number[]): boolean {
  return error instanceof StatusError && codes.includes(error.status.code);
}
