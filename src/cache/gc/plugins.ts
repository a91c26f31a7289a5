import { isAccount, type Principal } from '../../auth/principal.ts';
import type { ApiRequest, Caller, Handler } from '../../kube/handler.ts';
import { ownRequest } from '../../kube/own-request.ts';
import { storageKey } from '../../kube/query.ts';
import { pathOf, type Query } from '../../kube/request.ts';
import type { Store, Table } from '../../store/store.ts';
import { dropOldest } from '../../store/table.ts';
import { contentTypeOf } from '../../wire/encoding.ts';
import { bufferResponse } from '../../wire/framing.ts';
import { isStale, type View } from '../views/view.ts';
import { join } from '../views/view-index.ts';
import type { ViewKey } from '../views/view-key.ts';
import type { Views } from '../views/views.ts';

/** Of each other resource, how many of a plugin's views stay. It may ask for a new name at every pod's start. */
const MAX_KEPT = 64;
const MAX_CREDENTIALS = 16;
const REQUEST_TIMEOUT_MS = 30_000;

type Named = Pick<Query, 'namespace' | 'name'>;

/** What a plugin gets for each pod, by resource. */
const PER_POD = new Map<string, (pod: Named) => Named>([
  ['pods', ({ namespace, name }): Named => ({ namespace, name })],
  ['namespaces', ({ namespace }): Named => ({ namespace: '', name: namespace })],
]);

function isPerPod({ group, resource, name }: Query): boolean {
  return group === '' && PER_POD.has(resource) && name !== '';
}

/**
 * A plugin is a service account that no pod on the node runs as, and that has got one of the node's pods by name. A CNI
 * program is one. It runs only when a pod starts or stops, which may be months before the reboot that needs its views.
 */
export class Plugins {
  readonly #views: Views;
  /** By owner: the `Authorization` header of a caller that may be a plugin, until it has been caught up with. */
  readonly #credentials: Table<string>;
  /** As of the last `keptFor`. */
  #owners: ReadonlySet<string> = new Set();
  #pods: readonly Named[] = [];

  constructor(views: Views, store: Store) {
    this.#views = views;
    this.#credentials = store.table('plugin-credentials');
  }

  /** The server has answered this cached read. */
  noteRead({ owner, user, pod }: Principal, { verb, query, caller }: ApiRequest): void {
    if (caller.kind !== 'token' || pod !== undefined || verb !== 'get' || !isPerPod(query) || !isAccount(user)) return;
    if (this.#credentials.get(owner) === caller.authorization) return;
    dropOldest(this.#credentials.set(owner, caller.authorization), MAX_CREDENTIALS);
  }

  /** The plugins' views that these pods need at their next start. `users` are the accounts that the pods run as. */
  keptFor(pods: readonly Named[], users: ReadonlySet<string>): Set<View> {
    const { index } = this.#views;
    const needed = new Set(
      [...PER_POD].flatMap(([resource, of]) => pods.map((it) => `${resource} ${storageKey(of(it))}`)),
    );
    const isNeeded = (scope: Query): boolean => needed.has(`${scope.resource} ${storageKey(scope)}`);
    const showsPlugin = ({ user, verb, scope }: ViewKey): boolean =>
      verb === 'get' &&
      scope.resource === 'pods' &&
      isPerPod(scope) &&
      isNeeded(scope) &&
      isAccount(user) &&
      !users.has(user);
    const shown = index.all().filter(({ head }) => !head.reply && showsPlugin(head.subject));
    this.#owners = new Set(shown.map(({ head }) => head.subject.owner));
    this.#pods = pods;

    const kept = new Set<View>();
    const others = new Map<string, Set<View>>();
    for (const view of [...this.#owners].flatMap((owner) => [...index.ownedBy(owner)])) {
      const { owner, scope } = view.head.subject;
      if (isPerPod(scope)) isNeeded(scope) && kept.add(view);
      // Only a pod that needs a Secret keeps one on the disk.
      else if (scope.resource !== 'secrets') join(others, `${owner} ${scope.group}/${scope.resource}`, view);
    }
    for (const alike of others.values()) {
      for (const view of [...alike].sort((a, b) => b.head.sequence - a.head.sequence).slice(0, MAX_KEPT))
        kept.add(view);
    }
    return kept;
  }

  /** Gets, with each plugin's own token, what it would have read for the pods that started without the hub. */
  async catchUp(recorded: Handler): Promise<void> {
    for (const [owner, authorization] of [...this.#credentials]) {
      const missing = this.#owners.has(owner) ? this.#missing(owner) : [];
      const done = await getAll(recorded, missing, { kind: 'token', authorization }).catch(() => false);
      if (done && this.#credentials.get(owner) === authorization) this.#credentials.delete(owner);
    }
  }

  /** Of the resources that the plugin has got, the objects that it has no view of, each as it last asked for one. */
  #missing(owner: string): ViewKey[] {
    const views = [...this.#views.index.ownedBy(owner)]
      .filter((view) => isPerPod(view.head.subject.scope) && view.head.subject.form === 'objects' && !isStale(view))
      .sort((a, b) => b.head.sequence - a.head.sequence);
    return [...PER_POD].flatMap(([resource, of]) => {
      const alike = views.filter(({ head }) => head.subject.scope.resource === resource);
      const model = alike.find(({ head }) => !head.reply && head.subject.verb === 'get')?.head.subject;
      const wanted = new Map(this.#pods.map(of).map((named) => [storageKey(named), named]));
      for (const { head } of alike) if (head.reply?.status !== 404) wanted.delete(storageKey(head.subject.scope));
      return model ? [...wanted.values()].map((named) => ({ ...model, scope: { ...model.scope, ...named } })) : [];
    });
  }
}

/** Resolves to false where it is worth trying again. */
async function getAll(recorded: Handler, keys: readonly ViewKey[], caller: Caller): Promise<boolean> {
  for (const { scope, agent, encoding = 'json' } of keys) {
    const options = {
      caller,
      headers: { accept: contentTypeOf(encoding) },
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    };
    const { status } = await bufferResponse(await recorded({ ...ownRequest('GET', pathOf(scope), options), agent }));
    if (status === 401) break;
    if (status === 429 || status >= 500) return false;
  }
  return true;
}
