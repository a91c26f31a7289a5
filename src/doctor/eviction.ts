import type { Node, Pod } from 'kubernetes-types/core/v1.d.ts';
import {
  autonomyOf,
  DURATION_ANNOTATION,
  EDGE_LABEL,
  isTiedToNode,
  toleratedSeconds,
  UNREACHABLE,
} from '../kube/autonomy.ts';
import { keyOf } from '../kube/objects.ts';
import { type Finding, orOk, someOf, warn } from './finding.ts';

/** kube-controller-manager's default --node-monitor-grace-period, after which it taints a silent node. */
const GRACE_SECONDS = 50;

/** Would the cluster evict this node's pods during an outage, and after how long? */
export function checkEviction(node: Node, pods: readonly Pod[]): Finding[] {
  const autonomy = autonomyOf(node.metadata ?? {});
  const self = `node ${node.metadata?.name} --overwrite`;
  const forEver = `\`kubectl annotate ${self} ${DURATION_ANNOTATION}=0\``;
  const evicted = pods
    .filter((pod) => !isTiedToNode(pod.metadata ?? {}) && !['Succeeded', 'Failed'].includes(pod.status?.phase ?? ''))
    .map((pod) => ({ name: keyOf(pod.metadata), seconds: toleratedSeconds(pod.spec?.tolerations ?? [], UNREACHABLE) }))
    .filter(({ seconds }) => seconds < Infinity);
  const findings = [...new Set(evicted.map(({ seconds }) => seconds))]
    .sort((a, b) => a - b)
    .map((seconds) => {
      const names = evicted.filter((pod) => pod.seconds === seconds).map(({ name }) => name);
      const message = `${someOf(names)} would be evicted about ${spell(Math.max(0, seconds) + GRACE_SECONDS)} into an outage`;
      if (autonomy.state === 'on' && seconds >= autonomy.seconds) {
        return warn('eviction', `${message}, as the Node asks`, `if an outage can last longer, run ${forEver}`);
      }
      const controller = 'deploy the controller, as docs/controller.md says';
      const optIn = `run \`kubectl label ${self} ${EDGE_LABEL}=true\` and ${forEver}, and ${controller}`;
      return warn('eviction', message, autonomy.state === 'on' ? `the Node asks for longer: ${controller}` : optIn);
    });
  if (autonomy.state === 'malformed') {
    const message = `the Node's ${DURATION_ANNOTATION} is ${JSON.stringify(autonomy.value)}, which is no duration`;
    findings.unshift(warn('eviction', message, `write it like 72h, or for ever run ${forEver}`));
  }
  return orOk(findings, 'eviction', 'no pod would be evicted, however long the outage');
}

/** `5m50s` */
function spell(seconds: number): string {
  const parts = { h: Math.floor(seconds / 3600), m: Math.floor(seconds / 60) % 60, s: seconds % 60 };
  return Object.entries(parts)
    .map(([unit, count]) => (count > 0 ? `${count}${unit}` : ''))
    .join('');
}
