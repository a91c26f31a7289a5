import type { Principal } from '../auth/principal.ts';
import { type ApiRequest, type ApiResponse, type Headers, header } from '../kube/handler.ts';
import { pathOf, type RequestInfo, type Target } from '../kube/request.ts';

/** A write whose body can be read again. */
export type Write = ApiRequest & { readonly body: Buffer; readonly target: Target };

/** One kind of write that the journal accepts offline. Each is one file, and has an outbox of its own. */
export interface WriteKind {
  /** `status` shows it, and its writes are stored under it, so it never changes. */
  readonly name: string;
  matches(request: RequestInfo): boolean;
  /** Whose writes these are. Anybody's, unless given. */
  isFor?(principal: Principal): boolean;
  /** A caller may queue a write only in a scope where the server has accepted one from it. */
  scopeOf(target: Target): string;
  /** Every cluster lets a node make this write, so the node needs no earlier one. */
  readonly nodeMayAlways?: boolean;
  /** Undefined for a write that the hub cannot promise to deliver. A rehearsal calls it too, so it changes nothing. */
  draft(write: Write, context: DraftContext): Draft | undefined | Promise<Draft | undefined>;
  /** True for a write that is to be queued although the link is up, since it needs `deliver`. */
  queuesOnline?(write: Write): boolean;
  /**
   * Takes the place of sending the write as it came. It may be cut at any point and is then run again from its start.
   * If it throws a 409, a 429 or a 5xx it is tried again, and after a 401 with the author's next token. Any other
   * `StatusError` gives the write up.
   */
  deliver?(write: QueuedWrite, delivery: Delivery): Promise<void>;
  /** While the link is up, the author's other requests wait until its writes of this kind have been delivered. */
  readonly holdsAuthor?: boolean;
}

export interface DraftContext {
  /** The JSON that the author would get offline for this URL, before filters. Undefined unless that is a 200. */
  cached<T>(url: string): Promise<T | undefined>;
  /** The author's writes of this kind that wait for the path of this write, oldest first. */
  waiting(): QueuedWrite[];
}

/** Requests with the author's credential. Anything but success throws a `StatusError`. */
export interface Delivery {
  /** Asks in JSON, past the cache and the filters. An integer that does not fit a double comes as `JSON.rawJSON`. */
  call<T>(method: string, url: string, json?: unknown, headers?: Headers): Promise<T>;
  /** Sends a write as it was queued. The author's cached copy of the object becomes the server's reply. */
  send(write: QueuedWrite): Promise<void>;
}

export interface Draft {
  readonly queued: QueuedWrite;
  /** What the caller is told once the write is on disk. The cache keeps nothing of it. */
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
  /** For a patch: what it sets, in its kind's own words. A later write of the object with the same `sets` replaces it. */
  readonly sets?: string;
  /** Any JSON that its kind needs for the delivery. */
  readonly note?: unknown;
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
