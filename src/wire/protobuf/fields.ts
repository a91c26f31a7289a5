import { origins } from '../origins.ts';
import { isPlain, own, type PathTree, type Plain, same } from '../plain.ts';
import { FieldCursor } from './cursor.ts';
import { delimitedField, stringField } from './encode.ts';
import type { Field, Message, Scalar } from './schema.ts';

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
    const step = plan[cursor.number];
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
    const step = plan[cursor.number];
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

const NOTHING = Buffer.alloc(0);

/** The pieces of `bytes` with what differs between `before` and `after` written anew. All else keeps its bytes. */
export function patchMessage(bytes: Buffer, message: Message, before: Plain, after: Plain): Buffer[] {
  const changes = new Map<number, { field: Field; names: string[]; old: Buffer[] }>();
  for (const name in { ...before, ...after }) {
    if (same(own(before, name), own(after, name))) continue;
    const field = holderOf(message, name);
    if (!field) throw notInTable(name);
    if (!changes.get(field.number)?.names.push(name)) changes.set(field.number, { field, names: [name], old: [] });
  }
  // Each changed field goes where it was or, if new, where the server would put it: in order of number.
  const places: (Buffer | number)[] = [];
  const waiting = [...changes.keys()].sort((a, b) => b - a);
  let kept = 0;
  for (const cursor = new FieldCursor(bytes); cursor.next(); ) {
    const change = changes.get(cursor.number);
    if (!change && !(cursor.number > (waiting.at(-1) ?? Infinity))) continue;
    if (kept < cursor.tagStart) places.push(bytes.subarray(kept, cursor.tagStart));
    while (cursor.number >= (waiting.at(-1) ?? Infinity)) places.push(waiting.pop() as number);
    if (change && 'message' in change.field) change.old.push(cursor.content());
    kept = change ? cursor.end : cursor.tagStart;
  }
  if (kept < bytes.length) places.push(bytes.subarray(kept));

  return [...places, ...waiting.reverse()].flatMap((place) => {
    const change = typeof place === 'number' && changes.get(place);
    if (!change) return place as Buffer;
    const { field, names, old } = change;
    const [from, to] = [before, after].map((side) =>
      field.form === 'inline' ? Object.fromEntries(names.map((it) => [it, side[it]])) : side[names[0] as string],
    );
    return writeField(field, old, from, to);
  });
}

function writeField(field: Field, old: Buffer[], before: unknown, after: unknown): Buffer[] {
  if (after === undefined || after === null) return [];
  if (field.form === 'map') {
    return Object.keys(asPlain(after))
      .filter((key) => (after as Plain)[key] !== undefined)
      .sort()
      .flatMap((key) =>
        delimitedField(field.number, [stringField(1, key), ...writeScalar(field.scalar, 2, (after as Plain)[key])]),
      );
  }
  if (field.form !== 'list') return writeValue(field, old[0], before, after);
  if (!Array.isArray(after)) throw new TypeError(`a list is needed, not a ${typeof after}`);
  const previous = Array.isArray(before) && 'message' in field ? before : [];
  return origins(previous, after).flatMap((origin, i) => writeValue(field, old[origin], previous[origin], after[i]));
}

function writeValue(field: Field, old: Buffer | undefined, before: unknown, after: unknown): Buffer[] {
  if ('scalar' in field) return writeScalar(field.scalar, field.number, after);
  if (old && before === after) return delimitedField(field.number, [old]);
  const pieces = patchMessage(old ?? NOTHING, field.message, old && isPlain(before) ? before : {}, asPlain(after));
  return delimitedField(field.number, pieces);
}

function writeScalar(scalar: Scalar, number: number, value: unknown): Buffer[] {
  if (!scalar.types.includes(typeof value))
    throw new TypeError(`a ${scalar.types[0]} is needed, not a ${typeof value}`);
  return scalar.write(number, value as never);
}

function asPlain(value: unknown): Plain {
  if (!isPlain(value)) throw new TypeError(`an object is needed, not a ${typeof value}`);
  return value;
}

/** The field with this JSON name, or the inline one that contains it. */
function holderOf(message: Message, name: string): Field | undefined {
  if (Object.hasOwn(message, name)) return message[name];
  return Object.values(message).find((field) => field.form === 'inline' && holderOf(field.message, name));
}

function notInTable(name: string): Error {
  return new Error(`the field ${name} is not in the table of protobuf field numbers`);
}
