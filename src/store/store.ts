import type { Clock } from '../base/clock.ts';
import type { Log } from '../base/telemetry.ts';
import { type Entry, pack, SEGMENT_BYTES } from './entries.ts';
import type {
  ListingPart,
  Priority,
  Snapshot,
  StoredHead,
  StoredView,
  StoreOptions,
  TableRecord,
  ViewLog,
  ViewWrite,
} from './protocol.ts';
import { Table } from './table.ts';
import { DiskThread, StallError } from './thread.ts';

export type { Table };

const COMMIT_DELAY_MS = 500;
const CHECK_INTERVAL_MS = 2000;
const STALL_MS = 3000;
/** What may wait for a slow disk. Past it views are given up, since the live path never waits. */
const MAX_BACKLOG_BYTES = { vital: 32 << 20, other: 16 << 20 };
/** What one view that is not the node's may take in memory. A pod can ask for a list of any size. */
const MAX_OTHER_VIEW_BYTES = 24 << 20;

/** What the store tells the keeper of the views. */
export interface StoreListener {
  /** These are all the views that the file holds. `first` marks what an earlier run left. */
  found(views: StoredView[], first: boolean): void;
  stored(id: string, bytes: number): void;
  /** Without an error, the store has reported the cause itself. */
  lost(id: string, error?: Error): void;
  /** The disk takes writes again. These views' heads did not reach it. */
  recovered(missed: string[]): void;
  /** The views could be read again from the server, so a damaged file may be given up. */
  canRefill(): boolean;
  /** Whether the view is the node's. Other views never take its room or its turn. */
  isVital?(id: string): boolean;
}

/** The objects of a list, handed to the store as they arrive. They count only once `replace` names them. */
export interface Staging {
  add(entry: Entry): void;
  replace(head: StoredHead): void;
  discard(): void;
}

interface PendingView {
  head?: StoredHead;
  listing?: ViewWrite['listing'];
  events: Entry[];
}

/** The writes of one priority that wait for the next commit. The tables' records go with the node's views. */
interface Batch {
  views: Map<string, PendingView>;
  bytes: number;
  /** The last commit. It resolves to what went wrong, if anything did. */
  committing: Promise<unknown>;
  timer?: NodeJS.Timeout | undefined;
}

const emptyBatch = (): Batch => ({ views: new Map(), bytes: 0, committing: Promise.resolve() });

/** Keeps views and tables across restarts. Nothing here waits for the disk except `flush` and the reads. */
export class Store {
  /** Why the disk is not taking writes, while it is not. */
  problem: string | undefined;
  /** The damage that was found, in words. */
  readonly findings: string[] = [];

  readonly #thread: DiskThread;
  readonly #guest: boolean;
  readonly #log: Log;
  readonly #tables = new Map<string, Table<unknown>>();
  #listener: StoreListener | undefined;
  #records = new Map<string, [table: string, key: string]>();
  readonly #batches: Record<Priority, Batch> = { vital: emptyBatch(), other: emptyBatch() };
  readonly #missed = new Set<string>();
  #backlogBytes = 0;
  #listings = 0;
  #opened = false;
  #checkTimer: NodeJS.Timeout | undefined;

  constructor(options: StoreOptions, log: Log, clock: Clock) {
    this.#thread = new DiskThread(options, clock);
    this.#guest = options.guest ?? false;
    this.#log = log;
  }

  /** Without a listener it holds tables only. Never rejects: a store that cannot be opened is empty, says why in `problem`, and keeps trying. */
  async open(listener?: StoreListener): Promise<void> {
    this.#listener = listener;
    if (!this.#guest) this.#checkTimer = setInterval(() => void this.#check(), CHECK_INTERVAL_MS).unref();
    await this.#thread.unlessStalled(() => this.#check(), 5 * STALL_MS).catch((error) => this.#report(error));
  }

  table<T>(name: string): Table<T> {
    const table = this.#tables.get(name) ?? new Table((key) => this.#touch(name, key));
    this.#tables.set(name, table);
    return table as Table<T>;
  }

  get tableNames(): string[] {
    return [...this.#tables.keys()];
  }

  /** A `vital` view is the node's. Other views never take its room. */
  stage(view: string, vital: boolean): Staging {
    const id = ++this.#listings;
    let entries: Entry[] = [];
    let bytes = 0;
    let overflowed = false;
    let continued = false;
    const send = (): void => {
      overflowed ||= this.#overflows(bytes, vital);
      if (!overflowed) this.#sendStaged(id, view, pack(entries).buffer, { continued, vital });
      continued = true;
      entries = [];
      bytes = 0;
    };
    return {
      add: (entry): void => {
        entries.push(entry);
        bytes += entry.bytes.length;
        if (bytes >= SEGMENT_BYTES) send();
      },
      replace: (head): void => {
        send();
        if (overflowed) {
          this.#discard(view, id);
          this.#giveUp(view);
        } else this.#restart(view, { head, listing: { id, resourceVersion: head.resourceVersion }, events: [] });
      },
      discard: (): void => this.#discard(view, id),
    };
  }

  /** Saves a view's head, with the events that led to it. */
  update(view: string, head: StoredHead, vital: boolean, events: readonly Entry[] = []): void {
    const bytes = events.reduce((sum, entry) => sum + entry.bytes.length, 0);
    if (bytes > 0 && this.#overflows(bytes, vital)) {
      this.#giveUp(view);
      return;
    }
    const priority = this.#priorityOf(view);
    const batch = this.#batches[priority];
    const pending = batch.views.get(view) ?? { head, events: [] };
    if (!pending.head) return;
    pending.head = head;
    for (const entry of events) pending.events.push(entry);
    batch.bytes += bytes;
    batch.views.set(view, pending);
    this.#schedule(priority, batch.bytes > 8 * SEGMENT_BYTES);
  }

  remove(view: string): void {
    this.#restart(view, { events: [] });
  }

  /** Removes views at once. It is a guest's only write, and a running hub notices it within seconds. */
  async purge(views: readonly string[]): Promise<void> {
    await this.#thread.call('other', 'commit', [[], views.map((id) => ({ id }))]);
  }

  /** The view as of this call, writes that still waited included. */
  read(view: string): Promise<ViewLog> {
    const priority = this.#commitPending(view);
    const maxBytes = priority === 'vital' || this.#guest ? undefined : MAX_OTHER_VIEW_BYTES;
    return this.#thread.unlessStalled(() => this.#thread.call(priority, 'read', [view, maxBytes]), 5 * STALL_MS);
  }

  /** Rejects where the view's copy in the file is not whole. */
  verify(view: string): Promise<void> {
    const priority = this.#commitPending(view);
    return this.#thread.unlessStalled(() => this.#thread.call(priority, 'verify', [view]), STALL_MS);
  }

  /** Resolves once everything so far is on disk. */
  async flush(): Promise<void> {
    await Promise.all([this.#flush('vital'), this.#flush('other')]);
  }

  /** Resolves once the tables and the node's views so far are on disk. It does not wait for pods' views. */
  flushVital(): Promise<void> {
    return this.#flush('vital');
  }

  async close(): Promise<void> {
    clearInterval(this.#checkTimer);
    const committed = Promise.all([this.#commit('vital'), this.#commit('other')]);
    const close = (): Promise<void> => committed.then(() => this.#thread.call('other', 'close', []));
    await this.#thread.unlessStalled(close, STALL_MS).catch((error) => this.#report(error));
    this.#listener = undefined;
    for (const { timer } of Object.values(this.#batches)) clearTimeout(timer);
    this.#thread.stop();
  }

  #priorityOf(view: string): Priority {
    return this.#listener?.isVital?.(view) ? 'vital' : 'other';
  }

  /** Sends the view's waiting writes ahead of whatever its priority is asked next. */
  #commitPending(view: string): Priority {
    const priority = this.#priorityOf(view);
    if (this.#batches[priority].views.has(view)) void this.#commit(priority);
    return priority;
  }

  async #flush(priority: Priority): Promise<void> {
    const failure = await this.#thread.unlessStalled(() => this.#commitNext(priority), STALL_MS);
    if (failure) throw failure;
  }

  #touch(table: string, key: string): void {
    this.#records.set(`${table}/${key}`, [table, key]);
    this.#schedule('vital');
  }

  #restart(view: string, pending: PendingView): void {
    const priority = this.#priorityOf(view);
    const { views } = this.#batches[priority];
    const superseded = views.get(view)?.listing;
    if (superseded) this.#discard(view, superseded.id);
    views.set(view, pending);
    this.#schedule(priority);
  }

  #giveUp(view: string): void {
    this.remove(view);
    this.#listener?.lost(view, new Error('the disk does not keep up'));
  }

  #overflows(bytes: number, vital: boolean): boolean {
    const pending = this.#batches.vital.bytes + this.#batches.other.bytes;
    return this.#backlogBytes + pending + bytes > MAX_BACKLOG_BYTES[vital ? 'vital' : 'other'];
  }

  #sendStaged(id: number, view: string, packed: ArrayBuffer, part: ListingPart): void {
    // Each call also costs memory of its own, however little it carries.
    const bytes = packed.byteLength + 1024;
    this.#backlogBytes += bytes;
    this.#thread
      .call(this.#priorityOf(view), 'stage', [id, view, packed, part], [packed])
      .catch((error) => this.#report(error))
      .finally(() => {
        this.#backlogBytes -= bytes;
      });
  }

  #discard(view: string, listing: number): void {
    this.#thread.call(this.#priorityOf(view), 'discard', [listing]).catch((error) => this.#report(error));
  }

  #schedule(priority: Priority, now = false): void {
    if (now && !this.#thread.busy) void this.#commit(priority);
    else this.#batches[priority].timer ??= setTimeout(() => void this.#commitNext(priority), COMMIT_DELAY_MS);
  }

  /** All who ask while a commit is under way share the one after it, so many cost no more syncs than one. */
  async #commitNext(priority: Priority): Promise<unknown> {
    await this.#batches[priority].committing;
    return this.#commit(priority);
  }

  /** Resolves to what went wrong, if anything did. */
  #commit(priority: Priority): Promise<unknown> {
    const batch = this.#batches[priority];
    clearTimeout(batch.timer);
    batch.timer = undefined;
    const waiting = batch.views.size > 0 || (priority === 'vital' && this.#records.size > 0);
    if (waiting && !this.#guest) batch.committing = this.#send(priority);
    return batch.committing;
  }

  async #send(priority: Priority): Promise<unknown> {
    const batch = this.#batches[priority];
    const keys = priority === 'vital' ? [...this.#records] : [];
    const records = keys.map(([, [table, key]]): TableRecord => [table, key, this.table(table).get(key)]);
    const views = [...batch.views].map(([id, { head, listing, events }]): ViewWrite => {
      return { id, head, listing, events: events.length > 0 ? pack(events).buffer : undefined };
    });
    const { bytes } = batch;
    // Until the file is open they stay noted, so that what the last run left does not overwrite them.
    if (this.#opened && priority === 'vital') this.#records = new Map();
    batch.views = new Map();
    batch.bytes = 0;
    this.#backlogBytes += bytes;
    try {
      const buffers = views.flatMap(({ events }) => events ?? []);
      const { storedBytes, lost } = await this.#thread.call(priority, 'commit', [records, views], buffers);
      for (const [id, size] of storedBytes) this.#listener?.stored(id, size);
      for (const id of lost) this.#listener?.lost(id, new Error('it is damaged, or too large'));
      if (this.problem) this.#recover();
      return undefined;
    } catch (error) {
      this.#report(error);
      for (const [name, place] of keys) this.#records.set(name, place);
      for (const { id, head, listing, events } of views) {
        if (listing || events) this.#listener?.lost(id);
        else if (head) this.#missed.add(id);
      }
      return error;
    } finally {
      this.#backlogBytes -= bytes;
    }
  }

  async #check(): Promise<void> {
    if (this.#thread.busy) {
      if (this.#thread.silence > STALL_MS) this.#report(new StallError());
      return;
    }
    try {
      const snapshot = await this.#thread.call('other', 'check', [this.#listener?.canRefill() ?? true]);
      if (snapshot) this.#adopt(snapshot);
      // Only a write shows that the disk takes writes again.
      if (this.problem) this.table<number>('store').set('probe', 1);
    } catch (error) {
      this.#report(error);
    }
  }

  #adopt({ records, views, damage }: Snapshot): void {
    for (const finding of damage) this.#log.error({ finding }, 'the cache is damaged; it refills while the link is up');
    this.findings.push(...damage);
    const first = !this.#opened;
    this.#opened = true;
    const onDisk = new Set(records.map(([table, key]) => `${table}/${key}`));
    for (const [name, table] of this.#tables) {
      for (const key of table.keys()) if (!onDisk.has(`${name}/${key}`)) this.#touch(name, key);
    }
    for (const [table, key, value] of first ? records : []) {
      if (!this.#records.has(`${table}/${key}`)) this.table(table).restore(key, value);
    }
    this.#listener?.found(views, first);
    for (const [name, table] of first ? this.#tables : []) {
      table.announceRestore(new Map(records.flatMap(([owner, key, value]) => (owner === name ? [[key, value]] : []))));
    }
  }

  #recover(): void {
    const missed = [...this.#missed];
    this.#missed.clear();
    this.problem = undefined;
    this.#log.info({}, 'the cache is being saved again');
    this.#listener?.recovered(missed);
  }

  #report(error: unknown): void {
    const problem = (error as Error).message;
    if (!this.problem) this.#log.error({ problem }, 'the cache cannot be saved; offline cover is being lost');
    // The first cause is the useful one: what follows it is mostly its consequence.
    this.problem ??= problem;
  }
}
