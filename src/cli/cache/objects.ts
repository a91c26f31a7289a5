import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { select } from '../../cache/read/list.ts';
import { isStale, type View } from '../../cache/views/view.ts';
import type { Views } from '../../cache/views/views.ts';
import { fields } from '../../wire/fields.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { columns, formatAge } from '../columns.ts';

const whole = fields<object>(['']);
const creation = fields<{ metadata?: { creationTimestamp?: string } }>(['metadata.creationTimestamp']);

/** Each object once, as the view that was confirmed last has it, and in JSON where a view has that. */
export async function objectsIn(
  views: Views,
  chosen: readonly View[],
  namespace?: string,
  name?: string,
): Promise<RawObject[]> {
  const found = new Map<string, RawObject>();
  for (const view of chosen.toSorted((a, b) => b.head.sequence - a.head.sequence)) {
    if (view.head.subject.form !== 'objects' || view.head.reply) continue;
    // kubelet has a view for each ConfigMap and Secret, and reading them all for one would take long.
    if (name && (view.head.subject.scope.name || name) !== name) continue;
    const holder = view.head.source ? views.index.get(view.head.source) : view;
    const selection = holder && !isStale(view) && select(holder.head, view.head.subject.scope, 'objects');
    if (!selection) continue;
    for (const [key, object] of (await views.content(holder))?.entries() ?? []) {
      const { meta } = object;
      if (!selection.includes(key, object)) continue;
      if ((namespace ?? meta.namespace) !== meta.namespace || (name ?? meta.name) !== meta.name) continue;
      const place = `${view.head.subject.scope.group} ${key}`;
      const known = found.get(place);
      const better = known?.meta.resourceVersion === meta.resourceVersion && object.encoding === 'json';
      if (!known || better) found.set(place, object);
    }
  }
  return [...found].sort(([a], [b]) => (a < b ? -1 : 1)).map(([, object]) => object);
}

export function objectTable(objects: readonly RawObject[]): string {
  const rows = objects.map((object) => {
    const { namespace, name, resourceVersion } = object.meta;
    const created = creation.read(object).metadata?.creationTimestamp;
    return [
      namespace || '-',
      name,
      resourceVersion,
      object.encoding,
      created ? formatAge((SYSTEM_CLOCK.date() - Date.parse(created)) / 1000) : '-',
    ];
  });
  return columns([['NAMESPACE', 'NAME', 'VERSION', 'ENCODING', 'AGE'], ...rows]);
}

/** Of an object in protobuf, only the fields that the hub has numbers for. */
export function asJson(object: RawObject): object {
  return { ...object.type, ...whole.read(object) };
}
