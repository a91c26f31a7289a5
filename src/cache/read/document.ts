import { type Headers, header } from '../../kube/handler.ts';
import { formatOf } from '../../wire/encoding.ts';
import { RawObject, readObject } from '../../wire/raw-object.ts';

/** An object is at most half of this. A larger answer is not looked into. */
export const MAX_READ_BYTES = 3 << 20;
const YAML_VERSION = /^metadata:\n(?: {2}.*\n)*? {2}resourceVersion: "(\d+)"/m;

/** What the hub can tell of an answer that it does not split into items. */
export interface Document {
  readonly version?: string;
  /** The object, or the metadata in a Table's rows. Absent for YAML, a Scale and anything unknown. */
  readonly objects?: readonly RawObject[];
  /** A Table's continue token. */
  readonly next?: string;
}

interface Table {
  readonly metadata: { readonly continue?: string };
  readonly rows: readonly { readonly object?: object | null }[] | null;
}

/** Never throws. */
export function readDocument({ headers, body }: { headers: Headers; body: Buffer }): Document {
  const format = formatOf(header(headers, 'content-type'));
  if (body.length > MAX_READ_BYTES) return {};
  if (!format) return { version: YAML_VERSION.exec(body.toString('latin1'))?.[1] };
  try {
    const object = readObject(format.encoding, body);
    const { name, resourceVersion: version } = object.meta;
    if (object.type.kind !== 'Table')
      return name && object.type.kind !== 'Scale' ? { version, objects: [object] } : { version };
    const { metadata, rows }: Table = JSON.parse(body.toString());
    if (rows?.some((row) => !row.object)) return { version };
    const objects = (rows ?? []).map((row) => new RawObject('json', Buffer.from(JSON.stringify(row.object))));
    return { version, objects, next: metadata.continue };
  } catch {
    return {};
  }
}
