import { DELIMITED, VARINT } from './cursor.ts';

/** The tag and length that precede `size` bytes of content. */
export function fieldHeader(number: number, size: number): Buffer {
  return tagged(number, DELIMITED, size, 0);
}

export function delimitedField(number: number, content: readonly Buffer[]): Buffer[] {
  return [fieldHeader(number, sizeOf(content)), ...content];
}

export function stringField(number: number, text: string): Buffer {
  const size = Buffer.byteLength(text);
  const field = tagged(number, DELIMITED, size, size);
  field.write(text, field.length - size);
  return field;
}

export function integerField(number: number, value: number): Buffer {
  if (value >= 0) return tagged(number, VARINT, value, 0);
  const bits = BigInt.asUintN(64, BigInt(value));
  const groups = Array.from({ length: 9 }, (_, i) => Number((bits >> BigInt(7 * i)) & 0x7fn) | 0x80);
  return Buffer.concat([tagged(number, VARINT, 0, 0).subarray(0, -1), Buffer.from([...groups, 1])]);
}

export function sizeOf(pieces: readonly Buffer[]): number {
  let size = 0;
  for (const piece of pieces) size += piece.length;
  return size;
}

export function varintSize(value: number): number {
  let size = 1;
  for (let bound = 128; value >= bound; bound *= 128) size++;
  return size;
}

/** Returns the offset after it. */
export function writeVarint(target: Buffer, offset: number, value: number): number {
  let at = offset;
  let rest = value;
  for (; rest >= 128; rest = Math.floor(rest / 128)) target[at++] = (rest % 128) | 0x80;
  target[at] = rest;
  return at + 1;
}

function tagged(number: number, wireType: number, value: number, room: number): Buffer {
  const tag = number * 8 + wireType;
  const field = Buffer.allocUnsafe(varintSize(tag) + varintSize(value) + room);
  writeVarint(field, writeVarint(field, 0, tag), value);
  return field;
}
