import { crc32 } from 'node:zlib';
import type { Log } from '../../base/telemetry.ts';
import { type ObjectRange, overlaps, type Query, storageKey } from '../../kube/query.ts';
import { compareVersions } from '../../kube/resource-version.ts';
import type { Entry, EntryType } from '../../store/entries.ts';
import type { Store } from '../../store/store.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import type { WatchEvent } from '../../wire/watch.ts';
import { Copies } from './copies.ts';
import { Memory } from './memory.ts';
import type { Description, View, ViewHead } from './view.ts';
import { join, leave, resourceKey, ViewIndex } from './view-index.ts';
import { idOf, isVital, type Reader, type ViewKey } from './view-key.ts';
import { detached, WatchCache } from './watch-cache.ts';

/** A use is saved only once it is this much later than the last, so that reading does not wear the disk. */
const USE_SAVED_EVERY_SECONDS = 3600;

/** A list on its way into a view. Nothing changes before `commit`. */
export interface Listing {
  add(object: RawObject): void;
  addBody(body: Buffer): void;
  commit(description: Description): void;
  discard(): void;
}

export interface ViewHooks {
  /** The view or its size on disk is new. */
  grown?(view: View): void;
  /** Objects may have left it, just now or before a bookmark. */
  shrunk?(view: View): void;
  /** The server has sent an object for a view, in a list or an event. */
  received?(viewKey: ViewKey, object: RawObject): void;
  /** The disk takes writes again. */
  recovered?(): void;
  /** The file is not as the store left it. */
  disturbed?(): void;
}

/** All views, and the only ways in which they change. Each change goes to the store, and to memory if it is there. */
export class Views {
  readonly index = new ViewIndex();
  readonly memory = new Memory();
  readonly copies: Copies;
  hooks: ViewHooks = {};
  /** The sequence of the last confirmation. */
  sequence = 0;
  /** Stands still while the link is down, so that nothing ages in an outage. */
  onlineSeconds = 0;

  readonly #store: Store;
  readonly #watchers = new Map<string, Set<() => void>>();
  readonly #filling = new Map<string, Set<ObjectRange>>();
  /** The last sequence of the run before. If that was killed, its bookmarks are lost. */
  #inherited = 0;
  readonly #savedUse = new WeakMap<View, number>();

  constructor(store: Store, log: Log) {
    this.#store = store;
    this.copies = new Copies(this, store, log);
  }

  /** Whether what is recorded now would reach the disk. */
  get saving(): boolean {
    return this.#store.problem === undefined;
  }

  /** Takes a view that an earlier run left. */
  inherit(view: View): void {
    this.index.add(view);
    this.#inherited = Math.max(this.#inherited, view.head.sequence);
    this.sequence = Math.max(this.sequence, view.head.sequence);
    this.onlineSeconds = Math.max(this.onlineSeconds, view.head.usedAt);
  }

  /** Counts an answer that is on its way and may become a view, until the returned function is called. */
  filling(owner: Pick<Reader, 'owner'>, query: Query): () => void {
    const key = resourceKey(owner, query);
    const place = { namespace: query.namespace, name: query.name };
    join(this.#filling, key, place);
    return (): void => leave(this.#filling, key, place);
  }

  isFilling(owner: Pick<Reader, 'owner'>, query: Query): boolean {
    for (const place of this.#filling.get(resourceKey(owner, query)) ?? []) if (overlaps(place, query)) return true;
    return false;
  }

  /** `askedAt` is the `sequence` when the request left. */
  listing(viewKey: ViewKey, askedAt: number): Listing {
    const id = idOf(viewKey);
    const staging = this.#store.stage(id, isVital(viewKey));
    const content = this.memory.pinned.has(id) ? new WatchCache() : undefined;
    const filled = this.filling(viewKey, viewKey.scope);
    let edition = 0;
    return {
      add: (object): void => {
        const key = storageKey(object.meta);
        edition = crc32(object.meta.resourceVersion, edition);
        staging.add({ change: 'LISTED', key, bytes: object.listItem() });
        content?.put(key, object);
        this.hooks.received?.(viewKey, object);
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
        if (old && old.head.sequence > askedAt && isAhead(old.head, description)) {
          staging.discard();
          return;
        }
        const head = {
          ...description,
          subject: viewKey,
          askedAt,
          sequence: 0,
          confirmedAt: 0,
          usedAt: 0,
          ofPod: old?.head.ofPod,
        };
        const view = old ?? { id, head, storedBytes: 0 };
        if (!old) this.index.add(view);
        this.memory.release(view);
        Object.assign(view, { head, content, edition, unsaved: false });
        if (content) content.historyFrom = description.resourceVersion;
        this.confirm(view);
        staging.replace(head);
        this.hooks.grown?.(view);
        this.hooks.shrunk?.(view);
        this.alert(id);
      },
    };
  }

  /** Takes the events of a watch that stood at `from`. False where they do not continue from the view. */
  extend(id: string, from: string, events: readonly WatchEvent[]): boolean {
    const view = this.index.get(id);
    if (!view || view.head.behind || view.head.source) return false;
    const { head } = view;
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
    for (const { object } of changes) this.hooks.received?.(head.subject, object);
    head.resourceVersion = last.object.meta.resourceVersion;
    if (changes.length > 0) view.edition = crc32(head.resourceVersion, view.edition);
    this.confirm(view);
    // Every watch gets a bookmark each minute. Saving them all would never let the disk rest.
    if (entries.length > 0 || !head.drifting) {
      head.drifting = last.type === 'BOOKMARK' || head.drifting;
      this.save(view, entries);
    }
    view.loading?.missed.push(...changes);
    if (view.content) {
      view.content.trimHistory();
      for (const [i, { key, bytes }] of entries.entries())
        view.content.apply(key, detached(changes[i] as WatchEvent, bytes));
      view.content.bookmarks += fresh.length - changes.length;
      view.content.announce();
    }
    if (fresh.some(({ type }) => type === 'DELETED' || type === 'BOOKMARK')) this.hooks.shrunk?.(view);
    return true;
  }

  /** The server has just said that the view is right. */
  confirm(view: View): void {
    view.head.sequence = ++this.sequence;
    view.head.confirmedAt = Date.now();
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
    if (!view.unsaved) this.#store.update(view.id, view.head, isVital(view.head.subject), events);
  }

  /** The view that has the objects: itself, or the shared view that it may read. */
  holderOf(view: View): View | undefined {
    return view.head.source ? this.index.get(view.head.source) : view;
  }

  /** Whether it needs no disk: a shared view, or a reader's leave to read one. */
  isInMemory({ id, head, content }: View): boolean {
    return head.source !== undefined || (content !== undefined && this.memory.pinned.has(id));
  }

  /** Writes a view that the disk lost from memory again. */
  saveAgain(view: View): void {
    const staging = this.#store.stage(view.id, isVital(view.head.subject));
    for (const [key, object] of view.content?.entries() ?? [])
      staging.add({ change: 'LISTED', key, bytes: object.listItem() });
    view.unsaved = false;
    staging.replace({ ...view.head });
  }

  markStale(view: View): void {
    if (view.head.behind) return;
    view.head.behind = true;
    this.memory.release(view);
    this.save(view);
  }

  /** Saves the positions that bookmarks have moved, ahead of a stop or an outage. */
  settle(): void {
    for (const view of this.index.all()) {
      if (!view.head.drifting || view.head.sequence <= this.#inherited) continue;
      view.head.drifting = false;
      this.save(view);
    }
  }

  /** A shared view goes on serving its readers from memory. */
  evict(view: View): void {
    if (this.memory.pinned.has(view.id)) this.copies.unsave(view);
    else this.remove(view);
  }

  remove(view: View): void {
    this.#store.remove(view.id);
    this.copies.resize(view, 0);
    this.index.delete(view);
    this.memory.release(view);
    view.head.behind = true;
    this.alert(view.id);
  }

  /** Its objects, in step with its head until the caller next waits. Undefined where they cannot be had. */
  async content(view: View): Promise<WatchCache | undefined> {
    while (!view.content && !view.head.behind) {
      if (view.unsaved) this.markStale(view);
      else if ((await (view.loading ?? this.copies.load(view)).done) === 'failed') break;
    }
    if (view.content) this.memory.read(view);
    return view.content;
  }

  /** Counts a watch that feeds the view. `alert` is called when something else changes it. */
  watch(id: string, alert: () => void): () => void {
    join(this.#watchers, id, alert);
    return (): void => leave(this.#watchers, id, alert);
  }

  watchers(id: string): number {
    return this.#watchers.get(id)?.size ?? 0;
  }

  /** Tells the watches that feed the view that something else has changed it. */
  alert(id: string): void {
    for (const alert of this.#watchers.get(id) ?? []) alert();
  }
}

function isAhead(head: ViewHead, { resourceVersion }: Description): boolean {
  return !head.behind && resourceVersion !== '' && compareVersions(head.resourceVersion, resourceVersion) >= 0;
}
