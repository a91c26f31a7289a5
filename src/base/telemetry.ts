/** The part of a structured logger that the hub uses. Never pass it a header, a body or an object's content. */
export interface Log {
  debug(fields: object, message: string): void;
  info(fields: object, message: string): void;
  warn(fields: object, message: string): void;
  error(fields: object, message: string): void;
}

export interface Sample {
  readonly labels?: Readonly<Record<string, string>>;
  readonly value: number;
}

/** A metric's present values. Parts keep plain numbers, so the metrics library loads only when scraped. */
export interface Metric {
  readonly name: `outpost_${string}`;
  readonly help: string;
  readonly type: 'counter' | 'gauge';
  readonly samples: readonly Sample[];
}

/** One value, one for each set of labels, or none yet. */
type Values = number | readonly Sample[] | undefined;

export function gauge(name: Metric['name'], help: string, values: Values): Metric {
  return { name, help, type: 'gauge', samples: typeof values === 'number' ? [{ value: values }] : (values ?? []) };
}

export function counter(name: Metric['name'], help: string, values: Values): Metric {
  return { ...gauge(name, help, values), type: 'counter' };
}

/** What a part of the hub tells the admin port. Neither holds object data. */
export interface Observable<Report> {
  report(): Report;
  metrics(): Metric[];
}

const MAX_SERIES = 256;
const MAX_LABEL_LENGTH = 64;

/** Sums by label values. Clients choose some of the values, so past a bound new ones count as "other". */
export class Tally<Label extends string> {
  readonly #labels: readonly Label[];
  readonly #series = new Map<string, { labels: Record<Label, string>; value: number }>();

  constructor(...labels: Label[]) {
    this.#labels = labels;
  }

  /** The running sum for these label values, for a hot path to keep and add to. */
  series(...values: string[]): { value: number } {
    const known = this.#series.get(values.join('\n'));
    if (known) return known;
    const bounded = values.map((value) =>
      this.#series.size < MAX_SERIES ? value.slice(0, MAX_LABEL_LENGTH) : 'other',
    );
    const key = bounded.join('\n');
    const labels = Object.fromEntries(this.#labels.map((label, i) => [label, bounded[i]])) as Record<Label, string>;
    const series = this.#series.get(key) ?? { labels, value: 0 };
    this.#series.set(key, series);
    return series;
  }

  samples(): { labels: Record<Label, string>; value: number }[] {
    return [...this.#series.values()];
  }
}

const ignore = (): void => {};

/** For a part that a command borrows, and whose troubles the command reports itself. */
export const SILENT: Log = { debug: ignore, info: ignore, warn: ignore, error: ignore };
