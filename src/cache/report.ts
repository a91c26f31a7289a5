import { LRUCache } from 'lru-cache';
import { counter, gauge, type Metric, type Sample } from '../base/telemetry.ts';
import type { ApiRequest } from '../kube/handler.ts';
import { qualifiedName } from '../kube/request.ts';
import type { SharedReport } from './shared/sharing.ts';

export interface CacheReport {
  readonly agents: readonly string[];
  readonly views: number;
  /** Views that answer nothing until they are read again. */
  readonly behind: number;
  readonly bytes: number;
  readonly maxBytes: number;
  /** Since the server last confirmed any view. Absent for an empty cache. */
  readonly ageSeconds?: number;
  /** Why nothing is being saved, while that is so. */
  readonly problem?: string;
  /** Findings of damage, and views lost to the disk. */
  readonly damaged: number;
  readonly evicted: number;
  readonly hits: number;
  readonly misses: number;
  readonly recentMisses: readonly Miss[];
  readonly shared: readonly SharedReport[];
}

export function cacheMetrics(report: CacheReport, routes: readonly Sample[]): Metric[] {
  const readers = report.shared.map(({ resource, encoding, readers }) => ({
    labels: { resource, encoding },
    value: readers,
  }));
  return [
    gauge('outpost_cache_views', 'Views in the cache.', report.views),
    gauge('outpost_cache_views_behind', 'Views that answer nothing until they are read again.', report.behind),
    gauge('outpost_cache_bytes', 'Size of the views on disk.', report.bytes),
    gauge('outpost_cache_max_bytes', 'The value of --cache-max-size.', report.maxBytes),
    gauge('outpost_cache_age_seconds', 'Time since the server last confirmed any view.', report.ageSeconds),
    gauge('outpost_cache_saving', '1 while the disk takes writes.', Number(report.problem === undefined)),
    counter('outpost_cache_damage_total', 'Findings of damage, and views lost to the disk.', report.damaged),
    counter('outpost_cache_evictions_total', 'Views given up at a limit.', report.evicted),
    counter('outpost_cache_hits_total', 'Reads answered from the cache for want of a server.', report.hits),
    counter('outpost_cache_misses_total', 'Reads that neither a server nor the cache could answer.', report.misses),
    counter('outpost_cache_routes_total', 'Reads, by where their answer came from and why.', routes),
    gauge('outpost_shared_readers', 'Watches served from a shared view.', readers),
  ];
}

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
  readonly #recent = new LRUCache<string, Miss>({ max: MAX_MISSES });

  note({ agent, verb, target }: ApiRequest, why: Miss['why'], date: number): void {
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
    this.#recent.set(key, { ...kind, count, last: new Date(date).toISOString() });
  }

  /** The latest first. */
  recent(): Miss[] {
    return [...this.#recent.values()];
  }
}
