import { Notifier } from '../base/notifier.ts';
import type { Store } from '../store/store.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { type PodReferences, referencesOf } from './references.ts';

/** A pod may outlive its object for a moment, and kubelet may ask for its token before the hub has noted it. */
const GRACE_SECONDS = 30;
const MAX_GRACED = 1024;

/** The pods on this node, for whatever is kept on their behalf. It notifies when `has` may deny one that it did not. */
export class NodePods extends Notifier {
  #listed: ReadonlySet<string> | undefined;
  /** The seconds that each has left. They pass only with a current list, so an outage costs no pod its token. */
  readonly #graced = new Map<string, number>();
  /** By uid and resourceVersion. */
  #references = new Map<string, PodReferences>();
  /** When each pod came, as the views' `sequence`. Each figure errs towards the past, which keeps more. */
  readonly #arrivals: Map<string, number>;
  readonly #startedAt: number;
  /** The sequence when the pods were last looked at. 0 before the first look, as a pod may have been there for long. */
  #lookedAt = 0;

  constructor(store: Store, sequence: number) {
    super();
    this.#arrivals = store.table('pod-arrivals');
    this.#startedAt = sequence;
  }

  /** What each pod of the last `read` refers to. */
  get references(): PodReferences[] {
    return [...this.#references.values()];
  }

  /** Takes kubelet's list. Only the pods that have changed are decoded. */
  read(pods: readonly RawObject[]): void {
    this.#references = new Map(
      pods.map((pod) => {
        const key = `${pod.meta.uid} ${pod.meta.resourceVersion}`;
        return [key, this.#references.get(key) ?? referencesOf(pod)];
      }),
    );
  }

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
    if (gone) this.notify();
  }

  /** Counts the pod as here for a short while, whatever the list says. */
  grace(uid: string): void {
    this.#graced.delete(uid);
    this.#graced.set(uid, GRACE_SECONDS);
    if (this.#graced.size <= MAX_GRACED) return;
    // With a dead disk no list ever comes. The pods that are still here are among those that asked last.
    this.#graced.delete(this.#graced.keys().next().value as string);
    this.#listed ??= new Set();
    this.notify();
  }

  /** The earliest arrival among the pods of the last `keep`, which were on the node at this sequence. */
  earliestArrival(sequence: number): number {
    const uids = this.#listed ?? new Set<string>();
    for (const uid of this.#arrivals.keys()) if (!uids.has(uid)) this.#arrivals.delete(uid);
    for (const uid of uids) {
      const known = this.#arrivals.get(uid);
      if (known === undefined) this.#arrivals.set(uid, this.#lookedAt);
      // Not every confirmation is saved, so this run may count on from less than the last one had reached.
      else if (this.#lookedAt === 0 && known > this.#startedAt) this.#arrivals.set(uid, this.#startedAt);
    }
    this.#lookedAt = sequence;
    return Math.min(...this.#arrivals.values());
  }
}
