import type { ApiRequest } from '../kube/handler.ts';
import { qualifiedName } from '../kube/request.ts';

const MAX_MISSES = 20;
const MAX_TEXT = 64;

/** A kind of read that got a 503. It has no object's name, since the admin port shows it. */
export interface Miss {
  readonly agent: string;
  readonly verb: string;
  readonly resource: string;
  readonly why: 'agent or caller is not cached' | 'not in the cache';
  readonly count: number;
  /** ISO 8601. */
  readonly last: string;
}

/** The kinds of read that most recently went unanswered offline. */
export class Misses {
  total = 0;
  readonly #recent = new Map<string, Miss>();

  note({ agent, verb, target }: ApiRequest, why: Miss['why']): void {
    // kubelet asks for its Lease all through an outage, and is meant to go without.
    if (target?.resource === 'leases' && target.namespace === 'kube-node-lease') return;
    const kind = {
      agent: agent.slice(0, MAX_TEXT),
      verb,
      resource: target ? qualifiedName(target).slice(0, MAX_TEXT) : 'discovery',
      why,
    };
    const key = JSON.stringify(kind);
    const count = (this.#recent.get(key)?.count ?? 0) + 1;
    this.total++;
    this.#recent.delete(key);
    this.#recent.set(key, { ...kind, count, last: new Date().toISOString() });
    if (this.#recent.size > MAX_MISSES) this.#recent.delete(this.#recent.keys().next().value as string);
  }

  /** The latest first. */
  recent(): Miss[] {
    return [...this.#recent.values()].reverse();
  }
}
