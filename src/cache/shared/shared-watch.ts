import type { ApiRequest } from '../../kube/handler.ts';
import type { WatchEvent } from '../../wire/watch.ts';
import { type Cursor, expired, timeoutOf } from '../read/cursor.ts';
import type { View } from '../views/view.ts';
import type { WatchCache } from '../views/watch-cache.ts';
import type { SharedView } from './shared-view.ts';

/** One reader's watch on a shared view. It pulls at its own pace, and ends if it falls out of the view's history. */
export async function* sharedWatch(
  shared: SharedView,
  view: View,
  content: WatchCache,
  cursor: Cursor,
  request: ApiRequest,
): AsyncGenerator<WatchEvent[]> {
  const { signal, options } = request;
  let bookmarks = content.bookmarks;
  let over = false;
  let news = true;
  let wake = (): void => {};
  const alert = (): void => {
    news = true;
    wake();
  };
  const end = (): void => {
    if (!over) shared.readers--;
    over = true;
    alert();
  };
  const timer = setTimeout(end, timeoutOf(request));
  const stops = [content.onChange(alert), shared.onChange(alert), content.lend(request.meter, 'changes')];
  signal.addEventListener('abort', end);
  shared.readers++;
  try {
    yield* cursor.initialEvents();
    while (!signal.aborted) {
      if (!news) await new Promise<void>((resolve) => (wake = resolve));
      news = false;
      const last = over || shared.problem !== undefined;
      const events = cursor.take();
      if (!events) return;
      if (content.closed && !last) {
        return yield [...events, expired(shared.encoding, cursor.position, view.head.resourceVersion)];
      }
      if (options.allowWatchBookmarks && !content.closed && (last || bookmarks !== content.bookmarks)) {
        bookmarks = content.bookmarks;
        cursor.advance(view.head.resourceVersion);
        events.push(cursor.bookmark());
      }
      if (events.length > 0) yield events;
      if (last) return;
    }
  } finally {
    end();
    clearTimeout(timer);
    for (const stop of stops) stop();
    signal.removeEventListener('abort', end);
  }
}
