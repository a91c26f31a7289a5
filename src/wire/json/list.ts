import { keepShape } from '../../base/runtime-tuning.ts';
import { Carry, join } from '../carry.ts';
import type { TypeMeta } from '../encoding.ts';
import { itemType, type ListHead, type ListSplitter, type ListWriter, listHead } from '../list-format.ts';
import { malformed } from '../malformed.ts';
import { isPlain, type Plain } from '../plain.ts';
import { METADATA_ONLY, RawObject } from '../raw-object.ts';
import { COMMA, JsonCursor, OPEN_ARRAY, OPEN_OBJECT } from './cursor.ts';
import { JsonScanner } from './scanner.ts';

const NOTHING = Buffer.alloc(0);
const SEPARATOR = Buffer.from(',');

/** The text around a list's items. */
interface Layout {
  /** Up to the bracket that opens `items`. */
  opening: Buffer;
  /** Before the first item, and before each later one. They hold space where the server pretty-prints. */
  indent: Buffer;
  separator: Buffer;
  closing: Buffer;
}

/** Holds one item at most, however long the list is. */
export class JsonListSplitter implements ListSplitter {
  readonly #scanner = new JsonScanner();
  readonly #carry = new Carry();
  readonly #layout: Layout = { opening: NOTHING, indent: NOTHING, separator: SEPARATOR, closing: NOTHING };
  readonly #items = itemWriter(() => this.#layout);
  #place: 'head' | 'items' | 'tail' | 'table' = 'head';
  #itemType: TypeMeta | undefined;
  #count = 0;
  #closed = false;
  /** What the last chunk released of a Table, which passes as it is. */
  #table: Buffer | undefined;

  readonly writer: ListWriter = {
    write: (items) => this.#table ?? this.#items.write(items),
    finish: () => (this.#table ? [] : this.#items.finish()),
  };

  get carried(): number {
    return this.#carry.size;
  }

  get begun(): boolean {
    return this.#count > 0 || this.#place === 'table';
  }

  push(chunk: Buffer): RawObject[] {
    const items: RawObject[] = [];
    const scanner = this.#scanner;
    let taken = 0;
    for (let at = this.#next(chunk, 0); at >= 0; at = this.#next(chunk, at)) {
      if (this.#closed) throw malformed('it goes on after its end');
      this.#closed = scanner.depth === 0;
      const bracket = chunk[at - 1];
      if (this.#place === 'head' && bracket === OPEN_ARRAY) {
        this.#open(this.#carry.take(chunk.subarray(taken, at)));
        taken = at;
      } else if (this.#place === 'items' && scanner.depth === 2) {
        items.push(new RawObject('json', this.#carry.take(chunk.subarray(taken, at)), this.#itemType));
        taken = at;
      } else if (this.#place === 'items') {
        if (bracket === OPEN_ARRAY) throw malformed('an item of the list is not an object');
        const plain = this.#carry.size === 0 && at - taken === 2 && chunk[taken] === COMMA;
        const gap = plain ? SEPARATOR : checkGap(this.#carry.take(chunk.subarray(taken, at - 1)));
        taken = at - 1;
        if (bracket === OPEN_OBJECT) this.#layout[this.#count++ === 0 ? 'indent' : 'separator'] = gap;
        else {
          this.#place = 'tail';
          this.#carry.add(gap);
        }
      }
    }
    const rest = chunk.subarray(taken);
    if (this.#place === 'table') this.#table = this.#carry.take(rest);
    else this.#carry.add(rest);
    return items;
  }

  end(): ListHead | undefined {
    if (!this.#closed) throw malformed('it ends early');
    if (this.#place === 'table') return undefined;
    this.#layout.closing = this.#carry.take();
    const list: Plain = JSON.parse(`${this.#layout.opening}${this.#layout.closing}`);
    if (list.kind === 'Table') return undefined;
    if (this.#place === 'head' ? list.items !== null : !isEmptyArray(list.items)) throw malformed('it is not a list');
    return listHead(typeOf(list), isPlain(list.metadata) ? list.metadata : {});
  }

  #next(chunk: Buffer, from: number): number {
    return this.#scanner.next(chunk, from, this.#place === 'items' ? 3 : this.#place === 'head' ? 2 : 1);
  }

  /** `opening` ends with the bracket of the list's first array. */
  #open(opening: Buffer): void {
    const list: Plain = JSON.parse(`${opening}]}`);
    if (list.kind === 'Table') {
      this.#place = 'table';
      this.#carry.add(opening);
      return;
    }
    if (!isEmptyArray(list.items)) throw malformed('it is not a list');
    this.#place = 'items';
    this.#layout.opening = opening;
    const type = typeOf(list);
    this.#itemType = type && itemType(type);
  }
}

/** Writes a list as kube-apiserver does: a built-in kind in the order of its Go struct, a custom one alphabetically. */
export function jsonListWriter({ type, resourceVersion, continue: token, remainingItemCount }: ListHead): ListWriter {
  const { apiVersion, kind } = type;
  return itemWriter((first) => {
    const metadata = {
      resourceVersion: resourceVersion || undefined,
      continue: token || undefined,
      remainingItemCount,
    };
    const none = !first && kind === `${METADATA_ONLY.kind}List` ? null : [];
    const text = JSON.stringify(
      isCustom(type, first)
        ? { apiVersion, items: [], kind, metadata: { continue: token, remainingItemCount, resourceVersion } }
        : { kind, apiVersion, metadata, items: none },
    );
    const split = text.indexOf('"items":[') + '"items":['.length;
    const [opening, closing] = [Buffer.from(text.slice(0, split)), Buffer.from(`${text.slice(split)}\n`)];
    return { opening, indent: NOTHING, separator: SEPARATOR, closing };
  }, true);
}

function isCustom({ apiVersion }: TypeMeta, first: RawObject | undefined): boolean {
  if (!first) return apiVersion.includes('.') && !apiVersion.includes('.k8s.io/');
  const member = new JsonCursor(first.bytes);
  return member.next() && !member.is('kind') && !member.is('metadata');
}

/** `layoutFor` is asked once, with the first item if there is one. */
function itemWriter(layoutFor: (first?: RawObject) => Layout, normalise = false): ListWriter {
  let layout: Layout | undefined;
  return {
    write(items): Buffer | undefined {
      const pieces: Buffer[] = [];
      for (const item of items) {
        if (layout) pieces.push(layout.separator);
        else {
          layout = layoutFor(item);
          pieces.push(layout.opening, layout.indent);
        }
        pieces.push(normalise ? item.listItem() : item.bytes);
      }
      return pieces.length > 0 ? join(pieces) : undefined;
    },
    finish(): Buffer[] {
      if (layout) return [layout.closing];
      const { opening, closing } = layoutFor();
      return [Buffer.concat([opening, closing])];
    },
  };
}

/** The scanner has checked the commas, but it would let a string or a number stand between the items. */
function checkGap(gap: Buffer): Buffer {
  if (gap.some((byte) => byte > 0x20 && byte !== COMMA)) throw malformed('an item of the list is not an object');
  return gap;
}

function typeOf({ apiVersion, kind }: Plain): TypeMeta | undefined {
  return typeof apiVersion === 'string' && typeof kind === 'string' ? { apiVersion, kind } : undefined;
}

function isEmptyArray(value: unknown): boolean {
  return Array.isArray(value) && value.length === 0;
}

keepShape(new JsonListSplitter());
