import { malformed } from '../malformed.ts';

/** Go's decoder stops at the same depth. */
export const MAX_DEPTH = 10_000;

// JSON's grammar as a table of 256 entries for each state. An entry is the next state's offset in the table or, below
// 256, one of these actions. A value has one set of states inside an object and another inside an array, so only
// brackets need the stack.
const REFUSE = 0;
const OPEN_OBJECT = 1;
const OPEN_ARRAY = 2;
const CLOSE = 3;

const SPACE = ' \t\r\n';
const DIGITS = '0123456789';
const STATES = 72;
/** The states inside a key, a member and an element come last, so that one comparison tells them. */
const IN_STRING = (STATES - 3) << 8;
const table = new Uint16Array(STATES << 8);
/** For a state that expects a value, the state that follows the value. */
const afterValue = new Uint16Array(STATES);
let states = 0;
let strings = 0;

function state(like?: number): number {
  const created = ++states << 8;
  if (like === undefined) return created;
  table.copyWithin(created, like, like + 256);
  afterValue[states] = afterValue[like >> 8] as number;
  return created;
}

function on(from: number, characters: string, to: number): number {
  for (const character of characters) table[from + character.charCodeAt(0)] = to;
  return to;
}

function spaced(): number {
  const created = state();
  return on(created, SPACE, created);
}

function addString(from: number, then: number): void {
  const inside = on(from, '"', IN_STRING + (strings++ << 8));
  table.fill(inside, inside + 0x20, inside + 256);
  on(inside, '"', then);
  const escaped = on(inside, '\\', state());
  on(escaped, '"\\/bfnrt', inside);
  let hex = on(escaped, 'u', state());
  for (let left = 3; left >= 0; left--) hex = on(hex, `${DIGITS}abcdefABCDEF`, left > 0 ? state() : inside);
}

/** `then` must be complete: a number ends only at the first byte of what follows it. */
function addNumber(from: number, then: number): void {
  const [minus, point, exponent, sign] = [state(), state(), state(), state()];
  const [zero, whole, fraction, power] = [state(then), state(then), state(then), state(then)];
  on(from, '-', minus);
  for (const start of [from, minus]) {
    on(start, DIGITS, whole);
    on(start, '0', zero);
  }
  on(whole, DIGITS, whole);
  for (const start of [zero, whole]) on(start, '.', point);
  for (const start of [point, fraction]) on(start, DIGITS, fraction);
  for (const start of [zero, whole, fraction]) on(start, 'eE', exponent);
  on(exponent, '+-', sign);
  for (const start of [exponent, sign, power]) on(start, DIGITS, power);
}

function addValue(from: number, then: number): void {
  afterValue[from >> 8] = then;
  on(from, '{', OPEN_OBJECT);
  on(from, '[', OPEN_ARRAY);
  addString(from, then);
  addNumber(from, then);
  for (const word of ['true', 'false', 'null']) {
    [...word].reduce((at, letter, i) => on(at, letter, i === word.length - 1 ? then : state()), from);
  }
}

/** The state just inside a bracket: like `rest`, which follows a comma, but the bracket may close. */
function first(rest: number, closer: string): number {
  const created = state(rest);
  on(created, SPACE, created);
  on(created, closer, CLOSE);
  return created;
}

function buildGrammar(): [top: number, object: number, array: number] {
  const [top, key, colon, member, afterMember] = [spaced(), spaced(), spaced(), spaced(), spaced()];
  const [element, afterElement] = [spaced(), spaced()];
  on(top, '{', OPEN_OBJECT);
  afterValue[top >> 8] = top;
  addString(key, colon);
  on(colon, ':', member);
  on(afterMember, ',', key);
  on(afterMember, '}', CLOSE);
  addValue(member, afterMember);
  on(afterElement, ',', element);
  on(afterElement, ']', CLOSE);
  addValue(element, afterElement);
  return [top, first(key, '}'), first(element, ']')];
}

const [TOP, IN_OBJECT, IN_ARRAY] = buildGrammar();

/** Checks the syntax of a stream of JSON objects, in any chunks, and stops at its outer brackets. It builds nothing. */
export class JsonScanner {
  /** How many brackets are open. */
  depth = 0;
  #state = TOP;
  readonly #stack: number[] = [];

  /** The offset after the next bracket that has fewer than `levels` others around it, or -1 at the end of `bytes`. */
  next(bytes: Buffer, from: number, levels: number): number {
    const stack = this.#stack;
    const grammar = table;
    const end = bytes.length;
    const words = new DataView(bytes.buffer, bytes.byteOffset, end);
    let current = this.#state;
    let depth = this.depth;
    let stop = -1;
    for (let at = from; at < end;) {
      const next = grammar[current + (bytes[at++] as number)] as number;
      if (next > CLOSE) {
        current = next;
        if (next >= IN_STRING) at = skipPlainText(words, at, end);
        continue;
      }
      if (next === REFUSE) throw malformed('it is not valid JSON');
      let around = depth;
      if (next === CLOSE) {
        around = --depth;
        current = stack[depth] as number;
      } else {
        if (depth === MAX_DEPTH) throw malformed(`it is nested more than ${MAX_DEPTH} deep`);
        stack[depth++] = afterValue[current >> 8] as number;
        current = next === OPEN_OBJECT ? IN_OBJECT : IN_ARRAY;
      }
      if (around < levels) {
        stop = at;
        break;
      }
    }
    this.#state = current;
    this.depth = depth;
    return stop;
  }
}

/** Goes four bytes at a time to the next quote, backslash or control character, or to within four bytes of `end`. */
function skipPlainText(words: DataView, from: number, end: number): number {
  let at = from;
  for (; at + 4 <= end; at += 4) {
    const word = words.getInt32(at, true);
    // A subtraction borrows, and so sets the top bit, in a byte below its bound. XOR 2 puts the quote next to the controls.
    const stops = (((word ^ 0x02020202) - 0x21212121) | ((word ^ 0x5c5c5c5c) - 0x01010101)) & ~word & 0x80808080;
    if (stops !== 0) return at + ((31 - Math.clz32(stops & -stops)) >> 3);
  }
  return at;
}

/** The one object that `body` holds, without the space around it. */
export function onlyObject(body: Buffer): Buffer {
  const scanner = new JsonScanner();
  const start = scanner.next(body, 0, 1);
  const end = start < 0 ? -1 : scanner.next(body, start, 1);
  if (end < 0) throw malformed('it ends early');
  if (scanner.next(body, end, 1) >= 0) throw malformed('it goes on after its end');
  return body.subarray(start - 1, end);
}
