import { keepShape } from '../../base/runtime-tuning.ts';
import { Carry, type Unfinished } from '../carry.ts';
import type { TypeMeta } from '../encoding.ts';
import { itemType, type ListHead, type ListSplitter, type ListWriter, listHead } from '../list-format.ts';
import { checkSize, MAX_HELD_BYTES, malformed } from '../malformed.ts';
import type { Plain } from '../plain.ts';
import { RawObject } from '../raw-object.ts';
import { checkMessage } from './check.ts';
import { DELIMITED, FieldCursor } from './cursor.ts';
import { CONTENT_FIELD, checkMagic, ENVELOPE_END, envelopeStart, MAGIC, readType, TYPE_FIELD } from './envelope.ts';
import { planOf, readMessage } from './fields.ts';
import { messageOf } from './kinds/index.ts';
import { listMeta } from './kinds/meta.ts';
import type { Message } from './schema.ts';
import { FieldWriter, MAX_HEADER_BYTES, varintSize } from './writer.ts';

const METADATA_FIELD = 1;
const ITEM_FIELD = 2;
const LIST_META = planOf(listMeta);

/** The fields around a list's items. */
interface Layout {
  type: TypeMeta | undefined;
  /** The list's other fields, which go before its items. */
  readonly list: Buffer[];
  /** The envelope's other fields, which go after them. */
  readonly envelope: Buffer[];
}

/** Reads the envelope's fields and, inside its content, the list's as one flat run. Holds one item at most. */
export class ProtobufListSplitter implements ListSplitter {
  readonly #carry = new Carry();
  readonly #layout: Layout = { type: undefined, list: [], envelope: [] };
  readonly writer = itemWriter(this.#layout);
  #started = false;
  /** How much of the envelope's content is still to come; -1 before it starts. */
  #left = -1;
  #around = 0;
  #itemType: TypeMeta | undefined;
  #itemMessage: Message = {};
  #metadata: Plain | undefined;

  get carried(): number {
    return this.#carry.size;
  }

  get begun(): boolean {
    return this.#left >= 0;
  }

  push(chunk: Buffer): RawObject[] {
    const items: RawObject[] = [];
    this.#carry.resume(chunk, (bytes, from) => this.#split(bytes, from, items));
    return items;
  }

  end(): ListHead {
    if (this.#left !== 0 || this.#carry.size > 0) throw malformed('it ends early');
    if (!this.#metadata) throw malformed('the list has no metadata');
    return listHead(this.#layout.type, this.#metadata);
  }

  #split(bytes: Buffer, from: number, items: RawObject[]): Unfinished | undefined {
    const field = new FieldCursor(bytes, from);
    if (!this.#started) {
      if (bytes.length < MAGIC.length) return { start: 0, size: MAGIC.length };
      checkMagic(bytes, 0, bytes.length);
      this.#started = true;
      field.end = MAGIC.length;
    }
    while (field.end < bytes.length) {
      if (!field.header()) return { start: field.tagStart, size: bytes.length - field.tagStart + 1 };
      const size = field.end - field.tagStart;
      if (this.#left <= 0 && field.number === CONTENT_FIELD) this.#enter(field);
      else if (this.#left > 0 && size > this.#left) throw malformed('an item runs past the end of the list');
      else if (field.end > bytes.length) return { start: field.tagStart, size };
      else if (this.#left > 0 && field.number === ITEM_FIELD) {
        const item = field.content();
        checkSize('an object', size);
        checkMessage(item, this.#itemMessage);
        items.push(new RawObject('protobuf', item, this.#itemType));
        this.#left -= size;
      } else this.#keep(field);
    }
    return undefined;
  }

  #enter(field: FieldCursor): void {
    field.expect(DELIMITED);
    this.#itemType = this.#layout.type && itemType(this.#layout.type);
    if (this.#left === 0 || !this.#itemType) throw malformed('it is not a list');
    this.#itemMessage = messageOf(this.#itemType);
    this.#left = field.end - field.start;
    field.end = field.start;
  }

  #keep(field: FieldCursor): void {
    const whole = field.bytes.subarray(field.tagStart, field.end);
    // Each piece costs memory of its own, so an endless run of tiny fields must reach the limit too.
    this.#around += whole.length + 1024;
    checkSize("the list's metadata", this.#around);
    if (this.#left > 0) {
      this.#left -= whole.length;
      if (field.number === METADATA_FIELD) this.#metadata = readMessage(field.message(), LIST_META);
      this.#layout.list.push(whole);
    } else if (field.number === TYPE_FIELD) this.#layout.type = readType(field.message());
    else this.#layout.envelope.push(whole);
  }
}

export function protobufListWriter({
  type,
  resourceVersion,
  continue: token,
  remainingItemCount,
}: ListHead): ListWriter {
  const metadata = new FieldWriter().string(1, '').string(2, resourceVersion).string(3, token);
  if (remainingItemCount !== undefined) metadata.integer(4, remainingItemCount);
  const list = [new FieldWriter().bytes(METADATA_FIELD, metadata.written).written];
  return itemWriter({ type, list, envelope: [ENVELOPE_END] });
}

/** The list's length comes first, so nothing can be sent before the last item is known. */
function itemWriter(layout: Layout): ListWriter {
  const held: Buffer[][] = [];
  let size = 0;
  return {
    write(items): Buffer | undefined {
      const batch = items.map((item) => item.bytes);
      if (batch.length > 0) held.push(batch);
      size += framedSize(batch);
      checkSize('a protobuf list that has to be rewritten', size, MAX_HELD_BYTES);
      return undefined;
    },
    *finish(): Generator<Buffer> {
      const fields = Buffer.concat(layout.list);
      yield envelopeStart(layout.type as TypeMeta, fields.length + size).raw(fields).written;
      held.reverse();
      for (let batch = held.pop(); batch; batch = held.pop()) yield frameItems(batch);
      yield Buffer.concat(layout.envelope);
    },
  };
}

function framedSize(items: readonly Buffer[]): number {
  return items.reduce((sum, item) => sum + 1 + varintSize(item.length) + item.length, 0);
}

function frameItems(items: readonly Buffer[]): Buffer {
  const out = new FieldWriter(framedSize(items) + MAX_HEADER_BYTES);
  for (const item of items) out.bytes(ITEM_FIELD, item);
  return out.written;
}

keepShape(new ProtobufListSplitter());
