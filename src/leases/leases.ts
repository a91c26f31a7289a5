import { counter, gauge, type Metric, type Observable, type Sample } from '../base/telemetry.ts';
import type { ApiRequest, Stage } from '../kube/handler.ts';
import { isElection } from '../kube/lease.ts';
import type { Table } from '../store/store.ts';
import { leaseIn } from './lease.ts';
import { type LeaseParts, type LeaseReport, OfflineLease } from './offline-lease.ts';
import type { LeaseRecord } from './record.ts';

/** client-go's leader gives up after 10 s. Once the hub knows of the outage, it needs a moment to read and update. */
const MAX_NOTICE_SECONDS = 9;

export interface LeasesParts extends LeaseParts {
  /** How long a link that has gone silent takes to count as down. */
  readonly noticeSeconds: number;
}

export interface LeasesReport {
  readonly items: readonly LeaseReport[];
  readonly problem?: string;
}

/** Undefined where no Lease is named. It forgets those that no longer are, since a record may hold a credential. */
export function openLeases(names: readonly string[], parts: LeasesParts): Leases | undefined {
  const table = parts.store.table<LeaseRecord>('leases');
  const forgetOthers = (): void => {
    for (const key of table.keys()) if (!names.includes(key)) table.delete(key);
  };
  forgetOthers();
  table.onRestore(forgetOthers);
  return names.length > 0 ? new Leases(names, table, parts) : undefined;
}

/** Lets this node's applications go on electing a leader offline, with the Leases in `--offline-leases`. */
export class Leases implements Observable<LeasesReport> {
  readonly #leases: ReadonlyMap<string, OfflineLease>;
  readonly #problem: string | undefined;
  readonly #stopListening: () => void;

  constructor(names: readonly string[], table: Table<LeaseRecord>, parts: LeasesParts) {
    const { link, noticeSeconds, log } = parts;
    this.#leases = new Map(names.map((name) => [name, new OfflineLease(name, table, parts)]));
    const deliver = (): void => {
      for (const lease of this.#leases.values()) void lease.deliver();
    };
    this.#stopListening = link.onChange(deliver);
    table.onRestore(deliver);
    deliver();
    if (noticeSeconds <= MAX_NOTICE_SECONDS) return;
    this.#problem = `the hub takes ${noticeSeconds} s to notice a silent link, and a leader gives up after 10 s by default`;
    log.warn({ problem: this.#problem }, 'the heartbeat settings are too slow for --offline-leases');
  }

  readonly stage: Stage = (next) => (request) => this.#leaseOf(request)?.handle(request, next) ?? next(request);

  report(): LeasesReport {
    return { items: Array.from(this.#leases.values(), (lease) => lease.report()), problem: this.#problem };
  }

  metrics(): Metric[] {
    const { items } = this.report();
    const whether = (holds: (lease: LeaseReport) => boolean): Sample[] =>
      items.map((it) => ({ labels: { lease: it.name }, value: Number(holds(it)) }));
    const outcomes = (of: 'writes' | 'returns'): Sample[] =>
      items.flatMap((it) =>
        Object.entries(it[of]).map(([outcome, value]) => ({ labels: { lease: it.name, outcome }, value })),
      );
    const [held, pending] = [whether((it) => it.held === 'here'), whether((it) => it.pending)];
    return [
      gauge('outpost_lease_held', 'Whether the last known holder of the Lease is on this node.', held),
      gauge('outpost_lease_pending', 'Whether an offline write of the Lease waits for the link.', pending),
      counter('outpost_lease_offline_writes_total', 'Writes of the Lease that the hub decided.', outcomes('writes')),
      counter('outpost_lease_returns_total', 'What became of the last holder after an outage.', outcomes('returns')),
    ];
  }

  /** Before the store closes. */
  close(): void {
    this.#stopListening();
    for (const lease of this.#leases.values()) lease.close();
  }

  #leaseOf(request: ApiRequest): OfflineLease | undefined {
    const { target, verb, options } = request;
    if (!isElection(target) || verb === 'watch' || verb === 'other' || options.dryRun) return undefined;
    if (verb === 'create' && target.name !== '') return undefined;
    const name = verb === 'create' ? leaseIn(request)?.metadata.name : target.name;
    return typeof name === 'string' ? this.#leases.get(`${target.namespace}/${name}`) : undefined;
  }
}
