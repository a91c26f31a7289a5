import { figure, median, spread, table } from '../measure.ts';
import type { Name } from './contenders.ts';
import type { Metric } from './workloads.ts';

/** One metric in one variant, as results.json holds it. */
export interface Row extends Metric {
  variant: string;
  samples: Partial<Record<Name, number[]>>;
}

/** How many times better than Yurthub. Infinite where outpost's cost is none, or below the noise. */
export function ratioOf({ samples: { outpost, yurthub }, moreIsBetter }: Row) {
  if (!outpost || !yurthub) return undefined;
  const [ours, theirs] = [outpost, yurthub].map((samples) => Math.max(0, median(samples)));
  if (ours === theirs) return 1;
  return moreIsBetter ? ours / theirs : theirs / ours;
}

/** Undefined where no target can be judged. */
export function meetsTarget(row: Row) {
  const ratio = ratioOf(row);
  const verdicts = [
    ...(row.factor && ratio !== undefined ? [ratio >= row.factor] : []),
    ...(row.atMost ? [median(row.samples.outpost!) <= row.atMost] : []),
  ];
  return verdicts.length > 0 ? verdicts.every(Boolean) : undefined;
}

export function printRows(rows: Row[]) {
  const names = (['direct', 'outpost', 'yurthub'] as const).filter((name) => rows.some((row) => row.samples[name]));
  const lines = rows.map((row) => {
    const [ratio, met] = [ratioOf(row), meetsTarget(row)];
    const target = [row.factor && `${row.factor}x`, row.atMost && `at most ${row.atMost} ${row.unit}`];
    return [
      row.title,
      row.variant,
      ...names.map((name) => (row.samples[name] ? spread(row.samples[name], row.unit) : '')),
      ratio === undefined ? '' : `${figure(ratio)}x`,
      met === undefined ? '' : `${met ? 'met' : 'MISSED'}: ${target.filter(Boolean).join(', ')}`,
    ];
  });
  table([['', '', ...names, 'ratio', 'target'], ...lines]);
}
