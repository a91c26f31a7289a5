import { counter, gauge, type Metric } from '../base/telemetry.ts';

export interface Histogram extends Pick<Metric, 'name' | 'help'> {
  readonly type: 'histogram';
  /** Upper bounds, the last one infinite. */
  readonly bounds: readonly number[];
  /** `counts` has each bucket's own observations, not a running total. */
  readonly series: readonly { labels: Record<string, string>; counts: readonly number[]; sum: number }[];
}

/** In Prometheus' text format, with the process's own figures added. */
export async function formatMetrics(metrics: readonly (Metric | Histogram)[]): Promise<string> {
  // The registry alone: the library's main module would cost a scraped hub 11 MB.
  const { default: Registry } = await import('prom-client/lib/registry.js');
  const registry = new Registry();
  for (const metric of [...metrics, ...processMetrics()]) {
    const { name, help, type } = metric;
    const values = metric.type === 'histogram' ? histogramValues(metric) : metric.samples;
    registry.registerMetric({ name, get: () => ({ name, help, type, values }) });
  }
  return registry.metrics();
}

function histogramValues({ name, bounds, series }: Histogram): object[] {
  return series.flatMap(({ labels, counts, sum }) => {
    let total = 0;
    const buckets = bounds.map((bound, i) => {
      total += counts[i] as number;
      const le = Number.isFinite(bound) ? bound : '+Inf';
      return { metricName: `${name}_bucket`, labels: { ...labels, le }, value: total };
    });
    return [
      ...buckets,
      { metricName: `${name}_sum`, labels, value: sum },
      { metricName: `${name}_count`, labels, value: total },
    ];
  });
}

function processMetrics(): Metric[] {
  const { user, system } = process.cpuUsage();
  return [
    gauge('outpost_resident_memory_bytes', 'Resident memory of the process.', process.memoryUsage.rss()),
    gauge('outpost_uptime_seconds', 'Time since the process started.', Math.round(process.uptime())),
    counter('outpost_cpu_seconds_total', 'CPU time of the process.', (user + system) / 1e6),
  ];
}
