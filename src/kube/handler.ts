import type { Body, Meter } from './body.ts';
import type { RequestInfo } from './request.ts';
import type { Status } from './status.ts';

/** Names are in lower case. Hop-by-hop headers, `host` and `authorization` are never among them. */
export type Headers = Readonly<Record<string, string | string[] | undefined>>;

/** The headers that are about one connection, and so end at the hub. */
export const HOP_BY_HOP: ReadonlySet<string> = new Set([
  'connection',
  'expect',
  'http2-settings',
  'keep-alive',
  'proxy-authenticate',
  'proxy-authorization',
  'proxy-connection',
  'te',
  'trailer',
  'transfer-encoding',
  'upgrade',
]);

/** Whose credentials go upstream. Only the server knows which user an `authorization` stands for. */
export type Caller =
  | { readonly kind: 'node' }
  | { readonly kind: 'token'; readonly authorization: string }
  | { readonly kind: 'anonymous' };

export interface ApiRequest extends RequestInfo {
  readonly headers: Headers;
  readonly body?: Body;
  /** The User-Agent up to its first slash, in lower case. It selects filters and caching, and proves nothing. */
  readonly agent: string;
  readonly caller: Caller;
  /** It carries an `Impersonate-*` header, so the answer is for somebody other than the caller. */
  readonly impersonating: boolean;
  /** Aborts when nobody waits for the answer any more. It reaches everything that the request opened. */
  readonly signal: AbortSignal;
  /** For a watch: where the server is unreachable, answer once it is back or `timeoutSeconds` have passed. */
  readonly waitForLink?: boolean;
  /** Asked only to learn what an outage would do. It never reaches a server, and nothing is counted, kept or queued. */
  readonly rehearsal?: boolean;
  /** A stage that keeps more than a few kilobytes for the request says so here. The node's requests have none. */
  readonly meter?: Meter;
}

export interface ApiResponse {
  readonly status: number;
  readonly headers: Headers;
  /** A stage that does not pass a body on reads it to its end, or aborts the request that it belongs to. */
  readonly body: Body;
  /** The request's, on an answer from a server, so that whatever reads the body can count what it keeps. */
  readonly meter?: Meter;
}

/** Rejects with a `StatusError` for the client to see; with an `UnreachableError` when no server answered. */
export type Handler = (request: ApiRequest) => Promise<ApiResponse>;

export type Stage = (next: Handler) => Handler;

/** The first stage sees a request first and its response last. */
export function compose(stages: readonly (Stage | undefined)[], last: Handler): Handler {
  return stages.reduceRight((next, stage) => stage?.(next) ?? next, last);
}

export function header(headers: Headers, name: string): string {
  const value = headers[name] ?? '';
  return typeof value === 'string' ? value : value.join(', ');
}

/** Marks the hub's own answer to a write that waits for delivery. */
export const QUEUED: Headers = { 'cache-status': 'outpost; detail=queued' };

/** Such an answer tells nothing about the cluster. */
export function isQueued({ headers }: ApiResponse): boolean {
  return headers['cache-status'] === QUEUED['cache-status'];
}

/** doctor keeps no bodies. It asks whether a write like the caller's last one to this URL would be answered. */
export function isBodilessRehearsal({ rehearsal, body }: ApiRequest): boolean {
  return rehearsal === true && body === undefined;
}

/** Says yes to such a question. */
export const REHEARSED: ApiResponse = { status: 200, headers: {}, body: Buffer.alloc(0) };

/** Watches come back at random within this time of the link. */
export const RETURN_SPREAD_MS = 400;

/** Whether the API server can be reached. */
export interface Link {
  readonly online: boolean;
  /** Returns the function that stops the calls. */
  onChange(listener: (online: boolean) => void): () => void;
}

/** In JSON, which every client reads whatever it asked for. */
export function statusResponse(status: Status): ApiResponse {
  const body = Buffer.from(`${JSON.stringify(status)}\n`);
  return { status: status.code, headers: { 'content-type': 'application/json' }, body };
}
