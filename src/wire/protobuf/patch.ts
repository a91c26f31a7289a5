import { origins } from '../origins.ts';
import { changedKeys, isPlain, type Plain } from '../plain.ts';
import { FieldCursor } from './cursor.ts';
import { type Field, holderOf, type Message, notInTable, type Scalar } from './schema.ts';
import { FieldWriter } from './writer.ts';

interface Span {
  readonly bytes: Buffer;
  readonly start: number;
  readonly end: number;
}

interface Change {
  readonly field: Field;
  readonly before: unknown;
  readonly after: unknown;
}

const NOTHING: Span = { bytes: Buffer.alloc(0), start: 0, end: 0 };

/** Writes what differs between `before` and `after`. All else keeps its bytes, unknown fields too. */
export function patchMessage(bytes: Buffer, message: Message, before: Plain, after: Plain): Buffer {
  const out = new FieldWriter(bytes.length + 256);
  patchFields(out, { bytes, start: 0, end: bytes.length }, message, before, after);
  return out.written;
}

/** Each changed field goes where it was or, if new, where the server would put it: in order of number. */
function patchFields(out: FieldWriter, old: Span, message: Message, before: Plain, after: Plain): void {
  const changes = changesOf(message, before, after);
  let kept = old.start;
  let done = 0;
  for (const cursor = new FieldCursor(old.bytes, old.start, old.end); cursor.next();) {
    const replaced = changes.some(({ field }) => field.number === cursor.number);
    const due = changes.findLastIndex(({ field }) => field.number <= cursor.number);
    if (!replaced && due < done) continue;
    out.raw(old.bytes, kept, cursor.tagStart);
    while (done <= due) writeField(out, old, changes[done++] as Change);
    kept = replaced ? cursor.end : cursor.tagStart;
  }
  out.raw(old.bytes, kept, old.end);
  while (done < changes.length) writeField(out, old, changes[done++] as Change);
}

/** In order of number. */
function changesOf(message: Message, before: Plain, after: Plain): Change[] {
  const changes: Change[] = [];
  for (const name of changedKeys(before, after)) {
    const field = holderOf(message, name);
    if (!field) throw notInTable(name);
    if (field.form !== 'inline') changes.push({ field, before: before[name], after: after[name] });
    else if (!changes.some((change) => change.field === field)) {
      changes.push({ field, before: within(field.message, before), after: within(field.message, after) });
    }
  }
  return changes.sort((a, b) => a.field.number - b.field.number);
}

function within(message: Message, object: Plain): Plain {
  return Object.fromEntries(Object.entries(object).filter(([name]) => holderOf(message, name)));
}

function writeField(out: FieldWriter, parent: Span, { field, before, after }: Change): void {
  if (after === undefined || after === null) return;
  const { number } = field;
  if (field.form === 'map') {
    const entries = asPlain(after);
    for (const key of Object.keys(entries).sort()) {
      if (entries[key] !== undefined)
        out.message(number, () => writeScalar(out.string(1, key), field.scalar, 2, entries[key]));
    }
    return;
  }
  const values = field.form === 'list' ? after : [after];
  if (!Array.isArray(values)) throw new TypeError(`a list is needed, not a ${typeof after}`);
  if ('scalar' in field) {
    for (const value of values) writeScalar(out, field.scalar, number, value);
    return;
  }
  const spans = occurrences(parent, number);
  const previous = field.form !== 'list' ? [before] : Array.isArray(before) ? before : [];
  origins(previous, values).forEach((origin, i) => {
    const [span, from] = origin < 0 ? [] : [spans[origin], previous[origin]];
    if (span && from === values[i]) out.bytes(number, span.bytes, span.start, span.end);
    else {
      const known = span && isPlain(from) ? from : {};
      out.message(number, () => patchFields(out, span ?? NOTHING, field.message, known, asPlain(values[i])));
    }
  });
}

function occurrences({ bytes, start, end }: Span, number: number): Span[] {
  const spans: Span[] = [];
  for (const cursor = new FieldCursor(bytes, start, end); cursor.find(number);) {
    spans.push({ bytes, start: cursor.start, end: cursor.end });
  }
  return spans;
}

function writeScalar(out: FieldWriter, scalar: Scalar, number: number, value: unknown): void {
  if (!scalar.types.includes(typeof value))
    throw new TypeError(`a ${scalar.types[0]} is needed, not a ${typeof value}`);
  scalar.write(out, number, value as never);
}

function asPlain(value: unknown): Plain {
  if (!isPlain(value)) throw new TypeError(`an object is needed, not a ${typeof value}`);
  return value;
}
