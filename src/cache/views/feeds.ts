import { isVital, type Reader } from './view-key.ts';

const FIRST_DELAY_MS = 1000;
const LONGEST_DELAY_MS = 60 * 60_000;
const MAX_REMEMBERED = 4096;
/** For each caller but the node. A pod can open any number of watches that each call for a list. */
const MAX_AT_ONCE = 2;

/** Spaces out the hub's own lists of a view, so that one that cannot be kept does not drain a metered link. */
export class RelistBackOff {
  readonly #attempts = new Map<string, { readonly at: number; readonly delay: number }>();
  readonly #underWay: string[] = [];

  hasRoom(owner: Reader): boolean {
    return isVital(owner) || this.#underWay.filter((other) => other === owner.owner).length < MAX_AT_ONCE;
  }

  /** Counts a list against its owner's room. */
  during<T>({ owner }: Reader, list: Promise<T>): Promise<T> {
    this.#underWay.push(owner);
    return list.finally(() => this.#underWay.splice(this.#underWay.indexOf(owner), 1));
  }

  /** Whether it is time for another. The wait doubles until the view has needed none for a while. */
  start(id: string): boolean {
    const last = this.#attempts.get(id);
    const waited = performance.now() - (last?.at ?? 0);
    if (last && waited < last.delay) return false;
    const persists = last && waited < last.delay + 10 * 60_000;
    this.#remember(id, persists ? Math.min(2 * last.delay, LONGEST_DELAY_MS) : FIRST_DELAY_MS);
    return true;
  }

  /** The attempt cost nothing. */
  forgive(id: string): void {
    this.#attempts.delete(id);
  }

  /** The view was evicted, and would only be evicted again. */
  postpone(id: string): void {
    this.#remember(id, LONGEST_DELAY_MS);
  }

  #remember(id: string, delay: number): void {
    this.#attempts.delete(id);
    this.#attempts.set(id, { at: performance.now(), delay });
    if (this.#attempts.size > MAX_REMEMBERED) this.#attempts.delete(this.#attempts.keys().next().value as string);
  }
}
