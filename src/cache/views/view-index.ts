import { overlaps, storageOf } from '../../kube/query.ts';
import type { Query } from '../../kube/request.ts';
import type { View } from './view.ts';
import { idOf, isHubsOwn, isKubelet, type Reader, type ViewKey } from './view-key.ts';

const NONE: ReadonlySet<View> = new Set();

/** Finds views by id, by owner, and by what they could answer. */
export class ViewIndex {
  readonly #byId = new Map<string, View>();
  readonly #byOwner = new Map<string, Set<View>>();
  readonly #byResource = new Map<string, Set<View>>();
  readonly #byName = new Map<string, Set<View>>();

  get size(): number {
    return this.#byId.size;
  }

  all(): View[] {
    return [...this.#byId.values()];
  }

  get(id: string): View | undefined {
    return this.#byId.get(id);
  }

  /** The view that has the objects: itself or, for a grant, the shared view. */
  holderOf(view: View): View | undefined {
    return view.head.source ? this.#byId.get(view.head.source) : view;
  }

  /** Under any agent, the least recently used first. */
  ownedBy(owner: string): ReadonlySet<View> {
    return this.#byOwner.get(owner) ?? NONE;
  }

  /** The owner's views, under any agent and API version, that may hold an object of this namespace and name. */
  overlapping(owner: Pick<Reader, 'owner'>, query: Query): View[] {
    const ofResource = this.#byResource.get(resourceKey(owner, query));
    if (!ofResource) return [];
    const named = (name: string): Iterable<View> => this.#byName.get(nameKey(owner, query, name)) ?? NONE;
    const views = query.name === '' ? [...ofResource] : [...named(query.name), ...named('')];
    return views.filter(({ head }) => overlaps(head.subject.scope, query));
  }

  /** The owner's views, under any agent, that are of this API version and at least as wide, selectors aside. */
  near(owner: Pick<Reader, 'owner'>, query: Query): View[] {
    const named = this.#byName.get(nameKey(owner, query, query.name)) ?? NONE;
    const unnamed = query.name === '' ? NONE : (this.#byName.get(nameKey(owner, query, '')) ?? NONE);
    return [...named, ...unnamed].filter(({ head }) => {
      const { group, version, namespace } = head.subject.scope;
      return group === query.group && version === query.version && (namespace === '' || namespace === query.namespace);
    });
  }

  /**
   * A principal has one view of a query, whichever of its agents asks. kubelet and the hub keep their own, since
   * those are kept and checked by other rules.
   */
  resolve(viewKey: ViewKey): ViewKey {
    const apart = (owner: Reader): boolean => isKubelet(owner) || isHubsOwn(owner);
    const id = idOf(viewKey);
    if (apart(viewKey) || this.#byId.has(id)) return viewKey;
    const same = this.near(viewKey, viewKey.scope).find(
      ({ head }) =>
        head.subject.agent !== viewKey.agent &&
        !apart(head.subject) &&
        idOf({ ...head.subject, agent: viewKey.agent }) === id,
    );
    return same?.head.subject ?? viewKey;
  }

  add(view: View): void {
    const { subject } = view.head;
    this.#byId.set(view.id, view);
    join(this.#byOwner, subject.owner, view);
    join(this.#byResource, resourceKey(subject, subject.scope), view);
    join(this.#byName, nameKey(subject, subject.scope, subject.scope.name), view);
  }

  used(view: View): void {
    const owned = this.#byOwner.get(view.head.subject.owner);
    if (owned?.delete(view)) owned.add(view);
  }

  delete(view: View): void {
    const { subject } = view.head;
    this.#byId.delete(view.id);
    leave(this.#byOwner, subject.owner, view);
    leave(this.#byResource, resourceKey(subject, subject.scope), view);
    leave(this.#byName, nameKey(subject, subject.scope, subject.scope.name), view);
  }
}

export function resourceKey({ owner }: Pick<Reader, 'owner'>, query: Query): string {
  return `${owner}\n${storageOf(query)}`;
}

function nameKey(owner: Pick<Reader, 'owner'>, query: Query, name: string): string {
  return `${resourceKey(owner, query)}/${name}`;
}

export function join<T>(groups: Map<string, Set<T>>, key: string, member: T): void {
  groups.set(key, (groups.get(key) ?? new Set<T>()).add(member));
}

export function leave<T>(groups: Map<string, Set<T>>, key: string, member: T): void {
  const group = groups.get(key);
  if (group?.delete(member) && group.size === 0) groups.delete(key);
}
