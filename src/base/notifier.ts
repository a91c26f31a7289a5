/** Anything that tells listeners when it changes. */
export interface Changing {
  onChange(listener: () => void): () => void;
}

/** A set of listeners. */
export class Notifier<Args extends unknown[] = []> {
  readonly #listeners = new Set<(...args: Args) => void>();

  /** Returns the function that stops the calls. */
  onChange(listener: (...args: Args) => void): () => void {
    this.#listeners.add(listener);
    return (): void => void this.#listeners.delete(listener);
  }

  get isHeard(): boolean {
    return this.#listeners.size > 0;
  }

  notify(...args: Args): void {
    for (const listener of this.#listeners) listener(...args);
  }
}

/** Resolves to whether the condition held before the time was up or the signal aborted. */
export function until(
  condition: () => boolean,
  source: Changing,
  milliseconds: number,
  signal?: AbortSignal,
): Promise<boolean> {
  if (condition() || signal?.aborted) return Promise.resolve(condition());
  return new Promise((resolve) => {
    const finish = (): void => {
      clearTimeout(timer);
      stop();
      signal?.removeEventListener('abort', finish);
      resolve(condition());
    };
    const timer = Number.isFinite(milliseconds) ? setTimeout(finish, milliseconds) : undefined;
    const stop = source.onChange(() => condition() && finish());
    signal?.addEventListener('abort', finish);
  });
}
