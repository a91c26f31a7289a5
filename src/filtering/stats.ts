import type { Clock } from '../base/clock.ts';
import { counter, gauge, type Log, type Metric, Tally } from '../base/telemetry.ts';
import { keyOf } from '../kube/objects.ts';
import { isForbidden } from '../kube/status.ts';
import type { RawObject } from '../wire/raw-object.ts';
import type { Filter } from './api.ts';
import type { Result } from './chain.ts';
import { CONFIG_MAP } from './live-settings.ts';
import type { Selected } from './selection.ts';

export interface FilteringProblem {
  /** An input's name, or `yurt-hub-cfg`. */
  readonly input: string;
  readonly reason: 'forbidden' | 'missing' | 'mistake';
  /** The enabled filters that depend on it. */
  readonly filters: readonly string[];
  readonly message: string;
}

/** A filter that needs JSON, during an outage in which the cache has none. Clients get their answers without it. */
export interface WaitingFilter {
  readonly filter: string;
  readonly resource: string;
  /** A whole sentence. */
  readonly message: string;
}

export interface FilteringReport {
  readonly filters: readonly { name: string; enabled: boolean; agents: readonly string[]; failures: number }[];
  readonly problems: readonly FilteringProblem[];
  /** Absent in the report of an older hub. */
  readonly waiting?: readonly WaitingFilter[];
  /** `localendpoints` goes by kubelet's word rather than the cluster's. */
  readonly correctingEndpoints: boolean;
}

const LOG_FAILURES_EVERY_MS = 60_000;

/** What the operator learns about the filters: log lines, metrics and the status report. */
export class FilterStats {
  readonly #log: Log;
  readonly #clock: Clock;
  readonly #objects = new Tally('filter', 'result');
  readonly #loggedAt = new Map<Filter, number>();
  readonly #troubles = new Map<string, Pick<FilteringProblem, 'reason' | 'message'>>();
  #mistakes: readonly string[] = [];

  constructor(log: Log, clock: Clock) {
    this.#clock = clock;
    this.#log = log;
  }

  count(filter: Filter, object: RawObject, result: Result, error?: unknown): void {
    if (result === 'unchanged') return;
    this.#objects.series(filter.name, result).value++;
    if (result !== 'failed') return;
    if (this.#clock.now() - (this.#loggedAt.get(filter) ?? -Infinity) < LOG_FAILURES_EVERY_MS) return;
    this.#loggedAt.set(filter, this.#clock.now());
    // A message can quote what the filter was reading.
    const why = object.type.kind === 'Secret' ? 'withheld for a Secret' : String(error).slice(0, 300);
    const fields = { filter: filter.name, object: keyOf(object.meta), error: why };
    this.#log.error(fields, 'a filter failed and left the object as it was');
  }

  /** An alert on the increase of a counter misses its first value, so it has to start at 0. */
  enable(filter: Filter): void {
    this.#objects.series(filter.name, 'failed');
  }

  trouble(input: string, error?: Error): void {
    const before = this.#troubles.get(input);
    if (!error) {
      if (this.#troubles.delete(input)) this.#log.info({ input }, 'a filter input is no longer missing');
      return;
    }
    const reason = isForbidden(error) ? 'forbidden' : 'missing';
    if (before?.reason === reason || before?.reason === 'forbidden') return;
    this.#troubles.set(input, { reason, message: error.message });
    const fix = reason === 'forbidden' ? '; config/rbac.yaml grants it' : '';
    this.#log.warn({ input, error: error.message }, `a filter input is ${reason}, so filters run without it${fix}`);
  }

  mistakes(mistakes: readonly string[]): void {
    const fresh = mistakes.filter((mistake) => !this.#mistakes.includes(mistake));
    if (fresh.length > 0) this.#log.warn({ mistakes: fresh }, `${CONFIG_MAP} has entries that do not apply`);
    this.#mistakes = mistakes;
  }

  report(selection: readonly Selected[]): Pick<FilteringReport, 'filters' | 'problems'> {
    const failed = this.#objects.samples().filter(({ labels }) => labels.result === 'failed');
    const dependents = (input: string): string[] =>
      selection
        .filter((it) => it.enabled && it.filter.inputs?.some((name) => name === input))
        .map((it) => it.filter.name);
    return {
      filters: selection.map(({ filter: { name }, enabled, agents }) => {
        return { name, enabled, agents, failures: failed.find(({ labels }) => labels.filter === name)?.value ?? 0 };
      }),
      problems: [
        ...[...this.#troubles].map(([input, trouble]) => ({ input, ...trouble, filters: dependents(input) })),
        ...this.#mistakes.map((message) => ({ input: CONFIG_MAP, reason: 'mistake' as const, message, filters: [] })),
      ],
    };
  }

  metrics(): Metric[] {
    return [
      counter(
        'outpost_filter_objects_total',
        'Objects that a filter changed, hid or failed on.',
        this.#objects.samples(),
      ),
      gauge(
        'outpost_filter_input_missing',
        'Inputs that filters are running without.',
        [...this.#troubles].map(([input, { reason }]) => ({ labels: { input, reason }, value: 1 })),
      ),
    ];
  }
}
