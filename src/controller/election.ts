import { isReady } from './node-state.ts';
import type { Member } from './pools.ts';

const LEADERS = 2;
/**
 * How long a leader keeps its place while it is not Ready and another candidate is. The nodes of a site that loses or
 * regains its uplink change within seconds of each other, not at once. Followers pass over a dead leader by themselves.
 */
export const LEADER_GRACE_MS = 30_000;

export interface Election {
  /** In order of preference. */
  readonly leaders: readonly Member[];
  /** When the result changes even if no node does. Infinity for never. */
  readonly validUntil: number;
}

/** `sitting` names the leaders so far. Those that stay keep their order, and new ones come after them. */
export function elect(sitting: readonly string[], candidates: ReadonlyMap<string, Member>, now: number): Election {
  const ready = [...candidates.values()].filter(({ node }) => isReady(node) && node.address).sort(byName);
  const readySince = ready.reduce((earliest, { since }) => Math.min(earliest, since), Infinity);
  const termEnd = ({ node, since }: Member): number =>
    isReady(node) ? Infinity : Math.max(since, readySince) + LEADER_GRACE_MS;
  const staying = sitting
    .flatMap((name) => candidates.get(name) ?? [])
    .filter((member) => member.node.address && termEnd(member) > now);
  const leaders = [...new Set([...staying, ...ready])].slice(0, LEADERS);
  return { leaders, validUntil: Math.min(...leaders.map(termEnd)) };
}

export function byName(a: Member, b: Member): number {
  return a.name < b.name ? -1 : 1;
}
