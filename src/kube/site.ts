// What the hubs of a site and the controller agree on.

export const POOL_LABEL = 'apps.openyurt.io/nodepool';
/** On a Node: the peers that its hub has heard before and now misses, separated by commas. */
export const MISSED_PEERS_ANNOTATION = 'outpost/missed-peers';
/** Every hub of a site keeps a connection to every other. */
export const MAX_SITE_NODES = 32;

/** The ConfigMap whose key `nodes` lists a pool's nodes. Undefined for a pool that cannot be part of a name. */
export function rosterName(pool: string): string | undefined {
  return isNamePart(pool) ? `outpost-site-${pool}` : undefined;
}

/** Yurthub's ConfigMap, whose key `leaders` lists a pool's leaders. */
export function leadersName(pool: string): string | undefined {
  return isNamePart(pool) ? `leader-hub-${pool}` : undefined;
}

/** A label's value may have capitals and underscores too. */
function isNamePart(pool: string): boolean {
  return pool.split('.').every((part) => /^[a-z0-9]([-a-z0-9]*[a-z0-9])?$/.test(part));
}
