import type { Toleration } from 'kubernetes-types/core/v1.d.ts';
import { timestamp } from '../base/clock.ts';
import { toleratedSeconds } from '../kube/autonomy.ts';
import type { HubReport } from './hub-report.ts';
import type { NodeFacts } from './node-facts.ts';

/** The worst first, each with its level. As in doctor, `fail` is for a node that would not get through an outage. */
export const PROBLEMS = {
  evicting: 'fail',
  'certificate-expired': 'fail',
  'disk-failing': 'fail',
  'reboot-blocked': 'fail',
  offline: 'warn',
  'not-ready': 'warn',
  'certificate-expiring': 'warn',
  'disk-damaged': 'warn',
  'report-unreadable': 'warn',
  'report-missing': 'warn',
  'no-autonomy': 'warn',
  'reboot-degraded': 'warn',
} as const;

export type Problem = keyof typeof PROBLEMS;

/** `none` is for a node that has no hub, and is not expected to. */
export const LEVELS = ['fail', 'warn', 'ok', 'none'] as const;

export type Eviction =
  | { readonly state: 'counting'; readonly at: string; readonly secondsLeft: number }
  | { readonly state: 'not-started' | 'never' | 'no-pods' | 'unknown' };

/** One node, as `outpost fleet -o json` prints it. */
export interface Assessment {
  readonly name: string;
  readonly pool: string | undefined;
  readonly level: (typeof LEVELS)[number];
  /** The worst first. */
  readonly problems: readonly Problem[];
  readonly link: 'up' | 'down';
  readonly downSince: string | undefined;
  /** A number is in seconds. */
  readonly autonomy: number | 'forever' | 'off' | 'malformed';
  readonly eviction: Eviction;
  /** As of the last time that the link was up. */
  readonly hub: HubReport | undefined;
}

/** The tolerations of each pod on a node that an eviction would stop. Undefined where they are not known. */
export type PodTolerations = readonly (readonly Toleration[])[] | undefined;

const EVICTING_SECONDS = 3600;
const EXPIRING_MS = 7 * 86_400_000;
const RANKED = Object.keys(PROBLEMS) as Problem[];

/** `pods` matters only where `isCountingDown`. */
export function assess(name: string, node: NodeFacts, pods: PodTolerations, date: number): Assessment {
  const { pool, report, kubelet, autonomy } = node;
  const hub = typeof report === 'object' ? report : undefined;
  const eviction = evictionOf(node, pods, date);
  const certificateMs = hub?.certificateExpires ? Date.parse(hub.certificateExpires) - date : Infinity;
  const has: Record<Problem, boolean> = {
    evicting: eviction.state === 'counting' && eviction.secondsLeft <= EVICTING_SECONDS,
    'certificate-expired': certificateMs <= 0,
    'disk-failing': hub?.disk === 'failing',
    'reboot-blocked': hub?.offlineReboot === 'blocked',
    offline: kubelet === 'silent',
    'not-ready': kubelet === 'not-ready',
    'certificate-expiring': certificateMs > 0 && certificateMs < EXPIRING_MS,
    'disk-damaged': hub?.disk === 'damaged',
    'report-unreadable': report === 'unreadable',
    'report-missing': report === 'missing',
    'no-autonomy': autonomy.state !== 'on',
    'reboot-degraded': hub?.offlineReboot === 'ready' && hub.reasons.length > 0,
  };
  const problems = report ? RANKED.filter((problem) => has[problem]) : [];
  return {
    name,
    pool,
    level: problems[0] ? PROBLEMS[problems[0]] : report ? 'ok' : 'none',
    problems,
    link: kubelet === 'silent' ? 'down' : 'up',
    downSince: node.silentSince,
    autonomy: autonomy.state !== 'on' ? autonomy.state : autonomy.seconds === Infinity ? 'forever' : autonomy.seconds,
    eviction,
    hub,
  };
}

export function isCountingDown({ taints }: NodeFacts): boolean {
  return taints.length > 0;
}

/** By the worst problem, then by the time left before an eviction, then by the number of problems. */
export function worstFirst(a: Assessment, b: Assessment): number {
  const worst = ({ problems: [first] }: Assessment): number => (first ? RANKED.indexOf(first) : 0);
  const left = ({ eviction }: Assessment): number =>
    eviction.state === 'counting' ? eviction.secondsLeft : Number.MAX_SAFE_INTEGER;
  return (
    LEVELS.indexOf(a.level) - LEVELS.indexOf(b.level) ||
    worst(a) - worst(b) ||
    left(a) - left(b) ||
    b.problems.length - a.problems.length ||
    (a.name < b.name ? -1 : 1)
  );
}

/** From the pods and not from the Node's autonomy, which is only a wish until the controller has acted on it. */
function evictionOf(node: NodeFacts, pods: PodTolerations, date: number): Eviction {
  if (!isCountingDown(node)) return { state: 'not-started' };
  if (!pods) return { state: 'unknown' };
  if (pods.length === 0) return { state: 'no-pods' };
  let first = Infinity;
  for (const { key, timeAdded } of node.taints) {
    // A node can write any time into its own condition.
    const start = Math.min(Date.parse(timeAdded ?? node.silentSince ?? '') || date, date);
    for (const pod of pods) first = Math.min(first, start + Math.max(0, toleratedSeconds(pod, key)) * 1000);
  }
  if (first === Infinity) return { state: 'never' };
  return { state: 'counting', at: timestamp(first), secondsLeft: Math.max(0, Math.floor((first - date) / 1000)) };
}
