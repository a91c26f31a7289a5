import { createHash } from 'node:crypto';
import { type Fields, fields, mayHave } from '../wire/fields.ts';
import { isPlain } from '../wire/plain.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { containing } from '../wire/search.ts';
import { WatchEvent } from '../wire/watch.ts';
import { type Context, type Filter, hidden, type InputName, unchanged } from './api.ts';

export type Result = 'unchanged' | 'changed' | 'hidden' | 'failed';

/** Hears what a filter made of each object that it decoded for a client. */
export type Witness = (filter: Filter, object: RawObject, result: Result, error?: unknown) => void;

interface Step {
  readonly filter: Filter;
  readonly fields: Fields<unknown>;
  /** Report objects that the filter now skips, so that `localendpoints` sees that the cluster has caught up. */
  readonly witnessesAll: boolean;
  concerns(object: RawObject): boolean;
}

/** What one chain made of one object. It does not name the chain, which would keep all of its inputs alive. */
interface Verdict {
  readonly by: symbol;
  readonly output: RawObject | typeof hidden | undefined;
  readonly results: readonly Parameters<Witness>[];
}

/** Users' filters may change the object that they get, so the state before is parsed anew. */
const wholeJson: Fields<unknown> = {
  read: (object) => JSON.parse(object.standalone().toString()),
  write: (object, _before, after) =>
    fields(['']).write(object, wholeJson.read(object), JSON.parse(JSON.stringify(after))),
};

/** Some filters, for one resource, with their inputs as they were at one moment. Its output for an object never changes. */
export class Chain {
  /** Chains with the same fingerprint give the same output. */
  readonly fingerprint: string;
  readonly needsJson: boolean;
  /** The open watches that use it. */
  readers = 0;
  readonly #steps: readonly Step[];
  readonly #context: Context<InputName>;
  readonly #witness: Witness;
  readonly #filtered = new WeakMap<WatchEvent, WatchEvent>();
  readonly #untouched: Verdict = { by: Symbol(), output: undefined, results: [] };

  constructor(filters: readonly Filter[], context: Context<InputName>, fingerprint: string, witness: Witness) {
    this.fingerprint = fingerprint;
    this.needsJson = needsJson(filters);
    this.#steps = filters.flatMap((filter) => stepOf(filter, context) ?? []);
    this.#context = context;
    this.#witness = witness;
  }

  /** It changes nothing, so bodies need not be looked at. */
  get idle(): boolean {
    return this.#steps.length === 0;
  }

  /** The same instance where nothing changed; undefined where the object is hidden. */
  apply(object: RawObject, witness = this.#witness): RawObject | undefined {
    if (object.filtered?.by !== this.#untouched.by) object.filtered = this.#judge(object);
    const { output, results } = object.filtered as Verdict;
    for (const result of results) witness(...result);
    return output === hidden ? undefined : (output ?? object);
  }

  /** A hidden object's event becomes DELETED. Readers of a shared view get the same events, and share the work. */
  applyToEvent(event: WatchEvent): WatchEvent {
    const known = this.readers > 1 ? this.#filtered.get(event) : undefined;
    if (known) return known;
    const object = this.apply(event.object);
    const result =
      object === event.object ? event : new WatchEvent(object ? event.type : 'DELETED', object ?? event.object);
    if (this.readers > 1) this.#filtered.set(event, result);
    return result;
  }

  #judge(original: RawObject): Verdict {
    const { by } = this.#untouched;
    const results: Parameters<Witness>[] = [];
    let object = original;
    for (const { filter, fields, concerns, witnessesAll } of this.#steps) {
      try {
        if (!concerns(object) || !isWhole(object)) {
          if (witnessesAll) results.push([filter, object, 'unchanged']);
          continue;
        }
        const before = fields.read(object);
        const after = filter.rewrite(before, this.#context, object);
        if (after === hidden) return { by, output: hidden, results: [...results, [filter, object, 'hidden']] };
        const next = after === unchanged ? object : fields.write(object, before, checked(after));
        results.push([filter, object, next === object ? 'unchanged' : 'changed']);
        object = next;
      } catch (error) {
        results.push([filter, object, 'failed', error]);
      }
    }
    return results.length > 0 ? { by, output: object, results } : this.#untouched;
  }
}

export function needsJson(filters: readonly Filter[]): boolean {
  return filters.some((filter) => !filter.fields);
}

/** Undefined for a filter that has nothing to do under these inputs. */
function stepOf(filter: Filter, context: Context<InputName>): Step | undefined {
  const { onlyIfContains, onlyIf, orSets } = filter;
  const texts = typeof onlyIfContains === 'function' ? onlyIfContains(context) : onlyIfContains;
  if (texts?.length === 0) return undefined;
  const needles = texts?.map(containing);
  const sets = orSets && mayHave(orSets);
  const paths = filter.fields?.[context.resource];
  return {
    filter,
    fields: paths ? fields(paths) : wholeJson,
    witnessesAll: filter.inputs?.some((name) => name === 'localPods' || name === 'outage') ?? false,
    concerns: (object) =>
      (!needles || needles.some((isIn) => isIn(object.bytes)) || sets?.(object) === true) &&
      (!onlyIf || onlyIf(object, context)),
  };
}

/** Tables, metadata-only objects and Status come from the same URLs as the objects themselves. */
function isWhole({ type }: RawObject): boolean {
  return !type.apiVersion.startsWith('meta.k8s.io/') && !(type.kind === 'Status' && type.apiVersion === 'v1');
}

function checked(outcome: unknown): unknown {
  if (outcome instanceof Promise) {
    outcome.catch(() => {});
    throw new TypeError('rewrite must not be async');
  }
  if (!isPlain(outcome)) throw new TypeError('rewrite must return an object, unchanged or hidden');
  return outcome;
}

/** The same for equal values, also in another process. The order within a Map or Set does not count. */
export function fingerprintOf(value: unknown): string {
  const text = JSON.stringify([value], (_key, part: unknown) =>
    part instanceof Map || part instanceof Set ? [...part].map((entry) => JSON.stringify(entry)).sort() : part,
  );
  return createHash('sha256').update(text).digest('base64url').slice(0, 16);
}
