import type { TypeMeta } from './encoding.ts';
import { malformed } from './malformed.ts';
import type { Plain } from './plain.ts';
import type { RawObject } from './raw-object.ts';

export interface ListHead {
  /** The list's own: `PodList`. */
  readonly type: TypeMeta;
  readonly resourceVersion: string;
  readonly continue: string;
  readonly remainingItemCount?: number;
}

/** Serialises a list, a batch of items at a time. */
export interface ListWriter {
  /** What can be sent already. */
  write(items: readonly RawObject[]): Buffer | undefined;
  finish(): Iterable<Buffer>;
}

/** Splits one list's bytes, in any chunks, into items. Both methods throw a 502 at the first fault. */
export interface ListSplitter {
  push(chunk: Buffer): RawObject[];
  /** Undefined for a Table, which is whole but has no items. */
  end(): ListHead | undefined;
  /** It has reached the first item, or the rows of a Table. */
  readonly begun: boolean;
  /** The bytes that it keeps of an unfinished item. */
  readonly carried: number;
  /** Writes the same list, in the same layout, around other items. */
  readonly writer: ListWriter;
}

export function listHead(type: TypeMeta | undefined, metadata: Plain): ListHead {
  const { resourceVersion = '', continue: token = '', remainingItemCount } = metadata;
  if (!type?.kind || !type.apiVersion) throw malformed('the list does not name its kind');
  if (typeof resourceVersion !== 'string' || typeof token !== 'string')
    throw malformed("the list's metadata is invalid");
  return {
    type,
    resourceVersion,
    continue: token,
    ...(typeof remainingItemCount === 'number' && { remainingItemCount }),
  };
}

/** Undefined where the list's kind does not tell. */
export function itemType({ apiVersion, kind }: TypeMeta): TypeMeta | undefined {
  return /.List$/.test(kind) ? { apiVersion, kind: kind.slice(0, -'List'.length) } : undefined;
}
