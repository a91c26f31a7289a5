import type { Lease } from 'kubernetes-types/coordination/v1.d.ts';
import type { PodCondition } from 'kubernetes-types/core/v1.d.ts';
import { counter, type Metric } from '../../base/telemetry.ts';
import type { Informer } from '../../client/informer.ts';
import { NODE_LEASE_NAMESPACE } from '../../kube/lease.ts';
import { keyOf } from '../../kube/objects.ts';
import { callJson } from '../../kube/own-request.ts';
import type { Permission } from '../../kube/permission.ts';
import { StatusError } from '../../kube/status.ts';
import {
  asksForImages,
  type ConditionChange,
  changeConditions,
  IMAGE_READY,
  NEED_UPGRADE,
  PULL_FAILED,
  PULLED,
  podUrl,
  revisionMessage,
} from '../../ota/conditions.ts';
import { type ControllerContext, inform } from '../context.ts';
import { isReady, type NodeState } from '../node-state.ts';
import { WorkQueue } from '../work-queue.ts';
import { ImagePulls } from './image-pulls.ts';
import { currentRevision, type Revision } from './revisions.ts';
import { nextStep, unavailableLimit } from './rollout.ts';
import {
  type DaemonPod,
  type DaemonSetState,
  HASH_LABEL,
  isUpToDate,
  MAX_UNAVAILABLE_ANNOTATION,
  readDaemonPod,
  readDaemonSet,
} from './state.ts';

export const STRATEGY_PERMISSIONS: readonly Permission[] = [
  { group: 'apps', resource: 'daemonsets', verbs: ['list', 'watch'] },
  { group: 'apps', resource: 'controllerrevisions', verbs: ['list'] },
  { group: '', resource: 'pods', verbs: ['delete'] },
  { group: '', resource: 'pods/status', verbs: ['patch'] },
  { group: 'batch', resource: 'jobs', verbs: ['list', 'watch', 'create', 'delete'] },
  { group: 'coordination.k8s.io', resource: 'leases', verbs: ['get'], namespace: NODE_LEASE_NAMESPACE },
];

/** A node that is Ready but silent is looked at again after this long. */
const SILENT_RECHECK_MS = 10_000;

/** The update strategies `OTA` and `AdvancedRollingUpdate`, for DaemonSets that Kubernetes leaves alone. */
export class DaemonSetStrategies {
  readonly queues: readonly WorkQueue[];
  readonly #context: ControllerContext;
  readonly #nodes: Informer<NodeState>;
  readonly #sets: Informer<DaemonSetState>;
  readonly #pods: Informer<DaemonPod>;
  readonly #pulls: ImagePulls;
  readonly #setQueue: WorkQueue;
  readonly #podQueue: WorkQueue;
  /** The keys of each DaemonSet's pods, by its key. */
  readonly #podsOf = new Map<string, Set<string>>();
  /** By the DaemonSet's uid, with the generation that it was read for. */
  readonly #revisions = new Map<string, Revision & { readonly generation: number }>();
  /** The uids of the pods that this replica has deleted, until the watch shows that. */
  readonly #deleted = new Set<string>();
  #deletions = 0;
  #started = false;

  constructor(context: ControllerContext, nodes: Informer<NodeState>) {
    this.#context = context;
    this.#nodes = nodes;
    this.#setQueue = new WorkQueue(context, 'update a DaemonSet', (key, signal) => this.#syncSet(key, signal));
    this.#podQueue = new WorkQueue(context, "prepare a pod's upgrade", (key, signal) => this.#syncPod(key, signal));
    this.queues = [this.#setQueue, this.#podQueue];
    this.#sets = inform(context, {
      url: '/apis/apps/v1/daemonsets',
      encoding: 'json',
      read: readDaemonSet,
      changed: (sets, before): void => {
        for (const [key, was] of before) this.#setChanged(key, was, sets.get(key));
        this.#enqueue(before.keys(), []);
      },
    });
    this.#pods = inform(context, {
      url: `/api/v1/pods?labelSelector=${HASH_LABEL}`,
      read: readDaemonPod,
      changed: (pods, before): void => {
        for (const [key, was] of before) this.#podChanged(key, was, pods.get(key));
        const owners = [...before].flatMap(([key, was]) => (pods.get(key) ?? was)?.owner ?? []);
        this.#enqueue(this.#rolling(new Set(owners)), before.keys());
      },
    });
    this.#pulls = new ImagePulls(context, (askers) => this.#enqueue([], askers));
  }

  get listed(): boolean {
    return this.#nodes.listed && this.#sets.listed && this.#pods.listed && this.#pulls.listed;
  }

  nodesChanged(): void {
    this.#enqueue(this.#rolling(this.#sets.items.keys()), []);
  }

  metrics(): Metric[] {
    const help = 'Old pods that AdvancedRollingUpdate has deleted.';
    return [counter('outpost_controller_rollout_deletions_total', help, this.#deletions)];
  }

  #rolling(keys: Iterable<string>): string[] {
    return [...keys].filter((key) => this.#sets.items.get(key)?.strategy === 'AdvancedRollingUpdate');
  }

  /** Nothing is decided until everything has been listed, and then every DaemonSet is looked at. */
  #enqueue(sets: Iterable<string>, pods: Iterable<string>): void {
    if (!this.listed) return;
    const first = !this.#started;
    this.#started = true;
    for (const key of first ? this.#sets.items.keys() : sets) this.#setQueue.add(key);
    for (const key of pods) this.#checkPod(key);
  }

  #setChanged(key: string, was: DaemonSetState | undefined, set: DaemonSetState | undefined): void {
    if (was && was.uid !== set?.uid) this.#revisions.delete(was.uid);
    if (!set || set.maxUnavailable === was?.maxUnavailable || unavailableLimit(set) !== undefined) return;
    const message = `${MAX_UNAVAILABLE_ANNOTATION} is neither a count nor a percentage, so no pod is replaced`;
    this.#context.log.warn({ daemonSet: key, value: set.maxUnavailable.slice(0, 64) }, message);
  }

  #podChanged(key: string, was: DaemonPod | undefined, pod: DaemonPod | undefined): void {
    if (was && (pod?.terminating || pod?.metadata.uid !== was.metadata.uid)) this.#deleted.delete(was.metadata.uid);
    if (was) this.#podsOf.get(was.owner)?.delete(key);
    if (was && this.#podsOf.get(was.owner)?.size === 0) this.#podsOf.delete(was.owner);
    if (pod) this.#podsOf.set(pod.owner, (this.#podsOf.get(pod.owner) ?? new Set<string>()).add(key));
  }

  #revisionOf({ uid, generation }: DaemonSetState): Revision | undefined {
    const revision = this.#revisions.get(uid);
    return revision?.generation === generation ? revision : undefined;
  }

  async #syncSet(key: string, signal: AbortSignal): Promise<void> {
    const set = this.#sets.items.get(key);
    if (set?.strategy && set.generation !== undefined && !this.#revisionOf(set)) {
      const revision = await currentRevision(this.#context.handle, set, signal);
      this.#revisions.set(set.uid, { ...revision, generation: set.generation });
    }
    for (const pod of this.#podsOf.get(key) ?? []) this.#checkPod(pod);
    await this.#roll(key, signal);
  }

  /** It plans anew after each request, since the cluster may have changed meanwhile. */
  async #roll(key: string, signal: AbortSignal): Promise<void> {
    const heard = new Map<string | undefined, boolean>([[undefined, true]]);
    for (;;) {
      const { remove: [pod] = [], againInMs = Infinity } = this.#plan(key, heard) ?? {};
      if (!pod) {
        const waitMs = heard.values().every(Boolean) ? againInMs : Math.min(againInMs, SILENT_RECHECK_MS);
        // A timer overflows after 24 days, and a node's clock may be years ahead.
        if (waitMs < Infinity) this.#setQueue.addAfter(key, Math.min(waitMs, 3_600_000));
        return;
      }
      if (heard.has(pod.node)) await this.#delete(pod, signal);
      else heard.set(pod.node, await this.#isHeard(pod.node as string, signal));
    }
  }

  #plan(key: string, heard: ReadonlyMap<string | undefined, boolean>): ReturnType<typeof nextStep> | undefined {
    const set = this.#sets.items.get(key);
    if (set?.strategy !== 'AdvancedRollingUpdate') return undefined;
    const [revision, limit] = [this.#revisionOf(set), unavailableLimit(set)];
    if (!revision || limit === undefined) return undefined;
    const pods = [...(this.#podsOf.get(key) ?? [])]
      .map((pod) => this.#pods.items.get(pod) as DaemonPod)
      .filter(({ ownerUid }) => ownerUid === set.uid)
      .map((pod) => (this.#deleted.has(pod.metadata.uid) ? { ...pod, terminating: true } : pod));
    const isOnline = (name: string): boolean => {
      const node = this.#nodes.items.get(name);
      return node !== undefined && isReady(node) && heard.get(name) !== false;
    };
    return nextStep({ set, hash: revision.hash, pods, limit, date: this.#context.clock.date(), isOnline });
  }

  /** A node stays Ready for most of a minute after its link has gone, and a deletion cannot be taken back. */
  async #isHeard(node: string, signal: AbortSignal): Promise<boolean> {
    const { handle, clock } = this.#context;
    const url = `/apis/coordination.k8s.io/v1/namespaces/${NODE_LEASE_NAMESPACE}/leases/${node}`;
    const lease = await callJson<Lease>(handle, 'GET', url, { signal }).catch(unlessGone);
    // These times are by the server's clock, while `renewTime` is by the node's.
    const written = lease?.metadata?.managedFields?.map(({ time = '' }) => Date.parse(time) || 0) ?? [];
    // kubelet renews four times in a Lease's duration, so this is two renewals missed.
    const allowedMs = ((lease?.spec?.leaseDurationSeconds ?? 40) * 1000) / 2;
    return written.length === 0 || clock.date() - Math.max(...written) <= allowedMs;
  }

  async #delete({ metadata, node }: DaemonPod, signal: AbortSignal): Promise<void> {
    const { handle, log } = this.#context;
    const json = { preconditions: { uid: metadata.uid } };
    // Before the request, because the watch may bring the news before the answer does.
    this.#deleted.add(metadata.uid);
    await callJson(handle, 'DELETE', podUrl(metadata), { signal, json }).catch((error) => {
      this.#deleted.delete(metadata.uid);
      throw error;
    });
    this.#deletions++;
    log.info({ pod: keyOf(metadata), node }, "deleted a DaemonSet's old pod");
  }

  /** What a pod's conditions lack, and the revision whose images it asks for. Undefined while that is unknown. */
  #needs(pod: DaemonPod): { changes: ConditionChange[]; pull?: Revision } | undefined {
    const { needUpgrade, imageReady } = pod;
    const set = this.#sets.items.get(pod.owner);
    if (set?.uid !== pod.ownerUid || pod.terminating || pod.node === undefined) return undefined;
    const remove = (condition: PodCondition | undefined): ConditionChange[] =>
      condition ? [{ type: condition.type, $patch: 'delete' }] : [];
    if (set.strategy !== 'OTA') return { changes: [...remove(needUpgrade), ...remove(imageReady)] };
    const revision = this.#revisionOf(set);
    if (!revision) return undefined;
    const current = isUpToDate(pod, set, revision.hash);
    const need = this.#condition(NEED_UPGRADE, !current, revisionMessage(revision.hash));
    const changes = need.status === needUpgrade?.status && need.message === needUpgrade.message ? [] : [need];
    if (current) return { changes: [...changes, ...remove(imageReady)] };
    return { changes, pull: imageReady && asksForImages(imageReady) ? revision : undefined };
  }

  #condition(type: string, holds: boolean, message: string): PodCondition {
    const lastTransitionTime = new Date(this.#context.clock.date()).toISOString();
    return { type, status: holds ? 'True' : 'False', message, lastTransitionTime };
  }

  #checkPod(key: string): void {
    const pod = this.#pods.items.get(key);
    const needs = pod && this.#needs(pod);
    if (needs && (needs.changes.length > 0 || needs.pull || this.#pulls.hasJobs(key))) this.#podQueue.add(key);
  }

  async #syncPod(key: string, signal: AbortSignal): Promise<void> {
    const pod = this.#pods.items.get(key);
    const needs = pod && this.#needs(pod);
    if (!needs) return;
    const write = (changes: ConditionChange[]): Promise<unknown> =>
      changeConditions(this.#context.handle, pod.metadata, changes, { signal });
    // One write at a time: the watch brings the pod back for the next.
    if (needs.changes.length > 0) await write(needs.changes);
    else if (!needs.pull) await this.#pulls.removeJobs(pod, signal);
    else {
      const result = await this.#pulls.pull(pod, needs.pull, signal);
      if (!result) return;
      const answer = this.#condition(IMAGE_READY, !result.problem, revisionMessage(needs.pull.hash, result.problem));
      await write([{ ...answer, reason: result.problem ? PULL_FAILED : PULLED }]);
    }
  }
}

function unlessGone(error: unknown): undefined {
  if (!(error instanceof StatusError && error.status.code === 404)) throw error;
}
