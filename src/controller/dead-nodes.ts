import { isReady } from './node-state.ts';
import type { Member, Pool } from './pools.ts';

/** The Ready nodes of the pool, if this node is not Ready and they agree that it is gone. Otherwise none. */
export function witnessesAgainst(lost: Member, { members }: Pool): Member[] {
  if (isReady(lost.node)) return [];
  const ready = [...members.values()].filter(({ node }) => isReady(node));
  const unanimous = ready.every(({ node }) => node.missedPeers.includes(lost.name));
  // A node can put itself into any pool, so one of them must have been there before the loss.
  const credible = wasSeenReady(lost) && ready.some(({ joinedAt }) => joinedAt < lost.since);
  return unanimous && credible ? ready : [];
}

/** False for a node that was lost before the controller saw it in this pool. Who was there at the time is unknown. */
export function wasSeenReady({ node, joinedAt, since }: Member): boolean {
  return isReady(node) || since > joinedAt;
}

/**
 * Since when the witnesses have agreed, given the answer before their latest change; undefined if they do not.
 * A witness that has just come back may still carry an old annotation, so the count starts again with it.
 */
export function agreedSince(witnesses: readonly Member[], before: number | undefined, now: number): number | undefined {
  return witnesses.length === 0 ? undefined : Math.max(before ?? now, ...witnesses.map(({ since }) => since));
}
