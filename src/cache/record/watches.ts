import { setTimeout as sleep } from 'node:timers/promises';
import type { Changing } from '../../base/notifier.ts';
import type { ApiRequest } from '../../kube/handler.ts';
import { compareVersions, namesVersion } from '../../kube/query.ts';
import { UnreachableError } from '../../kube/status.ts';
import { endsInitialEvents, type WatchEvent } from '../../wire/watch.ts';
import type { RelistBackOff } from '../views/feeds.ts';
import { idOf, type ViewKey } from '../views/view-key.ts';
import type { Listing, Views } from '../views/views.ts';
import { isForm } from './lists.ts';
import { dropCopy } from './replies.ts';

/** What a watch may bring while its view is being listed again. */
const MAX_BACKLOG_BYTES = 8 << 20;
const WAIT_MS = 1000;

export interface WatchContext {
  readonly views: Views;
  readonly relists: RelistBackOff;
  /** Tells when more may be cached than before. */
  readonly selection: Changing;
  /** The views' `sequence` when the watch left for the server. */
  readonly askedAt: number;
  /** Lists the latest state into the view, as the watch's caller. Resolves to its resourceVersion. */
  relist(viewKey: ViewKey, request: ApiRequest): Promise<string>;
}

/** Passes a watch's events on, and records them from the moment at which `viewKey` names a view for them. */
export async function* recordWatch(
  context: WatchContext,
  request: ApiRequest,
  events: AsyncIterable<WatchEvent[]>,
  viewKey: () => ViewKey | undefined,
): AsyncGenerator<WatchEvent[]> {
  const { resourceVersion, sendInitialEvents } = request.options;
  let position = namesVersion(resourceVersion) && !sendInitialEvents ? resourceVersion : '';
  let untouched = true;
  let recorder: WatchRecorder | undefined;
  const begin = (): void => {
    const wanted = viewKey();
    if (!wanted) return;
    stopWaiting();
    recorder = new WatchRecorder(context, wanted, request, position, untouched && sendInitialEvents === true);
  };
  const stopWaiting = context.selection.onChange(begin);
  try {
    begin();
    for await (const batch of events) {
      if (!recorder) begin();
      if (recorder) recorder.take(batch);
      else {
        untouched = false;
        position = positionAfter(batch, position);
      }
      yield batch;
    }
  } finally {
    stopWaiting();
    recorder?.end();
  }
}

/** Initial events come in no order, so only a bookmark places a watch that began with them. */
function positionAfter(batch: WatchEvent[], position: string): string {
  const last = batch.findLast(({ type }) => (position === '' ? type === 'BOOKMARK' : type !== 'ERROR'));
  return last?.object.meta.resourceVersion ?? position;
}

/** Extends a view with a watch's events, and lists it again where they do not continue from it. */
class WatchRecorder {
  readonly #context: WatchContext;
  readonly #viewKey: ViewKey;
  readonly #request: ApiRequest;
  readonly #id: string;
  readonly #unwatch: () => void;
  /** The highest resourceVersion that the client has seen. */
  #position: string;
  /** The initial events of a streaming list, until their end. */
  #initial: { readonly listing: Listing; whole: boolean } | undefined;
  /** Whether `#position` is known. For a watch with no resourceVersion it is not, until the view is listed again. */
  #placed: boolean;
  #backlog: { readonly from: string; readonly events: WatchEvent[]; bytes: number } | undefined;
  #relisting = false;
  #ended = false;

  /** `streaming` says that the initial events of a streaming list come next. */
  constructor(context: WatchContext, viewKey: ViewKey, request: ApiRequest, position: string, streaming: boolean) {
    const { views, askedAt } = context;
    this.#context = context;
    this.#viewKey = viewKey;
    this.#request = request;
    this.#id = idOf(viewKey);
    this.#placed = position !== '';
    this.#position = position;
    this.#unwatch = views.feeds.watch(this.#id, () => this.#initial || this.#relisting || this.#extend([], false));
    if (streaming) this.#initial = { listing: views.listing(viewKey, askedAt), whole: true };
    else this.#extend([], this.#placed && !views.index.get(this.#id)?.head.drifting);
  }

  end(): void {
    this.#ended = true;
    this.#initial?.listing.discard();
    this.#unwatch();
  }

  take(batch: WatchEvent[]): void {
    const error = batch.findIndex(({ type }) => type === 'ERROR');
    let events = error < 0 ? batch : batch.slice(0, error);
    this.#ended ||= events.length > 0 && !isForm(this.#viewKey, (events[0] as WatchEvent).object.type);
    if (!this.#ended && this.#initial) events = this.#takeInitial(this.#initial, events);
    if (!this.#ended && events.length > 0) this.#extend(events, true);
    this.#ended ||= error >= 0;
  }

  /** Returns the events that follow the initial ones. */
  #takeInitial(initial: { readonly listing: Listing; whole: boolean }, events: WatchEvent[]): WatchEvent[] {
    for (const [index, event] of events.entries()) {
      if (event.type === 'ADDED') initial.listing.add(event.object);
      else if (endsInitialEvents(event)) {
        const { meta, type } = event.object;
        const listKind = this.#context.views.index.get(this.#id)?.head.listKind ?? `${type.kind}List`;
        this.#position = meta.resourceVersion;
        this.#placed = true;
        if (initial.whole) initial.listing.commit({ resourceVersion: meta.resourceVersion, type, listKind });
        else initial.listing.discard();
        this.#initial = undefined;
        this.#extend([], true);
        return events.slice(index + 1);
      } else if (event.type !== 'BOOKMARK') initial.whole = false;
    }
    return [];
  }

  /** With `proof`, a gap between view and watch means that the client has seen more, so the view becomes stale. */
  #extend(events: WatchEvent[], proof: boolean): void {
    if (this.#ended) return;
    const { views } = this.#context;
    const from = this.#position;
    for (const { object } of events) {
      if (compareVersions(object.meta.resourceVersion, this.#position) > 0)
        this.#position = object.meta.resourceVersion;
    }
    if (this.#placed && views.extend(this.#id, from, events)) {
      for (const { type, object } of events) if (type !== 'BOOKMARK') dropCopy(views, this.#viewKey, object);
      return;
    }
    const view = views.index.get(this.#id);
    if (view && proof && compareVersions(view.head.resourceVersion, this.#position) < 0) views.markStale(view);
    if (this.#backlog) {
      this.#backlog.events.push(...events);
      for (const { object } of events) this.#backlog.bytes += object.bytes.length;
      if (this.#backlog.bytes > MAX_BACKLOG_BYTES) this.#backlog = undefined;
      this.#request.meter?.hold(this, this.#backlog?.bytes ?? 0);
    }
    if (!this.#relisting) void this.#relist();
  }

  async #relist(): Promise<void> {
    const { views, relists, relist } = this.#context;
    const { signal } = this.#request;
    const inStep = (): boolean => this.#placed && views.extend(this.#id, this.#position, []);
    this.#relisting = true;
    while (!this.#ended && !signal.aborted && !inStep()) {
      if (views.saving && relists.hasRoom(this.#viewKey) && relists.start(this.#id)) {
        const from = this.#position;
        this.#backlog = { from, events: [], bytes: 0 };
        try {
          const listed = await relists.during(this.#viewKey, relist(this.#viewKey, this.#request));
          // The latest state is older than what the client has: its versions are from before a restore of etcd.
          this.#ended ||= compareVersions(listed, from) < 0;
          this.#placed = true;
          if (this.#backlog) views.extend(this.#id, from, this.#backlog.events);
        } catch (error) {
          if (error instanceof UnreachableError) relists.forgive(this.#id);
        }
        this.#backlog = undefined;
        this.#request.meter?.hold(this, 0);
        if (inStep()) break;
      }
      await sleep(WAIT_MS, undefined, { signal, ref: false }).catch(() => {});
    }
    this.#relisting = false;
  }
}
