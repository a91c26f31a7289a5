import type { Pod, Toleration } from 'kubernetes-types/core/v1.d.ts';
import { decidingToleration, NOT_READY, toleratedSeconds, UNREACHABLE } from '../kube/autonomy.ts';

/** The parts of a pod that autonomy changes. */
export interface Tolerating {
  /** Only those that the controller writes. */
  readonly annotations: Readonly<Record<string, string>>;
  readonly tolerations: readonly Toleration[];
}

/** Where the author's values are kept. OpenYurt has the same names, so either can undo what the other did. */
const ORIGINALS = new Map([
  [NOT_READY, 'apps.openyurt.io/original-not-ready-toleration-duration'],
  [UNREACHABLE, 'apps.openyurt.io/original-unreachable-toleration-duration'],
]);
/** What was put in their place. Any other value is a later wish of the author's. */
const GRANTED = 'outpost/granted-toleration-seconds';

/** On the pods of a node that was taken for dead: that node's outage. Other replicas learn of the decision from it. */
export const RELEASED = 'outpost/released-in-outage';

const OWN_ANNOTATIONS = [...ORIGINALS.values(), GRANTED];

export function toleratingOf({ metadata, spec }: Pod): Tolerating {
  const own = Object.entries(metadata?.annotations ?? {}).filter(([name]) => OWN_ANNOTATIONS.includes(name));
  // Authors write the largest int64 for "for ever", and as a double it would go back out of range.
  const tolerations = (spec?.tolerations ?? []).map((toleration) =>
    (toleration.tolerationSeconds ?? 0) > Number.MAX_SAFE_INTEGER ? lasting(toleration, Infinity) : toleration,
  );
  return { annotations: Object.fromEntries(own), tolerations };
}

/** It replaces the whole list, so it is for the given version of the pod alone. */
export function mergePatch(
  { annotations, tolerations }: Tolerating,
  resourceVersion: string,
  released?: string,
): object {
  const all = Object.fromEntries(OWN_ANNOTATIONS.map((name) => [name, annotations[name] ?? null]));
  return {
    metadata: { resourceVersion, annotations: { ...all, [RELEASED]: released ?? null } },
    spec: { tolerations },
  };
}

/**
 * The pod as it should be on a node with so many seconds of autonomy, or with none. Undefined if it tolerates
 * an outage for the right time already.
 */
export function withAutonomy(pod: Tolerating, seconds = -Infinity): Tolerating | undefined {
  const tolerations = [...pod.tolerations];
  const annotations = {};
  let changed = false;

  for (const [taint, annotation] of ORIGINALS) {
    const index = decidingToleration(tolerations, taint);
    const deciding = tolerations[index];
    const dedicated = deciding?.key === taint && deciding.effect === 'NoExecute';
    const current = toleratedSeconds(tolerations, taint);
    const original = (dedicated ? keptOriginal(pod, annotation, current) : undefined) ?? current;
    if (seconds > original) Object.assign(annotations, { [annotation]: String(original), [GRANTED]: textOf(seconds) });

    const wanted = Math.max(original, seconds);
    if (wanted === current) continue;
    changed = true;
    // The server lets tolerations be added and their seconds be changed, and nothing else. One that covers
    // other taints too must stay as it is, so a new one goes before it.
    const toleration = lasting(dedicated ? deciding : { key: taint, operator: 'Exists', effect: 'NoExecute' }, wanted);
    tolerations.splice(Math.max(index, 0), dedicated ? 1 : 0, toleration);
  }
  return changed ? { annotations, tolerations } : undefined;
}

function keptOriginal({ annotations }: Tolerating, annotation: string, current: number): number | undefined {
  const kept = annotations[annotation] ?? '';
  const untouched = (annotations[GRANTED] ?? textOf(current)) === textOf(current);
  return untouched && /^-?\d{1,10}$/.test(kept) && Number(kept) < current ? Number(kept) : undefined;
}

function lasting({ tolerationSeconds: _, ...toleration }: Toleration, seconds: number): Toleration {
  return seconds === Infinity ? toleration : { ...toleration, tolerationSeconds: seconds };
}

function textOf(seconds: number): string {
  return seconds === Infinity ? 'forever' : String(seconds);
}
