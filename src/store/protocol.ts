import { join } from 'node:path';

/** What the store's two threads say to each other. */

export interface StoreOptions {
  readonly directory: string;
  /** Absent: a key is made and kept in the directory. */
  readonly keyFile?: string;
  /** Beside a hub that may be running: create nothing, and never set a file aside. */
  readonly guest?: boolean;
}

export interface StoreLocation {
  readonly rootDir: string;
  readonly cacheKeyFile?: string;
}

export function storeOptions({ rootDir, cacheKeyFile }: StoreLocation): StoreOptions {
  return { directory: join(rootDir, 'cache'), keyFile: cacheKeyFile };
}

/** A view's description. The store keeps it whole, and reads only this. */
export interface StoredHead {
  readonly resourceVersion: string;
}

export interface StoredView {
  readonly id: string;
  readonly head: StoredHead;
  readonly storedBytes: number;
}

/** A value of `undefined` deletes the record. */
export type TableRecord = readonly [table: string, key: string, value: unknown];

/** Everything that is kept in memory, as the file has it. */
export interface Snapshot {
  readonly records: TableRecord[];
  readonly views: StoredView[];
  /** Damage that was found, in words for the operator. */
  readonly damage: string[];
}

/** All that happened to one view since the last commit. */
export interface ViewWrite {
  readonly id: string;
  /** Absent: remove the view. */
  readonly head?: StoredHead;
  /** First replace its objects with those of a staged listing, complete at this resourceVersion. */
  readonly listing?: { readonly id: number; readonly resourceVersion: string };
  /** Then add these packed entries. */
  readonly events?: ArrayBuffer;
}

export interface Committed {
  readonly storedBytes: [id: string, bytes: number][];
  /** Views that missed a write, or failed their check. The store holds them no longer. */
  readonly lost: string[];
}

export interface ViewLog {
  readonly head: StoredHead;
  /** The entries hold every event after this resourceVersion. */
  readonly historyFrom: string;
  readonly entries: ArrayBuffer;
}

export interface ListingPart {
  /** Not the first of its listing. */
  readonly continued?: boolean;
  /** Of a view that the node owns. Other views never take its room. */
  readonly vital?: boolean;
}

export interface Calls {
  /** Opens the file if need be. Answers with its content when that is not what this thread last left there. */
  check(mayDiscard: boolean): Snapshot | undefined;
  stage(listing: number, view: string, entries: ArrayBuffer, part?: ListingPart): void;
  discard(listing: number): void;
  commit(records: TableRecord[], views: ViewWrite[]): Committed;
  read(view: string, maxBytes?: number): ViewLog;
  verify(view: string): void;
  close(): void;
}

/** The node's calls go ahead of all others, even of one that is under way. Each priority is answered in order. */
export type Priority = 'vital' | 'other';

export type Call = { [Name in keyof Calls]: [Priority, Name, ...Parameters<Calls[Name]>] }[keyof Calls];

export type Reply =
  | { readonly priority: Priority; readonly result: unknown }
  | { readonly priority: Priority; readonly error: string; readonly damage: boolean }
  | 'progress';
