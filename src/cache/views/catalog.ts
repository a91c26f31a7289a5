import type { Scope } from './scope.ts';
import type { Owner } from './subject.ts';
import type { View } from './view.ts';

const NONE: ReadonlySet<View> = new Set();

/** Finds views by id, by owner, and by what they could answer. */
export class Catalog {
  readonly #byId = new Map<string, View>();
  readonly #byOwner = new Map<string, Set<View>>();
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

  /** Under any agent, the least recently used first. */
  ownedBy(owner: string): ReadonlySet<View> {
    return this.#byOwner.get(owner) ?? NONE;
  }

  /** The owner's views of this resource that may hold objects of this namespace and name. */
  near(owner: Owner, scope: Scope): View[] {
    const named = this.#byName.get(nameKey(owner, scope, scope.name)) ?? NONE;
    const unnamed = scope.name === '' ? NONE : (this.#byName.get(nameKey(owner, scope, '')) ?? NONE);
    return [...named, ...unnamed].filter(({ head }) => ['', scope.namespace].includes(head.subject.scope.namespace));
  }

  add(view: View): void {
    const { subject } = view.head;
    this.#byId.set(view.id, view);
    join(this.#byOwner, subject.owner, view);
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
    leave(this.#byName, nameKey(subject, subject.scope, subject.scope.name), view);
  }
}

function nameKey({ owner, agent }: Owner, { group, version, resource }: Scope, name: string): string {
  return `${owner}\n${agent}\n${group}/${version}/${resource}/${name}`;
}

export function join<T>(groups: Map<string, Set<T>>, key: string, member: T): void {
  groups.set(key, (groups.get(key) ?? new Set<T>()).add(member));
}

export function leave<T>(groups: Map<string, Set<T>>, key: string, member: T): void {
  const group = groups.get(key);
  if (group?.delete(member) && group.size === 0) groups.delete(key);
}
