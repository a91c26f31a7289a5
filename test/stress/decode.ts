import type { SeenEvent } from '../support/index.ts';

/** An object as a reader knows it. `content` is the same in a list and in an event. */
export interface Item {
  name: string;
  version: number;
  content: string;
}

export function decodeList(body: Buffer): { version: number; next: string; items: Item[] } {
  if (body[0] === '{'.charCodeAt(0)) {
    const { metadata, items } = JSON.parse(body.toString());
    return {
      version: Number(metadata.resourceVersion),
      next: metadata.continue ?? '',
      items: (items ?? []).map(fromJson),
    };
  }
  const list = unwrap(body);
  const meta = field(list, 1);
  return { version: Number(field(meta, 2)), next: String(field(meta, 3)), items: fields(list, 2).map(fromProtobuf) };
}

export function decodeObject(body: Buffer) {
  return body[0] === '{'.charCodeAt(0) ? fromJson(JSON.parse(body.toString())) : fromProtobuf(unwrap(body));
}

export function decodeEvent({ object, bytes }: SeenEvent) {
  return object ? fromJson(object) : fromProtobuf(unwrap(field(field(bytes, 2), 1)));
}

function fromJson({ kind: _kind, apiVersion: _apiVersion, ...object }: any): Item {
  const { name, resourceVersion } = object.metadata;
  return { name, version: Number(resourceVersion), content: JSON.stringify(object) };
}

function fromProtobuf(object: Buffer): Item {
  const meta = field(object, 1);
  return { name: String(field(meta, 1)), version: Number(field(meta, 6)), content: object.toString('latin1') };
}

const unwrap = (body: Buffer) => field(body.subarray(4), 2);
const field = (message: Buffer, number: number) => fields(message, number)[0] ?? Buffer.alloc(0);

/** The hub's own reader must not judge the hub. Kubernetes' messages hold only varints and length-prefixed fields. */
function fields(message: Buffer, number: number) {
  const found: Buffer[] = [];
  let at = 0;
  const varint = (): number => (message[at] >= 128 ? message[at++] - 128 + 128 * varint() : message[at++]);
  while (at < message.length) {
    const [tag, value] = [varint(), varint()];
    if (tag === number * 8 + 2) found.push(message.subarray(at, at + value));
    if (tag % 8 === 2) at += value;
  }
  return found;
}
