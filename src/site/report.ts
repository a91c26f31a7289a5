import { counter, gauge, type Metric } from '../base/telemetry.ts';

export interface SiteReport {
  readonly pool?: string | undefined;
  readonly peers: readonly PeerReport[];
  /** In the order of preference. */
  readonly leaders: readonly LeaderReport[];
  /** The nodes that follow this hub now. Absent where it serves none. */
  readonly followers?: number | undefined;
  /** The events that leaders have sent, as the server would have sent them, and as they came. */
  readonly savedBytes: number;
  readonly receivedBytes: number;
  readonly sentBytes: number;
  /** Callers that the site's port has turned away. */
  readonly refused: number;
  /** Why the site's port is not open. */
  readonly problem?: string | undefined;
  /** The pool's ConfigMaps that this node may not read. */
  readonly forbidden: readonly string[];
}

export interface PeerReport {
  /** Absent until it has answered, for a peer that is given by its address. */
  readonly name?: string | undefined;
  readonly address: string;
  readonly state: 'unknown' | 'live' | 'silent';
  readonly pods: number;
  readonly problem?: string | undefined;
}

export interface LeaderReport {
  readonly name?: string | undefined;
  readonly address: string;
  /** The shared resources that it serves this hub now. */
  readonly resources: readonly string[];
  readonly problem?: string | undefined;
}

export function siteMetrics(report: SiteReport | undefined): Metric[] {
  const { peers = [], leaders = [], followers = 0 } = report ?? {};
  const { savedBytes = 0, receivedBytes = 0, sentBytes = 0, refused = 0 } = report ?? {};
  // A node may be listed under two addresses, and a series must not come twice.
  const live = [...Map.groupBy(peers, ({ name, address }) => name ?? address)].map(([peer, entries]) => ({
    labels: { peer },
    value: +entries.some(({ state }) => state === 'live'),
  }));
  const following = leaders.map(({ name, address, resources }) => ({
    labels: { leader: name ?? address },
    value: resources.length,
  }));
  return [
    gauge('outpost_site_peer_live', 'Whether this peer is heard on the LAN.', live),
    gauge('outpost_site_leader_resources', 'Shared resources that come from this leader now.', following),
    gauge('outpost_site_followers', 'Nodes that follow this hub.', followers),
    counter(
      'outpost_site_saved_bytes_total',
      'Bytes of events that came from a leader in place of the server.',
      savedBytes,
    ),
    counter('outpost_site_received_bytes_total', 'Bytes that leaders sent for those events.', receivedBytes),
    counter('outpost_site_sent_bytes_total', 'Bytes of lists and events sent to followers.', sentBytes),
    counter('outpost_site_refusals_total', "Callers turned away at the site's port.", refused),
  ];
}
