import type { Metric, Tally } from '../base/telemetry.ts';
import type { JournalReport } from '../journal/journal.ts';
import type { ApiRequest } from '../kube/handler.ts';
import { qualifiedName } from '../kube/request.ts';
import type { SharedReport } from './shared/sharing.ts';

export interface CacheReport extends JournalReport {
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

export function cacheMetrics(report: CacheReport): Metric[] {
  const one = (type: Metric['type'], name: string, help: string, value: number | undefined): Metric => {
    return { name: `outpost_cache_${name}`, help, type, samples: value === undefined ? [] : [{ value }] };
  };
  return [
    one('gauge', 'views', 'Views in the cache.', report.views),
    one('gauge', 'views_behind', 'Views that answer nothing until they are read again.', report.behind),
    one('gauge', 'bytes', 'Size of the views on disk.', report.bytes),
    one('gauge', 'max_bytes', 'The value of --cache-max-size.', report.maxBytes),
    one('gauge', 'age_seconds', 'Time since the server last confirmed any view.', report.ageSeconds),
    one('gauge', 'saving', '1 while the disk takes writes.', Number(report.problem === undefined)),
    one('counter', 'damage_total', 'Findings of damage, and views lost to the disk.', report.damaged),
    one('counter', 'evictions_total', 'Views given up at a limit.', report.evicted),
    one('counter', 'hits_total', 'Reads answered from the cache for want of a server.', report.hits),
    one('counter', 'misses_total', 'Reads that neither a server nor the cache could answer.', report.misses),
    {
      name: 'outpost_shared_readers',
      help: 'Watches served from a shared view.',
      type: 'gauge',
      samples: report.shared.map(({ resource, encoding, readers }) => ({
        labels: { resource, encoding },
        value: readers,
      })),
    },
  ];
}

export function routesMetric(routes: Tally<string>): Metric {
  const help = 'Reads, by where their answer came from and why.';
  return { name: 'outpost_cache_routes_total', help, type: 'counter', samples: routes.samples() };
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
