import { keepShape } from '../../base/runtime-tuning.ts';
import { malformed } from '../malformed.ts';

export const VARINT = 0;
export const DELIMITED = 2;
const FIXED_SIZES = [undefined, 8, undefined, undefined, undefined, 4];

/** Steps through the fields of a protobuf message. */
export class FieldCursor {
  readonly bytes: Buffer;
  number = 0;
  wireType = 0;
  /** Where the present field starts, at its tag. */
  tagStart = 0;
  /** Where its content starts and ends. */
  start = 0;
  end: number;
  readonly #limit: number;
  #at = 0;

  constructor(bytes: Buffer, start = 0, end = bytes.length) {
    this.bytes = bytes;
    this.end = start;
    this.#limit = end;
  }

  next(): boolean {
    const { bytes, end } = this;
    if (end === this.#limit) return false;
    // Most fields have a tag of one byte, and a length of one byte.
    const tag = bytes[end] as number;
    const size = bytes[end + 1] as number;
    const short = end + 2 + size <= this.#limit && (tag & 0x87) === DELIMITED && tag > 7 && size < 0x80;
    if (short) {
      this.number = tag >> 3;
      this.wireType = DELIMITED;
      this.tagStart = end;
      this.start = end + 2;
      this.end = end + 2 + size;
      return true;
    }
    if (!this.header() || this.end > this.#limit) throw malformed('a protobuf field runs past the end of its message');
    return true;
  }

  /** Reads the next field's tag and length, whether or not its content is here. False where they are cut short. */
  header(): boolean {
    this.tagStart = this.#at = this.end;
    const tag = this.#varint();
    if (tag < 0) return false;
    if (tag < 8 || tag > 0xffff_ffff) throw malformed('a protobuf field has no valid number');
    this.number = tag >>> 3;
    this.wireType = tag & 7;
    this.start = this.#at;
    const size = this.wireType === VARINT || this.wireType === DELIMITED ? this.#varint() : FIXED_SIZES[this.wireType];
    if (size === undefined) throw malformed('a protobuf field has an unknown wire type');
    if (size < 0) return false;
    if (this.wireType === DELIMITED) this.start = this.#at;
    this.end = this.wireType === VARINT ? this.#at : this.start + size;
    return true;
  }

  /** Moves on to this field. */
  find(number: number): boolean {
    while (this.next()) if (this.number === number) return true;
    return false;
  }

  message(): FieldCursor {
    this.expect(DELIMITED);
    return new FieldCursor(this.bytes, this.start, this.end);
  }

  content(): Buffer {
    this.expect(DELIMITED);
    return this.bytes.subarray(this.start, this.end);
  }

  string(): string {
    this.expect(DELIMITED);
    return this.bytes.toString(undefined, this.start, this.end);
  }

  /** Whether the content is this ASCII text. */
  is(text: string): boolean {
    if (this.end - this.start !== text.length) return false;
    for (let i = 0; i < text.length; i++) if (this.bytes[this.start + i] !== text.charCodeAt(i)) return false;
    return true;
  }

  integer(): number {
    this.expect(VARINT);
    this.#at = this.start;
    if (this.end - this.start < 8) return this.#varint();
    const groups = this.bytes.subarray(this.start, this.end);
    return Number(
      BigInt.asIntN(
        64,
        groups.reduceRight((sum, byte) => (sum << 7n) | BigInt(byte & 0x7f), 0n),
      ),
    );
  }

  expect(wireType: number): void {
    if (this.wireType !== wireType) throw malformed(`protobuf field ${this.number} has the wrong wire type`);
  }

  /** -1 where it is cut short. */
  #varint(): number {
    for (let value = 0, scale = 1, count = 0; this.#at < this.#limit; scale *= 128) {
      const byte = this.bytes[this.#at++] as number;
      value += (byte & 0x7f) * scale;
      if (byte < 0x80) return value;
      if (++count === 10) throw malformed('a protobuf number has no end');
    }
    return -1;
  }
}

keepShape(new FieldCursor(Buffer.alloc(0)));
