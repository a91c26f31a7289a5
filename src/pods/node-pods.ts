/** A pod may outlive its object for a moment, and kubelet may ask for its token before the hub has noted it. */
const GRACE_SECONDS = 30;
const MAX_GRACED = 1024;

/** Which pods are on this node, for whatever is kept on their behalf. */
export class NodePods {
  #listed: ReadonlySet<string> | undefined;
  /** The seconds that each has left. They pass only with a current list, so an outage costs no pod its token. */
  readonly #graced = new Map<string, number>();
  readonly #listeners: (() => void)[] = [];

  get listed(): boolean {
    return this.#listed !== undefined;
  }

  /** Until a list has been seen, no pod is known to be gone. */
  has(uid: string): boolean {
    return this.#listed === undefined || this.#listed.has(uid) || this.#graced.has(uid);
  }

  /** The pods now on the node, after this much more time online. */
  keep(uids: ReadonlySet<string>, seconds: number): void {
    const before = this.#listed;
    let gone = before === undefined;
    this.#listed = uids;
    for (const [uid, left] of this.#graced) {
      if (left > 0) this.#graced.set(uid, left - seconds);
      else gone = this.#graced.delete(uid);
    }
    for (const uid of before ?? []) if (!uids.has(uid)) this.grace(uid);
    if (gone) this.sweep();
  }

  /** Counts the pod as here for a short while, whatever the list says. */
  grace(uid: string): void {
    this.#graced.delete(uid);
    this.#graced.set(uid, GRACE_SECONDS);
    if (this.#graced.size <= MAX_GRACED) return;
    // With a dead disk no list ever comes. The pods that are still here are among those that asked last.
    this.#graced.delete(this.#graced.keys().next().value as string);
    this.#listed ??= new Set();
    this.sweep();
  }

  /** The listener forgets what it keeps for pods that `has` now denies. */
  onGone(listener: () => void): void {
    this.#listeners.push(listener);
  }

  sweep(): void {
    for (const listener of this.#listeners) listener();
  }
}

/** When each of the node's pods came, as the views' `sequence`. Each figure errs towards the past, which keeps more. */
export class Arrivals {
  readonly #table: Map<string, number>;
  /** The sequence when the pods were last looked at. 0 before the first look, as a pod may have been there for long. */
  #lookedAt = 0;
  readonly #startedAt: number;

  constructor(table: Map<string, number>, sequence: number) {
    this.#table = table;
    this.#startedAt = sequence;
  }

  /** Takes the pods that are on the node at this sequence, and returns the earliest arrival among them. */
  earliest(uids: ReadonlySet<string>, sequence: number): number {
    for (const uid of this.#table.keys()) if (!uids.has(uid)) this.#table.delete(uid);
    for (const uid of uids) {
      const known = this.#table.get(uid);
      if (known === undefined) this.#table.set(uid, this.#lookedAt);
      // Not every confirmation is saved, so this run may count on from less than the last one had reached.
      else if (this.#lookedAt === 0 && known > this.#startedAt) this.#table.set(uid, this.#startedAt);
    }
    this.#lookedAt = sequence;
    return Math.min(...this.#table.values());
  }
}
