import type { Node, Pod, Toleration } from 'kubernetes-types/core/v1.d.ts';
import type { ApiClient } from '../client/informer.ts';
import { listPages } from '../client/reflector.ts';
import { isTiedToNode } from '../kube/autonomy.ts';
import { ownRequest } from '../kube/own-request.ts';
import { contentTypeOf } from '../wire/encoding.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { type Assessment, assess, isCountingDown, type PodTolerations, worstFirst } from './assessment.ts';
import { FACT_FIELDS, factsOf, type NodeFacts } from './node-facts.ts';

export interface Survey {
  /** The worst first. */
  readonly nodes: readonly Assessment[];
  /** Why some evictions are `unknown`. */
  readonly podsProblem: string | undefined;
}

const LISTS_AT_ONCE = 8;
const HEADERS = { accept: contentTypeOf('protobuf'), 'accept-encoding': 'gzip' };
const nodeFields = fields<Node>(FACT_FIELDS);
const podFields = fields<Pod>([
  'metadata.annotations',
  'metadata.ownerReferences.kind',
  'metadata.deletionTimestamp',
  'spec.tolerations',
]);

/** Reads the fleet once: the Nodes, and the pods of only those whose eviction is being counted down. */
export async function surveyFleet(client: ApiClient, labelSelector = ''): Promise<Survey> {
  const nodes = new Map<string, NodeFacts>();
  await list(client, 'nodes', { labelSelector }, (node) => nodes.set(node.meta.name, factsOf(nodeFields.read(node))));

  const pods = new Map<string, PodTolerations>();
  const waiting = nodes.entries().filter(([, node]) => isCountingDown(node));
  let podsProblem: string | undefined;
  const work = async (): Promise<void> => {
    try {
      // A failure closes the iterator, and so stops the other workers too.
      for (const [name] of waiting) pods.set(name, await tolerationsOn(client, name));
    } catch (error) {
      podsProblem ??= (error as Error).message;
    }
  };
  await Promise.all(Array.from({ length: LISTS_AT_ONCE }, work));

  const date = client.clock.date();
  const assessed = Array.from(nodes, ([name, node]) => assess(name, node, pods.get(name), date));
  return { nodes: assessed.sort(worstFirst), podsProblem };
}

async function tolerationsOn(client: ApiClient, node: string): Promise<PodTolerations> {
  const pods: Toleration[][] = [];
  // Version 0 is answered from the server's memory, which has an index by node. etcd would read every pod.
  const fieldSelector = `spec.nodeName=${node},status.phase!=Succeeded,status.phase!=Failed`;
  await list(client, 'pods', { fieldSelector, resourceVersion: '0' }, (object) => {
    const { metadata = {}, spec } = podFields.read(object);
    if (!metadata.deletionTimestamp && !isTiedToNode(metadata)) pods.push(spec?.tolerations ?? []);
  });
  return pods;
}

async function list(
  { handle, signal }: ApiClient,
  resource: string,
  query: Record<string, string>,
  take: (object: RawObject) => void,
): Promise<void> {
  const request = ownRequest('GET', `/api/v1/${resource}?${new URLSearchParams(query)}`, { signal, headers: HEADERS });
  await listPages(handle, request, (batch) => batch.forEach(take));
}
