import { type ApiRequest, type ApiResponse, type Handler, header, type Link } from '../kube/handler.ts';
import { ownRequest } from '../kube/own-request.ts';
import { isRead, qualifiedName, type Target, withQuery } from '../kube/request.ts';
import { UnreachableError } from '../kube/status.ts';
import type { Tables } from '../store/table.ts';
import { contentTypeOf, type Encoding, formatOf, type MediaRange, parseAccept } from '../wire/encoding.ts';
import { needsJson } from './chain.ts';
import type { Selected } from './selection.ts';
import type { WaitingFilter } from './stats.ts';

const MAX_REFILLS = 4096;
const REFILL_TIMEOUT_MS = 60_000;

/**
 * Users' filters need JSON, while the cache holds what was last read, which may be protobuf. So a read prefers what its
 * filters need and accepts what the cache may have. A filter that gets protobuf waits for the link.
 */
export class Encodings {
  /** By resource and agent, for those that have ever had such a filter: whether the cache fills in JSON for them. */
  readonly #inJson: Map<string, boolean>;
  /** The resources and agents that were answered in protobuf during this outage, for want of JSON. */
  readonly #unfiltered = new Set<string>();
  /** The node's reads among those, by URL. kubelet would repeat some only at its next start. */
  readonly #refills = new Map<string, Pick<ApiRequest, 'agent' | 'headers'>>();
  readonly #link: Link;
  #inForce: readonly Selected[] | undefined;

  constructor(tables: Tables, link: Link) {
    this.#inJson = tables.table('json-readers');
    this.#link = link;
  }

  /** The request with an Accept that suits these filters. Clients decode by Content-Type, and all of them read JSON. */
  accepting(request: ApiRequest, selected: readonly Selected[]): ApiRequest {
    const wantsJson = selected.some(isJsonOnly);
    const preferring = selected.length > 0 ? acceptingRewritable(request, wantsJson) : request;
    if (!wantsJson && !this.#everInJson(request)) return preferring;
    if (!isRead(request) || isKeptVerbatim(request) || !accepts(request, 'protobuf')) return preferring;
    const other = wantsJson ? 'protobuf' : 'json';
    if (accepts(preferring, other)) return preferring;
    // A server can always give the first choice, so only the cache takes the last. Servers rank a wildcard below it.
    const choices = rangesOf(preferring).map(({ encoding, as, text }) =>
      encoding && !as ? contentTypeOf(encoding) : text,
    );
    return withAccept(preferring, [...choices, `${contentTypeOf(other)};q=0.001`].join(', '));
  }

  /** Where the cache answers only the very Accept that filled it, tries the one of the settings before as well. */
  async send(asked: ApiRequest, request: ApiRequest, next: Handler): Promise<ApiResponse> {
    try {
      return await next(request);
    } catch (error) {
      const offline = error instanceof UnreachableError && (asked.rehearsal || !this.#link.online);
      if (!offline || !isRead(asked) || !isKeptVerbatim(asked)) throw error;
      const former = acceptOf(request) === acceptOf(asked) ? acceptingRewritable(asked, true) : asked;
      if (acceptOf(former) === acceptOf(request)) throw error;
      return next(former);
    }
  }

  /** Notes the encoding in which a read of whole objects was answered. */
  answered(request: ApiRequest, selected: readonly Selected[], response: ApiResponse): void {
    if (!isRead(request) || isPartial(request)) return;
    const { agent, caller, verb, options } = request;
    const inJson = suitsAllFilters(request, response);
    const needing = selected.filter(isJsonOnly);
    for (const { agents } of needing) {
      const reader = readerOf(request, agents.includes(agent) ? agent : '*');
      if (!inJson) this.#unfiltered.add(reader);
      else if (!this.#inJson.get(reader)) this.#inJson.set(reader, true);
    }
    const refills = needing.length > 0 && !inJson && caller.kind === 'node' && !request.impersonating;
    if (!refills || verb === 'watch' || options.continue !== '' || this.#refills.size >= MAX_REFILLS) return;
    const { url } = withQuery(request, {
      resourceVersion: undefined,
      resourceVersionMatch: undefined,
      limit: undefined,
    });
    this.#refills.set(url, { agent, headers: { accept: contentTypeOf('json'), 'accept-encoding': 'gzip' } });
  }

  /** The server has answered under these filters, so from now on the cache fills in the encodings that they need. */
  inForce(selection: readonly Selected[]): void {
    if (selection === this.#inForce) return;
    this.#inForce = selection;
    const readers = selection
      .filter((it) => it.enabled && isJsonOnly(it))
      .flatMap(({ filter, agents }) => filter.resources.flatMap((it) => agents.map((agent) => `${it} ${agent}`)));
    for (const reader of [...this.#inJson.keys(), ...readers]) {
      const needed = readers.includes(reader);
      if (this.#inJson.get(reader) !== needed) this.#inJson.set(reader, needed);
    }
  }

  /** The link is back: has the cache read in JSON what it lacked. What fails is left for the next time. */
  async refill(next: Handler): Promise<void> {
    this.#unfiltered.clear();
    for (const [url, { agent, headers }] of [...this.#refills]) {
      if (!this.#link.online) return;
      try {
        const request = ownRequest('GET', url, { headers, signal: AbortSignal.timeout(REFILL_TIMEOUT_MS) });
        const { body, status } = await next({ ...request, agent });
        if (!Buffer.isBuffer(body)) for await (const _ of body);
        if (status < 500) this.#refills.delete(url);
      } catch {}
    }
  }

  /** The filters that cannot apply until the link is back. That is known before any client has asked. */
  waiting(selection: readonly Selected[]): WaitingFilter[] {
    if (this.#link.online) return [];
    const waits = (reader: string): boolean => !this.#inJson.get(reader) || this.#unfiltered.has(reader);
    return selection
      .filter((it) => it.enabled && isJsonOnly(it))
      .flatMap(({ filter: { name, resources }, agents }) =>
        resources.flatMap((resource) => {
          const waiting = agents.filter((agent) => waits(`${resource} ${agent}`));
          const readers = waiting.includes('*') ? 'all agents' : waiting.join(', ');
          const message = `${name} waits for the link: it needs ${resource} in JSON, which the cache does not hold for ${readers}`;
          return waiting.length > 0 ? [{ filter: name, resource, message }] : [];
        }),
      );
  }

  #everInJson(request: ApiRequest): boolean {
    return this.#inJson.size > 0 && (this.#inJson.has(readerOf(request)) || this.#inJson.has(readerOf(request, '*')));
  }
}

export function isJsonOnly({ filter }: Selected): boolean {
  return needsJson([filter]);
}

/** False for whole objects in protobuf. */
export function suitsAllFilters(request: ApiRequest, { headers }: ApiResponse): boolean {
  return formatOf(header(headers, 'content-type'))?.encoding !== 'protobuf' || isPartial(request);
}

/** It asks for a Table or bare metadata, which no filter changes. */
export function isPartial(request: ApiRequest): boolean {
  return Boolean(rangesOf(request)[0]?.as);
}

/** Offers the server only what the chain can rewrite. */
function acceptingRewritable(request: ApiRequest, jsonOnly: boolean): ApiRequest {
  const ranges = rangesOf(request);
  const usable = ranges.filter(({ encoding, as }) => as !== '' || encoding === 'json' || (encoding && !jsonOnly));
  if (usable.length === ranges.length) return request;
  const texts = usable.map(({ text }) => text);
  if (usable.every(({ as }) => as !== '')) texts.push(contentTypeOf('json'));
  return withAccept(request, texts.join(', '));
}

/** The cache keeps a subresource, a Table, YAML or CBOR as bytes, under the request's Accept. */
function isKeptVerbatim(request: ApiRequest): boolean {
  const [first] = rangesOf(request);
  return request.target?.subresource !== '' || !first?.encoding || first.as === 'Table';
}

function accepts(request: ApiRequest, wanted: Encoding): boolean {
  return rangesOf(request).some(({ encoding, as }) => encoding === wanted && as === '');
}

function readerOf(request: ApiRequest, agent = request.agent): string {
  return `${qualifiedName(request.target as Target)} ${agent}`;
}

function rangesOf(request: ApiRequest): readonly MediaRange[] {
  return parseAccept(acceptOf(request));
}

function acceptOf({ headers }: ApiRequest): string {
  return header(headers, 'accept');
}

function withAccept(request: ApiRequest, accept: string): ApiRequest {
  return { ...request, headers: { ...request.headers, accept } };
}
