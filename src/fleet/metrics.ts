import { gauge, type Metric, type Sample } from '../base/telemetry.ts';
import { type Assessment, LEVELS, PROBLEMS } from './assessment.ts';
import { REASONS } from './hub-report.ts';

/** What `outpost fleet` prints. A node that is not expected to have a hub is only counted. */
export function fleetMetrics(all: readonly Assessment[]): Metric[] {
  const nodes = all.filter(({ level }) => level !== 'none');
  /** A series for each node that has a value. */
  const values = (read: (node: Assessment) => number | undefined): Sample[] =>
    nodes.flatMap((node) => {
      const value = read(node);
      return value === undefined ? [] : { labels: labelsOf(node), value };
    });
  /** A series of 1 for each set of labels that a node has. */
  const marks = (read: (node: Assessment) => Record<string, string>[]): Sample[] =>
    nodes.flatMap((node) => read(node).map((more) => ({ labels: { ...labelsOf(node), ...more }, value: 1 })));

  return [
    gauge(
      'outpost_fleet_nodes',
      'Nodes, by the level of their worst problem.',
      LEVELS.map((level) => ({ labels: { level }, value: all.filter((node) => node.level === level).length })),
    ),
    gauge(
      'outpost_fleet_node_info',
      "The version of the node's hub.",
      marks(({ hub }) => [{ version: hub?.version ?? 'unknown' }]),
    ),
    gauge(
      'outpost_fleet_node_problem',
      'A problem that the node has.',
      marks(({ problems }) => problems.map((problem) => ({ problem, level: PROBLEMS[problem] }))),
    ),
    gauge(
      'outpost_fleet_node_link_up',
      'Whether the cluster hears from the node.',
      values(({ link }) => Number(link === 'up')),
    ),
    gauge(
      'outpost_fleet_node_down_since_timestamp_seconds',
      'When the cluster took the node for silent.',
      values(({ downSince }) => seconds(downSince)),
    ),
    gauge(
      'outpost_fleet_node_reboot_ready',
      "Whether the node's pods would start after an offline reboot.",
      values(({ hub }) => hub && Number(hub.offlineReboot === 'ready')),
    ),
    gauge(
      'outpost_fleet_node_reboot_reason',
      'Something that would not work after an offline reboot.',
      marks(({ hub }) => knownReasons(hub?.reasons ?? []).map((reason) => ({ reason }))),
    ),
    gauge(
      'outpost_fleet_node_autonomy_seconds',
      'How long the node asks that its pods stay in an outage. 0 if it does not ask.',
      values(({ autonomy }) => (autonomy === 'forever' ? Infinity : typeof autonomy === 'number' ? autonomy : 0)),
    ),
    gauge(
      'outpost_fleet_node_eviction_timestamp_seconds',
      "The earliest that the first of the node's pods will be evicted.",
      values(({ eviction }) => (eviction.state === 'counting' ? seconds(eviction.at) : undefined)),
    ),
    gauge(
      'outpost_fleet_node_certificate_expiry_timestamp_seconds',
      "When the node's client certificate expires.",
      values(({ hub }) => seconds(hub?.certificateExpires)),
    ),
    gauge(
      'outpost_fleet_node_last_outage_end_timestamp_seconds',
      "When the node's last outage ended.",
      values(({ hub }) => seconds(hub?.lastOutage?.to)),
    ),
    gauge(
      'outpost_fleet_node_last_outage_duration_seconds',
      "How long the node's last outage lasted.",
      values(({ hub }) => hub?.lastOutage && (Date.parse(hub.lastOutage.to) - Date.parse(hub.lastOutage.from)) / 1000),
    ),
  ];
}

function labelsOf({ name, pool = '' }: Assessment): Record<string, string> {
  return { node: name, pool };
}

/** Each reason that a node made up would otherwise be a new series. */
function knownReasons(reasons: readonly string[]): string[] {
  return [...new Set(reasons.map((reason) => (REASONS.includes(reason) ? reason : 'other')))];
}

function seconds(time: string | undefined): number | undefined {
  return time === undefined ? undefined : Date.parse(time) / 1000;
}
