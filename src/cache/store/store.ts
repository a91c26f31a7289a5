import type { Log } from '../../telemetry.ts';
import { type Entry, pack, SEGMENT_BYTES } from './entries.ts';
import type { Head, Part, Snapshot, StoredView, StoreOptions, TableRecord, ViewLog, ViewWrite } from './protocol.ts';
import { Table } from './table.ts';
import { DiskThread, stalled, unlessStalled } from './thread.ts';

export type { Table };

const COMMIT_DELAY_MS = 500;
const CHECK_INTERVAL_MS = 2000;
const STALL_MS = 3000;
/** What may wait for a slow disk. Past it views are given up, since the live path never waits. */
const MAX_BACKLOG_BYTES = { vital: 32 << 20, other: 16 << 20 };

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
}

/** The objects of a list, handed to the store as they arrive. They count only once `replace` names them. */
export interface Staging {
  add(entry: Entry): void;
  replace(head: Head): void;
  discard(): void;
}

interface PendingView {
  head?: Head;
  listing?: ViewWrite['listing'];
  events: Entry[];
}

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
  #views = new Map<string, PendingView>();
  readonly #missed = new Set<string>();
  #backlogBytes = 0;
  #pendingBytes = 0;
  #listings = 0;
  #opened = false;
  #committing: Promise<unknown> = Promise.resolve();
  #commitTimer: NodeJS.Timeout | undefined;
  #checkTimer: NodeJS.Timeout | undefined;

  constructor(options: StoreOptions, log: Log) {
    this.#thread = new DiskThread(options);
    this.#guest = options.guest ?? false;
    this.#log = log;
  }

  /** Never rejects: a store that cannot be opened is empty, says why in `problem`, and keeps trying. */
  async open(listener?: StoreListener): Promise<void> {
    this.#listener = listener;
    if (!this.#guest) this.#checkTimer = setInterval(() => void this.#check(), CHECK_INTERVAL_MS).unref();
    await unlessStalled(this.#check(), 5 * STALL_MS).catch((error) => this.#report(error));
  }

  table<T>(name: string): Table<T> {
    const table = this.#tables.get(name) ?? new Table((key) => this.#touch(name, key));
    this.#tables.set(name, table);
    return table as Table<T>;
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
          this.#discard(id);
          this.#giveUp(view);
        } else this.#restart(view, { head, listing: { id, resourceVersion: head.resourceVersion }, events: [] });
      },
      discard: (): void => this.#discard(id),
    };
  }

  /** Saves a view's head, with the events that led to it. */
  update(view: string, head: Head, vital: boolean, events: readonly Entry[] = []): void {
    const bytes = events.reduce((sum, entry) => sum + entry.bytes.length, 0);
    if (bytes > 0 && this.#overflows(bytes, vital)) {
      this.#giveUp(view);
      return;
    }
    const pending = this.#views.get(view) ?? { head, events: [] };
    if (!pending.head) return;
    pending.head = head;
    for (const entry of events) pending.events.push(entry);
    this.#pendingBytes += bytes;
    this.#views.set(view, pending);
    this.#schedule(this.#pendingBytes > 8 * SEGMENT_BYTES);
  }

  remove(view: string): void {
    this.#restart(view, { events: [] });
  }

  /** Removes views at once. It is a guest's only write, and a running hub notices it within seconds. */
  async purge(views: readonly string[]): Promise<void> {
    await this.#thread.call('commit', [[], views.map((id) => ({ id }))]);
  }

  /** The view as of this call, writes that still waited included. */
  read(view: string): Promise<ViewLog> {
    if (this.#views.has(view)) void this.#commit();
    return unlessStalled(this.#thread.call('read', [view]), 5 * STALL_MS);
  }

  /** Rejects where the view's copy in the file is not whole. */
  verify(view: string): Promise<void> {
    if (this.#views.has(view)) void this.#commit();
    return this.#thread.call('verify', [view]);
  }

  /** Resolves once everything so far is on disk. */
  async flush(): Promise<void> {
    const failure = this.#thread.delay > STALL_MS ? stalled() : await unlessStalled(this.#commit(), STALL_MS);
    if (failure) throw failure;
  }

  async close(): Promise<void> {
    clearInterval(this.#checkTimer);
    const closed = this.#commit().then(() => this.#thread.call('close', []));
    await unlessStalled(closed, STALL_MS).catch((error) => this.#report(error));
    this.#listener = undefined;
    clearTimeout(this.#commitTimer);
    this.#thread.stop();
  }

  #touch(table: string, key: string): void {
    this.#records.set(`${table}/${key}`, [table, key]);
    this.#schedule();
  }

  #restart(view: string, pending: PendingView): void {
    const superseded = this.#views.get(view)?.listing;
    if (superseded) this.#discard(superseded.id);
    this.#views.set(view, pending);
    this.#schedule();
  }

  #giveUp(view: string): void {
    this.remove(view);
    this.#listener?.lost(view, new Error('the disk does not keep up'));
  }

  #overflows(bytes: number, vital: boolean): boolean {
    return this.#backlogBytes + this.#pendingBytes + bytes > MAX_BACKLOG_BYTES[vital ? 'vital' : 'other'];
  }

  #sendStaged(id: number, view: string, packed: ArrayBuffer, part: Part): void {
    // Each call also costs memory of its own, however little it carries.
    const bytes = packed.byteLength + 1024;
    this.#backlogBytes += bytes;
    this.#thread
      .call('stage', [id, view, packed, part], [packed])
      .catch((error) => this.#report(error))
      .finally(() => {
        this.#backlogBytes -= bytes;
      });
  }

  #discard(listing: number): void {
    this.#thread.call('discard', [listing]).catch((error) => this.#report(error));
  }

  #schedule(now = false): void {
    if (now && this.#thread.delay === 0) void this.#commit();
    else this.#commitTimer ??= setTimeout(() => void this.#committing.then(() => this.#commit()), COMMIT_DELAY_MS);
  }

  /** Resolves to what went wrong, if anything did. */
  #commit(): Promise<unknown> {
    clearTimeout(this.#commitTimer);
    this.#commitTimer = undefined;
    if (!this.#guest && (this.#records.size > 0 || this.#views.size > 0)) this.#committing = this.#send();
    return this.#committing;
  }

  async #send(): Promise<unknown> {
    const keys = [...this.#records];
    const records = keys.map(([, [table, key]]): TableRecord => [table, key, this.table(table).get(key)]);
    const views = [...this.#views].map(([id, { head, listing, events }]): ViewWrite => {
      return { id, head, listing, events: events.length > 0 ? pack(events).buffer : undefined };
    });
    const bytes = this.#pendingBytes;
    // Until the file is open they stay noted, so that what the last run left does not overwrite them.
    if (this.#opened) this.#records = new Map();
    this.#views = new Map();
    this.#pendingBytes = 0;
    this.#backlogBytes += bytes;
    try {
      const buffers = views.flatMap(({ events }) => events ?? []);
      const { storedBytes, lost } = await this.#thread.call('commit', [records, views], buffers);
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
    if (this.#thread.delay > 0) {
      if (this.#thread.delay > STALL_MS) this.#report(stalled());
      return;
    }
    try {
      const snapshot = await this.#thread.call('check', [this.#listener?.canRefill() ?? false]);
      if (snapshot) this.#adopt(snapshot);
      // Only a write shows that the disk takes writes again.
      if (this.problem) this.table<number>('store').set('probe', Date.now());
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
