import type { Toleration } from 'kubernetes-types/core/v1.d.ts';
import type { ObjectMeta } from 'kubernetes-types/meta/v1.d.ts';
import { parseDuration } from './duration.ts';

export const EDGE_LABEL = 'openyurt.io/is-edge-worker';
export const DURATION_ANNOTATION = 'node.openyurt.io/autonomy-duration';
export const RELEASE_ANNOTATION = 'outpost/release-dead-after';
/** Older spellings. Either means for ever, whatever the duration says. */
const FOREVER_ANNOTATIONS = ['node.beta.openyurt.io/autonomy', 'apps.openyurt.io/binding'];

/** The NoExecute taints that kube-controller-manager gives a node that is failing, and one that is silent. */
export const NOT_READY = 'node.kubernetes.io/not-ready';
export const UNREACHABLE = 'node.kubernetes.io/unreachable';

/** Go's durations end here, after 292 years. */
const LONGEST_SECONDS = 2 ** 63 / 1e9;

export type Autonomy =
  | { readonly state: 'off' }
  /** `seconds` is Infinity for ever. */
  | { readonly state: 'on'; readonly seconds: number }
  | { readonly state: 'malformed'; readonly value: string };

/** How long a node asks that its pods stay while it is out of reach. */
export function autonomyOf({ labels = {}, annotations = {} }: ObjectMeta): Autonomy {
  if (labels[EDGE_LABEL] !== 'true') return { state: 'off' };
  if (FOREVER_ANNOTATIONS.some((name) => annotations[name] === 'true')) return { state: 'on', seconds: Infinity };
  const value = annotations[DURATION_ANNOTATION];
  if (value === undefined) return { state: 'off' };
  const seconds = (parseDuration(value.trim()) ?? Infinity) / 1000;
  if (Math.abs(seconds) > LONGEST_SECONDS) return { state: 'malformed', value };
  return { state: 'on', seconds: seconds > 0 ? Math.ceil(seconds) : Infinity };
}

export type ReleaseAfter =
  | { readonly state: 'off' }
  | { readonly state: 'on'; readonly milliseconds: number }
  | { readonly state: 'malformed'; readonly value: string };

/** How long a node's peers must miss it before its autonomy ends. Zero could mean at once or never, so it is refused. */
export function releaseAfterOf({ annotations = {} }: ObjectMeta): ReleaseAfter {
  const value = annotations[RELEASE_ANNOTATION];
  if (value === undefined) return { state: 'off' };
  const milliseconds = parseDuration(value.trim()) ?? 0;
  const valid = milliseconds > 0 && milliseconds / 1000 <= LONGEST_SECONDS;
  return valid ? { state: 'on', milliseconds } : { state: 'malformed', value };
}

/** A DaemonSet's pods tolerate an outage anyway, and a mirror pod's eviction stops nothing. */
export function isTiedToNode({ ownerReferences = [], annotations = {} }: ObjectMeta): boolean {
  return 'kubernetes.io/config.mirror' in annotations || ownerReferences.some(({ kind }) => kind === 'DaemonSet');
}

/** The index of the toleration that decides about a NoExecute taint, or -1: Kubernetes heeds only the first match. */
export function decidingToleration(tolerations: readonly Toleration[], taint: string): number {
  return tolerations.findIndex(
    ({ key, operator, value, effect }) =>
      (!key || key === taint) && (!effect || effect === 'NoExecute') && (operator === 'Exists' || !value),
  );
}

/** Seconds from the taint to the pod's eviction: 0 or less for at once, Infinity for never. */
export function toleratedSeconds(tolerations: readonly Toleration[], taint: string): number {
  const toleration = tolerations[decidingToleration(tolerations, taint)];
  const seconds = toleration ? (toleration.tolerationSeconds ?? Infinity) : 0;
  return seconds > LONGEST_SECONDS ? Infinity : seconds;
}
