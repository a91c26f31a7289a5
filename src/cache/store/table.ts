/** A Map of small JSON values that the store writes behind. After changing a value, `set` it again. */
export class Table<T> extends Map<string, T> {
  readonly #changed: (key: string) => void;

  constructor(changed: (key: string) => void) {
    super();
    this.#changed = changed;
  }

  /** Takes a value that is on disk already. */
  restore(key: string, value: T): void {
    super.set(key, value);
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
