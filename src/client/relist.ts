import type { Clock } from '../base/clock.ts';
import { readBody } from '../kube/body.ts';
import { type ApiRequest, type Handler, type Headers, header, type Link } from '../kube/handler.ts';
import { ownRequest } from '../kube/own-request.ts';
import { compareVersions } from '../kube/query.ts';
import { parseRequestInfo, pathOf, qualifiedName, type Resource, type Target, withQuery } from '../kube/request.ts';
import { bufferResponse, frameList } from '../wire/framing.ts';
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

/** The resourceVersion of the server's own cache, which answers `resourceVersion=0`. "" where it does not tell. */
export async function cachedVersion(next: Handler, resource: Resource, signal: AbortSignal): Promise<string> {
  const request = ownRequest('GET', `${pathOf(resource)}?resourceVersion=0&fieldSelector=metadata.name%3D-`, {
    signal,
  });
  return (await frameList(await bufferResponse(await next(request)))?.body.read(() => {}))?.resourceVersion ?? '';
}

/** Why a watch ends whose version is beyond the latest. The server would accept it, and send nothing. */
export function aheadOfServer(version: string): string {
  return `resourceVersion ${version} is ahead of the server's, which was restored or rebuilt`;
}

/** Watches that were lost together come back within this time of each other. */
const SHARED_MS = 3000;

/** Asks the server how far a resource's history goes. */
export class LatestVersions {
  readonly #next: Handler;
  readonly #clock: Clock;
  readonly #recent = new Map<string, { askedAt: number; version: Promise<string> }>();

  constructor(next: Handler, link: Link, clock: Clock) {
    this.#clock = clock;
    this.#next = next;
    link.onChange(() => this.#recent.clear());
  }

  /**
   * Whether the server has yet to reach this version, as after an etcd restore. It would accept a watch from there, and
   * send nothing. One answer, if asked for after `lostAt`, clears all the watches of a resource.
   */
  async isAhead(watch: ApiRequest, version: string, lostAt: number): Promise<boolean> {
    const key = qualifiedName(watch.target as Target);
    const now = this.#clock.now();
    for (const [old, { askedAt }] of this.#recent) if (now - askedAt > SHARED_MS) this.#recent.delete(old);
    const shared = this.#recent.get(key);
    if (shared && shared.askedAt >= lostAt && compareVersions(version, await shared.version) <= 0) return false;
    const asking = latestVersion(this.#next, watch);
    this.#recent.set(key, { askedAt: now, version: asking.catch(() => '') });
    const latest = await asking;
    return latest !== '' && compareVersions(version, latest) > 0;
  }
}
