import { type ApiRequest, type ApiResponse, header } from '../kube/handler.ts';
import { pathOf, type RequestInfo, type Target } from '../kube/request.ts';

/** A write whose body can be read again. */
export type Write = ApiRequest & { readonly body: Buffer; readonly target: Target };

/** One kind of write that the journal accepts offline. Each is a file in `kinds/`, listed in `journal.ts`. */
export interface WriteKind {
  matches(request: RequestInfo): boolean;
  /** A pod may queue a write only in a scope where the server has accepted one from it. */
  scopeOf(target: Target): string;
  /** Undefined for a write that the hub cannot promise to deliver exactly once. */
  draft(write: Write): Draft | undefined;
}

export interface Draft {
  readonly queued: QueuedWrite;
  /** What the caller is told once the write is on disk. */
  readonly receipt: ApiResponse;
  /** The name is the hub's, so the server cannot recognise the write as a repeat of the original request. */
  readonly named?: boolean;
}

/** A write as it waits on disk. Its fields are part of the store's format. */
export interface QueuedWrite {
  readonly method: string;
  readonly url: string;
  readonly contentType: string;
  readonly userAgent: string;
  /** Base64. */
  readonly body: string;
  /** The path of the object. Writes of one object are delivered in order. */
  readonly event: string;
  /** For a patch: the fields that it sets. A later patch of the same fields replaces this one. */
  readonly sets?: string;
}

export function queuedWriteOf({ method, url, headers, target }: Write, body: Buffer, name: string): QueuedWrite {
  return {
    method,
    url,
    contentType: header(headers, 'content-type'),
    userAgent: header(headers, 'user-agent'),
    body: body.toString('base64'),
    event: pathOf({ ...target, name }),
  };
}
