import { keepShape } from '../../base/runtime-tuning.ts';
import { DELIMITED, VARINT } from './cursor.ts';

/** The most that a tag and a number take together. */
export const MAX_HEADER_BYTES = 15;

/** Appends protobuf fields to one buffer. */
export class FieldWriter {
  #bytes: Buffer;
  #length = 0;

  constructor(expectedSize = 64) {
    this.#bytes = Buffer.allocUnsafe(expectedSize);
  }

  get written(): Buffer {
    return this.#bytes.subarray(0, this.#length);
  }

  raw(source: Buffer, start = 0, end = source.length): this {
    this.#reserve(end - start);
    if (end > start) this.#length += source.copy(this.#bytes, this.#length, start, end);
    return this;
  }

  /** The tag and length that precede `size` bytes of content. */
  header(number: number, size: number): this {
    return this.#tagged(number, DELIMITED, size);
  }

  bytes(number: number, source: Buffer, start = 0, end = source.length): this {
    return this.header(number, end - start).raw(source, start, end);
  }

  string(number: number, text: string): this {
    const size = Buffer.byteLength(text);
    this.header(number, size).#reserve(size);
    this.#length += this.#bytes.write(text, this.#length);
    return this;
  }

  integer(number: number, value: number): this {
    if (value >= 0) return this.#tagged(number, VARINT, value);
    const bits = BigInt.asUintN(64, BigInt(value));
    this.#tagged(number, VARINT, 0).#length--;
    for (let shift = 0n; shift < 63n; shift += 7n) this.#bytes[this.#length++] = Number((bits >> shift) & 0x7fn) | 0x80;
    this.#bytes[this.#length++] = 1;
    return this;
  }

  /** A field that holds whatever `write` appends. */
  message(number: number, write: () => void): this {
    const start = this.header(number, 0).#length;
    write();
    const size = this.#length - start;
    const shift = varintSize(size) - 1;
    if (shift > 0) {
      this.#reserve(shift);
      this.#bytes.copyWithin(start + shift, start, this.#length);
      this.#length += shift;
    }
    this.#varint(start - 1, size);
    return this;
  }

  #tagged(number: number, wireType: number, value: number): this {
    this.#reserve(MAX_HEADER_BYTES);
    this.#length = this.#varint(this.#varint(this.#length, number * 8 + wireType), value);
    return this;
  }

  /** Returns the offset after it. */
  #varint(offset: number, value: number): number {
    let at = offset;
    let rest = value;
    for (; rest >= 128; rest = Math.floor(rest / 128)) this.#bytes[at++] = (rest % 128) | 0x80;
    this.#bytes[at] = rest;
    return at + 1;
  }

  #reserve(size: number): void {
    if (this.#length + size <= this.#bytes.length) return;
    const larger = Buffer.allocUnsafe(Math.max(2 * this.#bytes.length, this.#length + size + 64));
    this.#bytes.copy(larger, 0, 0, this.#length);
    this.#bytes = larger;
  }
}

export function varintSize(value: number): number {
  let size = 1;
  for (let bound = 128; value >= bound; bound *= 128) size++;
  return size;
}

keepShape(new FieldWriter(0));
