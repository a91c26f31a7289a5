import { setTimeout as sleep } from 'node:timers/promises';
import { until } from '../../base/notifier.ts';
import { type ApiRequest, type Handler, type Link, RETURN_SPREAD_MS } from '../../kube/handler.ts';
import { withQuery } from '../../kube/request.ts';
import type { MediaRange } from '../../wire/encoding.ts';
import { bufferResponse, frameWatch } from '../../wire/framing.ts';
import { expiredEvent, type WatchEvent } from '../../wire/watch.ts';
import { type Cursor, deadlineOf } from './cursor.ts';

/** Where a watch that began offline goes on. */
export interface Uplink {
  readonly link: Link;
  readonly handle: Handler;
}

/** What the view has, then silence, then the server's events from where the view ended. */
export async function* offlineWatch(
  cursor: Cursor,
  request: ApiRequest,
  range: MediaRange,
  { link, handle }: Uplink,
): AsyncGenerator<WatchEvent[]> {
  const deadline = deadlineOf(request);
  yield* cursor.initialEvents();
  const missed = cursor.take();
  if (!missed) return;
  // An event's bytes are a slice of the whole view's.
  const giveBack = cursor.lend('changes');
  cursor.close();
  try {
    yield missed;
  } finally {
    giveBack?.();
  }
  if (!(await until(() => link.online, link, deadline - performance.now(), request.signal))) return;
  await sleep(Math.random() * RETURN_SPREAD_MS);

  const rest = withQuery(request, {
    resourceVersion: cursor.position,
    resourceVersionMatch: undefined,
    sendInitialEvents: undefined,
    timeoutSeconds: String(Math.max(1, Math.ceil((deadline - performance.now()) / 1000))),
  });
  const response = await handle({ ...rest, headers: { ...request.headers, accept: range.text }, waitForLink: true });
  const framed = frameWatch(response);
  if (framed) return yield* framed.body.events;
  // On anything else the watch just ends, and the client's next one gets the server's own answer.
  await bufferResponse(response);
  if (response.status === 410) yield [expiredEvent(range.encoding ?? 'json', 'too old resource version')];
}
