import { origins } from '../origins.ts';
import { changedKeys, isPlain, own, type PathTree, type Plain, same } from '../plain.ts';
import { JsonCursor, OPEN_ARRAY, OPEN_OBJECT } from './cursor.ts';

/** Parses the members that `tree` names and steps over the rest. */
export function readJson(bytes: Buffer, tree: PathTree): Plain {
  return readMembers(new JsonCursor(bytes), tree, tree.size);
}

/** Stops after `wanted` members, which only the outermost object can afford: nobody needs its end. */
function readMembers(cursor: JsonCursor, tree: PathTree, wanted = -1): Plain {
  const result: Plain = {};
  for (let left = wanted; left !== 0 && cursor.next();) {
    for (const name of tree.keys()) {
      if (!cursor.is(name)) continue;
      const value = readValue(cursor, tree.get(name));
      if (value !== null) result[name] = value;
      left--;
    }
  }
  return result;
}

function readValue(cursor: JsonCursor, tree: PathTree | undefined): unknown {
  const opener = cursor.bytes[cursor.start];
  if (!tree || (opener !== OPEN_OBJECT && opener !== OPEN_ARRAY)) return cursor.value();
  const inner = new JsonCursor(cursor.bytes, cursor.start);
  const value = opener === OPEN_OBJECT ? readMembers(inner, tree) : readElements(inner, tree);
  cursor.end = inner.end;
  return value;
}

function readElements(cursor: JsonCursor, tree: PathTree): unknown[] {
  const elements: unknown[] = [];
  while (cursor.next()) elements.push(readValue(cursor, tree));
  return elements;
}

/** Bytes `start` to `end` of the original, or new text. */
type Piece = string | { start: number; end: number };

/** Writes what differs between `before` and `after`. All else keeps its bytes, integers beyond a double too. */
export function patchJson(bytes: Buffer, before: Plain, after: Plain): Buffer {
  const pieces: Piece[] = [];
  patchMembers(new JsonCursor(bytes), before, after, pieces);
  const size = pieces.reduce(
    (sum, it) => sum + (typeof it === 'string' ? Buffer.byteLength(it) : it.end - it.start),
    0,
  );
  const result = Buffer.allocUnsafe(size);
  let at = 0;
  for (const it of pieces)
    at += typeof it === 'string' ? result.write(it, at) : bytes.copy(result, at, it.start, it.end);
  return result;
}

function patchMembers(cursor: JsonCursor, before: Plain, after: Plain, pieces: Piece[]): void {
  const changed = new Set(changedKeys(before, after));
  let kept = 0;
  keep(pieces, cursor.end - 1, cursor.end);
  for (let previous = cursor.end, first = true; cursor.next(); previous = cursor.end, first = false) {
    const key = changed.size > 0 ? cursor.key() : undefined;
    const differs = key !== undefined && changed.delete(key);
    if (differs && own(after, key) === undefined) continue;
    // A member brings the comma before it along, unless all before it have gone.
    keep(pieces, kept++ > 0 || first ? previous : cursor.keyStart, cursor.start);
    if (differs) patchValue(cursor, own(before, key), after[key], pieces);
    else keep(pieces, cursor.start, cursor.end);
  }
  for (const key of changed) {
    const value = JSON.stringify(own(after, key));
    if (value !== undefined) pieces.push(`${kept++ > 0 ? ',' : ''}${JSON.stringify(key)}:${value}`);
  }
  keep(pieces, cursor.end - 1, cursor.end);
}

function patchElements(cursor: JsonCursor, before: unknown[], after: unknown[], pieces: Piece[]): void {
  const elements: { bytes: Buffer; start: number; end: number }[] = [];
  while (cursor.next()) elements.push({ bytes: cursor.bytes, start: cursor.start, end: cursor.end });
  pieces.push('[');
  origins(before, after).forEach((origin, index) => {
    const element = elements[origin];
    if (index > 0) pieces.push(',');
    if (!element) pieces.push(JSON.stringify(after[index] ?? null));
    else if (same(before[origin], after[index])) keep(pieces, element.start, element.end);
    else patchValue(element, before[origin], after[index], pieces);
  });
  pieces.push(']');
}

function patchValue(
  value: Pick<JsonCursor, 'bytes' | 'start' | 'end'>,
  before: unknown,
  after: unknown,
  pieces: Piece[],
): void {
  const opener = value.bytes[value.start];
  const inner = new JsonCursor(value.bytes, value.start);
  if (opener === OPEN_OBJECT && isPlain(after)) patchMembers(inner, isPlain(before) ? before : {}, after, pieces);
  else if (opener === OPEN_ARRAY && Array.isArray(before) && Array.isArray(after)) {
    patchElements(inner, before, after, pieces);
  } else {
    pieces.push(JSON.stringify(after ?? null));
    return;
  }
  value.end = inner.end;
}

function keep(pieces: Piece[], start: number, end: number): void {
  const last = pieces.at(-1);
  if (typeof last === 'object' && last.end === start) last.end = end;
  else pieces.push({ start, end });
}
