import type { SubjectAccessReview } from 'kubernetes-types/authorization/v1.d.ts';
import { attributesOf, REVIEW_TIMEOUT_MS } from '../../auth/permissions.ts';
import { groupsOf, NODE } from '../../auth/principal.ts';
import type { Handler } from '../../kube/handler.ts';
import { callJson } from '../../kube/own-request.ts';
import type { View } from '../views/view.ts';
import type { Views } from '../views/views.ts';

const REVIEW_URL = '/apis/authorization.k8s.io/v1/subjectaccessreviews';
/** As long as the server lets an informer's watch outlive its permission. */
const REVIEW_SECONDS = 600;
const REVIEWS_AT_ONCE = 8;

/**
 * A reader that asks no more gets no 403, while the shared view that it may read offline moves on. So the node asks
 * the server about it, and a reader that has lost its permission loses its view.
 */
export class GrantReview {
  readonly #views: Views;
  readonly #handle: Handler;
  readonly #reviewedAt = new WeakMap<View, number>();

  constructor(views: Views, handle: Handler) {
    this.#views = views;
    this.#handle = handle;
  }

  /** The server has just allowed the reader's own request. */
  allowed(id: string): void {
    const view = this.#views.index.get(id);
    if (view) this.#reviewedAt.set(view, this.#views.onlineSeconds);
  }

  async run(): Promise<void> {
    const views = this.#views;
    const due = views.index.all().filter((view) => {
      const { source, subject } = view.head;
      const idle = source !== undefined && subject.owner !== NODE.owner && views.watchers(view.id) === 0;
      const age = views.onlineSeconds - (this.#reviewedAt.get(view) ?? Number.NEGATIVE_INFINITY);
      return idle && views.watchers(source) > 0 && age >= REVIEW_SECONDS;
    });
    for (let at = 0; at < due.length; at += REVIEWS_AT_ONCE) {
      await Promise.all(due.slice(at, at + REVIEWS_AT_ONCE).map((view) => this.#review(view)));
    }
  }

  async #review(view: View): Promise<void> {
    const { user, scope } = view.head.subject;
    const spec = { user, groups: groupsOf(user), resourceAttributes: attributesOf('list', scope) };
    const json = { apiVersion: 'authorization.k8s.io/v1', kind: 'SubjectAccessReview', spec };
    const signal = AbortSignal.timeout(REVIEW_TIMEOUT_MS);
    const review = await callJson<SubjectAccessReview>(this.#handle, 'POST', REVIEW_URL, { json, signal }).catch(
      () => {},
    );
    if (review?.status?.allowed) this.allowed(view.id);
    else if (review && view.head.source) this.#views.remove(view);
  }
}
