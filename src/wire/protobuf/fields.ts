import type { PathTree, Plain } from '../plain.ts';
import type { FieldCursor } from './cursor.ts';
import { type Field, holderOf, type Message, notInTable, type Scalar } from './schema.ts';

/** The fields to decode, by number. */
export type Plan = readonly (Step | undefined)[];

interface Step {
  readonly name: string;
  readonly field: Field;
  /** A path ends here. */
  readonly last: boolean;
  readonly inner: Plan;
}

/** Throws where `tree` names a field that the table lacks. Without a tree, all that the table has. */
export function planOf(message: Message, tree?: PathTree): Plan {
  const unknown = [...(tree?.keys() ?? [])].find((name) => !holderOf(message, name));
  if (unknown !== undefined) throw notInTable(unknown);
  const plan: Plan[number][] = [];
  for (const [name, field] of Object.entries(message)) {
    const inlined =
      field.form === 'inline' && tree && new Map([...tree].filter(([key]) => holderOf(message, key) === field));
    if (inlined ? inlined.size === 0 : tree && !tree.has(name)) continue;
    const below = 'message' in field ? inlined || tree?.get(name) : undefined;
    plan[field.number] = { name, field, last: !below, inner: 'message' in field ? planOf(field.message, below) : [] };
  }
  return plan;
}

export function readMessage(cursor: FieldCursor, plan: Plan, result: Plain = {}): Plain {
  while (cursor.next()) {
    const step = cursor.number < plan.length ? plan[cursor.number] : undefined;
    if (!step) continue;
    const { name, field, inner } = step;
    if (field.form === 'inline') readMessage(cursor.message(), inner, result);
    else if (field.form === 'map') {
      result[name] ??= {};
      readEntry(cursor.message(), field.scalar, result[name] as Plain);
    } else {
      const value = 'scalar' in field ? field.scalar.read(cursor) : readMessage(cursor.message(), inner);
      if (field.form === 'list') {
        result[name] ??= [];
        (result[name] as unknown[]).push(value);
      } else if (value || field.form === 'pointer') result[name] = value;
    }
  }
  return result;
}

/** Whether any field at an end of the plan is there. */
export function hasField(cursor: FieldCursor, plan: Plan): boolean {
  while (cursor.next()) {
    const step = cursor.number < plan.length ? plan[cursor.number] : undefined;
    if (step && (step.last || hasField(cursor.message(), step.inner))) return true;
  }
  return false;
}

function readEntry(entry: FieldCursor, scalar: Scalar, map: Plain): void {
  const key = entry.find(1) ? entry.string() : '';
  const value = entry.find(2) ? scalar.read(entry) : '';
  // A ConfigMap may have this key, which an assignment would swallow.
  if (key === '__proto__')
    Object.defineProperty(map, key, { value, enumerable: true, writable: true, configurable: true });
  else map[key] = value;
}
