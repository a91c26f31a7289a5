import type { Query, Resource } from './request.ts';
import { implies } from './selectors.ts';

/** Whether it is certain that `wide` holds every object that `narrow` asks for. Both are of one resource. */
export function covers(wide: Query, narrow: Query): boolean {
  if (wide.namespace !== '' && wide.namespace !== narrow.namespace) return false;
  if (wide.name !== '' && wide.name !== narrow.name) return false;
  const labels = wide.labelSelector === '' || wide.labelSelector === narrow.labelSelector;
  if (labels && (wide.fieldSelector === '' || wide.fieldSelector === narrow.fieldSelector)) return true;
  const terms = [
    narrow.fieldSelector,
    term('metadata.namespace', narrow.namespace),
    term('metadata.name', narrow.name),
  ];
  return implies({ labelSelector: narrow.labelSelector, fieldSelector: terms.filter(Boolean).join(',') }, wide);
}

export type ObjectRange = Pick<Query, 'namespace' | 'name'>;

/** Whether one object could be in both. */
export function overlaps(a: ObjectRange, b: ObjectRange): boolean {
  const meet = (x: string, y: string): boolean => x === '' || y === '' || x === y;
  return meet(a.namespace, b.namespace) && meet(a.name, b.name);
}

/** Equal for the resources that serve the same objects: all versions of one, and Events in both of their groups. */
export function storageOf({ group, resource }: Resource): string {
  return `${group === 'events.k8s.io' ? '' : group}/${resource}`;
}

/** An object's key in etcd, below its resource. The server lists in this order. */
export function storageKey({ namespace, name }: { readonly namespace: string; readonly name: string }): string {
  return namespace === '' ? name : `${namespace}/${name}`;
}

function term(field: string, value: string): string {
  return value && `${field}=${value.replace(/[\\,=]/g, '\\$&')}`;
}

/** Orders two resourceVersions of one resource: decimal numbers that may not fit a double. */
export function compareVersions(a: string, b: string): number {
  const width = Math.max(a.length, b.length);
  const left = a.padStart(width, '0');
  const right = b.padStart(width, '0');
  return left < right ? -1 : left > right ? 1 : 0;
}

/** "" asks for the latest state and "0" for any; everything else names a point in history. */
export function namesVersion(resourceVersion: string): boolean {
  return resourceVersion !== '' && resourceVersion !== '0';
}
