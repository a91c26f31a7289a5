import type { Clock } from '../../base/clock.ts';
import { reflect } from '../../client/reflector.ts';
import type { Handler } from '../../kube/handler.ts';
import { storageKey } from '../../kube/query.ts';
import { nameOfReference, type PodReference, requestFor } from '../../pods/references.ts';
import { contentTypeOf } from '../../wire/encoding.ts';
import { fields } from '../../wire/fields.ts';
import { bufferResponse } from '../../wire/framing.ts';
import { isStale, type View } from '../views/view.ts';
import { isKubelet, KUBELET } from '../views/view-key.ts';
import type { Views } from '../views/views.ts';

/** How often to get what the node may not watch, and immutable objects, which can only be replaced. */
const POLL_SECONDS = 600;
/** The wait before a prefetch: kubelet may be about to read the object, or be between two watches of it. */
const DELAY_SECONDS = 10;
const REQUEST_TIMEOUT_MS = 60_000;
const immutability = fields<{ immutable?: boolean }>(['immutable']);

interface Prefetch {
  /** In seconds of time online. */
  due: number;
  watching?: AbortController;
}

/** Keeps fresh, in kubelet's name, what its pods need at the next boot and it no longer watches. */
export class Prefetcher {
  readonly #views: Views;
  readonly #recorded: Handler;
  readonly #clock: Clock;
  readonly #prefetches = new Map<string, Prefetch>();

  constructor(views: Views, recorded: Handler, clock: Clock) {
    this.#clock = clock;
    this.#views = views;
    this.#recorded = recorded;
  }

  async reconcile(references: ReadonlyMap<string, PodReference>): Promise<void> {
    for (const [name, prefetch] of this.#prefetches) {
      if (references.has(name)) continue;
      prefetch.watching?.abort();
      this.#prefetches.delete(name);
    }
    for (const reference of references.values()) await this.#reconcileOne(reference);
  }

  close(): void {
    for (const { watching } of this.#prefetches.values()) watching?.abort();
  }

  async #reconcileOne(reference: PodReference): Promise<void> {
    const now = this.#views.onlineSeconds;
    const query = { group: '', version: 'v1', ...reference, labelSelector: '', fieldSelector: '' };
    const views = this.#views.index
      .near(KUBELET, query)
      .filter((view) => isKubelet(view.head.subject) && view.head.subject.scope.name === reference.name);
    const prefetch = this.#prefetches.get(nameOfReference(reference)) ?? { due: now + DELAY_SECONDS };
    this.#prefetches.set(nameOfReference(reference), prefetch);
    const watchers = views.reduce((sum, { id }) => sum + this.#views.feeds.watchers(id), 0);
    if (watchers > Number(prefetch.watching !== undefined)) {
      prefetch.watching?.abort();
      Object.assign(prefetch, { watching: undefined, due: now + DELAY_SECONDS + 1 });
    }
    const known = views.filter((view) => !isStale(view)).sort((a, b) => b.head.sequence - a.head.sequence)[0];
    if (!known) prefetch.due = Math.min(prefetch.due, now + POLL_SECONDS / 10);
    if (prefetch.watching || now < prefetch.due || !this.#views.saving) return;
    prefetch.due = now + POLL_SECONDS;
    if (known?.head.subject.verb === 'list' && !(await this.#isImmutable(known)))
      this.#watch(reference, known, prefetch);
    else {
      const request = requestFor(reference, AbortSignal.timeout(REQUEST_TIMEOUT_MS));
      void this.#recorded(request)
        .then(bufferResponse)
        .catch(() => Object.assign(prefetch, { due: now + DELAY_SECONDS }));
    }
  }

  #watch(reference: PodReference, { head }: View, prefetch: Prefetch): void {
    const watching = new AbortController();
    const { signal } = watching;
    const stop = (): void => {
      watching.abort();
      prefetch.watching = undefined;
    };
    prefetch.watching = watching;
    const accept = contentTypeOf(head.subject.encoding ?? 'protobuf');
    const { url } = requestFor(reference, signal);
    const what = { url, accept, resumeFrom: head.resourceVersion, signal, clock: this.#clock };
    const asKubelet: Handler = (request) => this.#recorded({ ...request, agent: KUBELET.agent, waitForLink: true });
    void reflect(asKubelet, what, { items: () => {}, listed: () => {}, events: () => {}, failed: stop });
  }

  async #isImmutable(view: View): Promise<boolean> {
    const object = (await this.#views.content(view))?.get(storageKey(view.head.subject.scope));
    return object !== undefined && immutability.read(object).immutable === true;
  }
}
