import { isIP } from 'node:net';
import type { Node } from 'kubernetes-types/core/v1.d.ts';
import { Informer } from '../client/informer.ts';
import { isCountingDown } from '../fleet/assessment.ts';
import { FACT_FIELDS, factsOf, type NodeFacts } from '../fleet/node-facts.ts';
import { type Autonomy, type ReleaseAfter, releaseAfterOf } from '../kube/autonomy.ts';
import { MAX_SITE_NODES, MISSED_PEERS_ANNOTATION } from '../kube/site.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import type { ControllerContext } from './context.ts';

export const NODES = '/api/v1/nodes';
/** The NodeRestriction admission plugin keeps a node from giving itself this label. */
export const LEADER_LABEL = 'node-restriction.kubernetes.io/outpost-leader';

/** What the controller keeps of a Node. A heartbeat changes none of it, and so causes no work. */
export interface NodeState {
  readonly uid: string;
  readonly autonomy: Autonomy;
  readonly releaseAfter: ReleaseAfter;
  /** Its pods' evictions are being counted down. */
  readonly tainted: boolean;
  /** Undefined while it is Ready. Otherwise its Ready condition's lastTransitionTime, which tells outages apart. */
  readonly outage: string | undefined;
  readonly pool: string | undefined;
  /** Its first InternalIP. */
  readonly address: string | undefined;
  readonly mayLead: boolean;
  readonly missedPeers: readonly string[];
  /** For the fleet's metrics. */
  readonly facts: NodeFacts;
}

const nodeFields = fields<Node>([...FACT_FIELDS, 'status.addresses']);

export function readNode(object: RawObject): NodeState {
  return nodeStateOf(nodeFields.read(object), object.meta.uid);
}

export function nodeStateOf(node: Node, uid: string): NodeState {
  const { metadata = {}, status } = node;
  const { labels = {}, annotations = {} } = metadata;
  const facts = factsOf(node);
  const ready = status?.conditions?.find(({ type }) => type === 'Ready');
  const missed = annotations[MISSED_PEERS_ANNOTATION]?.split(',', MAX_SITE_NODES) ?? [];
  return {
    uid,
    autonomy: facts.autonomy,
    releaseAfter: releaseAfterOf(metadata),
    tainted: isCountingDown(facts),
    outage: ready?.status === 'True' ? undefined : (ready?.lastTransitionTime ?? 'unknown'),
    pool: facts.pool,
    // The server lets a node report any text as its address, and a comma in it would add a line to the roster.
    address: status?.addresses?.find(({ type, address }) => type === 'InternalIP' && isIP(address))?.address,
    mayLead: labels[LEADER_LABEL] === 'true',
    missedPeers: missed.map((name) => name.trim()).filter(Boolean),
    facts,
  };
}

export function isReady(node: NodeState): boolean {
  return node.outage === undefined;
}

/** Asks the server itself, for a decision that must not rest on a watch that may have fallen behind. */
export async function listNodes(
  context: ControllerContext,
  labelSelector: string,
  signal: AbortSignal,
): Promise<ReadonlyMap<string, NodeState>> {
  const finished = new AbortController();
  try {
    return await new Promise((changed, failed) => {
      signal.throwIfAborted();
      signal.addEventListener('abort', () => failed(signal.reason), { signal: finished.signal });
      const url = `${NODES}?labelSelector=${encodeURIComponent(labelSelector)}`;
      new Informer({ ...context, signal: finished.signal }, { url, read: readNode, changed, failed });
    });
  } finally {
    finished.abort();
  }
}
