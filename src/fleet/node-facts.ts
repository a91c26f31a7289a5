import type { Node } from 'kubernetes-types/core/v1.d.ts';
import { type Autonomy, autonomyOf, EDGE_LABEL, NOT_READY, UNREACHABLE } from '../kube/autonomy.ts';
import { VERDICT_ANNOTATION } from '../kube/fleet.ts';
import { POOL_LABEL } from '../kube/site.ts';
import { type HubReport, parseHubReport } from './hub-report.ts';

/** What a Node tells about its part in the fleet. A heartbeat changes none of it. */
export interface NodeFacts {
  readonly pool: string | undefined;
  readonly autonomy: Autonomy;
  /** Undefined for a node that is not expected to have a hub. */
  readonly report: HubReport | 'missing' | 'unreadable' | undefined;
  /** `silent`: kubelet has not been heard from, be it for want of a link or of power. */
  readonly kubelet: 'ready' | 'not-ready' | 'silent';
  readonly silentSince: string | undefined;
  /** The taints that start the countdown to its pods' eviction. */
  readonly taints: readonly { readonly key: string; readonly timeAdded?: string }[];
}

/** The paths that `factsOf` reads. */
export const FACT_FIELDS = [
  'metadata.labels',
  'metadata.annotations',
  ...['key', 'effect', 'timeAdded'].map((field) => `spec.taints.${field}`),
  ...['type', 'status', 'lastTransitionTime'].map((field) => `status.conditions.${field}`),
];

export function factsOf({ metadata = {}, spec, status }: Node): NodeFacts {
  const { labels = {}, annotations = {} } = metadata;
  const text = annotations[VERDICT_ANNOTATION];
  const absent = labels[EDGE_LABEL] === 'true' ? 'missing' : undefined;
  const ready = status?.conditions?.find(({ type }) => type === 'Ready');
  const kubelet = ready?.status === 'True' ? 'ready' : ready?.status === 'False' ? 'not-ready' : 'silent';
  return {
    pool: labels[POOL_LABEL] || undefined,
    autonomy: autonomyOf(metadata),
    report: text === undefined ? absent : (parseHubReport(text) ?? 'unreadable'),
    kubelet,
    silentSince: kubelet === 'silent' ? ready?.lastTransitionTime : undefined,
    taints: (spec?.taints ?? []).filter(
      ({ key, effect }) => effect === 'NoExecute' && [NOT_READY, UNREACHABLE].includes(key),
    ),
  };
}
