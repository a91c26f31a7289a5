/** An object in its JSON shape. */
export type Plain = Record<string, unknown>;

/** The fields asked for below one place in an object. A name with no tree of its own stands for all below it. */
export type PathTree = ReadonlyMap<string, PathTree | undefined>;

export function pathTree(paths: readonly string[]): PathTree {
  const below = new Map<string, string[]>();
  for (const path of paths) {
    const [name = '', ...rest] = path.split('.');
    below.set(name, [...(below.get(name) ?? []), rest.join('.')]);
  }
  return new Map([...below].map(([name, rests]) => [name, rests.includes('') ? undefined : pathTree(rests)]));
}

export function isPlain(value: unknown): value is Plain {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/** Equal as JSON, where an undefined member is an absent one. */
export function same(a: unknown, b: unknown): boolean {
  if (a === b) return true;
  if (Array.isArray(a)) return Array.isArray(b) && a.length === b.length && a.every((item, i) => same(item, b[i]));
  if (!isPlain(a) || !isPlain(b)) return false;
  for (const key in a) if (!same(a[key], own(b, key))) return false;
  for (const key in b) if (b[key] !== undefined && !Object.hasOwn(a, key)) return false;
  return true;
}

export function changedKeys(before: Plain, after: Plain): string[] {
  const keys: string[] = [];
  for (const key in after) if (!same(own(before, key), after[key])) keys.push(key);
  for (const key in before) if (before[key] !== undefined && !Object.hasOwn(after, key)) keys.push(key);
  return keys;
}

/** Keys come from the cluster's users, who may call one `constructor`. */
export function own(object: Plain, key: string): unknown {
  return Object.hasOwn(object, key) ? object[key] : undefined;
}
