import type { Metric, Tally } from '../telemetry.ts';
import type { Miss } from './misses.ts';
import type { SharedReport } from './sharing/sharing.ts';
import type { WritesReport } from './writes/writes.ts';

export interface CacheReport extends WritesReport {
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
