import { attributesOf } from '../../auth/permissions.ts';
import { groupsOf, type Principal } from '../../auth/principal.ts';
import type { ApiRequest, Handler } from '../../kube/handler.ts';
import { reviewAccess } from '../../kube/permission.ts';
import type { CachePolicy } from '../policy.ts';
import { isStale, type View } from '../views/view.ts';
import { type Form, idOf, isVital, type ViewKey, viewKeyOf } from '../views/view-key.ts';
import type { Views } from '../views/views.ts';

/** An informer's watch can outlast its permission for about as long on the server itself. */
const REVIEW_SECONDS = 600;
const REVIEWS_AT_ONCE = 8;

/**
 * A grant is a reader's permission to read a shared view offline. It is stored as a view that has no objects and names
 * the shared one as its `source`, so that it ages, is withdrawn and is listed like any other.
 */
export class Grants {
  readonly #views: Views;
  readonly #policy: CachePolicy;
  readonly #server: Handler;
  readonly #reviewedAt = new WeakMap<View, number>();

  constructor(views: Views, policy: CachePolicy, server: Handler) {
    this.#views = views;
    this.#policy = policy;
    this.#server = server;
  }

  /** The server has allowed this read of `source`. A watch that is not cached yet gets its grant once it is. */
  give(request: ApiRequest, principal: Principal, source: View, form: Form): void {
    const { verb, signal, query } = request;
    const { index, feeds } = this.#views;
    const give = (): boolean => {
      const reader = this.#policy.readerOf(request, principal);
      if (!reader) return false;
      const key = index.resolve(viewKeyOf(reader, request, query, form, source.head.subject.encoding));
      const id = idOf(key);
      this.#put(key, source);
      // A list that goes to the server leaves a copy in place of the grant, which this watch would not keep fresh.
      const restore = (): unknown => index.get(id) && !index.get(id)?.head.source && this.#put(key, source);
      if (verb === 'watch' && !signal.aborted) signal.addEventListener('abort', feeds.watch(id, restore));
      return true;
    };
    if (give() || verb !== 'watch' || signal.aborted) return;
    const stop = this.#policy.onChange(() => give() && stop());
    signal.addEventListener('abort', stop);
  }

  /**
   * A reader that asks no more gets no 403, while the shared view moves on. So the node asks the server about it, and
   * a reader that has lost its permission loses its grant.
   */
  async review(): Promise<void> {
    const { index, feeds, onlineSeconds } = this.#views;
    const due = index.all().filter((view) => {
      const { source, subject } = view.head;
      const idle = source !== undefined && !isVital(subject) && feeds.watchers(view.id) === 0;
      const age = onlineSeconds - (this.#reviewedAt.get(view) ?? Number.NEGATIVE_INFINITY);
      return idle && feeds.watchers(source) > 0 && age >= REVIEW_SECONDS;
    });
    for (let at = 0; at < due.length; at += REVIEWS_AT_ONCE) {
      await Promise.all(due.slice(at, at + REVIEWS_AT_ONCE).map((view) => this.#reviewOne(view)));
    }
  }

  #put(key: ViewKey, source: View): void {
    const views = this.#views;
    const known = views.index.get(idOf(key));
    if (known?.head.source && !isStale(known)) views.confirm(known);
    else views.listing(key, views.sequence).commit({ resourceVersion: '', source: source.id });
    const grant = views.index.get(idOf(key));
    if (grant) this.#reviewedAt.set(grant, views.onlineSeconds);
  }

  async #reviewOne(grant: View): Promise<void> {
    const { user, scope } = grant.head.subject;
    const spec = { user, groups: groupsOf(user), resourceAttributes: attributesOf('list', scope) };
    const allowed = await reviewAccess(this.#server, spec).catch(() => undefined);
    if (allowed) this.#reviewedAt.set(grant, this.#views.onlineSeconds);
    else if (allowed === false && grant.head.source) this.#views.remove(grant);
  }
}
