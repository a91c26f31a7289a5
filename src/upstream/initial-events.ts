import { setTimeout as sleep } from 'node:timers/promises';
import { listFor } from '../client/relist.ts';
import { type ApiRequest, type Handler, header } from '../kube/handler.ts';
import { parseAccept } from '../wire/encoding.ts';
import type { ListBody } from '../wire/list.ts';
import { malformed } from '../wire/malformed.ts';
import { bookmark, type WatchBody, WatchEvent } from '../wire/watch.ts';

/** A refusal follows the headers at once. Only an older server with nothing to send lets this time pass. */
const REFUSAL_MS = 200;

/** The watch's events, unless the first is an ERROR. */
export async function unlessRefused({ events }: WatchBody): Promise<AsyncIterable<WatchEvent[]> | undefined> {
  const batches = events[Symbol.asyncIterator]();
  const first = batches.next();
  const early = await Promise.race([first.catch(() => undefined), sleep(REFUSAL_MS)]);
  if (early?.value?.[0]?.type === 'ERROR') {
    await batches.return?.();
    return undefined;
  }
  return (async function* (): AsyncGenerator<WatchEvent[]> {
    const { done, value } = await first;
    if (done) return;
    yield value;
    yield* { [Symbol.asyncIterator]: (): typeof batches => batches };
  })();
}

/**
 * A watch's initial events once more, with a bookmark at their end, which not every server would send. Listing at
 * the version of their first run loses no later event; where that history is gone, the latest list still leads to the
 * right state. Undefined where the caller may not list, or reads a table.
 */
export async function initialEventsAgain(
  next: Handler,
  watch: ApiRequest,
  snapshot: string,
): Promise<AsyncIterable<WatchEvent[]> | undefined> {
  if (parseAccept(header(watch.headers, 'accept'))[0]?.as === 'Table') return undefined;
  const exact = snapshot && (await listFor(next, watch, { resourceVersion: snapshot, resourceVersionMatch: 'Exact' }));
  const list = exact || (await listFor(next, watch, {}));
  return list && asEvents(list);
}

async function* asEvents(list: ListBody): AsyncGenerator<WatchEvent[]> {
  const events: WatchEvent[] = [];
  const observed = list.observe({
    items(batch): void {
      for (const item of batch) events.push(new WatchEvent('ADDED', item));
    },
    end({ type, resourceVersion }): void {
      events.push(bookmark(list.encoding, { ...type, kind: type.kind.replace(/List$/, '') }, resourceVersion));
    },
  });
  for await (const _ of observed) yield events.splice(0);
  if (events.at(-1)?.type !== 'BOOKMARK') throw malformed('it is not a list');
  yield events;
}
