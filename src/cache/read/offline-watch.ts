import { setTimeout as sleep } from 'node:timers/promises';
import type { Clock } from '../../base/clock.ts';
import { until } from '../../base/notifier.ts';
import { type ApiRequest, type Handler, type Link, RETURN_SPREAD_MS } from '../../kube/handler.ts';
import { withQuery } from '../../kube/request.ts';
import type { MediaRange } from '../../wire/encoding.ts';
import { bufferResponse, frameWatch } from '../../wire/framing.ts';
import { expiredEvent, type WatchEvent } from '../../wire/watch.ts';
import { type Cursor, timeoutOf } from './cursor.ts';

/** Where a watch that began offline goes on. */
interface Uplink {
  readonly link: Link;
  readonly clock: Clock;
  readonly resume: Handler | undefined;
}

/** What the view has, then silence, then the server's events from where the view ended. */
export async function* offlineWatch(
  cursor: Cursor,
  request: ApiRequest,
  range: MediaRange,
  { link, clock, resume }: Uplink,
): AsyncGenerator<WatchEvent[]> {
  const deadline = clock.now() + timeoutOf(request);
  yield* cursor.initialEvents();
  const missed = cursor.take();
  if (!missed) return;
  // Until they are sent, the events keep the whole view's bytes in memory.
  const giveBack = cursor.lend('changes');
  cursor.close();
  try {
    yield missed;
  } finally {
    giveBack?.();
  }
  if (!resume || !(await until(() => link.online, link, deadline - clock.now(), request.signal))) return;
  await sleep(Math.random() * RETURN_SPREAD_MS);

  const rest = withQuery(request, {
    resourceVersion: cursor.position,
    resourceVersionMatch: undefined,
    sendInitialEvents: undefined,
    timeoutSeconds: String(Math.max(1, Math.ceil((deadline - clock.now()) / 1000))),
  });
  const response = await resume({ ...rest, headers: { ...request.headers, accept: range.text }, waitForLink: true });
  const framed = frameWatch(response);
  if (framed) return yield* framed.body.events;
  // On anything else the watch just ends, and the client's next one gets the server's own answer.
  await bufferResponse(response);
  if (response.status === 410) yield [expiredEvent(range.encoding ?? 'json', 'too old resource version')];
}
