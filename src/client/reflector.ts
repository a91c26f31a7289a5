import { setTimeout as sleep } from 'node:timers/promises';
import { type ApiResponse, type Handler, header } from '../kube/handler.ts';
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
  /** The resourceVersion of a state that the sink has already, which saves the first list. */
  readonly resumeFrom?: string;
  readonly signal: AbortSignal;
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
const FIRST_DELAY_MS = 200;
const LONGEST_DELAY_MS = 15_000;
/** A missing permission may stay missing for good, and links are metered. */
const LONGEST_FORBIDDEN_DELAY_MS = 300_000;
/** A watch that lasts this long has worked, even if nothing happened. */
const STEADY_MS = 1000;

/** Lists, then watches, as the node, until the signal aborts. It never rejects. */
export async function reflect(handle: Handler, what: ListWatch, sink: ReflectorStore): Promise<void> {
  const { signal } = what;
  const request = ownRequest('GET', what.url, { signal, headers: { accept: what.accept, 'accept-encoding': 'gzip' } });
  let version = what.resumeFrom || undefined;

  async function list(): Promise<void> {
    sink.listing?.();
    let head: ListHead | undefined;
    do {
      const response = await handle(withQuery(request, { limit: PAGE_SIZE, continue: head?.continue }));
      const { body } = frameList(response) ?? (await refusal(response));
      head = await body.read((batch) => sink.items(batch));
    } while (head.continue);
    sink.listed(head);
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
      if (events.length > 0) sink.events(events);
      version = events.at(-1)?.object.meta.resourceVersion || version;
      if (error) throw statusError(error.object);
    }
  }

  for (let delay = 0; !signal.aborted; ) {
    let watchedFrom = Infinity;
    let longest = LONGEST_DELAY_MS;
    try {
      if (version === undefined) await list();
      watchedFrom = performance.now();
      await watch();
    } catch (error) {
      if (signal.aborted) return;
      const status = error instanceof StatusError ? error.status : undefined;
      if (status && isHistoryLost(status)) version = undefined;
      else {
        if (status?.code === 403) longest = LONGEST_FORBIDDEN_DELAY_MS;
        watchedFrom = Infinity;
        sink.failed(error as Error);
      }
    }
    const steady = performance.now() - watchedFrom >= STEADY_MS;
    delay = steady ? 0 : Math.min(longest, delay * 2 || FIRST_DELAY_MS);
    await sleep(delay * (0.5 + Math.random() / 2), undefined, { signal }).catch(() => {});
  }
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
