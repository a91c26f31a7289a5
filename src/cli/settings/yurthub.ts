import { ignored, text, toggle } from './kinds.ts';

/** Accepted so that Yurthub's command line starts the hub. */
export const yurthubSettings = {
  multiplexerPort: ignored('watches are shared within a node, never between nodes'),
  nodeIp: ignored("the hub does not listen on the node's address"),
  enableIptables: ignored('the hub needs no iptables rules', toggle),
  kubeletHealthGracePeriod: ignored("the hub never renews a lease on kubelet's behalf"),
  minRequestTimeout: ignored('a watch lasts as long as its client asks'),
  maxRequestsInFlight: ignored('the limits are fixed, and count each caller apart'),
  profiling: ignored('a profile of the heap would show Secrets on the admin port', toggle),
  enableNodePool: ignored('pools come from node labels; see --enable-pool-service-topology', toggle),
  hostControlPlaneAddress: text('Refused: it belongs to --working-mode=local.'),
};
