import { keepShape } from '../../base/runtime-tuning.ts';
import { malformed } from '../malformed.ts';

export const QUOTE = 0x22;
export const COMMA = 0x2c;
export const OPEN_ARRAY = 0x5b;
export const OPEN_OBJECT = 0x7b;
const BACKSLASH = 0x5c;
const CLOSE_ARRAY = 0x5d;
const CLOSE_OBJECT = 0x7d;

/**
 * Steps through the members of an object, or the elements of an array, in JSON whose syntax has been checked.
 * A value is not looked at until its end is needed.
 */
export class JsonCursor {
  readonly bytes: Buffer;
  /** Where the present member starts, at its key's quote. */
  keyStart = 0;
  /** Where its value starts. */
  start = 0;
  #keyEnd = 0;
  #end: number;
  readonly #keyed: boolean;

  constructor(bytes: Buffer, at = 0) {
    const open = skipSpace(bytes, at);
    this.bytes = bytes;
    this.#keyed = bytes[open] === OPEN_OBJECT;
    this.#end = open + 1;
  }

  /** Where the present value ends; once `next` is false, where the whole object or array ends. */
  get end(): number {
    if (this.#end < 0) this.#end = skipValue(this.bytes, this.start);
    return this.#end;
  }

  /** Saves a second pass over a value that the caller has been through. */
  set end(end: number) {
    this.#end = end;
  }

  next(): boolean {
    const { bytes } = this;
    let at = skipSpace(bytes, this.end);
    if (bytes[at] === CLOSE_OBJECT || bytes[at] === CLOSE_ARRAY) {
      this.#end = at + 1;
      return false;
    }
    if (bytes[at] === COMMA) at = skipSpace(bytes, at + 1);
    this.keyStart = at;
    if (this.#keyed) {
      this.#keyEnd = skipString(bytes, at);
      at = skipSpace(bytes, skipSpace(bytes, this.#keyEnd) + 1);
    }
    if (at >= bytes.length) throw malformed('it ends early');
    this.start = at;
    this.#end = -1;
    return true;
  }

  /** For the API's own field names, which are ASCII and which no encoder escapes. */
  is(key: string): boolean {
    if (this.#keyEnd - this.keyStart !== key.length + 2) return false;
    for (let i = 0; i < key.length; i++) if (this.bytes[this.keyStart + 1 + i] !== key.charCodeAt(i)) return false;
    return true;
  }

  /** Moves on to this member. */
  find(key: string): boolean {
    while (this.next()) if (this.is(key)) return true;
    return false;
  }

  key(): string {
    return readString(this.bytes, this.keyStart, this.#keyEnd);
  }

  /** "" for a value that is not a string. */
  string(): string {
    return this.bytes[this.start] === QUOTE ? readString(this.bytes, this.start, this.end) : '';
  }

  value(): unknown {
    return this.bytes[this.start] === QUOTE
      ? this.string()
      : JSON.parse(this.bytes.toString('utf8', this.start, this.end));
  }
}

/** A cursor before the first member of the object's `metadata`. */
export function metadataOf(bytes: Buffer): JsonCursor | undefined {
  const top = new JsonCursor(bytes);
  return top.find('metadata') && bytes[top.start] === OPEN_OBJECT ? new JsonCursor(bytes, top.start) : undefined;
}

function readString(bytes: Buffer, start: number, end: number): string {
  const text = bytes.toString(undefined, start + 1, end - 1);
  return text.includes('\\') ? JSON.parse(`"${text}"`) : text;
}

function skipSpace(bytes: Buffer, from: number): number {
  let at = from;
  while (at < bytes.length && (bytes[at] as number) <= 0x20) at++;
  return at;
}

function skipString(bytes: Buffer, quote: number): number {
  for (let at = quote + 1; at < bytes.length; at++) {
    const byte = bytes[at];
    if (byte === QUOTE) return at + 1;
    if (byte === BACKSLASH) at++;
  }
  throw malformed('it ends early');
}

function skipValue(bytes: Buffer, start: number): number {
  let depth = 0;
  for (let at = start; at < bytes.length;) {
    const byte = bytes[at] as number;
    if (byte === QUOTE) {
      at = skipString(bytes, at);
      if (depth === 0) return at;
      continue;
    }
    if (byte === OPEN_OBJECT || byte === OPEN_ARRAY) depth++;
    else if (byte === CLOSE_OBJECT || byte === CLOSE_ARRAY) {
      if (depth <= 1) return at + depth;
      depth--;
    } else if (depth === 0 && (byte === COMMA || byte <= 0x20)) return at;
    at++;
  }
  throw malformed('it ends early');
}

keepShape(new JsonCursor(Buffer.alloc(0)));
