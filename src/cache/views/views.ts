import { crc32 } from 'node:zlib';
import { NODE } from '../../auth/principal.ts';
import type { Clock } from '../../base/clock.ts';
import { Notifier } from '../../base/notifier.ts';
import type { Log } from '../../base/telemetry.ts';
import { compareVersions, storageKey } from '../../kube/query.ts';
import type { Entry, EntryType } from '../../store/entries.ts';
import type { StoredView } from '../../store/protocol.ts';
import { DamageError } from '../../store/seal.ts';
import type { Store } from '../../store/store.ts';
import { StallError } from '../../store/thread.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import type { WatchEvent } from '../../wire/watch.ts';
import { Feeds } from './feeds.ts';
import {
  contentOf,
  type Description,
  isStale,
  overBudget,
  replay,
  type View,
  type ViewHead,
  type ViewState,
} from './view.ts';
import { ViewIndex } from './view-index.ts';
import { idOf, isKubeletsPodList, isVital, type ViewKey } from './view-key.ts';
import { detached, WatchCache } from './watch-cache.ts';

/** A use is saved only once it is this much later than the last, so that reading does not wear the disk. */
const USE_SAVED_EVERY_SECONDS = 3600;
/** How `idOf` begins for a view of the node. */
const NODES_IDS = `[${JSON.stringify(NODE.owner)},`;

/** A list on its way into a view. Nothing changes before `commit`. */
export interface Listing {
  add(object: RawObject): void;
  addBody(body: Buffer): void;
  commit(description: Description): void;
  discard(): void;
}

/** The registry of all views. Only it changes a view's state, and each change goes to the store. */
export class Views {
  readonly index = new ViewIndex();
  readonly feeds = new Feeds();
  /** The view, or its size on disk, is new. */
  readonly grown = new Notifier<[View]>();
  /** Objects may have left the view, just now or before a bookmark. */
  readonly shrunk = new Notifier<[View]>();
  /** The server has sent an object for a view, in a list or an event. */
  readonly received = new Notifier<[ViewKey, RawObject]>();
  /** The disk takes writes again, or its file is not as the store left it. */
  readonly disk = new Notifier<['recovered' | 'disturbed']>();
  /** The sequence of the last confirmation. */
  sequence = 0;
  /** Stands still while the link is down, so that nothing ages in an outage. */
  onlineSeconds = 0;
  /** The size of all views on disk. */
  bytes = 0;
  /** How often the disk lost a view. */
  losses = 0;

  readonly #store: Store;
  readonly #log: Log;
  readonly #clock: Clock;
  readonly #canRefill: () => boolean;
  /** The ids of the shared views, whose objects stay in memory. */
  readonly #pinned = new Set<string>();
  /** The views that are in memory for having been read, oldest first. True if read since the last `releaseIdle`. */
  readonly #recent = new Map<View, boolean>();
  readonly #savedUse = new WeakMap<View, number>();
  readonly #reported = new WeakSet<View>();
  /** The last sequence of the run before. If that was killed, its bookmarks are lost. */
  #inherited = 0;

  /** `canRefill` says whether the server could fill a view again, so that a damaged one may be given up. */
  constructor(store: Store, log: Log, clock: Clock, canRefill: () => boolean) {
    this.#store = store;
    this.#log = log;
    this.#clock = clock;
    this.#canRefill = canRefill;
  }

  /** Opens the store, and takes over the views that it holds. */
  open(): Promise<void> {
    return this.#store.open({
      canRefill: this.#canRefill,
      isVital: (id) => id.startsWith(NODES_IDS),
      found: (views, first) => this.#found(views, first),
      lost: (id, error) => this.#lose(this.index.get(id), error),
      recovered: (missed): void => {
        for (const view of missed.flatMap((id) => this.index.get(id) ?? [])) this.save(view);
        this.disk.notify('recovered');
      },
      stored: (id, bytes): void => {
        const view = this.index.get(id);
        if (!view || !isOnDisk(view)) return;
        this.#resize(view, bytes);
        this.grown.notify(view);
      },
    });
  }

  /** Whether what is recorded now would reach the disk. */
  get saving(): boolean {
    return this.#store.problem === undefined;
  }

  /** `askedAt` is the `sequence` when the request left. */
  listing(key: ViewKey, askedAt: number): Listing {
    const id = idOf(key);
    const staging = this.#store.stage(id, isVital(key));
    const content = this.#pinned.has(id) ? new WatchCache() : undefined;
    const filled = this.feeds.filling(key, key.scope);
    let edition = 0;
    return {
      add: (object): void => {
        const name = storageKey(object.meta);
        edition = crc32(object.meta.resourceVersion, edition);
        staging.add({ change: 'LISTED', key: name, bytes: object.listItem() });
        content?.put(name, object);
        this.received.notify(key, object);
      },
      addBody: (bytes): void => staging.add({ change: 'LISTED', key: '', bytes }),
      discard: (): void => {
        filled();
        staging.discard();
      },
      commit: (description): void => {
        filled();
        const old = this.index.get(id);
        // Otherwise the server wins, even with a lower version: etcd may have been restored.
        if (old && old.head.sequence > askedAt && isAhead(old, description)) {
          staging.discard();
          return;
        }
        const { ofPod } = old?.head ?? {};
        const head = { ...description, subject: key, askedAt, sequence: 0, confirmedAt: 0, usedAt: 0, ofPod };
        const view = old ? Object.assign(old, { head }) : this.#add(id, head);
        view.edition = edition;
        if (content) content.historyFrom = description.resourceVersion;
        this.#enter(view, content ? { name: 'loaded', content } : { name: 'stored' });
        this.confirm(view);
        staging.replace(head);
        this.grown.notify(view);
        this.shrunk.notify(view);
        this.feeds.alert(id);
      },
    };
  }

  /** Takes the events of a watch that stood at `from`. False where they do not continue from the view. */
  extend(id: string, from: string, events: readonly WatchEvent[]): boolean {
    const view = this.index.get(id);
    if (!view || isStale(view) || view.head.source) return false;
    const { head, state } = view;
    const lead = compareVersions(head.resourceVersion, from);
    if (lead < 0) return false;
    // Objects that expire together share a version, so a watch that leads the view skips nothing.
    const fresh = events.filter(
      ({ object }) => compareVersions(object.meta.resourceVersion, head.resourceVersion) >= (lead && 1),
    );
    const last = fresh.at(-1);
    if (!last) return true;
    const changes = fresh.filter(({ type }) => type !== 'BOOKMARK');
    const entries = changes.map(
      ({ type, object }): Entry => ({
        change: type as EntryType,
        key: storageKey(object.meta),
        bytes: object.listItem(),
      }),
    );
    for (const { object } of changes) this.received.notify(head.subject, object);
    head.resourceVersion = last.object.meta.resourceVersion;
    if (changes.length > 0) view.edition = crc32(head.resourceVersion, view.edition);
    this.confirm(view);
    // Every watch gets a bookmark each minute. Saving them all would never let the disk rest.
    if (entries.length > 0 || !head.drifting) {
      head.drifting = last.type === 'BOOKMARK' || head.drifting;
      this.save(view, entries);
    }
    if (state.name === 'loading') state.missed.push(...changes);
    const content = contentOf(view);
    if (content) {
      content.trimHistory();
      for (const [i, { key, bytes }] of entries.entries())
        content.apply(key, detached(changes[i] as WatchEvent, bytes));
      content.bookmarks += fresh.length - changes.length;
      content.notify();
    }
    if (fresh.some(({ type }) => type === 'DELETED' || type === 'BOOKMARK')) this.shrunk.notify(view);
    return true;
  }

  /** The server has just said that the view is right. */
  confirm(view: View): void {
    view.head.sequence = ++this.sequence;
    view.head.confirmedAt = this.#clock.date();
    this.use(view);
  }

  use(view: View): void {
    const saved = this.#savedUse.get(view) ?? view.head.usedAt;
    view.head.usedAt = this.onlineSeconds;
    this.index.used(view);
    if (this.onlineSeconds - saved < USE_SAVED_EVERY_SECONDS) this.#savedUse.set(view, saved);
    else if (view.storedBytes > 0) this.save(view);
  }

  save(view: View, events?: Entry[]): void {
    this.#savedUse.set(view, view.head.usedAt);
    if (isOnDisk(view)) this.#store.update(view.id, view.head, isVital(view.head.subject), events);
  }

  /** Writes an unsaved view to the disk again. */
  saveAgain(view: View): void {
    const content = contentOf(view) as WatchCache;
    const staging = this.#store.stage(view.id, isVital(view.head.subject));
    for (const [key, object] of content.entries()) staging.add({ change: 'LISTED', key, bytes: object.listItem() });
    this.#enter(view, { name: 'loaded', content });
    staging.replace({ ...view.head });
  }

  /** Saves the positions that bookmarks have moved, ahead of a stop or an outage. */
  savePositions(): void {
    for (const view of this.index.all()) {
      if (!view.head.drifting || view.head.sequence <= this.#inherited) continue;
      view.head.drifting = false;
      this.save(view);
    }
  }

  markStale(view: View): void {
    if (isStale(view)) return;
    this.#enter(view, { name: isOnDisk(view) ? 'stale' : 'lost' });
    this.save(view);
  }

  /** A shared view goes on serving its readers from memory. */
  evict(view: View): void {
    if (this.#pinned.has(view.id)) this.#unsave(view);
    else this.remove(view);
  }

  remove(view: View): void {
    this.index.delete(view);
    this.#unsave(view, { name: 'lost' });
    this.feeds.alert(view.id);
  }

  /** Keeps the view's objects in memory, once they are there, until the returned function is called. */
  pin(id: string): () => void {
    this.#pinned.add(id);
    return (): void => {
      const view = this.#pinned.delete(id) && this.index.get(id);
      if (view) this.#release(view);
    };
  }

  isPinned(view: View): boolean {
    return this.#pinned.has(view.id);
  }

  /** Its objects, in step with its head until the caller next waits. Undefined where they cannot be had. */
  async content(view: View): Promise<WatchCache | undefined> {
    while (view.state.name === 'stored' || view.state.name === 'loading') {
      if ((await (view.state.name === 'loading' ? view.state.done : this.#load(view))) === 'failed') break;
    }
    const content = contentOf(view);
    if (!content) return undefined;
    const known = this.#recent.delete(view);
    const others = known ? [] : [...this.#recent.keys()].filter((other) => !this.isPinned(other));
    for (const other of overBudget(view, others)) this.#release(other);
    this.#recent.set(view, true);
    return content;
  }

  /** Lets go of the objects that nobody has read since the last call. */
  releaseIdle(): void {
    for (const [view, read] of this.#recent) {
      if (read) this.#recent.set(view, false);
      else if (!this.isPinned(view)) this.#release(view);
    }
  }

  /** Checks the view's copy on disk, so that damage is mended before an outage finds it. */
  async verify(view: View): Promise<void> {
    const { head } = view;
    await this.#store.verify(view.id).catch((error) => view.head === head && this.#unreadable(view, error));
  }

  #add(id: string, head: ViewHead): View {
    const view: View = {
      id,
      head,
      storedBytes: 0,
      edition: undefined,
      state: { name: head.behind ? 'stale' : 'stored' },
    };
    this.index.add(view);
    return view;
  }

  #enter(view: View, state: ViewState): void {
    const before = contentOf(view);
    Object.assign(view, { state });
    view.head.behind = isStale(view) || undefined;
    if (before === contentOf(view)) return;
    this.#recent.delete(view);
    before?.close();
  }

  #release(view: View): void {
    this.#recent.delete(view);
    if (view.state.name === 'loaded' || view.state.name === 'loading') this.#enter(view, { name: 'stored' });
    else if (view.state.name === 'unsaved' && !view.head.source) this.#enter(view, { name: 'lost' });
  }

  /** Takes the view off the disk. A shared view and a grant, which has no objects, can go on without it. */
  #unsave(view: View, state?: ViewState): void {
    const content = view.head.source ? new WatchCache() : this.isPinned(view) && contentOf(view);
    this.#store.remove(view.id);
    this.#resize(view, 0);
    this.#enter(view, state ?? (content && !isStale(view) ? { name: 'unsaved', content } : { name: 'lost' }));
  }

  #resize(view: View, bytes: number): void {
    this.bytes += bytes - view.storedBytes;
    view.storedBytes = bytes;
  }

  #load(view: View): Promise<'failed' | undefined> {
    const missed: WatchEvent[] = [];
    const done = this.#store.read(view.id).then(
      (log): undefined => {
        if (view.state !== loading) return;
        const content = replay(view.head, log, missed);
        // Beside a running hub the file moves on.
        if (compareVersions(log.head.resourceVersion, view.head.resourceVersion) > 0) view.head = log.head as ViewHead;
        this.#enter(view, view.head.behind ? { name: 'stale' } : { name: 'loaded', content });
      },
      (error) => (view.state === loading ? this.#unreadable(view, error) : undefined),
    );
    const loading: ViewState = { name: 'loading', done, missed };
    this.#enter(view, loading);
    return done;
  }

  /** In an outage only damage costs a view: a disk that failed this read may answer the next. */
  #unreadable(view: View, error: Error): 'failed' {
    if (view.state.name === 'loading') this.#enter(view, { name: 'stored' });
    // The store reports a hung disk itself, and the copy is none the worse for it.
    if (error instanceof StallError) return 'failed';
    if (error instanceof DamageError || this.#canRefill()) this.#lose(view, error);
    else if (!this.#reported.has(view)) this.#log.error({ problem: error.message }, 'the cache cannot be read');
    this.#reported.add(view);
    return 'failed';
  }

  #lose(view: View | undefined, error?: Error): void {
    if (!view || !isOnDisk(view)) return;
    const { agent, scope } = view.head.subject;
    if (error) this.#log.error({ agent, resource: scope.resource, problem: error.message }, 'a cached view is lost');
    this.losses++;
    this.#unsave(view);
    this.feeds.alert(view.id);
  }

  /** Brings the registry and the file in line. `first` marks what an earlier run left. */
  #found(stored: StoredView[], first: boolean): void {
    // Where the store has opened late, this run has recorded what it could.
    const recorded = first ? this.index.all() : [];
    const missing = new Set(this.index.all().filter(({ storedBytes }) => storedBytes > 0));
    for (const { id, head, storedBytes } of stored as (StoredView & { head: ViewHead })[]) {
      const known = this.index.get(id);
      // A copy of another size is from another time, and what is appended to it would leave a gap.
      if (known?.storedBytes === storedBytes) missing.delete(known);
      else if (known ? !isOnDisk(known) : !first) this.#store.remove(id);
      // The server may have refused a pod meanwhile, when there was no view to withdraw.
      else if (!known && recorded.length > 0 && !isVital(head.subject)) this.#store.remove(id);
      else if (!known) this.#inherit(id, head, storedBytes);
    }
    // This run counted from 0, so its views would pass for older than the inherited ones, and for long unused.
    for (const view of recorded.sort((a, b) => a.head.sequence - b.head.sequence)) {
      view.head.sequence = ++this.sequence;
      this.use(view);
    }
    for (const view of missing) {
      if (this.isPinned(view) || (view.head.source && this.feeds.watchers(view.id) > 0)) this.#lose(view);
      else this.remove(view);
    }
    if (!first) this.disk.notify('disturbed');
  }

  #inherit(id: string, head: ViewHead, storedBytes: number): void {
    // The node cannot boot without this list, so even a stale one is served, unless kubelet's directories show that it
    // lacks a pod. A kubelet that has run on, and is ahead of it, makes it stale again with its next watch.
    if (isKubeletsPodList(head.subject)) head.behind = undefined;
    this.#resize(this.#add(id, head), storedBytes);
    this.#inherited = Math.max(this.#inherited, head.sequence);
    this.sequence = Math.max(this.sequence, head.sequence);
    this.onlineSeconds = Math.max(this.onlineSeconds, head.usedAt);
  }
}

function isOnDisk({ state }: View): boolean {
  return state.name !== 'unsaved' && state.name !== 'lost';
}

function isAhead(view: View, { resourceVersion }: Description): boolean {
  return !isStale(view) && resourceVersion !== '' && compareVersions(view.head.resourceVersion, resourceVersion) >= 0;
}
