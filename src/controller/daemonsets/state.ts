import type { DaemonSet } from 'kubernetes-types/apps/v1.d.ts';
import type { Pod, PodCondition } from 'kubernetes-types/core/v1.d.ts';
import { conditionOf, daemonSetOf, IMAGE_READY, NEED_UPGRADE } from '../../ota/conditions.ts';
import { fields } from '../../wire/fields.ts';
import type { RawObject } from '../../wire/raw-object.ts';

export const HASH_LABEL = 'controller-revision-hash';
export const MAX_UNAVAILABLE_ANNOTATION = 'apps.openyurt.io/max-unavailable';
const STRATEGY_ANNOTATION = 'apps.openyurt.io/update-strategy';
const STRATEGIES = ['OTA', 'AdvancedRollingUpdate'] as const;

/** What the controller keeps of a DaemonSet. */
export interface DaemonSetState {
  readonly uid: string;
  readonly namespace: string;
  /** Undefined where its updates are left to Kubernetes. */
  readonly strategy: (typeof STRATEGIES)[number] | undefined;
  /** Undefined until kube-controller-manager has seen this spec. Till then its revisions and counts are old. */
  readonly generation: number | undefined;
  readonly templateGeneration: string | undefined;
  readonly labels: Readonly<Record<string, string>>;
  readonly maxUnavailable: string;
  readonly minReadySeconds: number;
  /** The nodes that should have a pod. An offline node's taint usually takes it out of these. */
  readonly desired: number;
  /** The other nodes that have a pod. */
  readonly misscheduled: number;
}

/** What the controller keeps of a DaemonSet's pod. */
export interface DaemonPod {
  readonly metadata: Readonly<Record<'namespace' | 'name' | 'uid' | 'resourceVersion', string>>;
  /** The key and the uid of its DaemonSet. */
  readonly owner: string;
  readonly ownerUid: string;
  /** Undefined until it is scheduled. */
  readonly node: string | undefined;
  readonly hash: string | undefined;
  readonly templateGeneration: string | undefined;
  readonly terminating: boolean;
  /** In milliseconds since 1970. Undefined while it is not Ready. */
  readonly readySince: number | undefined;
  /** Unlike Ready, this stays True while the node is offline. */
  readonly containersReady: boolean;
  readonly needUpgrade: PodCondition | undefined;
  readonly imageReady: PodCondition | undefined;
}

const daemonSetFields = fields<DaemonSet>([
  ...['annotations', 'generation', 'deletionTimestamp'].map((field) => `metadata.${field}`),
  ...['selector', 'updateStrategy', 'minReadySeconds'].map((field) => `spec.${field}`),
  'status',
]);
const podFields = fields<Pod>([
  ...['labels', 'ownerReferences', 'deletionTimestamp'].map((field) => `metadata.${field}`),
  'spec.nodeName',
  'status.conditions',
]);

export function readDaemonSet(object: RawObject): DaemonSetState {
  const { metadata = {}, spec, status } = daemonSetFields.read(object);
  const { annotations = {}, generation, deletionTimestamp } = metadata;
  const named = STRATEGIES.find((it) => it.toLowerCase() === annotations[STRATEGY_ANNOTATION]?.toLowerCase());
  return {
    uid: object.meta.uid,
    namespace: object.meta.namespace,
    strategy: spec?.updateStrategy?.type === 'OnDelete' && !deletionTimestamp ? named : undefined,
    generation: status?.observedGeneration === generation ? generation : undefined,
    templateGeneration: annotations['deprecated.daemonset.template.generation'],
    labels: spec?.selector.matchLabels ?? {},
    maxUnavailable: annotations[MAX_UNAVAILABLE_ANNOTATION] ?? '10%',
    minReadySeconds: spec?.minReadySeconds ?? 0,
    desired: status?.desiredNumberScheduled ?? 0,
    misscheduled: status?.numberMisscheduled ?? 0,
  };
}

export function readDaemonPod(object: RawObject): DaemonPod | undefined {
  const pod = podFields.read(object);
  const owner = daemonSetOf(pod.metadata);
  if (!owner) return undefined;
  const { namespace, name, uid, resourceVersion } = object.meta;
  const { labels = {}, deletionTimestamp } = pod.metadata ?? {};
  const ready = conditionOf(pod, 'Ready');
  return {
    metadata: { namespace, name, uid, resourceVersion },
    owner: `${namespace}/${owner.name}`,
    ownerUid: owner.uid,
    node: pod.spec?.nodeName || undefined,
    hash: labels[HASH_LABEL],
    templateGeneration: labels['pod-template-generation'],
    terminating: Boolean(deletionTimestamp),
    readySince: ready?.status === 'True' ? Date.parse(ready.lastTransitionTime ?? '') || 0 : undefined,
    containersReady: conditionOf(pod, 'ContainersReady')?.status === 'True',
    needUpgrade: conditionOf(pod, NEED_UPGRADE),
    imageReady: conditionOf(pod, IMAGE_READY),
  };
}

/** By kube-controller-manager's own rule. The generation covers a hash that changed with the version of Kubernetes. */
export function isUpToDate(pod: DaemonPod, { templateGeneration }: DaemonSetState, hash: string): boolean {
  return pod.hash === hash || (templateGeneration !== undefined && pod.templateGeneration === templateGeneration);
}
