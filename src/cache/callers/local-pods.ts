/** A pod may outlive its object for a moment, and kubelet may ask for its token before the hub has noted it. */
const GRACE_MS = 30_000;

/** Which pods are on this node, for whatever is kept on their behalf. */
export class LocalPods {
  #listed: ReadonlySet<string> | undefined;
  readonly #graced = new Map<string, NodeJS.Timeout>();
  readonly #listeners: (() => void)[] = [];

  get listed(): boolean {
    return this.#listed !== undefined;
  }

  /** Until a list has been seen, no pod is known to be gone. */
  has(uid: string): boolean {
    return this.#listed === undefined || this.#listed.has(uid) || this.#graced.has(uid);
  }

  keep(uids: ReadonlySet<string>): void {
    const before = this.#listed;
    this.#listed = new Set(uids);
    for (const uid of before ?? []) if (!uids.has(uid)) this.grace(uid);
    if (before === undefined) this.#sweep();
  }

  /** Counts the pod as here for a short while, whatever the list says. */
  grace(uid: string): void {
    clearTimeout(this.#graced.get(uid));
    const end = (): void => {
      this.#graced.delete(uid);
      if (!this.has(uid)) this.#sweep();
    };
    this.#graced.set(uid, setTimeout(end, GRACE_MS).unref());
  }

  /** The listener forgets what it keeps for pods that `has` now denies. */
  onGone(listener: () => void): void {
    this.#listeners.push(listener);
  }

  #sweep(): void {
    for (const listener of this.#listeners) listener();
  }
}
