import { isIP } from 'node:net';
import type { Node } from 'kubernetes-types/core/v1.d.ts';
import { Informer } from '../client/informer.ts';
import {
  type Autonomy,
  autonomyOf,
  NOT_READY,
  type ReleaseAfter,
  releaseAfterOf,
  UNREACHABLE,
} from '../kube/autonomy.ts';
import { MAX_SITE_NODES, MISSED_PEERS_ANNOTATION, POOL_LABEL } from '../kube/site.ts';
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
}

const nodeFields = fields<Node>([
  'metadata.labels',
  'metadata.annotations',
  'spec.taints.key',
  'spec.taints.effect',
  'status.addresses',
  'status.conditions.type',
  'status.conditions.status',
  'status.conditions.lastTransitionTime',
]);

export function readNode(object: RawObject): NodeState {
  return nodeStateOf(nodeFields.read(object), object.meta.uid);
}

export function nodeStateOf({ metadata = {}, spec, status }: Node, uid: string): NodeState {
  const { labels = {}, annotations = {} } = metadata;
  const tainted = spec?.taints?.some(
    ({ key, effect }) => effect === 'NoExecute' && [NOT_READY, UNREACHABLE].includes(key),
  );
  const ready = status?.conditions?.find(({ type }) => type === 'Ready');
  const missed = annotations[MISSED_PEERS_ANNOTATION]?.split(',', MAX_SITE_NODES) ?? [];
  return {
    uid,
    autonomy: autonomyOf(metadata),
    releaseAfter: releaseAfterOf(metadata),
    tainted: tainted ?? false,
    outage: ready?.status === 'True' ? undefined : (ready?.lastTransitionTime ?? 'unknown'),
    pool: labels[POOL_LABEL] || undefined,
    // The server lets a node report any text as its address, and a comma in it would add a line to the roster.
    address: status?.addresses?.find(({ type, address }) => type === 'InternalIP' && isIP(address))?.address,
    mayLead: labels[LEADER_LABEL] === 'true',
    missedPeers: missed.map((name) => name.trim()).filter(Boolean),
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
