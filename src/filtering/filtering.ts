import { setTimeout as sleep } from 'node:timers/promises';
import type { Log, Metric, Observable } from '../base/telemetry.ts';
import { VERSION } from '../base/version.ts';
import type { ApiRequest, ApiResponse, Handler, Link, Stage } from '../kube/handler.ts';
import { ENDPOINT_SLICES } from '../kube/objects.ts';
import { qualifiedName, withQuery } from '../kube/request.ts';
import { ReportedStatus } from '../pods/reported-status.ts';
import { expiredEvent, watchResponse } from '../wire/watch.ts';
import { carriesObjects, filterAnswer } from './answers.ts';
import type { Address, Context, Filter, Forwarding, Hub, InputName } from './api.ts';
import { Chain, type Witness } from './chain.ts';
import { type ChainVersions, ChainVersionsByAgent, type Tables } from './chain-versions.ts';
import { Encodings, isJsonOnly, suitsAllFilters } from './encodings.ts';
import type { FilterContext } from './filtered-watch.ts';
import { fingerprintOf } from './fingerprint.ts';
import { HiddenSnapshots } from './hidden-objects.ts';
import { LiveInputs } from './inputs.ts';
import { CONFIG_MAP, followLiveSettings, type LiveSettings } from './live-settings.ts';
import { AMBIGUOUS, ResumePoints } from './resume-points.ts';
import { RewrittenObjects } from './rewritten-objects.ts';
import { filtersFor, type Selected } from './selection.ts';
import { type FilteringReport, FilterStats } from './stats.ts';

export interface FilteringOptions {
  /** From `selectFilters`. */
  readonly selection: readonly Selected[];
  readonly hub: Pick<Hub, 'host' | 'port' | 'nodeName' | 'apiServer' | 'localCa' | 'redirectsPods'>;
  readonly hostNetworkServiceAddr?: Address | undefined;
  readonly nodepoolName?: string | undefined;
  readonly enablePoolServiceTopology?: boolean;
  /** Where `yurt-hub-cfg` is. Without it, that is not read. */
  readonly namespace?: string;
  /** An open store. Without one, nothing is remembered across a restart. */
  readonly store?: Tables | undefined;
  /** Without it, the cluster is taken to be always right about this node's pods. */
  readonly link?: Link;
  readonly log: Log;
  /** Gets the `cache_agents` of `yurt-hub-cfg`, at once and after each edit. */
  onCacheAgents?(agents: readonly string[]): void;
}

/** The filters that one or more agents have for a resource. */
interface FilterSet {
  readonly selected: readonly Selected[];
  readonly filters: readonly Filter[];
  readonly inputs: readonly InputName[];
  chain?: Chain | undefined;
}

/** Raise it when clients must be corrected once more after an upgrade. Under 1, corrections had versions like `0209`. */
const CORRECTIONS_FORMAT = 2;
/** How long corrections wait for the disk. */
const SAVE_TIMEOUT_MS = 1000;
const ALWAYS_ONLINE: Link = { online: true, onChange: () => () => {} };
const FORGETFUL: Tables = { table: () => new Map() };

/** The filter chain as a stage. Inputs are read through the handler that `stage` is given. */
export class Filtering implements Observable<FilteringReport> {
  readonly #options: FilteringOptions;
  readonly #hub: Hub;
  readonly #memory: Tables;
  readonly #record: FilterStats;
  readonly #histories: ChainVersionsByAgent;
  readonly #ledger: RewrittenObjects;
  readonly #snapshots: HiddenSnapshots;
  readonly #resumePoints: ResumePoints;
  readonly #encodings: Encodings;
  readonly #link: Link;
  readonly #inputs: LiveInputs;
  readonly #localPods: ReportedStatus | undefined;
  readonly #closing = new AbortController();
  readonly #listeners = new Set<() => void>();
  /** By resource and the filters' names, so that agents with the same filters share a chain. */
  readonly #lineups = new Map<string, FilterSet>();
  #selection: readonly Selected[];
  #next!: Handler;

  constructor(options: FilteringOptions) {
    const { hub, link, nodepoolName, selection } = options;
    const poolTopology = options.enablePoolServiceTopology ?? false;
    this.#options = options;
    this.#selection = selection;
    this.#hub = { ...hub, hostNetworkService: options.hostNetworkServiceAddr, poolTopology };
    this.#memory = options.store ?? FORGETFUL;
    this.#record = new FilterStats(options.log);
    for (const { filter, enabled } of selection) if (enabled) this.#record.enable(filter);
    this.#histories = new ChainVersionsByAgent(this.#memory, () => this.#changed());
    this.#ledger = new RewrittenObjects(this.#memory);
    this.#snapshots = new HiddenSnapshots(this.#memory);
    this.#resumePoints = new ResumePoints(this.#memory);
    this.#link = link ?? ALWAYS_ONLINE;
    this.#encodings = new Encodings(this.#memory, this.#link);
    this.#inputs = new LiveInputs({
      next: (request): Promise<ApiResponse> => this.#next(request),
      hub: this.#hub,
      nodepoolName,
      signal: this.#closing.signal,
      changed: (): void => this.#changed(),
      trouble: (name, error): void => this.#record.trouble(name, error),
    });
    if (link && selection.some(({ enabled, filter }) => enabled && filter.inputs?.includes('localPods'))) {
      this.#localPods = new ReportedStatus(this.#memory, link, (pods) => this.#inputs.set('localPods', pods));
    }
  }

  readonly stage: Stage = (next) => {
    const { namespace, selection } = this.#options;
    this.#next = next;
    const stop = this.#link.onChange((online) => {
      if (!online || !this.#selection.some(isJsonOnly)) return;
      void this.#encodings.refill(next);
      this.#changed();
    });
    this.#closing.signal.addEventListener('abort', stop);
    if (namespace === undefined) this.#apply({ selection, cacheAgents: [], mistakes: [] });
    else {
      followLiveSettings({
        next,
        memory: this.#memory,
        namespace,
        selection,
        signal: this.#closing.signal,
        apply: (settings) => this.#apply(settings),
        trouble: (error) => this.#record.trouble(CONFIG_MAP, error),
      });
    }
    return (request) => {
      const { target } = request;
      const resource = target ? qualifiedName(target) : '';
      const concerned = target && this.#histories.tracks(resource) && carriesObjects(target);
      const localPods = resource === 'pods' ? this.#localPods : undefined;
      const send: Handler = localPods ? (it): Promise<ApiResponse> => localPods.observePodStatus(it, next) : next;
      return concerned ? this.#handle(request, resource, send) : send(request);
    };
  };

  /** For what the cache reads by itself in an agent's name: the request, in the encoding that the agent's filters need. */
  accepting(request: ApiRequest): ApiRequest {
    const { target, agent } = request;
    return target ? this.#encodings.accepting(request, this.#lineup(qualifiedName(target), agent).selected) : request;
  }

  /** Whether the certificate that the hub serves now is one that the cluster signed. */
  setClusterSigned(signed: boolean): void {
    this.#inputs.set('clusterSigned', signed);
  }

  setForwarding(forwarding: Forwarding | undefined): void {
    this.#inputs.set('forwarding', forwarding);
  }

  report(): FilteringReport {
    return {
      ...this.#record.report(this.#selection),
      waiting: this.#encodings.waiting(this.#selection),
      correctingEndpoints: this.#localPods?.overriding ?? false,
    };
  }

  metrics(): Metric[] {
    return this.#record.metrics();
  }

  close(): void {
    this.#closing.abort();
    this.#localPods?.close();
  }

  async #handle(asked: ApiRequest, resource: string, send: Handler): Promise<ApiResponse> {
    const { agent, rehearsal } = asked;
    const position = rehearsal ? undefined : this.#resumePoints.positionOf(asked);
    if (position === AMBIGUOUS) {
      return watchResponse('json', [
        expiredEvent('json', "the watch was cut during outpost's corrections; list again"),
      ]);
    }
    // Older hubs left clients with versions like `0209`.
    const resourceVersion = position ?? asked.options.resourceVersion.replace(/^0+(?=[1-9])/, '');
    const placed = resourceVersion === asked.options.resourceVersion ? asked : withQuery(asked, { resourceVersion });
    const { selected, inputs } = this.#lineup(resource, agent);
    const request = this.#encodings.accepting(placed, selected);
    if (!rehearsal) this.#inputs.need(inputs);
    const everFiltered = this.#histories.of(resource, agent) !== undefined;
    const response = await (everFiltered ? this.#encodings.send(placed, request, send) : send(request));
    if (response.status >= 300) return response;
    const json = suitsAllFilters(request, response);
    if (rehearsal) return filterAnswer(request, response, this.#rehearsalLane(resource, agent, json), this.#next);
    if (this.#link.online && !response.headers['cache-status']) this.#encodings.inForce(this.#selection);
    if (everFiltered) this.#encodings.answered(request, selected, response);
    if (inputs.length > 0) await this.#inputs.loaded(inputs);
    return filterAnswer(request, response, this.#lane(resource, agent, json), this.#next);
  }

  /** Filters as an outage would, and leaves no trace. */
  #rehearsalLane(resource: string, agent: string, json: boolean): FilterContext {
    const ignore = (): undefined => {};
    const chain = new Chain(this.#lineup(resource, agent, json).filters, this.#context(resource), '', ignore);
    return {
      resource,
      ledger: new RewrittenObjects(FORGETFUL),
      snapshots: new HiddenSnapshots(FORGETFUL),
      resumePoints: new ResumePoints(FORGETFUL),
      history: ignore,
      chain: (): Chain => chain,
      wantsJson: (): boolean => false,
      loaded: ignore,
      onChange: (): (() => void) => ignore,
      saved: (): Promise<void> => Promise.resolve(),
      gone: ignore,
    };
  }

  #lane(resource: string, agent: string, json: boolean): FilterContext {
    return {
      resource,
      ledger: this.#ledger,
      snapshots: this.#snapshots,
      resumePoints: this.#resumePoints,
      history: (): ChainVersions | undefined => this.#histories.of(resource, agent),
      chain: (): Chain => this.#chain(resource, this.#lineup(resource, agent, json)),
      wantsJson: (): boolean => !json && this.#link.online && this.#lineup(resource, agent).selected.some(isJsonOnly),
      loaded: (): Promise<void> | undefined => {
        const { inputs } = this.#lineup(resource, agent);
        this.#inputs.need(inputs);
        return this.#inputs.loaded(inputs);
      },
      onChange: (listener) => {
        this.#listeners.add(listener);
        return (): void => void this.#listeners.delete(listener);
      },
      saved: (): Promise<unknown> =>
        Promise.race([this.#memory.flushVital?.().catch(() => {}), sleep(SAVE_TIMEOUT_MS)]),
      gone: (object): void => {
        this.#ledger.delete(resource, object);
        if (resource === ENDPOINT_SLICES) this.#localPods?.noticed(object, false);
      },
    };
  }

  /** Without JSON, the filters that need it are left out. */
  #lineup(resource: string, agent: string, json = true): FilterSet {
    const selected = filtersFor(this.#selection, resource, agent).filter((it) => json || !isJsonOnly(it));
    const key = selected.reduce((text, { filter }) => `${text} ${filter.name}`, resource);
    let lineup = this.#lineups.get(key);
    if (!lineup) {
      const filters = selected.map(({ filter }) => filter);
      lineup = { selected, filters, inputs: [...new Set(filters.flatMap((filter) => filter.inputs ?? []))] };
      this.#lineups.set(key, lineup);
    }
    return lineup;
  }

  #chain(resource: string, lineup: FilterSet): Chain {
    if (lineup.chain) return lineup.chain;
    const { selected, filters, inputs } = lineup;
    const fingerprint = fingerprintOf([
      CORRECTIONS_FORMAT,
      filters.length > 0 && [VERSION, this.#hub],
      selected.map(({ filter, source }) => [filter.name, source]),
      inputs.map((name) => this.#inputs.fingerprint(name)),
    ]);
    const witness: Witness = (filter, object, result, error) => {
      this.#record.count(filter, object, result, error);
      if (result === 'changed' || result === 'hidden') this.#ledger.add(resource, object);
      if (filter.inputs?.includes('localPods')) this.#localPods?.noticed(object, result === 'changed');
    };
    lineup.chain = new Chain(filters, this.#context(resource), fingerprint, witness);
    return lineup.chain;
  }

  #context(resource: string): Context<InputName> {
    return { ...this.#inputs.values, hub: this.#hub, resource };
  }

  #apply({ selection, cacheAgents, mistakes }: LiveSettings): void {
    this.#selection = selection;
    this.#histories.track(
      selection
        .filter(({ enabled }) => enabled)
        .flatMap(({ filter, agents }) => filter.resources.flatMap((it) => agents.map((agent) => [it, agent] as const))),
    );
    this.#record.mistakes(mistakes);
    this.#options.onCacheAgents?.(cacheAgents);
    this.#changed();
  }

  #changed(): void {
    for (const lineup of this.#lineups.values()) lineup.chain = undefined;
    for (const listener of this.#listeners) listener();
  }
}
