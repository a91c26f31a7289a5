import { leadersName, MAX_SITE_NODES, POOL_LABEL, rosterName } from '../kube/site.ts';
import { byName, elect } from './election.ts';
import { LEADER_LABEL } from './node-state.ts';
import type { Member, Pool } from './pools.ts';

export type Data = Readonly<Record<string, string>>;

export interface Plan {
  /** Undefined if the ConfigMap should not exist. */
  readonly data: Data | undefined;
  /** When the plan changes even if no node does. */
  readonly validUntil?: number;
}

/** One of the two ConfigMaps that a pool can have. */
export interface SiteConfigMap {
  name(pool: string): string | undefined;
  labels(name: string): Data;
  /** The nodes that its content depends on, and a label selector for them. */
  nodes(pool: Pool): ReadonlyMap<string, Member>;
  selector(pool: string): string;
  plan(nodes: ReadonlyMap<string, Member>, current: Data | undefined, now: number): Plan;
}

export const ROSTER: SiteConfigMap = {
  name: rosterName,
  labels: () => ({}),
  nodes: ({ members }) => members,
  selector: (pool) => `${POOL_LABEL}=${pool}`,
  plan(members): Plan {
    if (members.size > MAX_SITE_NODES) return { data: undefined };
    const reachable = [...members.values()].filter(({ node }) => node.address).sort(byName);
    return { data: reachable.length < 2 ? undefined : { nodes: listOf(reachable) } };
  },
};

export const LEADERS: SiteConfigMap = {
  name: leadersName,
  labels: (name) => ({ 'openyurt.io/configmap-name': name }),
  nodes: ({ candidates }) => candidates,
  selector: (pool) => `${POOL_LABEL}=${pool},${LEADER_LABEL}=true`,
  plan(candidates, current, now): Plan {
    const sitting = current?.leaders?.split(',').map((entry) => entry.replace(/\/.*/, '')) ?? [];
    const { leaders, validUntil } = elect(sitting, candidates, now);
    const data = {
      leaders: listOf(leaders),
      'pool-scoped-metadata': '/v1/services,discovery.k8s.io/v1/endpointslices',
      'enable-leader-election': 'true',
      interconnectivity: 'true',
    };
    return { data: leaders.length > 0 ? data : undefined, validUntil };
  },
};

export const SITE_CONFIG_MAPS = [ROSTER, LEADERS];

/** The kind and the pool of a ConfigMap; undefined for a name that no pool gives. */
export function parseName(name: string): { kind: SiteConfigMap; pool: string } | undefined {
  const pool = name.replace(/^(outpost-site|leader-hub)-/, '');
  const kind = SITE_CONFIG_MAPS.find((kind) => kind.name(pool) === name);
  return kind && { kind, pool };
}

/** The names that these pools' ConfigMaps have, or would have. */
export function namesFor(pools: Iterable<string>): string[] {
  return [...new Set(pools)].flatMap((pool) => SITE_CONFIG_MAPS.flatMap((kind) => kind.name(pool) ?? [])).sort();
}

/** Why a pool has no roster, where an operator might expect one. */
export function objectionToPool(name: string, { members }: Pool): string | undefined {
  if (members.size === 0) return undefined;
  if (!rosterName(name)) return "its name cannot be part of a ConfigMap's; use lower-case letters, digits and dashes";
  return members.size > MAX_SITE_NODES ? `it has more than ${MAX_SITE_NODES} nodes; split it` : undefined;
}

function listOf(members: readonly Member[]): string {
  return members.map(({ name, node }) => `${name}/${node.address}`).join(',');
}
