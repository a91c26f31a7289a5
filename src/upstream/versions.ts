import { readBody } from '../kube/body.ts';
import { type ApiRequest, type Handler, header, type Link } from '../kube/handler.ts';
import { parseQuestion, pathOf, qualifiedName, type Target, withQuery } from '../kube/request.ts';
import { compareVersions } from '../kube/resource-version.ts';
import { frameList } from '../wire/framing.ts';
import type { ListBody } from '../wire/list.ts';

const METADATA = 'as=PartialObjectMetadataList;g=meta.k8s.io;v=v1';
const SMALLEST = `application/vnd.kubernetes.protobuf;${METADATA},application/json;${METADATA},application/json`;
/** Watches that were lost together come back within this time of each other. */
const SHARED_MS = 3000;

/** Lists what a watch is about, as its caller. Undefined where the server refuses. */
export async function listFor(
  next: Handler,
  watch: ApiRequest,
  query: Record<string, string>,
  accept = header(watch.headers, 'accept').replace(/as=PartialObjectMetadata\b/g, '$&List'),
): Promise<ListBody | undefined> {
  const { name, ...collection } = watch.target as Target;
  const { labelSelector, fieldSelector } = watch.options;
  const request = withQuery(
    { ...watch, ...parseQuestion('GET', pathOf(collection)), headers: { ...watch.headers, accept }, body: undefined },
    {
      labelSelector: labelSelector || undefined,
      fieldSelector: (name ? `metadata.name=${name}` : fieldSelector) || undefined,
      ...query,
    },
  );
  const response = await next(request);
  const list = frameList(response)?.body;
  if (!list) await readBody(response.body, 1 << 20);
  return list;
}

/** Asks the server how far a resource's history goes. */
export class Versions {
  readonly #next: Handler;
  readonly #recent = new Map<string, { askedAt: number; version: Promise<string> }>();

  constructor(next: Handler, link: Link) {
    this.#next = next;
    link.onChange(() => this.#recent.clear());
  }

  /** "" where the caller may not list, or the versions are not numbers. */
  async latest(watch: ApiRequest): Promise<string> {
    const list = await listFor(this.#next, watch, { limit: '1' }, SMALLEST);
    const version = (await list?.read(() => undefined))?.resourceVersion ?? '';
    return /^\d+$/.test(version) ? version : '';
  }

  /**
   * Whether the server has yet to reach this version, as after an etcd restore. It would accept a watch from there, and
   * send nothing. One answer, if asked for after `lostAt`, clears all the watches of a resource.
   */
  async isAhead(watch: ApiRequest, version: string, lostAt: number): Promise<boolean> {
    const key = qualifiedName(watch.target as Target);
    const now = performance.now();
    for (const [old, { askedAt }] of this.#recent) if (now - askedAt > SHARED_MS) this.#recent.delete(old);
    const shared = this.#recent.get(key);
    if (shared && shared.askedAt >= lostAt && compareVersions(version, await shared.version) <= 0) return false;
    const asking = this.latest(watch);
    this.#recent.set(key, { askedAt: now, version: asking.catch(() => '') });
    const latest = await asking;
    return latest !== '' && compareVersions(version, latest) > 0;
  }
}
