import { setTimeout as sleep } from 'node:timers/promises';
import { type BackOff, backOff } from '../base/back-off.ts';
import type { Clock } from '../base/clock.ts';
import { type ApiRequest, type ApiResponse, type Handler, header } from '../kube/handler.ts';
import { ownRequest } from '../kube/own-request.ts';
import { withQuery } from '../kube/request.ts';
import { type Status, StatusError } from '../kube/status.ts';
import { formatOf } from '../wire/encoding.ts';
import { bufferResponse, frameList, frameWatch } from '../wire/framing.ts';
import type { ListHead } from '../wire/list.ts';
import { type RawObject, readObject } from '../wire/raw-object.ts';
import { readStatus, type WatchEvent } from '../wire/watch.ts';

export interface ListWatch {
  /** The list's path, with any selectors. */
  readonly url: string;
  readonly accept: string;
  /** The resourceVersion of a state that the store has already, which saves the first list. */
  readonly resumeFrom?: string;
  readonly signal: AbortSignal;
  readonly clock: Clock;
}

export interface ReflectorStore {
  /** A list begins. Forget the items of any that did not reach `listed`. */
  listing?(): void;
  items(batch: RawObject[]): void;
  /** The items since `listing` are the whole state. */
  listed(head: ListHead): void;
  /** Bookmarks are among them; errors never are. */
  events(batch: WatchEvent[]): void;
  /** It will be tried again. */
  failed(error: Error): void;
}

const PAGE_SIZE = '500';
const RETRIES: BackOff = { firstMs: 200, longestMs: 15_000, jitter: 0.5 };
/** A missing permission may stay missing for good, and links are metered. */
const FORBIDDEN_RETRIES: BackOff = { ...RETRIES, longestMs: 300_000 };
/** A watch that lasts this long has worked, even if nothing happened. */
const STEADY_MS = 1000;

/** Lists, then watches, as the node, until the signal aborts. It never rejects. */
export async function reflect(handle: Handler, what: ListWatch, store: ReflectorStore): Promise<void> {
  const { signal, clock } = what;
  const request = ownRequest('GET', what.url, { signal, headers: { accept: what.accept, 'accept-encoding': 'gzip' } });
  let version = what.resumeFrom || undefined;

  async function list(): Promise<void> {
    store.listing?.();
    const head = await listPages(handle, request, (batch) => store.items(batch));
    store.listed(head);
    version = head.resourceVersion;
  }

  async function watch(): Promise<void> {
    const timeoutSeconds = String(300 + Math.floor(Math.random() * 300));
    const query = { watch: 'true', allowWatchBookmarks: 'true', resourceVersion: version, timeoutSeconds };
    const response = await handle(withQuery(request, query));
    const { body } = frameWatch(response) ?? (await refusal(response));
    for await (const batch of body.events) {
      const error = batch.find((event) => event.type === 'ERROR');
      const events = error ? batch.slice(0, batch.indexOf(error)) : batch;
      if (events.length > 0) store.events(events);
      version = events.at(-1)?.object.meta.resourceVersion || version;
      if (error) throw statusError(error.object);
    }
  }

  for (let failures = 0, before = RETRIES; !signal.aborted;) {
    let watchedFrom = Infinity;
    let retries = RETRIES;
    try {
      if (version === undefined) await list();
      watchedFrom = clock.now();
      await watch();
    } catch (error) {
      if (signal.aborted) return;
      const status = error instanceof StatusError ? error.status : undefined;
      if (status && isHistoryLost(status)) version = undefined;
      else {
        if (status?.code === 403) retries = FORBIDDEN_RETRIES;
        watchedFrom = Infinity;
        store.failed(error as Error);
      }
    }
    // A server that is starting refuses for a moment, which must not inherit the long waits of the outage before.
    failures = clock.now() - watchedFrom >= STEADY_MS ? 0 : retries === before ? failures + 1 : 1;
    before = retries;
    await sleep(backOff(retries, failures), undefined, { signal }).catch(() => {});
  }
}

/** Reads a list to its last page, and returns that page's head. A refusal throws a `StatusError`. */
export async function listPages(
  handle: Handler,
  request: ApiRequest,
  take: (batch: RawObject[]) => void,
): Promise<ListHead> {
  let head: ListHead | undefined;
  do {
    const response = await handle(withQuery(request, { limit: PAGE_SIZE, continue: head?.continue }));
    const { body } = frameList(response) ?? (await refusal(response));
    head = await body.read(take);
  } while (head.continue);
  return head;
}

/** The version is too old, or, after a restore of etcd, newer than any that the server has. */
function isHistoryLost(status: Status): boolean {
  return status.code === 410 || (status.code === 504 && status.message.includes('Too large resource version'));
}

async function refusal(response: ApiResponse): Promise<never> {
  const { body, headers, status } = await bufferResponse(response);
  const format = formatOf(header(headers, 'content-type'));
  if (format) throw statusError(readObject(format.encoding, body), status);
  throw new StatusError(status === 200 ? 502 : status, '', `HTTP ${status}, in neither JSON nor protobuf`);
}

function statusError(object: RawObject, code?: number): StatusError {
  const status = readStatus(object);
  return new StatusError(code ?? status.code, status.reason, status.message);
}
