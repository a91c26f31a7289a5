import { hash } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import type { Event, Node, Pod } from 'kubernetes-types/core/v1.d.ts';
import type { Informer } from '../client/informer.ts';
import {
  type Autonomy,
  autonomyOf,
  DURATION_ANNOTATION,
  isTiedToNode,
  NOT_READY,
  UNREACHABLE,
} from '../kube/autonomy.ts';
import { callJson } from '../kube/own-request.ts';
import type { Permission } from '../kube/permission.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { type ControllerContext, inform } from './context.ts';
import { mergePatch, type Tolerating, toleratingOf, withAutonomy } from './tolerations.ts';
import { WorkQueue } from './work-queue.ts';

export const AUTONOMY_PERMISSIONS: readonly Permission[] = [
  { group: '', resource: 'nodes', verbs: ['list', 'watch'] },
  { group: '', resource: 'pods', verbs: ['list', 'watch', 'patch'] },
  { group: '', resource: 'events', verbs: ['create'], namespace: 'default' },
];

interface KeptNode {
  readonly uid: string;
  readonly autonomy: Autonomy;
  /** Its pods' evictions are being counted down. */
  readonly tainted: boolean;
}

interface KeptPod {
  readonly node: string;
  readonly resourceVersion: string;
  readonly seenAt: number;
  readonly parts: Tolerating;
}

const RUNNING_PODS = encodeURIComponent('spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed');
/** Long enough for kube-controller-manager to see one change of a pod apart from the next. */
const SETTLE_MS = 5000;

const nodeFields = fields<Node>(['metadata.labels', 'metadata.annotations', 'spec.taints.key', 'spec.taints.effect']);
const podFields = fields<Pod>([
  'metadata.annotations',
  'metadata.ownerReferences.kind',
  'metadata.deletionTimestamp',
  'spec.nodeName',
  'spec.tolerations',
]);

/** Keeps the tolerations of every pod in step with its node's autonomy. */
export class AutonomyController {
  readonly nodes: Informer<KeptNode>;
  readonly pods: Informer<KeptPod>;
  readonly patches: WorkQueue;
  readonly warnings: WorkQueue;
  patched = 0;
  readonly #context: ControllerContext;

  constructor(context: ControllerContext) {
    this.#context = context;
    this.patches = new WorkQueue(context, "change a pod's tolerations", (key, signal) => this.#patch(key, signal));
    this.warnings = new WorkQueue(context, 'post an Event', (name, signal) => this.#warn(name, signal));
    this.nodes = inform(context, {
      url: '/api/v1/nodes',
      read: readNode,
      changed: (_, before): void => this.#nodesChanged(before),
    });
    this.pods = inform(context, {
      url: `/api/v1/pods?fieldSelector=${RUNNING_PODS}`,
      read: (object): KeptPod | undefined => readPod(object, context.clock.now()),
      changed: (_, before): void => {
        for (const key of before.keys()) this.#check(key);
      },
    });
  }

  #nodesChanged(before: ReadonlyMap<string, KeptNode | undefined>): void {
    const changed = new Set<string>();
    for (const [name, was] of before) {
      const node = this.nodes.items.get(name);
      if (node === undefined) continue;
      changed.add(name);
      if (node.autonomy.state === 'malformed') this.warnings.add(name);
      if (was && !isDeepStrictEqual(was.autonomy, node.autonomy)) {
        this.#context.log.info({ node: name, autonomy: node.autonomy.state }, "a node's autonomy has changed");
      }
    }
    if (changed.size === 0) return;
    for (const [key, pod] of this.pods.items) if (changed.has(pod.node)) this.#check(key);
  }

  #check(key: string): void {
    if (this.#correction(key)) this.patches.add(key);
  }

  #correction(key: string): { pod: KeptPod; node: KeptNode; right: Tolerating } | undefined {
    const pod = this.pods.items.get(key);
    const node = pod && this.nodes.items.get(pod.node);
    if (!pod || !node || node.autonomy.state === 'malformed') return undefined;
    const right = withAutonomy(pod.parts, node.autonomy.state === 'on' ? node.autonomy.seconds : undefined);
    return right && { pod, node, right };
  }

  async #patch(key: string, signal: AbortSignal): Promise<void> {
    const correction = this.#correction(key);
    if (!correction) return;
    const { pod, node, right } = correction;
    // A countdown that has begun ignores new seconds. Only "for ever" stops it, so that comes first.
    const stop = node.tainted ? withAutonomy(pod.parts, Infinity) : undefined;
    const unsettled = pod.seenAt + SETTLE_MS - this.#context.clock.now();
    if (node.tainted && !stop && unsettled > 0) return this.patches.addAfter(key, unsettled);

    const [namespace, name] = key.split('/');
    await callJson(this.#context.handle, 'PATCH', `/api/v1/namespaces/${namespace}/pods/${name}`, {
      signal,
      headers: { 'content-type': 'application/merge-patch+json' },
      json: mergePatch(stop ?? right, pod.resourceVersion),
    });
    this.patched++;
  }

  async #warn(name: string, signal: AbortSignal): Promise<void> {
    const node = this.nodes.items.get(name);
    if (node?.autonomy.state !== 'malformed') return;
    const { value } = node.autonomy;
    const now = new Date(this.#context.clock.date()).toISOString();
    const event: Event = {
      // Every replica arrives at this name, so the Event is there once.
      metadata: { name: `outpost-autonomy.${hash('sha256', `${node.uid} ${value}`).slice(0, 24)}` },
      involvedObject: { apiVersion: 'v1', kind: 'Node', name, uid: node.uid },
      type: 'Warning',
      reason: 'MalformedAutonomyDuration',
      message: `${DURATION_ANNOTATION} is ${JSON.stringify(value.slice(0, 64))}, not a duration such as 90m, 72h or 0 (for ever). The pods on this node are left as they are.`,
      source: { component: 'outpost-controller' },
      firstTimestamp: now,
      lastTimestamp: now,
      count: 1,
    };
    await callJson(this.#context.handle, 'POST', '/api/v1/namespaces/default/events', { signal, json: event });
  }
}

function readNode(object: RawObject): KeptNode {
  const { metadata = {}, spec } = nodeFields.read(object);
  const tainted = spec?.taints?.some(
    ({ key, effect }) => effect === 'NoExecute' && [NOT_READY, UNREACHABLE].includes(key),
  );
  return { uid: object.meta.uid, autonomy: autonomyOf(metadata), tainted: tainted ?? false };
}

function readPod(object: RawObject, seenAt: number): KeptPod | undefined {
  const pod = podFields.read(object);
  const { metadata = {}, spec } = pod;
  if (!spec?.nodeName || metadata.deletionTimestamp || isTiedToNode(metadata)) return undefined;
  const { resourceVersion } = object.meta;
  return { node: spec.nodeName, resourceVersion, seenAt, parts: toleratingOf(pod) };
}
