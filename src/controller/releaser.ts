import { RELEASE_ANNOTATION } from '../kube/autonomy.ts';
import { MAX_SITE_NODES, POOL_LABEL } from '../kube/site.ts';
import type { ControllerContext } from './context.ts';
import { agreedSince, wasSeenReady, witnessesAgainst } from './dead-nodes.ts';
import type { NodeEvents } from './node-events.ts';
import { isReady, listNodes, type NodeState } from './node-state.ts';
import { isCurrent, type Member, type Pools } from './pools.ts';
import { WorkQueue } from './work-queue.ts';

const RECHECK_MS = 2000;
/** A timer cannot last as long as a duration can. */
const LONGEST_WAIT_MS = 3_600_000;

interface Countdown {
  readonly pool: string;
  readonly since: number;
  readonly endsAt: number;
}

/** Decides that a node is dead rather than cut off, once its peers have missed it for as long as it asks. */
export class Releaser {
  readonly decisions: WorkQueue;
  releases = 0;
  readonly #context: ControllerContext;
  readonly #pools: Pools;
  readonly #events: NodeEvents;
  readonly #onRelease: (name: string) => void;
  readonly #countdowns = new Map<string, Countdown>();
  readonly #released = new Set<string>();

  constructor(context: ControllerContext, pools: Pools, events: NodeEvents, onRelease: (name: string) => void) {
    this.#context = context;
    this.#pools = pools;
    this.#events = events;
    this.#onRelease = onRelease;
    this.decisions = new WorkQueue(context, 'check on a missed node', (name, signal) => this.#decide(name, signal));
  }

  isReleased(name: string): boolean {
    return this.#released.has(name);
  }

  nodeChanged(name: string, was: NodeState | undefined, node: NodeState | undefined): void {
    const sameOutage = node && node.uid === was?.uid && node.outage === was.outage && asksForRelease(node);
    if (!sameOutage) this.#released.delete(name);
    if (!sameOutage || node.pool !== was.pool) this.#countdowns.delete(name);

    if (node?.releaseAfter.state === 'malformed') {
      const { value } = node.releaseAfter;
      const known = was?.uid === node.uid && was.releaseAfter.state === 'malformed' && was.releaseAfter.value === value;
      const message = `${RELEASE_ANNOTATION} is ${JSON.stringify(value.slice(0, 64))}, not a duration above zero such as 5m. This node keeps its autonomy even if it is dead.`;
      const warning = { node: name, uid: node.uid, reason: 'MalformedReleaseDeadAfter', message, occasion: value };
      if (!known) this.#events.warn(warning);
    }
    const member = node?.pool ? this.#pools.get(node.pool).members.get(name) : undefined;
    if (!was && member && asksForRelease(member.node) && !wasSeenReady(member)) {
      this.#context.log.info(
        { node: name },
        'a node was not Ready when first seen, so this replica will not release it',
      );
    }
  }

  poolChanged(name: string): void {
    const pool = this.#pools.get(name);
    if (pool.members.size > MAX_SITE_NODES) {
      for (const [node, { pool }] of this.#countdowns) if (pool === name) this.#countdowns.delete(node);
      return;
    }
    const now = this.#context.clock.now();
    for (const member of pool.members.values()) {
      const { releaseAfter } = member.node;
      if (releaseAfter.state !== 'on' || !asksForRelease(member.node) || this.isReleased(member.name)) continue;
      const since = agreedSince(witnessesAgainst(member, pool), this.#countdowns.get(member.name)?.since, now);
      if (since === undefined) {
        this.#countdowns.delete(member.name);
        continue;
      }
      this.#countdowns.set(member.name, { pool: name, since, endsAt: since + releaseAfter.milliseconds });
      this.decisions.add(member.name);
    }
  }

  async #decide(name: string, signal: AbortSignal): Promise<void> {
    const countdown = this.#countdowns.get(name);
    if (!countdown) return;
    const left = countdown.endsAt - this.#context.clock.now();
    if (left > 0) return this.decisions.addAfter(name, Math.min(left, LONGEST_WAIT_MS));

    // The countdown runs on while the controller is itself cut off from the API server.
    const listed = await listNodes(this.#context, `${POOL_LABEL}=${countdown.pool}`, signal);
    if (this.#countdowns.get(name) !== countdown) return;
    const pool = this.#pools.get(countdown.pool);
    if (!isCurrent(pool.members, listed)) return this.decisions.addAfter(name, RECHECK_MS);
    this.#countdowns.delete(name);
    const member = pool.members.get(name);
    if (member) this.#release(member, witnessesAgainst(member, pool));
  }

  #release({ name, node }: Member, witnesses: readonly Member[]): void {
    this.#released.add(name);
    this.releases++;
    const names = witnesses.map((witness) => witness.name).sort();
    this.#context.log.warn({ node: name, missedBy: names }, 'a node is taken for dead, and loses its autonomy');
    this.#events.warn({
      node: name,
      uid: node.uid,
      reason: 'AutonomyReleased',
      message: `Every Ready node of the pool ${node.pool} (${names.join(', ')}) has missed this node for as long as ${RELEASE_ANNOTATION} says. Its pods will be evicted unless it is Ready again first.`,
      occasion: node.outage ?? '',
    });
    this.#onRelease(name);
  }
}

/** It is not Ready, has autonomy, and wants to lose that if it turns out to be dead. */
export function asksForRelease(node: NodeState): boolean {
  return !isReady(node) && node.autonomy.state === 'on' && node.releaseAfter.state === 'on';
}
