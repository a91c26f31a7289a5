import { DELIMITED, FieldCursor } from './cursor.ts';
import type { Field, Message, Shape } from './schema.ts';

const shapes = new Map<Message, Shape>();

/**
 * Throws a 502 unless the lengths add up and the wire types are right in all that the table describes, so that
 * reading the object cannot fail later. Elsewhere a message cannot be told from a string.
 */
export function checkMessage(bytes: Buffer, message: Message): void {
  checkFields(new FieldCursor(bytes), shapeOf(message));
}

function checkFields(field: FieldCursor, shape: Shape): void {
  while (field.next()) {
    const expected = field.number < shape.length ? shape[field.number] : undefined;
    if (typeof expected === 'number') field.expect(expected);
    else if (expected) checkFields(field.message(), expected);
  }
}

function shapeOf(message: Message): Shape {
  let shape = shapes.get(message);
  if (shape) return shape;
  const byNumber = new Map(Object.values(message).map((field) => [field.number, fieldShape(field)]));
  shape = Array.from({ length: Math.max(0, ...byNumber.keys()) + 1 }, (_, number) => byNumber.get(number));
  shapes.set(message, shape);
  return shape;
}

function fieldShape(field: Field): Shape[number] {
  if ('message' in field) return shapeOf(field.message);
  return field.form === 'map' ? [undefined, DELIMITED, field.scalar.wire] : field.scalar.wire;
}
