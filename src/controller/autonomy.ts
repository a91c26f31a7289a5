import { isDeepStrictEqual } from 'node:util';
import type { Pod } from 'kubernetes-types/core/v1.d.ts';
import type { Informer } from '../client/informer.ts';
import type { PodTolerations } from '../fleet/assessment.ts';
import { DURATION_ANNOTATION, isTiedToNode } from '../kube/autonomy.ts';
import { callJson } from '../kube/own-request.ts';
import type { Permission } from '../kube/permission.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { type ControllerContext, inform } from './context.ts';
import type { NodeEvents } from './node-events.ts';
import type { NodeState } from './node-state.ts';
import { asksForRelease } from './releaser.ts';
import { mergePatch, RELEASED, type Tolerating, toleratingOf, withAutonomy } from './tolerations.ts';
import { WorkQueue } from './work-queue.ts';

export const AUTONOMY_PERMISSIONS: readonly Permission[] = [
  { group: '', resource: 'nodes', verbs: ['list', 'watch'] },
  { group: '', resource: 'pods', verbs: ['list', 'watch', 'patch'] },
  { group: '', resource: 'events', verbs: ['create'], namespace: 'default' },
];

/** What autonomy needs to know about nodes. */
export interface NodeSource {
  get(name: string): NodeState | undefined;
  /** This replica has taken the node for dead. */
  isReleased(name: string): boolean;
}

interface KeptPod {
  readonly node: string;
  readonly resourceVersion: string;
  readonly seenAt: number;
  readonly parts: Tolerating;
  readonly releasedIn: string | undefined;
}

interface Correction {
  readonly pod: KeptPod;
  readonly node: NodeState;
  readonly right: Tolerating;
  readonly released: boolean;
}

const RUNNING_PODS = encodeURIComponent('spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed');
/** Long enough for kube-controller-manager to see one change of a pod apart from the next. */
const SETTLE_MS = 5000;

const podFields = fields<Pod>([
  'metadata.annotations',
  'metadata.ownerReferences.kind',
  'metadata.deletionTimestamp',
  'spec.nodeName',
  'spec.tolerations',
]);

/** Keeps the tolerations of every pod in step with its node's autonomy. */
export class AutonomyController {
  readonly pods: Informer<KeptPod>;
  readonly patches: WorkQueue;
  patched = 0;
  readonly #context: ControllerContext;
  readonly #nodes: NodeSource;
  readonly #events: NodeEvents;
  readonly #podsByNode = new Map<string, Set<string>>();

  constructor(context: ControllerContext, nodes: NodeSource, events: NodeEvents) {
    this.#context = context;
    this.#nodes = nodes;
    this.#events = events;
    this.patches = new WorkQueue(context, "change a pod's tolerations", (key, signal) => this.#patch(key, signal));
    this.pods = inform(context, {
      url: `/api/v1/pods?fieldSelector=${RUNNING_PODS}`,
      read: (object): KeptPod | undefined => readPod(object, context.clock.now()),
      changed: (pods, before): void => {
        for (const [key, was] of before) {
          this.#index(key, was?.node, pods.get(key)?.node);
          this.#check(key);
        }
      },
    });
  }

  nodeChanged(name: string, was: NodeState | undefined, node: NodeState | undefined): void {
    if (node === undefined) return;
    this.checkPodsOn(name);
    if (was?.uid === node.uid && isDeepStrictEqual(was.autonomy, node.autonomy)) return;
    if (was) this.#context.log.info({ node: name, autonomy: node.autonomy.state }, "a node's autonomy has changed");
    if (node.autonomy.state !== 'malformed') return;
    const { value } = node.autonomy;
    const message = `${DURATION_ANNOTATION} is ${JSON.stringify(value.slice(0, 64))}, not a duration such as 90m, 72h or 0 (for ever). The pods on this node are left as they are.`;
    this.#events.warn({ node: name, uid: node.uid, reason: 'MalformedAutonomyDuration', message, occasion: value });
  }

  checkPodsOn(node: string): void {
    for (const key of this.#podsByNode.get(node) ?? []) this.#check(key);
  }

  tolerationsOn(node: string): PodTolerations {
    return Array.from(this.#podsByNode.get(node) ?? [], (key) => this.pods.items.get(key)?.parts.tolerations ?? []);
  }

  #index(key: string, from: string | undefined, to: string | undefined): void {
    if (from === to) return;
    if (from !== undefined) {
      const keys = this.#podsByNode.get(from);
      keys?.delete(key);
      if (keys?.size === 0) this.#podsByNode.delete(from);
    }
    if (to !== undefined) this.#podsByNode.set(to, (this.#podsByNode.get(to) ?? new Set<string>()).add(key));
  }

  #check(key: string): void {
    if (this.#correction(key)) this.patches.add(key);
  }

  #correction(key: string): Correction | undefined {
    const pod = this.pods.items.get(key);
    const node = pod && this.#nodes.get(pod.node);
    if (!pod || !node || node.autonomy.state === 'malformed') return undefined;
    // A pod's annotation counts for that pod alone, since its author can write it too.
    const released = asksForRelease(node) && (this.#nodes.isReleased(pod.node) || pod.releasedIn === node.outage);
    const right = withAutonomy(
      pod.parts,
      node.autonomy.state === 'on' && !released ? node.autonomy.seconds : undefined,
    );
    return right && { pod, node, right, released };
  }

  async #patch(key: string, signal: AbortSignal): Promise<void> {
    const correction = this.#correction(key);
    if (!correction) return;
    const { pod, node, right, released } = correction;
    // A countdown that has begun ignores new seconds. Only "for ever" stops it, so that comes first.
    const stop = node.tainted ? withAutonomy(pod.parts, Infinity) : undefined;
    const unsettled = pod.seenAt + SETTLE_MS - this.#context.clock.now();
    if (node.tainted && !stop && unsettled > 0) return this.patches.addAfter(key, unsettled);

    const [namespace, name] = key.split('/');
    await callJson(this.#context.handle, 'PATCH', `/api/v1/namespaces/${namespace}/pods/${name}`, {
      signal,
      headers: { 'content-type': 'application/merge-patch+json' },
      json: mergePatch(stop ?? right, pod.resourceVersion, released ? node.outage : undefined),
    });
    this.patched++;
  }
}

function readPod(object: RawObject, seenAt: number): KeptPod | undefined {
  const pod = podFields.read(object);
  const { metadata = {}, spec } = pod;
  if (!spec?.nodeName || metadata.deletionTimestamp || isTiedToNode(metadata)) return undefined;
  const { resourceVersion } = object.meta;
  return {
    node: spec.nodeName,
    resourceVersion,
    seenAt,
    parts: toleratingOf(pod),
    releasedIn: metadata.annotations?.[RELEASED],
  };
}
