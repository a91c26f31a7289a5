import { isDeepStrictEqual } from 'node:util';
import { isReady, type NodeState } from './node-state.ts';

/** A node of a pool. The times are by the controller's own clock, since a node can write any time into its Node. */
export interface Member {
  readonly name: string;
  readonly node: NodeState;
  /** When it was first seen in this pool. */
  readonly joinedAt: number;
  /** Since when it has been seen in this pool as Ready, or as not Ready. */
  readonly since: number;
}

export interface Pool {
  readonly members: ReadonlyMap<string, Member>;
  /** The members that are labelled as possible leaders. */
  readonly candidates: ReadonlyMap<string, Member>;
}

const EMPTY: Pool = { members: new Map(), candidates: new Map() };

/** The nodes by pool. A change of one node costs the same however many there are. */
export class Pools {
  readonly #pools = new Map<string, { members: Map<string, Member>; candidates: Map<string, Member> }>();

  get(pool: string): Pool {
    return this.#pools.get(pool) ?? EMPTY;
  }

  /** Of the pools that have a node. */
  names(): Iterable<string> {
    return this.#pools.keys();
  }

  /** Takes an informer's changes, and returns the pools that they touch. */
  update(
    nodes: ReadonlyMap<string, NodeState>,
    before: ReadonlyMap<string, NodeState | undefined>,
    now: number,
  ): Set<string> {
    const touched = new Set<string>();
    for (const [name, was] of before) {
      const node = nodes.get(name);
      const former = was?.pool ? this.#remove(was.pool, name) : undefined;
      if (node?.pool) this.#add(node.pool, nextMember(name, node, former, now));
      for (const pool of [was?.pool, node?.pool]) if (pool) touched.add(pool);
    }
    return touched;
  }

  #add(name: string, member: Member): void {
    const pool = this.#pools.get(name) ?? { members: new Map(), candidates: new Map() };
    this.#pools.set(name, pool);
    pool.members.set(member.name, member);
    if (member.node.mayLead) pool.candidates.set(member.name, member);
  }

  #remove(name: string, node: string): Member | undefined {
    const pool = this.#pools.get(name);
    const member = pool?.members.get(node);
    pool?.members.delete(node);
    pool?.candidates.delete(node);
    if (pool?.members.size === 0) this.#pools.delete(name);
    return member;
  }
}

function nextMember(name: string, node: NodeState, former: Member | undefined, now: number): Member {
  if (former?.node.uid !== node.uid || former.node.pool !== node.pool) return { name, node, joinedAt: now, since: now };
  return { ...former, node, since: isReady(former.node) === isReady(node) ? former.since : now };
}

/** Whether a list from the server shows just these members, in just this state. */
export function isCurrent(members: ReadonlyMap<string, Member>, listed: ReadonlyMap<string, NodeState>): boolean {
  return (
    members.size === listed.size &&
    [...listed].every(([name, node]) => isDeepStrictEqual(node, members.get(name)?.node))
  );
}
