import type { TypeMeta } from '../encoding.ts';
import { malformed } from '../malformed.ts';
import { checkMessage } from './check.ts';
import { FieldCursor } from './cursor.ts';
import { messageOf } from './kinds/index.ts';
import { FieldWriter } from './writer.ts';

// A protobuf body is MAGIC and a runtime.Unknown with these fields.
export const MAGIC = Buffer.from('k8s\0');
export const TYPE_FIELD = 1;
export const CONTENT_FIELD = 2;
/** Its contentEncoding and contentType, which the server leaves empty. */
export const ENVELOPE_END = Buffer.from([0x1a, 0, 0x22, 0]);

/** What precedes `size` bytes of content. */
export function envelopeStart(type: TypeMeta, size: number): FieldWriter {
  const out = new FieldWriter(128).raw(MAGIC);
  return out.message(TYPE_FIELD, () => out.string(1, type.apiVersion).string(2, type.kind)).header(CONTENT_FIELD, size);
}

export function openEnvelope(bytes: Buffer, start = 0, end = bytes.length): { type: TypeMeta; content: Buffer } {
  checkMagic(bytes, start, end);
  let type: TypeMeta | undefined;
  let content: Buffer | undefined;
  for (const field = new FieldCursor(bytes, start + MAGIC.length, end); field.next();) {
    if (field.number === TYPE_FIELD) type = readType(field.message());
    else if (field.number === CONTENT_FIELD) content = field.content();
  }
  if (!type || !content) throw malformed('its protobuf envelope is empty');
  checkMessage(content, messageOf(type));
  return { type, content };
}

export function checkMagic(bytes: Buffer, start: number, end: number): void {
  if (end - start < MAGIC.length || bytes.readInt32BE(start) !== MAGIC.readInt32BE(0)) {
    throw malformed('it does not start like Kubernetes protobuf');
  }
}

export function readType(field: FieldCursor): TypeMeta {
  const type = { apiVersion: '', kind: '' };
  while (field.next()) {
    if (field.number === 1) type.apiVersion = field.string();
    else if (field.number === 2) type.kind = field.string();
  }
  return type;
}
