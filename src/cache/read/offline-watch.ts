import { setTimeout as sleep } from 'node:timers/promises';
import type { Clock } from '../../base/clock.ts';
import { Notifier, until } from '../../base/notifier.ts';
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
  /** Has a leader fill the view, where one can, until the returned function is called. */
  fill(): (() => void) | undefined;
}

/** What the view has, then silence or a leader's events, then the server's events from where the view ended. */
export async function* offlineWatch(
  cursor: Cursor,
  request: ApiRequest,
  range: MediaRange,
  uplink: Uplink,
): AsyncGenerator<WatchEvent[]> {
  const { link, clock, resume } = uplink;
  const deadline = clock.now() + timeoutOf(request);
  yield* cursor.initialEvents();
  if (!(yield* fromLeader(cursor, deadline, request.signal, uplink))) return;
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

/** The changes that a leader brings while the link is down. Returns false where the watch has to end. */
async function* fromLeader(
  cursor: Cursor,
  deadline: number,
  signal: AbortSignal,
  { link, clock, fill }: Uplink,
): AsyncGenerator<WatchEvent[], boolean> {
  const { content } = cursor;
  const stopFilling = content && fill();
  if (!stopFilling) return true;
  const news = new Notifier();
  const stops = [stopFilling, cursor.lend('changes'), ...[link, content].map((it) => it.onChange(() => news.notify()))];
  try {
    while (!link.online) {
      const events = cursor.take();
      if (events?.length) yield events;
      if (!events || content.closed || signal.aborted || clock.now() >= deadline) return false;
      await until(() => link.online || content.closed || cursor.isBehind, news, deadline - clock.now(), signal);
    }
    return true;
  } finally {
    for (const stop of stops) stop?.();
  }
}
