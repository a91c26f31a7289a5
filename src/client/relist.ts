import { readBody } from '../kube/body.ts';
import { type ApiRequest, type Handler, type Headers, header } from '../kube/handler.ts';
import { parseRequestInfo, pathOf, type Target, withQuery } from '../kube/request.ts';
import { frameList } from '../wire/framing.ts';
import type { ListBody } from '../wire/list.ts';

const METADATA = 'as=PartialObjectMetadataList;g=meta.k8s.io;v=v1';
const SMALLEST = `application/vnd.kubernetes.protobuf;${METADATA},application/json;${METADATA},application/json`;

/** The list of what a watch is about, with the watch's own caller and these headers over its own. */
export function listRequest(
  watch: ApiRequest,
  query: Record<string, string | undefined>,
  headers: Headers,
): ApiRequest {
  const { name, ...collection } = watch.target as Target;
  const { labelSelector, fieldSelector } = watch.options;
  const list = { ...watch, ...parseRequestInfo('GET', pathOf(collection)), body: undefined };
  return withQuery(
    { ...list, headers: { ...watch.headers, ...headers } },
    {
      labelSelector: labelSelector || undefined,
      fieldSelector: (name ? `metadata.name=${name}` : fieldSelector) || undefined,
      ...query,
    },
  );
}

/** Lists what a watch is about, as its caller. Undefined where the server refuses. */
export async function listFor(
  next: Handler,
  watch: ApiRequest,
  query: Record<string, string>,
  accept = header(watch.headers, 'accept')
    .replace(/as=PartialObjectMetadata\b/g, '$&List')
    .replace(/; *stream=watch/g, ''),
): Promise<ListBody | undefined> {
  const response = await next(listRequest(watch, query, { accept }));
  const list = frameList(response)?.body;
  if (!list) await readBody(response.body, 1 << 20);
  return list;
}

/** The server's resourceVersion of this moment, for a few bytes. "" where the caller may not list, or it is no number. */
export async function latestVersion(next: Handler, watch: ApiRequest): Promise<string> {
  const list = await listFor(next, watch, { limit: '1' }, SMALLEST);
  const version = (await list?.read(() => undefined))?.resourceVersion ?? '';
  return /^\d+$/.test(version) ? version : '';
}

/** Why a watch ends whose version is beyond the latest. The server would accept it, and send nothing. */
export function aheadOfServer(version: string): string {
  return `resourceVersion ${version} is ahead of the server's, which was restored or rebuilt`;
}
