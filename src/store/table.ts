/** As much of the store as a part needs that keeps only small records, and can do without a disk. */
export interface Tables {
  table<T>(name: string): Records<T>;
  /** Resolves once the tables are on disk as they are now. */
  flushVital?(): Promise<void>;
}

export type Records<T> = Map<string, T> & Partial<Pick<Table<T>, 'onRestore'>>;

/** Tables that last only as long as their user. */
export const NO_TABLES: Tables = { table: () => new Map() };

/** Bounds a table, which has to stay a Map to be saved. */
export function dropOldest(table: Map<string, unknown>, max: number): void {
  if (table.size > max) table.delete(table.keys().next().value as string);
}

/** A Map of small JSON values that the store writes behind. After changing a value, `set` it again. */
export class Table<T> extends Map<string, T> {
  readonly #changed: (key: string) => void;
  readonly #listeners: ((earlier: ReadonlyMap<string, never>) => void)[] = [];

  constructor(changed: (key: string) => void) {
    super();
    this.#changed = changed;
  }

  /** Takes a value that is on disk already. */
  restore(key: string, value: T): void {
    super.set(key, value);
  }

  /**
   * For whoever reads the table once, at the start: the store may open later than that, as when its key file arrives
   * late. The listener is then called once, after all tables and views have been filled. `earlier` is what the last
   * run left in this table. A key that this run has set or deleted meanwhile stays as this run made it.
   */
  onRestore(listener: (earlier: ReadonlyMap<string, T>) => void): void {
    this.#listeners.push(listener);
  }

  announceRestore(earlier: ReadonlyMap<string, T>): void {
    for (const listener of this.#listeners.splice(0)) listener(earlier as ReadonlyMap<string, never>);
  }

  override set(key: string, value: T): this {
    this.#changed(key);
    return super.set(key, value);
  }

  override delete(key: string): boolean {
    if (this.has(key)) this.#changed(key);
    return super.delete(key);
  }

  override clear(): void {
    for (const key of this.keys()) this.delete(key);
  }
}
