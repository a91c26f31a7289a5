import { reflect } from '../../client/reflector.ts';
import type { ApiRequest, Handler } from '../../kube/handler.ts';
import { ownRequest } from '../../kube/own-request.ts';
import { storageKey } from '../../kube/query.ts';
import { pathOf } from '../../kube/request.ts';
import { nameOfReference, type PodReference } from '../../pods/references.ts';
import { contentTypeOf } from '../../wire/encoding.ts';
import { fields } from '../../wire/fields.ts';
import { bufferResponse } from '../../wire/framing.ts';
import { isKubelets, KUBELET } from '../views/pod-list.ts';
import type { View } from '../views/view.ts';
import type { Views } from '../views/views.ts';

/** For what the node may only get, and for what cannot change without being made anew. */
const POLL_SECONDS = 600;
/** kubelet gets the first go at what a new pod needs, and is between two watches now and then. */
const PATIENCE_SECONDS = 10;
const REQUEST_TIMEOUT_MS = 60_000;
const immutability = fields<{ immutable?: boolean }>(['immutable']);

interface Duty {
  /** In seconds of time online. */
  due: number;
  following?: AbortController;
}

/** The request by which kubelet reads it. */
export function requestFor({ resource, namespace, name }: PodReference, signal: AbortSignal): ApiRequest {
  const place = { group: '', version: 'v1', resource, namespace };
  const listed = resource === 'configmaps' || resource === 'secrets';
  const url = listed
    ? `${pathOf(place)}?fieldSelector=${encodeURIComponent(`metadata.name=${name}`)}`
    : pathOf({ ...place, name });
  const headers = { accept: `${contentTypeOf('protobuf')}, ${contentTypeOf('json')}` };
  return { ...ownRequest('GET', url, { signal, headers }), agent: KUBELET.agent };
}

/** Keeps fresh, in kubelet's name, what its pods need at the next boot and it no longer watches. */
export class Prefetcher {
  readonly #views: Views;
  readonly #recorded: Handler;
  readonly #duties = new Map<string, Duty>();

  constructor(views: Views, recorded: Handler) {
    this.#views = views;
    this.#recorded = recorded;
  }

  async reconcile(references: ReadonlyMap<string, PodReference>): Promise<void> {
    for (const [name, duty] of this.#duties) {
      if (references.has(name)) continue;
      duty.following?.abort();
      this.#duties.delete(name);
    }
    for (const reference of references.values()) await this.#tendOne(reference);
  }

  close(): void {
    for (const { following } of this.#duties.values()) following?.abort();
  }

  async #tendOne(reference: PodReference): Promise<void> {
    const now = this.#views.onlineSeconds;
    const query = { group: '', version: 'v1', ...reference, labelSelector: '', fieldSelector: '' };
    const views = this.#views.index
      .near(KUBELET, query)
      .filter((view) => isKubelets(view) && view.head.subject.scope.name === reference.name);
    const duty = this.#duties.get(nameOfReference(reference)) ?? { due: now + PATIENCE_SECONDS };
    this.#duties.set(nameOfReference(reference), duty);
    const watchers = views.reduce((sum, { id }) => sum + this.#views.watchers(id), 0);
    if (watchers > Number(duty.following !== undefined)) {
      duty.following?.abort();
      Object.assign(duty, { following: undefined, due: now + PATIENCE_SECONDS + 1 });
    }
    const known = views.filter(({ head }) => !head.behind).sort((a, b) => b.head.sequence - a.head.sequence)[0];
    if (!known) duty.due = Math.min(duty.due, now + POLL_SECONDS / 10);
    if (duty.following || now < duty.due || !this.#views.saving) return;
    duty.due = now + POLL_SECONDS;
    if (known?.head.subject.verb === 'list' && !(await this.#isImmutable(known))) this.#follow(reference, known, duty);
    else {
      const request = requestFor(reference, AbortSignal.timeout(REQUEST_TIMEOUT_MS));
      void this.#recorded(request)
        .then(bufferResponse)
        .catch(() => Object.assign(duty, { due: now + PATIENCE_SECONDS }));
    }
  }

  #follow(reference: PodReference, { head }: View, duty: Duty): void {
    const following = new AbortController();
    const { signal } = following;
    const stop = (): void => {
      following.abort();
      duty.following = undefined;
    };
    duty.following = following;
    const accept = contentTypeOf(head.subject.encoding ?? 'protobuf');
    const what = { url: requestFor(reference, signal).url, accept, resumeFrom: head.resourceVersion, signal };
    const asKubelet: Handler = (request) => this.#recorded({ ...request, agent: KUBELET.agent, waitForLink: true });
    void reflect(asKubelet, what, { items: () => {}, listed: () => {}, events: () => {}, failed: stop });
  }

  async #isImmutable(view: View): Promise<boolean> {
    const object = (await this.#views.content(view))?.get(storageKey(view.head.subject.scope));
    return object !== undefined && immutability.read(object).immutable === true;
  }
}
