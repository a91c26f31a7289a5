import { NODE } from '../../auth/principal.ts';
import type { Log } from '../../base/telemetry.ts';
import { storageKey } from '../../kube/query.ts';
import { compareVersions } from '../../kube/resource-version.ts';
import type { StoredView } from '../../store/protocol.ts';
import { DamageError } from '../../store/seal.ts';
import type { Store } from '../../store/store.ts';
import { StallError } from '../../store/thread.ts';
import type { WatchEvent } from '../../wire/watch.ts';
import { isKubeletsPodList } from './pod-list.ts';
import { replay, type View, type ViewHead } from './view.ts';
import { isVital } from './view-key.ts';
import type { Views } from './views.ts';
import { detached } from './watch-cache.ts';

/** How `idOf` begins for a view of the node. */
const NODES_IDS = `[${JSON.stringify(NODE.owner)},`;

/** The views' copies on disk: reading them back, and what becomes of a view whose copy is lost. */
export class Copies {
  /** Of all views together. */
  bytes = 0;
  /** How often a view was lost to the disk. */
  losses = 0;

  readonly #views: Views;
  readonly #store: Store;
  readonly #log: Log;
  readonly #reported = new WeakSet<View>();
  #canRefill = (): boolean => false;

  constructor(views: Views, store: Store, log: Log) {
    this.#views = views;
    this.#store = store;
    this.#log = log;
  }

  open(canRefill: () => boolean): Promise<void> {
    this.#canRefill = canRefill;
    return this.#store.open({
      canRefill,
      isVital: (id) => id.startsWith(NODES_IDS),
      found: (views, first) => this.#found(views, first),
      lost: (id, error) => this.#lose(this.#views.index.get(id), error),
      recovered: (missed): void => {
        for (const view of missed.flatMap((id) => this.#views.index.get(id) ?? [])) this.#views.save(view);
        this.#views.hooks.recovered?.();
      },
      stored: (id, bytes): void => {
        const view = this.#views.index.get(id);
        if (!view || view.unsaved) return;
        this.resize(view, bytes);
        this.#views.hooks.grown?.(view);
      },
    });
  }

  /** Checks the view's copy on disk, so that damage is mended before an outage finds it. */
  async verify(view: View): Promise<void> {
    const { head } = view;
    await this.#store.verify(view.id).catch((error) => view.head === head && this.#unreadable(view, error));
  }

  load(view: View): NonNullable<View['loading']> {
    const missed: WatchEvent[] = [];
    const current = (): boolean => view.loading?.missed === missed;
    const done = this.#store.read(view.id).then(
      (log): undefined => {
        if (!current()) return;
        const content = replay(view.head, log);
        for (const event of missed)
          content.apply(storageKey(event.object.meta), detached(event, event.object.listItem()));
        // Beside a running hub the file moves on.
        if (compareVersions(log.head.resourceVersion, view.head.resourceVersion) > 0) view.head = log.head as ViewHead;
        Object.assign(view, { content, loading: undefined });
      },
      (error) => (current() ? this.#unreadable(view, error) : undefined),
    );
    view.loading = { done, missed };
    return view.loading;
  }

  unsave(view: View): void {
    this.#store.remove(view.id);
    this.resize(view, 0);
    view.unsaved = true;
  }

  resize(view: View, bytes: number): void {
    this.bytes += bytes - view.storedBytes;
    view.storedBytes = bytes;
  }

  /** In an outage only damage costs a view: a disk that failed this read may answer the next. */
  #unreadable(view: View, error: Error): 'failed' {
    view.loading = undefined;
    // The store reports a hung disk itself, and the copy is none the worse for it.
    if (error instanceof StallError) return 'failed';
    if (error instanceof DamageError || this.#canRefill()) this.#lose(view, error);
    else if (!this.#reported.has(view)) this.#log.error({ problem: error.message }, 'the cache cannot be read');
    this.#reported.add(view);
    return 'failed';
  }

  #lose(view: View | undefined, error?: Error): void {
    if (!view || view.unsaved) return;
    const { agent, scope } = view.head.subject;
    if (error) this.#log.error({ agent, resource: scope.resource, problem: error.message }, 'a cached view is lost');
    this.losses++;
    this.unsave(view);
    if (!this.#views.isInMemory(view)) this.#views.markStale(view);
    this.#views.alert(view.id);
  }

  #inherit(view: View, storedBytes: number): void {
    // It is the last whole state, and the node cannot boot without it. Whether it is too old for that is for
    // kubelet's directories to say. A kubelet that has run on, and is ahead of it, shows that with its next watch.
    if (isKubeletsPodList(view)) view.head.behind = undefined;
    this.#views.inherit(view);
    this.resize(view, storedBytes);
  }

  /** This run counted from 0, so its views would pass for older than the inherited ones, and for long unused. */
  #putAhead(recorded: View[]): void {
    for (const view of recorded.sort((a, b) => a.head.sequence - b.head.sequence)) {
      view.head.sequence = ++this.#views.sequence;
      this.#views.use(view);
    }
  }

  #found(stored: StoredView[], first: boolean): void {
    // The store has opened late, and this run has recorded what it could.
    const recorded = first ? this.#views.index.all() : [];
    const missing = new Set(this.#views.index.all().filter(({ storedBytes }) => storedBytes > 0));
    for (const { id, head, storedBytes } of stored) {
      const known = this.#views.index.get(id);
      // A copy of another size is from another time, and what is appended to it would leave a gap.
      if (known?.storedBytes === storedBytes) missing.delete(known);
      else if (known ? known.unsaved : !first) this.#store.remove(id);
      // The server may have refused a pod meanwhile, when there was no view to withdraw.
      else if (!known && recorded.length > 0 && !isVital((head as ViewHead).subject)) this.#store.remove(id);
      else if (!known) this.#inherit({ id, head: head as ViewHead, storedBytes: 0 }, storedBytes);
    }
    this.#putAhead(recorded);
    for (const view of missing) {
      if (this.#views.memory.pinned.has(view.id) || (view.head.source && this.#views.watchers(view.id) > 0))
        this.#lose(view);
      else this.#views.remove(view);
    }
    if (!first) this.#views.hooks.disturbed?.();
  }
}
