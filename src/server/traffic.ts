import type { Clock } from '../base/clock.ts';
import { counter, type Metric, Tally } from '../base/telemetry.ts';
import type { ApiRequest } from '../kube/handler.ts';
import { qualifiedName } from '../kube/request.ts';
import type { Histogram } from './metrics.ts';

const MAX_AGENTS = 32;
const AGENT_NAME = /^[\w.-]{1,48}$/;
const BUCKET_SECONDS = [0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, Number.POSITIVE_INFINITY];

export interface AgentReport {
  readonly agent: string;
  readonly requests: number;
  readonly bytes: number;
  readonly idleSeconds: number;
}

export interface TrafficReport {
  /** Writes of a lease by the node that the API server accepted. */
  readonly leaseRenewals: number;
  readonly agents: readonly AgentReport[];
  readonly served: readonly { agent: string; resource: string; bytes: number }[];
}

/** Counts what the hub answers. A name that a client chose becomes a label only once the server has accepted it. */
export class Traffic {
  broken = 0;
  #leaseRenewals = 0;
  readonly #requests = new Tally('verb', 'code', 'caller');
  readonly #bytes = new Tally('agent', 'resource');
  readonly #agents = new Map<string, { name: string; requests: number; lastSeen: number }>();
  readonly #latency = new Map<string, { counts: number[]; sum: number }>();
  readonly #clock: Clock;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  /** `request` is absent where it was refused before it was understood. Returns the count of bytes to add to. */
  count(request: ApiRequest | undefined, status: number, ms: number): { value: number } {
    this.#requests.series(request?.verb ?? 'other', `${status}`, request?.caller.kind ?? 'unknown').value++;
    if (!request) return this.#bytes.series('other', '');
    const { verb, target, caller } = request;
    const accepted = status < 300;
    const renewal = target?.resource === 'leases' && (verb === 'update' || verb === 'create');
    if (renewal && accepted && caller.kind === 'node') this.#leaseRenewals++;
    // A tunnel is counted at its end, which says nothing about latency.
    if (status !== 101) this.#time(verb, ms / 1000);
    const agent = this.#agents.get(request.agent) ?? this.#newAgent(request, accepted);
    agent.requests++;
    agent.lastSeen = this.#clock.now();
    return this.#bytes.series(agent.name, target && accepted ? qualifiedName(target) : '');
  }

  report(): TrafficReport {
    const served = this.#bytes.samples().map(({ labels, value }) => ({ ...labels, bytes: value }));
    const agents = [...this.#agents.values()].map(({ name, requests, lastSeen }) => ({
      agent: name,
      requests,
      bytes: served.reduce((sum, { agent, bytes }) => (agent === name ? sum + bytes : sum), 0),
      idleSeconds: Math.round((this.#clock.now() - lastSeen) / 1000),
    }));
    return { leaseRenewals: this.#leaseRenewals, agents, served };
  }

  metrics(): (Metric | Histogram)[] {
    return [
      counter('outpost_requests_total', 'Requests answered.', this.#requests.samples()),
      counter('outpost_served_bytes_total', 'Bytes of bodies sent to clients.', this.#bytes.samples()),
      counter('outpost_broken_responses_total', 'Answers that failed after they began.', this.broken),
      counter('outpost_lease_renewals_total', "Renewals of the node's lease.", this.#leaseRenewals),
      {
        name: 'outpost_request_duration_seconds',
        help: 'Time from a request to the start of its answer.',
        type: 'histogram',
        bounds: BUCKET_SECONDS,
        series: [...this.#latency].map(([verb, series]) => ({ labels: { verb }, ...series })),
      },
    ];
  }

  #time(verb: string, seconds: number): void {
    let series = this.#latency.get(verb);
    if (!series) {
      series = { counts: BUCKET_SECONDS.map(() => 0), sum: 0 };
      this.#latency.set(verb, series);
    }
    (series.counts[BUCKET_SECONDS.findIndex((bound) => seconds <= bound)] as number)++;
    series.sum += seconds;
  }

  /** The node has room of its own, so a pod cannot crowd kubelet out of the list. */
  #newAgent({ agent, caller }: ApiRequest, accepted: boolean): { name: string; requests: number; lastSeen: number } {
    const room = caller.kind === 'node' ? 2 * MAX_AGENTS : caller.kind === 'token' && accepted ? MAX_AGENTS : 0;
    const name = this.#agents.size < room && AGENT_NAME.test(agent) ? agent : 'other';
    const entry = this.#agents.get(name) ?? { name, requests: 0, lastSeen: 0 };
    this.#agents.set(name, entry);
    return entry;
  }
}
