import { type DaemonPod, type DaemonSetState, isUpToDate } from './state.ts';

export interface Rollout {
  readonly set: DaemonSetState;
  readonly hash: string;
  readonly pods: readonly DaemonPod[];
  /** How many nodes may lack an available pod. */
  readonly limit: number;
  readonly date: number;
  isOnline(node: string): boolean;
}

export interface Step {
  readonly remove: readonly DaemonPod[];
  /** When a new pod will have been Ready for `minReadySeconds`, which no event announces. */
  readonly againInMs: number | undefined;
}

/** A count, or a percentage that is rounded up. Undefined for any other text. */
export function unavailableLimit({ maxUnavailable, desired }: DaemonSetState): number | undefined {
  const [, amount, percent] = /^(\d+)(%?)$/.exec(maxUnavailable) ?? [];
  if (amount === undefined) return undefined;
  return percent ? Math.ceil((Number(amount) * desired) / 100) : Number(amount);
}

/** The old pods to delete now. A pod on an offline node is never among them, and never counts against the limit. */
export function nextStep({ set, hash, pods, limit, date, isOnline }: Rollout): Step {
  // Nodes whose old pod has gone and whose new one is not there yet. The sum stays the same as a node goes offline.
  const occupied = new Set(pods.map((pod) => pod.node ?? pod.metadata.uid)).size;
  let unavailable = Math.max(0, set.desired + set.misscheduled - occupied);
  let againInMs: number | undefined;
  const broken: DaemonPod[] = [];
  const working: DaemonPod[] = [];
  for (const pod of pods) {
    if (pod.node !== undefined && !isOnline(pod.node)) continue;
    if (pod.terminating) unavailable++;
    else if (isUpToDate(pod, set, hash)) {
      const left = set.minReadySeconds > 0 ? (pod.readySince ?? 0) + set.minReadySeconds * 1000 - date : 0;
      if (pod.readySince === undefined || left > 0) unavailable++;
      if (left > 0) againInMs = Math.min(left, againInMs ?? left);
    }
    // A node that returns is Ready a moment before its pods are, and those must not be taken for broken.
    else (pod.readySince !== undefined || pod.containersReady ? working : broken).push(pod);
  }
  // In a fixed order, so that two replicas choose the same pods.
  working.sort((a, b) => (a.metadata.name < b.metadata.name ? -1 : 1));
  const room = Math.max(0, limit - unavailable - broken.length);
  // Replacing a broken pod costs nothing, and is how a bad template is mended.
  return { remove: limit === 0 ? [] : [...broken, ...working.slice(0, room)], againInMs };
}
