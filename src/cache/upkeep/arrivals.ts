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
