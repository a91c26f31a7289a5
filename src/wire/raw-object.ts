import { keepShape } from '../base/runtime-tuning.ts';
import type { Encoding, TypeMeta } from './encoding.ts';
import { JsonCursor, metadataOf } from './json/cursor.ts';
import { patchJson } from './json/fields.ts';
import { onlyObject } from './json/scanner.ts';
import { isPlain, own, type Plain, pathTree } from './plain.ts';
import { FieldCursor } from './protobuf/cursor.ts';
import { ENVELOPE_END, envelopeStart, openEnvelope } from './protobuf/envelope.ts';
import { planOf, readMessage } from './protobuf/fields.ts';
import { messageOf } from './protobuf/kinds/index.ts';
import { anyObject } from './protobuf/kinds/meta.ts';
import { patchMessage } from './protobuf/patch.ts';

/** A part that the object lacks is "". */
export interface Meta {
  readonly namespace: string;
  readonly name: string;
  readonly uid: string;
  readonly resourceVersion: string;
}

export const METADATA_ONLY: TypeMeta = { apiVersion: 'meta.k8s.io/v1', kind: 'PartialObjectMetadata' };

const NO_TYPE: TypeMeta = { apiVersion: '', kind: '' };
const LABELS = planOf(anyObject, pathTree(['metadata.labels']));
const NEWLINE = Buffer.from('\n');
const OPEN = Buffer.from('{');
const CLOSE = Buffer.from('}');
const NAMESPACE_KEY = Buffer.from('"namespace"');

/** One API object as the server encoded it, decoded only as far as somebody asks. */
export class RawObject {
  readonly encoding: Encoding;
  /**
   * JSON: the object's text, with or without kind and apiVersion. Protobuf: the bare message.
   * Often a slice of a network chunk, which lives as long as the slice: copy what is kept.
   */
  readonly bytes: Buffer;
  /** The last verdicts of a selector and of a filter chain. An object in a view is read many times, and never changes. */
  selected: { readonly by: string; readonly matches: boolean } | undefined;
  filtered: { readonly by: symbol } | undefined;
  #type: TypeMeta | undefined;
  #meta: Meta | undefined;
  #labels: Record<string, string> | undefined;

  /** `type` is for bytes that may not say. */
  constructor(encoding: Encoding, bytes: Buffer, type?: TypeMeta) {
    this.encoding = encoding;
    this.bytes = bytes;
    this.#type = type;
  }

  get type(): TypeMeta {
    this.#type ??= this.encoding === 'json' ? jsonType(this.bytes) : NO_TYPE;
    return this.#type;
  }

  get meta(): Meta {
    this.#meta ??= this.encoding === 'json' ? jsonMeta(this.bytes) : protobufMeta(this.bytes);
    return this.#meta;
  }

  get labels(): Record<string, string> {
    this.#labels ??= this.#readLabels() ?? {};
    return this.#labels;
  }

  /** Quicker than `meta`, where nothing else is wanted. */
  get namespace(): string {
    if (this.encoding === 'json' || this.#meta) return this.meta.namespace;
    const top = new FieldCursor(this.bytes);
    const field = top.find(1) ? top.message() : undefined;
    return field?.find(3) ? field.string() : '';
  }

  /** One label, without decoding the others. */
  label(key: string): string | undefined {
    if (this.encoding === 'json' || this.#labels) return own(this.labels, key) as string | undefined;
    const top = new FieldCursor(this.bytes);
    for (const field = top.find(1) ? top.message() : undefined; field?.find(11);) {
      const entry = field.message();
      if (entry.find(1) && entry.is(key)) return entry.find(2) ? entry.string() : '';
    }
    return undefined;
  }

  /** As the server sends it for a get. */
  standalone(): Buffer {
    return Buffer.concat(this.encoding === 'json' ? [...this.typed(), NEWLINE] : this.typed());
  }

  /** The pieces of the object with its kind and apiVersion, as a watch event holds it. */
  typed(): Buffer[] {
    const { bytes, type } = this;
    if (this.encoding === 'protobuf') return [envelopeStart(type, bytes.length).written, bytes, ENVELOPE_END];
    if (type.kind === '' || new JsonCursor(bytes).find('kind')) return [bytes];
    const first = new JsonCursor(bytes);
    return first.next() ? [typeText(type, ','), bytes.subarray(first.keyStart)] : [typeText(type, '}')];
  }

  /** As the server sends it in a list. Built-in kinds, whose first key is `kind`, lose it and `apiVersion` there. */
  listItem(): Buffer {
    if (this.encoding === 'protobuf') return this.bytes;
    const member = new JsonCursor(this.bytes);
    const builtIn = member.next() && member.is('kind') && member.string() !== METADATA_ONLY.kind;
    if (!builtIn || !member.next() || !member.is('apiVersion') || !member.next()) return this.bytes;
    return Buffer.concat([OPEN, this.bytes.subarray(member.keyStart)]);
  }

  metadataOnly(): RawObject {
    const { bytes, encoding } = this;
    if (encoding === 'protobuf') {
      const field = new FieldCursor(bytes);
      return new RawObject(
        encoding,
        bytes.subarray(...(field.find(1) ? [field.tagStart, field.end] : [0, 0])),
        METADATA_ONLY,
      );
    }
    const member = new JsonCursor(bytes);
    const metadata = member.find('metadata')
      ? bytes.subarray(member.keyStart, member.end)
      : Buffer.from('"metadata":{}');
    return new RawObject(encoding, Buffer.concat([typeText(METADATA_ONLY, ','), metadata, CLOSE]), METADATA_ONLY);
  }

  withResourceVersion(resourceVersion: string): RawObject {
    return this.patched(
      { metadata: { resourceVersion: this.meta.resourceVersion } },
      { metadata: { resourceVersion } },
    );
  }

  /** With the differences between two plain values, each some part of the object in its JSON shape, applied. */
  patched(before: Plain, after: Plain): RawObject {
    const bytes =
      this.encoding === 'json'
        ? patchJson(this.bytes, before, after)
        : patchMessage(this.bytes, messageOf(this.type), before, after);
    return new RawObject(this.encoding, bytes, this.#type);
  }

  #readLabels(): Record<string, string> | undefined {
    if (this.encoding === 'protobuf') {
      return (readMessage(new FieldCursor(this.bytes), LABELS).metadata as Plain | undefined)?.labels as undefined;
    }
    const member = metadataOf(this.bytes);
    const labels = member?.find('labels') && member.value();
    return isPlain(labels) ? (labels as Record<string, string>) : undefined;
  }
}

/** The object in the body of a get or a write. Throws a 502 where it is malformed. */
export function readObject(encoding: Encoding, body: Buffer): RawObject {
  if (encoding === 'json') return new RawObject(encoding, onlyObject(body));
  const { type, content } = openEnvelope(body);
  return new RawObject(encoding, content, type);
}

function typeText({ kind, apiVersion }: TypeMeta, then: string): Buffer {
  return Buffer.from(`{"kind":${JSON.stringify(kind)},"apiVersion":${JSON.stringify(apiVersion)}${then}`);
}

function jsonType(bytes: Buffer): TypeMeta {
  const type = { ...NO_TYPE };
  for (const member = new JsonCursor(bytes); !(type.kind && type.apiVersion) && member.next();) {
    if (member.is('kind')) type.kind = member.string();
    else if (member.is('apiVersion')) type.apiVersion = member.string();
  }
  return type;
}

function jsonMeta(bytes: Buffer): Meta {
  const meta = { namespace: '', name: '', uid: '', resourceVersion: '' };
  for (const member = metadataOf(bytes); member?.next();) {
    if (member.is('name')) meta.name = member.string();
    else if (member.is('namespace')) meta.namespace = member.string();
    else if (member.is('uid')) meta.uid = member.string();
    else if (member.is('resourceVersion')) meta.resourceVersion = member.string();
    else continue;
    // What follows is mostly managedFields, too long to walk through for a namespace that is not there.
    const rest = meta.name && meta.uid && meta.resourceVersion;
    if (rest && (meta.namespace || !bytes.includes(NAMESPACE_KEY, member.end))) break;
  }
  return meta;
}

function protobufMeta(bytes: Buffer): Meta {
  const meta = { namespace: '', name: '', uid: '', resourceVersion: '' };
  const top = new FieldCursor(bytes);
  for (const field = top.find(1) ? top.message() : undefined; field?.next();) {
    if (field.number === 1) meta.name = field.string();
    else if (field.number === 3) meta.namespace = field.string();
    else if (field.number === 5) meta.uid = field.string();
    else if (field.number === 6) meta.resourceVersion = field.string();
  }
  return meta;
}

keepShape(new RawObject('json', Buffer.alloc(0)));
