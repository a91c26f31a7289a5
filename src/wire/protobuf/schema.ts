import { DELIMITED, type FieldCursor, VARINT } from './cursor.ts';
import type { FieldWriter } from './writer.ts';

/** By field number: a wire type, or the shape of a message. */
export type Shape = readonly (number | Shape | undefined)[];

/** A value that is read and written whole. */
export interface Scalar {
  readonly wire: number | Shape;
  /** What `typeof` may say of it in JSON. */
  readonly types: readonly string[];
  read(field: FieldCursor): unknown;
  write(out: FieldWriter, number: number, value: never): void;
}

/** Fields by their JSON names. Those that it leaves out are never decoded, and survive every change. */
export type Message = Readonly<Record<string, Field>>;

export type Field =
  /** Protobuf spells out zero values that JSON omits; only where Go has a pointer do they mean something. */
  | { readonly number: number; readonly form: 'plain' | 'pointer' | 'list' | 'map'; readonly scalar: Scalar }
  /** An `inline` message's fields are its parent's in JSON. */
  | { readonly number: number; readonly form: 'plain' | 'list' | 'inline'; readonly message: Message };

export const string: Scalar = {
  wire: DELIMITED,
  types: ['string'],
  read: (field) => field.string(),
  write: (out, number, value: string) => out.string(number, value),
};

export const integer: Scalar = {
  wire: VARINT,
  types: ['number'],
  read: (field) => field.integer(),
  write: (out, number, value: number) => out.integer(number, value),
};

export const flag: Scalar = {
  wire: VARINT,
  types: ['boolean'],
  read: (field) => field.integer() !== 0,
  write: (out, number, value: boolean) => out.integer(number, Number(value)),
};

export const base64: Scalar = {
  wire: DELIMITED,
  types: ['string'],
  read: (field) => field.content().toString('base64'),
  write: (out, number, value: string) => out.bytes(number, Buffer.from(value, 'base64')),
};

export const time: Scalar = {
  wire: [undefined, VARINT],
  types: ['string'],
  read(field): string | undefined {
    const inner = field.message();
    return inner.find(1) ? new Date(inner.integer() * 1000).toJSON()?.replace('.000', '') : undefined;
  },
  write: (out, number, value: string) =>
    out.message(number, () => out.integer(1, Math.floor(Date.parse(value) / 1000))),
};

/** JSON spells it with exactly six decimals. */
export const microTime: Scalar = {
  wire: [undefined, VARINT, VARINT],
  types: ['string'],
  read(field): string | undefined {
    const inner = field.message();
    const nanos = inner.find(2) ? inner.integer() : 0;
    const micros = String(Math.floor(nanos / 1000)).padStart(6, '0');
    return (time.read(field) as string | undefined)?.replace('Z', `.${micros}Z`);
  },
  write(out, number, value: string): void {
    const micros = Number(/\.(\d{6})/.exec(value)?.[1] ?? 0);
    out.message(number, () => out.integer(1, Math.floor(Date.parse(value) / 1000)).integer(2, micros * 1000));
  },
};

export const integerOrString: Scalar = {
  wire: [undefined, VARINT, VARINT, DELIMITED],
  types: ['number', 'string'],
  read(field): string | number {
    const inner = field.message();
    if (inner.find(1) && inner.integer() === 1) return inner.find(3) ? inner.string() : '';
    return inner.find(2) ? inner.integer() : 0;
  },
  write: (out, number, value: number | string) =>
    out.message(number, () =>
      typeof value === 'string' ? out.integer(1, 1).string(3, value) : out.integer(1, 0).integer(2, value),
    ),
};

export function one(number: number, type: Scalar | Message = string): Field {
  return isScalar(type) ? { number, form: 'plain', scalar: type } : { number, form: 'plain', message: type };
}

export function list(number: number, type: Scalar | Message = string): Field {
  return isScalar(type) ? { number, form: 'list', scalar: type } : { number, form: 'list', message: type };
}

export function pointer(number: number, scalar = string): Field {
  return { number, form: 'pointer', scalar };
}

export function map(number: number, scalar = string): Field {
  return { number, form: 'map', scalar };
}

export function inline(number: number, message: Message): Field {
  return { number, form: 'inline', message };
}

/** The field with this JSON name, or the inline one that contains it. */
export function holderOf(message: Message, name: string): Field | undefined {
  if (Object.hasOwn(message, name)) return message[name];
  return Object.values(message).find((field) => field.form === 'inline' && holderOf(field.message, name));
}

export function notInTable(name: string): Error {
  return new Error(`the field ${name} is not in the table of protobuf field numbers`);
}

function isScalar(type: Scalar | Message): type is Scalar {
  return typeof type.read === 'function';
}
