import { defineFilter, hidden, isNamed, unchanged } from '../src/filtering/api.ts';
import type { Service } from '../src/kube/objects.ts';

const DISCARD = 'svc.openyurt.io/discard';
const TUNNEL = 'x-tunnel-server-internal-svc';

/** kube-proxy would capture traffic for these addresses and send it to pods that an edge node cannot reach. */
export const discardCloudService = defineFilter({
  name: 'discardcloudservice',
  summary: 'Hides Services that work only in the cloud.',
  resources: ['services'],
  agents: ['kube-proxy', 'cilium-agent'],
  fields: { services: ['metadata.annotations', 'spec.type'] },
  onlyIfContains: [DISCARD, TUNNEL],
  enabledByDefault: ({ workingMode }) => workingMode !== 'cloud',
  rewrite({ metadata, spec }: Service, _context, glimpse) {
    const marked = spec?.type === 'LoadBalancer' && metadata?.annotations?.[DISCARD] === 'true';
    return marked || isNamed(glimpse, 'kube-system', TUNNEL) ? hidden : unchanged;
  },
});
