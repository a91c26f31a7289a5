import type { Node, Pod, Service } from 'kubernetes-types/core/v1.d.ts';
import type { Clock } from '../base/clock.ts';
import { type CacheLocation, inspectCache } from '../cache/inspect.ts';
import { KUBELET } from '../cache/views/view-key.ts';
import { podsWithTokens } from '../journal/tokens.ts';
import type { Handler } from '../kube/handler.ts';
import { HUB_AGENT, ownRequest } from '../kube/own-request.ts';
import { StatusError } from '../kube/status.ts';
import { type Cached, referencesOf, requestFor, withReferencesBehind } from '../pods/references.ts';
import type { Store } from '../store/store.ts';
import { contentTypeOf } from '../wire/encoding.ts';
import { fields } from '../wire/fields.ts';
import { frameList } from '../wire/framing.ts';
import type { RawObject } from '../wire/raw-object.ts';

/** What the cache would give a kubelet that started offline now. A list that it would refuse is undefined. */
export interface OfflineReadiness {
  readonly node: Node | undefined;
  readonly hasServices: boolean;
  /** The ClusterIP of the Service `kubernetes`, as the cluster has it. */
  readonly apiService?: { readonly host: string; readonly port: number } | undefined;
  /** `uncached` names what the pod needs and would not get: `secrets/tls`, `a token`. */
  readonly pods: readonly { readonly pod: Pod; readonly uncached: readonly string[] }[] | undefined;
}

/** The Services that kubelet lists. */
const ROUTABLE = 'spec.clusterIP!=None';
const nodeFields = fields<Node>([
  ...['name', 'uid', 'resourceVersion', 'labels', 'annotations'].map((field) => `metadata.${field}`),
  'status.conditions.type',
  'status.conditions.status',
]);
const serviceFields = fields<Service>(['spec.clusterIP', 'spec.ports.port']);
const podFields = fields<Pod>([
  ...['namespace', 'name', 'uid', 'deletionTimestamp', 'labels', 'annotations', 'ownerReferences'].map(
    (field) => `metadata.${field}`,
  ),
  ...['hostNetwork', 'dnsPolicy', 'restartPolicy', 'serviceAccountName', 'tolerations'].map((field) => `spec.${field}`),
  ...['containers', 'initContainers'].flatMap((list) =>
    ['name', 'image', 'imagePullPolicy'].map((field) => `spec.${list}.${field}`),
  ),
  'spec.volumes.projected.sources.serviceAccountToken',
  'spec.volumes.projected.sources.podCertificate',
  'spec.volumes.image',
  'spec.volumes.hostPath',
  'status.phase',
  'status.podIPs',
]);

/** Of a running hub: as a rehearsal through its whole chain, so with today's filters and the encodings that they want. */
export async function readinessThrough(chain: Handler, store: Store, nodeName: string): Promise<OfflineReadiness> {
  const done = new AbortController();
  const cached: Cached = async (request) => {
    try {
      const response = await chain({ ...request, signal: AbortSignal.any([done.signal]), rehearsal: true });
      return response.status < 500 ? response : undefined;
    } catch (error) {
      if (error instanceof StatusError) return undefined;
      throw error;
    }
  };
  return readinessOf({ cached, store }, nodeName).finally(() => done.abort());
}

/** Of the cache's file, whether or not a hub is running. Throws where that cannot be read. */
export async function readinessOnDisk(
  where: CacheLocation & { nodeName: string; clock: Clock },
): Promise<OfflineReadiness> {
  const cache = await inspectCache(where, where.clock);
  return readinessOf(cache, where.nodeName).finally(() => cache.store.close());
}

async function readinessOf(
  { cached, store }: { cached: Cached; store: Store },
  nodeName: string,
): Promise<OfflineReadiness> {
  // Nothing here waits for a server.
  const signal = AbortSignal.abort();
  const ask = (resource: string, fieldSelector: string, limit = '0', agent = KUBELET.agent): ReturnType<Cached> => {
    const headers = { accept: `${contentTypeOf('protobuf')}, ${contentTypeOf('json')}` };
    const url = `/api/v1/${resource}?${new URLSearchParams({ fieldSelector, limit })}`;
    return cached({ ...ownRequest('GET', url, { signal, headers }), agent });
  };
  const list = async (resource: string, fieldSelector: string, agent?: string): Promise<RawObject[] | undefined> => {
    const response = await ask(resource, fieldSelector, '0', agent);
    const objects: RawObject[] = [];
    return response && (await frameList(response)?.body.read((batch) => objects.push(...batch))) && objects;
  };

  const tokens = podsWithTokens(store);
  const examine = async (object: RawObject): Promise<{ pod: Pod; uncached: string[] }> => {
    const pod = podFields.read(object);
    const uncached = new Set<string>();
    for (const need of await withReferencesBehind(referencesOf(object).references, cached)) {
      if (!(await cached(requestFor(need, signal)))) uncached.add(`${need.resource}/${need.name}`);
    }
    const sources = pod.spec?.volumes?.flatMap(({ projected }) => projected?.sources ?? []);
    if (sources?.some((it) => it.serviceAccountToken) && !tokens.has(object.meta.uid)) uncached.add('a token');
    return { pod, uncached: [...uncached] };
  };

  const [node] = (await list('nodes', `metadata.name=${nodeName}`)) ?? [];
  const pods = await list('pods', `spec.nodeName=${nodeName}`);
  // A filter shows kubelet the hub's address there.
  const [service] =
    (await list('services', `metadata.namespace=default,metadata.name=kubernetes,${ROUTABLE}`, HUB_AGENT)) ?? [];
  const { clusterIP: host, ports } = (service && serviceFields.read(service).spec) ?? {};
  return {
    apiService: host && ports?.[0] ? { host, port: ports[0].port } : undefined,
    node: node && nodeFields.read(node),
    hasServices: (await ask('services', ROUTABLE, '1')) !== undefined,
    pods: pods && (await Promise.all(pods.map(examine))),
  };
}
