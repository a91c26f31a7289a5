/** Anything that tells listeners when it changes. */
export interface Changing {
  onChange(listener: () => void): () => void;
}

/** Resolves to whether the condition held before the time was up or the signal aborted. */
export function until(
  condition: () => boolean,
  source: Changing,
  milliseconds: number,
  signal: AbortSignal,
): Promise<boolean> {
  if (condition() || signal.aborted) return Promise.resolve(condition());
  return new Promise((resolve) => {
    const finish = (): void => {
      clearTimeout(timer);
      stop();
      signal.removeEventListener('abort', finish);
      resolve(condition());
    };
    const timer = setTimeout(finish, milliseconds);
    const stop = source.onChange(() => condition() && finish());
    signal.addEventListener('abort', finish);
  });
}
