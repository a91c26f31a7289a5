import type { TokenRequest } from 'kubernetes-types/authentication/v1.d.ts';
import { PLUGIN_ACCOUNTS } from '../kube/calico.ts';
import type { ApiResponse, Handler } from '../kube/handler.ts';
import { keyOf } from '../kube/objects.ts';
import { callJson, ownRequest } from '../kube/own-request.ts';
import { pathOf, type RequestInfo } from '../kube/request.ts';
import { fields } from '../wire/fields.ts';
import { bufferResponse, objectIn } from '../wire/framing.ts';
import type { PodName } from './pod-networks.ts';
import { CALICO_API } from './settle.ts';

const TIMEOUT_MS = 60_000;
const CORE = { group: '', version: 'v1' };
const METADATA_LIST = 'application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io';
const tokenFields = fields<TokenRequest>(['status.token']);

export function asksForPluginToken({ verb, target }: RequestInfo): boolean {
  const isToken = verb === 'create' && target?.resource === 'serviceaccounts' && target.subresource === 'token';
  return isToken && PLUGIN_ACCOUNTS.includes(keyOf(target));
}

export interface WarmUpParts {
  readonly nodeName: string;
  /** Past the cache. */
  readonly server: Handler;
  /** The way that the plugin's own requests take. */
  readonly asPlugin: Handler;
}

/**
 * The plugin may not run between the hub's installation and a reboot. So when calico-node gets a token for it, the hub
 * reads with that token what the plugin would, for each of the node's pods. The empty patch changes nothing, and shows
 * the journal that the server takes the plugin's patches.
 */
export async function warmUp(issued: ApiResponse & { body: Buffer }, parts: WarmUpParts): Promise<void> {
  const { nodeName, server, asPlugin } = parts;
  const token = objectIn(issued, (object) => tokenFields.read(object).status?.token);
  if (!token) return;
  const caller = { kind: 'token', authorization: `Bearer ${token}` } as const;
  const ask = async (method: string, url: string, json?: object): Promise<unknown> => {
    const headers = json && { 'content-type': 'application/strategic-merge-patch+json' };
    const request = ownRequest(method, url, { caller, signal: AbortSignal.timeout(TIMEOUT_MS), json, headers });
    return bufferResponse(await asPlugin({ ...request, agent: 'calico' }));
  };
  const onNode = `/api/v1/pods?fieldSelector=${encodeURIComponent(`spec.nodeName=${nodeName}`)}`;
  const options = { signal: AbortSignal.timeout(TIMEOUT_MS), headers: { accept: METADATA_LIST } };
  const { items } = await callJson<{ items: { metadata: PodName }[] | null }>(server, 'GET', onNode, options);
  const pods = (items ?? []).map(({ metadata: { namespace, name } }) => ({
    ...CORE,
    resource: 'pods',
    namespace,
    name,
  }));

  if (pods[0]) await ask('PATCH', pathOf({ ...pods[0], subresource: 'status' }), {});
  await ask('GET', pathOf({ ...CALICO_API, resource: 'clusterinformations', name: 'default' }));
  await ask('GET', pathOf({ ...CORE, resource: 'nodes', name: nodeName }));
  for (const name of new Set(pods.map(({ namespace }) => namespace)))
    await ask('GET', pathOf({ ...CORE, resource: 'namespaces', name }));
  for (const pod of pods) await ask('GET', pathOf(pod));
}
