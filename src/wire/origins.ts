import { isPlain, own, same } from './plain.ts';

/** The members by which Kubernetes tells the elements of a list apart, most telling first. */
const IDENTIFYING = ['name', 'targetRef', 'uid', 'ip', 'addresses', 'key', 'type'];

/**
 * For each element of `after`, the index in `before` of the element that it was made from, or -1 for a new one.
 * The fields that were never decoded stay with an element through this pairing, wherever a filter moved it.
 */
export function origins(before: readonly unknown[], after: readonly unknown[]): number[] {
  return inOrder(before, after) ?? byLikeness(before, after);
}

/** The usual cases, at little cost: some elements were dropped, or one was changed in place. */
function inOrder(before: readonly unknown[], after: readonly unknown[]): number[] | undefined {
  if (before.length === 0) return after.map(() => -1);
  if (before.length === after.length) {
    const changed = after.filter((element, i) => element !== before[i]);
    return changed.length <= 1 ? after.map((_, i) => i) : undefined;
  }
  const found: number[] = [];
  for (const element of after) {
    const origin = before.indexOf(element, (found.at(-1) ?? -1) + 1);
    if (origin < 0) return undefined;
    found.push(origin);
  }
  return found;
}

function byLikeness(before: readonly unknown[], after: readonly unknown[]): number[] {
  const found = after.map(() => -1);
  const free = new Set(before.keys());
  let open = [...after.keys()];

  function pair(choose: (index: number) => number | undefined): void {
    open = open.filter((index) => {
      const origin = choose(index);
      if (origin === undefined || !free.delete(origin)) return true;
      found[index] = origin;
      return false;
    });
  }

  function pairBy(keyOf: (element: unknown) => unknown): void {
    if (open.length === 0 || free.size === 0) return;
    const candidates = new Map<unknown, number[]>();
    for (const index of [...free].reverse()) {
      const key = keyOf(before[index]);
      if (key !== undefined && !candidates.get(key)?.push(index)) candidates.set(key, [index]);
    }
    pair((index) => candidates.get(keyOf(after[index]))?.pop());
  }

  function pairByMember(name: string): void {
    if (!open.some((index) => isPlain(after[index]) && Object.hasOwn(after[index], name))) return;
    pairBy((element) => (isPlain(element) ? JSON.stringify(own(element, name)) : undefined));
  }

  pairBy((element) => element);
  pair((index) => (free.has(index) && same(before[index], after[index]) ? index : undefined));
  pairBy((element) => JSON.stringify(element));
  for (const name of IDENTIFYING) pairByMember(name);
  if (open.length !== free.size) {
    for (const name of new Set(open.flatMap((index) => Object.keys(after[index] ?? {})))) pairByMember(name);
  }
  // As many left on each side: they were changed in place.
  if (open.length === free.size) pairBy(() => true);
  return found;
}
