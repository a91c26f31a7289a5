import { defineFilter, hidden, unchanged } from '../src/filtering/api.ts';
import type { Service } from '../src/kube/objects.ts';

const LISTEN = 'nodeport.openyurt.io/listen';

/** kube-proxy opens no node port for a Service that it does not see. */
export const nodePortIsolation = defineFilter({
  name: 'nodeportisolation',
  summary: "Hides NodePort and LoadBalancer Services that are not meant for this node's pool.",
  resources: ['services'],
  agents: ['kube-proxy', 'cilium-agent'],
  inputs: ['pool'],
  fields: { services: ['metadata.annotations', 'spec.type'] },
  onlyIfContains: [LISTEN],
  rewrite({ metadata, spec }: Service, { pool }) {
    const listen = metadata?.annotations?.[LISTEN];
    if (!pool || listen === undefined || (spec?.type !== 'NodePort' && spec?.type !== 'LoadBalancer')) return unchanged;
    const entries = listen.split(',').map((entry) => entry.trim());
    const mention = (name: string): string | undefined => entries.find((e) => e === name || e === `-${name}`);
    const verdict = mention(pool) ?? mention('*');
    return verdict === pool || verdict === '*' ? unchanged : hidden;
  },
});
