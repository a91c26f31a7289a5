import { type Body, type Meter, TooLargeForProtobuf } from '../kube/body.ts';
import { join } from './carry.ts';
import type { Encoding } from './encoding.ts';
import { JsonListSplitter, jsonListWriter } from './json/list.ts';
import type { ListHead, ListWriter } from './list-format.ts';
import { malformed } from './malformed.ts';
import { ProtobufListSplitter, protobufListWriter } from './protobuf/list.ts';
import type { RawObject } from './raw-object.ts';

export type { ListHead };

export interface ListObserver {
  items(batch: RawObject[]): void;
  /** Only for a whole, well-formed list. The body ends once this has settled. */
  end(head: ListHead): unknown;
  /** In every other case once reading began, even where the body goes on to its end. */
  abandoned?(): void;
}

interface Source {
  batches(lenient: Leniency): AsyncIterable<Batch> | Iterable<Batch>;
  /** Once the batches are read. */
  head(): ListHead | undefined;
  readonly writer: ListWriter;
  readonly meter?: Meter;
  readonly lender?: Lender;
}

/** Where a list's items are kept. A slow reader keeps them in memory even once their keeper has let them go. */
export interface Lender {
  /** Counts that on the meter, until the returned function is called. */
  lend(meter: Meter): () => void;
}

interface Batch {
  readonly items: RawObject[];
  /** The bytes as they came, where they came as bytes. */
  readonly chunk?: Buffer;
  /** The bytes of an unfinished item that wait for the next chunk. */
  readonly carried?: number;
  /** `chunk` is no part of a list, and must pass as it is. */
  readonly unreadable?: true;
}

/** Up to where a fault lets the bytes pass as they are. Past that point it throws a 502. */
type Leniency = 'never' | 'before the first item' | 'always';

type Step = ListObserver | ((item: RawObject) => RawObject | undefined);

const BATCH_BYTES = 256 << 10;
/** What a pod's protobuf list may hold while it is rewritten. */
const MAX_METERED_BYTES = 10 << 20;
/** Such a list is copied as it comes and as it goes, and the dead copies stay in memory for a while. */
const HELD_COST = 2.5;

/**
 * A list that is split into items once, however many stages look at it, and only as fast as it is read.
 * It is read once, as bytes or with `read`. Where no stage changes it, the bytes are the server's, even where
 * they turn out not to be a list. A rewrite lets those pass only if no item came first: half a list is never filtered.
 */
export class ListBody implements AsyncIterable<Buffer> {
  readonly encoding: Encoding;
  readonly #source: Source;
  readonly #steps: readonly Step[];

  private constructor(encoding: Encoding, source: Source, steps: readonly Step[] = []) {
    this.encoding = encoding;
    this.#source = source;
    this.#steps = steps;
  }

  /** Byte for byte what the server would send. */
  static of(encoding: Encoding, head: ListHead, items: Iterable<RawObject>, meter?: Meter, lender?: Lender): ListBody {
    const writer = encoding === 'json' ? jsonListWriter(head) : protobufListWriter(head);
    const batches = (): Iterable<Batch> => inBatches(items);
    return new ListBody(encoding, { batches, head: (): ListHead => head, writer, meter, lender });
  }

  /** From a list's bytes. A Table passes as it is, with no items and no end. */
  static split(encoding: Encoding, body: Body, meter?: Meter): ListBody {
    const splitter = encoding === 'json' ? new JsonListSplitter() : new ProtobufListSplitter();
    let head: ListHead | undefined;
    async function* batches(lenient: Leniency): AsyncGenerator<Batch> {
      // A rewrite has sent nothing before the first item, so the bytes up to there can still be passed on.
      let unsent: Buffer[] | undefined = lenient === 'before the first item' ? [] : undefined;
      let readable = true;
      const attempt = <T>(split: () => T): T | undefined => {
        try {
          return readable ? split() : undefined;
        } catch (error) {
          if (lenient !== 'always' && (!unsent || splitter.begun)) throw error;
          readable = false;
          return undefined;
        }
      };
      for await (const chunk of Buffer.isBuffer(body) ? [body] : body) {
        const items = attempt(() => splitter.push(chunk));
        if (items && splitter.begun) unsent = undefined;
        if (items) unsent?.push(chunk);
        yield items ? { items, chunk, carried: splitter.carried } : unreadable([...(unsent?.splice(0) ?? []), chunk]);
      }
      head = attempt(() => splitter.end());
      if (!readable) yield unreadable(unsent ?? []);
    }
    return new ListBody(encoding, { batches, head: (): typeof head => head, writer: splitter.writer, meter });
  }

  /** The observer sees the items as the steps so far leave them. */
  observe(observer: ListObserver): ListBody {
    return new ListBody(this.encoding, this.#source, [...this.#steps, observer]);
  }

  /** An item for which `rewrite` gives undefined is hidden. */
  rewrite(rewrite: (item: RawObject) => RawObject | undefined): ListBody {
    return new ListBody(this.encoding, this.#source, [...this.#steps, rewrite]);
  }

  /** Consumes the list without serialising it. */
  async read(items: (batch: RawObject[]) => void): Promise<ListHead> {
    let head: ListHead | undefined;
    await this.observe({ items, end: (it) => (head = it) })
      .#run(false)
      .next();
    if (!head) throw malformed('it is a Table, not a list');
    return head;
  }

  [Symbol.asyncIterator](): AsyncIterator<Buffer> {
    return this.#run(true);
  }

  async *#run(serialise: boolean): AsyncGenerator<Buffer> {
    const { batches, writer, meter, lender } = this.#source;
    const waiting = this.#steps.filter((step) => typeof step !== 'function');
    const rewritten = waiting.length < this.#steps.length;
    const lenient = serialise ? (rewritten ? 'before the first item' : 'always') : 'never';
    const heldWhole = meter && serialise && rewritten && this.encoding === 'protobuf';
    const giveBack = meter && lender?.lend(meter);
    let verbatim = false;
    let held = 0;
    try {
      for await (const batch of batches(lenient)) {
        const { items, chunk, unreadable, carried = 0 } = batch;
        if (unreadable) for (const observer of waiting.splice(0)) observer.abandoned?.();
        const result = this.#steps.reduce(applyStep, items);
        verbatim = unreadable ?? (chunk !== undefined && !rewritten);
        if (heldWhole && !verbatim) held += bytesKept(batch, result);
        if (held > MAX_METERED_BYTES) throw new TooLargeForProtobuf();
        // An observer that stores the items collects about a batch of them at a time.
        meter?.hold(writer, Math.ceil(HELD_COST * held) + carried + (chunk && waiting.length > 0 ? BATCH_BYTES : 0));
        const bytes = serialise && (verbatim ? chunk : writer.write(result));
        if (bytes && bytes.length > 0) yield bytes;
        else if (meter) await meter.step();
      }
      const head = this.#source.head();
      while (head && waiting.length > 0) await waiting.shift()?.end(head);
      if (serialise && !verbatim) for (const bytes of writer.finish()) if (bytes.length > 0) yield bytes;
    } finally {
      for (const observer of waiting) observer.abandoned?.();
      meter?.hold(writer, 0);
      giveBack?.();
    }
  }
}

/** What keeping a rewritten batch costs: the copies that the rewrite made, and the chunk that the others are slices of. */
function bytesKept({ items, chunk }: Batch, result: RawObject[]): number {
  const unchanged = new Set(items);
  return result.reduce((sum, item) => sum + (unchanged.has(item) ? 0 : item.bytes.length), chunk?.length ?? 0);
}

function unreadable(chunks: Buffer[]): Batch {
  return { items: [], chunk: join(chunks), unreadable: true };
}

function applyStep(items: RawObject[], step: Step): RawObject[] {
  if (typeof step === 'function') return items.map((item) => step(item)).filter((item) => item !== undefined);
  if (items.length > 0) step.items(items);
  return items;
}

function* inBatches(all: Iterable<RawObject>): Generator<Batch> {
  let items: RawObject[] = [];
  let size = 0;
  for (const item of all) {
    items.push(item);
    size += item.bytes.length;
    if (size < BATCH_BYTES) continue;
    yield { items };
    items = [];
    size = 0;
  }
  yield { items };
}
