import type { Node } from 'kubernetes-types/core/v1.d.ts';
import { readBody } from './body.ts';
import type { ApiRequest, Caller, Handler, Headers } from './handler.ts';
import { parseRequestInfo } from './request.ts';
import { type Status, StatusError } from './status.ts';

/** The agent of the requests that the hub makes for itself. */
export const HUB_AGENT = 'outpost';

const MAX_ANSWER_BYTES = 64 << 20;

export interface OwnRequestOptions {
  readonly signal: AbortSignal;
  /** The node, unless given. */
  readonly caller?: Caller;
  readonly headers?: Headers;
  /** Sent as JSON. */
  readonly json?: unknown;
  /** Keeps an integer in the answer that does not fit a double as `JSON.rawJSON`, so that it can be sent back. */
  readonly exact?: boolean;
}

/** A request that starts here rather than with a client. */
export function ownRequest(method: string, url: string, options: OwnRequestOptions): ApiRequest {
  const body = options.json === undefined ? undefined : Buffer.from(JSON.stringify(options.json));
  return {
    ...parseRequestInfo(method, url),
    headers: {
      accept: 'application/json',
      'user-agent': HUB_AGENT,
      ...(body && { 'content-type': 'application/json' }),
      ...options.headers,
    },
    body,
    agent: HUB_AGENT,
    caller: options.caller ?? { kind: 'node' },
    impersonating: false,
    signal: options.signal,
  };
}

/** Asks in JSON. Anything but success throws a `StatusError` with the server's code and message. */
export async function callJson<T>(
  handle: Handler,
  method: string,
  url: string,
  options: OwnRequestOptions,
): Promise<T> {
  const response = await handle(ownRequest(method, url, options));
  const text = (await readBody(response.body, MAX_ANSWER_BYTES)).toString();
  if (response.status < 300) return JSON.parse(text, options.exact ? keepLongInteger : undefined) as T;
  const status: Partial<Status> = response.headers['content-type'] === 'application/json' ? JSON.parse(text) : {};
  throw new StatusError(
    response.status,
    status.reason ?? '',
    status.message ?? `${method} ${url}: HTTP ${response.status}`,
  );
}

function keepLongInteger(_key: string, value: unknown, { source }: { source?: string } = {}): unknown {
  return source && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value;
}

/** Sets annotations of a Node. `null` removes one. */
export function annotateNode(handle: Handler, name: string, annotations: Record<string, string | null>): Promise<Node> {
  return callJson(handle, 'PATCH', `/api/v1/nodes/${encodeURIComponent(name)}`, {
    signal: AbortSignal.timeout(60_000),
    headers: { 'content-type': 'application/merge-patch+json' },
    json: { metadata: { annotations } },
  });
}
