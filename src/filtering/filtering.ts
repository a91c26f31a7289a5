import { setTimeout as sleep } from 'node:timers/promises';
import type { Clock } from '../base/clock.ts';
import { Notifier } from '../base/notifier.ts';
import type { Log, Metric, Observable } from '../base/telemetry.ts';
import { VERSION } from '../base/version.ts';
import type { ApiClient } from '../client/informer.ts';
import type { ApiRequest, ApiResponse, Link, Stage } from '../kube/handler.ts';
import { ENDPOINT_SLICES } from '../kube/objects.ts';
import { qualifiedName, withQuery } from '../kube/request.ts';
import type { OutageTracker } from '../pods/outage.ts';
import type { ReportedStatus } from '../pods/reported-status.ts';
import { NO_TABLES, type Tables } from '../store/table.ts';
import { expiredEvent, watchResponse } from '../wire/watch.ts';
import { carriesObjects, filterAnswer } from './answers.ts';
import type { Context, Filter, Hub, InputName, Inputs } from './api.ts';
import { Chain, fingerprintOf, type Witness } from './chain.ts';
import { type ChainVersions, ChainVersionsByAgent } from './chain-versions.ts';
import { HiddenSnapshots, RewrittenObjects } from './client-objects.ts';
import { Encodings, isJsonOnly, suitsAllFilters } from './encodings.ts';
import type { FilterContext } from './filtered-watch.ts';
import { LiveInputs } from './inputs.ts';
import { CONFIG_MAP, followLiveSettings, type LiveSettings } from './live-settings.ts';
import { AMBIGUOUS, ResumePoints } from './resume-points.ts';
import { filtersFor, type Selected } from './selection.ts';
import { type FilteringReport, FilterStats } from './stats.ts';

export interface FilteringOptions {
  /** From `selectFilters`. */
  readonly selection: readonly Selected[];
  readonly hub: Hub;
  readonly nodepoolName?: string | undefined;
  /** Where `yurt-hub-cfg` is. Without it, that is not read. */
  readonly namespace?: string;
  /** An open store. Without one, nothing is remembered across a restart. */
  readonly store?: Tables | undefined;
  readonly link?: Link;
  /** Without it, the cluster is taken to be always right about this node's pods. */
  readonly reported?: ReportedStatus | undefined;
  readonly outage?: OutageTracker | undefined;
  readonly log: Log;
  readonly clock: Clock;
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

/** The filter chain as a stage. Inputs are read through the handler that `stage` is given. */
export class Filtering implements Observable<FilteringReport> {
  readonly #options: FilteringOptions;
  readonly #tables: Tables;
  readonly #stats: FilterStats;
  readonly #chainVersions: ChainVersionsByAgent;
  readonly #rewritten: RewrittenObjects;
  readonly #snapshots: HiddenSnapshots;
  readonly #resumePoints: ResumePoints;
  readonly #encodings: Encodings;
  readonly #link: Link;
  readonly #inputs: LiveInputs;
  readonly #closing = new AbortController();
  readonly #chains = new Notifier();
  /** By resource and the filters' names, so that agents with the same filters share a chain. */
  readonly #filterSets = new Map<string, FilterSet>();
  #selection: readonly Selected[];

  constructor(options: FilteringOptions) {
    const { hub, link, nodepoolName, selection, reported, outage, log, clock } = options;
    this.#options = options;
    this.#selection = selection;
    this.#tables = options.store ?? NO_TABLES;
    this.#stats = new FilterStats(log, clock);
    for (const { filter, enabled } of selection) if (enabled) this.#stats.enable(filter);
    this.#chainVersions = new ChainVersionsByAgent(this.#tables, clock, () => this.#changed());
    this.#rewritten = new RewrittenObjects(this.#tables);
    this.#snapshots = new HiddenSnapshots(this.#tables);
    this.#resumePoints = new ResumePoints(this.#tables);
    this.#link = link ?? ALWAYS_ONLINE;
    this.#encodings = new Encodings(this.#tables, this.#link);
    this.#inputs = new LiveInputs({
      hub,
      nodepoolName,
      changed: (): void => this.#changed(),
      trouble: (name, error): void => this.#stats.trouble(name, error),
    });
    if (reported) this.#inputs.set('localPods', reported.published);
    reported?.onChange(() => this.#inputs.set('localPods', reported.published));
    this.#inputs.set('outage', outage?.current);
    outage?.onChange(() => this.#inputs.set('outage', outage.current));
  }

  readonly stage: Stage = (next) => {
    const { namespace, selection, clock } = this.#options;
    const client = { handle: next, clock, signal: this.#closing.signal };
    const stop = this.#link.onChange((online) => {
      if (!online || !this.#selection.some(isJsonOnly)) return;
      void this.#encodings.refill(next);
      this.#changed();
    });
    this.#closing.signal.addEventListener('abort', stop);
    if (namespace === undefined) this.#apply({ selection, cacheAgents: [], mistakes: [] });
    else {
      followLiveSettings(client, {
        tables: this.#tables,
        namespace,
        selection,
        apply: (settings) => this.#apply(settings),
        trouble: (error) => this.#stats.trouble(CONFIG_MAP, error),
      });
    }
    return (request) => {
      const { target } = request;
      const resource = target ? qualifiedName(target) : '';
      const concerned = target && this.#chainVersions.tracks(resource) && carriesObjects(target);
      return concerned ? this.#handle(request, resource, client) : next(request);
    };
  };

  /** For what the cache reads by itself in an agent's name: the request, in the encoding that the agent's filters need. */
  accepting(request: ApiRequest): ApiRequest {
    const { target, agent } = request;
    return target
      ? this.#encodings.accepting(request, this.#filterSet(qualifiedName(target), agent).selected)
      : request;
  }

  /** For the inputs that other parts of the hub know. */
  setInput<Name extends InputName>(name: Name, value: Inputs[Name]): void {
    this.#inputs.set(name, value);
  }

  /** Tells of this node's pool, now and after each change. `client` reads the Node, unless a filter does already. */
  followPool(client: ApiClient, listener: (pool: string | undefined) => void): void {
    this.#inputs.need(['pool'], client);
    this.#chains.onChange(() => listener(this.#inputs.values.pool));
    listener(this.#inputs.values.pool);
  }

  report(): FilteringReport {
    return {
      ...this.#stats.report(this.#selection),
      waiting: this.#encodings.waiting(this.#selection),
      correctingEndpoints: this.#options.reported?.overriding ?? false,
    };
  }

  metrics(): Metric[] {
    return this.#stats.metrics();
  }

  close(): void {
    this.#closing.abort();
  }

  async #handle(asked: ApiRequest, resource: string, client: ApiClient): Promise<ApiResponse> {
    const { handle: next } = client;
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
    const { selected, inputs } = this.#filterSet(resource, agent);
    const request = this.#encodings.accepting(placed, selected);
    if (!rehearsal) this.#inputs.need(inputs, client);
    const everFiltered = this.#chainVersions.of(resource, agent) !== undefined;
    const response = await (everFiltered ? this.#encodings.send(placed, request, next) : next(request));
    if (response.status >= 300) return response;
    const json = suitsAllFilters(request, response);
    if (rehearsal) return filterAnswer(request, response, this.#rehearsalContext(resource, agent, json), next);
    if (this.#link.online && !response.headers['cache-status']) this.#encodings.inForce(this.#selection);
    if (everFiltered) this.#encodings.answered(request, selected, response);
    if (inputs.length > 0) await this.#inputs.loaded(inputs);
    // An object that a list lacks has been deleted, though no event says so.
    const outage = inputs.includes('outage') && listsAll(request) ? this.#options.outage : undefined;
    if (request.options.continue === '') outage?.listing(request.query.namespace);
    const context = { ...this.#context(resource, agent, json, client), listed: (): void => outage?.listed() };
    return filterAnswer(request, response, context, next);
  }

  /** Filters as an outage would, and leaves no trace. */
  #rehearsalContext(resource: string, agent: string, json: boolean): FilterContext {
    const ignore = (): undefined => {};
    const chain = new Chain(this.#filterSet(resource, agent, json).filters, this.#filterInputs(resource), '', ignore);
    return {
      resource,
      rewritten: new RewrittenObjects(NO_TABLES),
      snapshots: new HiddenSnapshots(NO_TABLES),
      resumePoints: new ResumePoints(NO_TABLES),
      chainVersions: ignore,
      chain: (): Chain => chain,
      wantsJson: (): boolean => false,
      loaded: ignore,
      onChange: (): (() => void) => ignore,
      saved: (): Promise<void> => Promise.resolve(),
      gone: ignore,
      listed: ignore,
    };
  }

  #context(resource: string, agent: string, json: boolean, client: ApiClient): Omit<FilterContext, 'listed'> {
    return {
      resource,
      rewritten: this.#rewritten,
      snapshots: this.#snapshots,
      resumePoints: this.#resumePoints,
      chainVersions: (): ChainVersions | undefined => this.#chainVersions.of(resource, agent),
      chain: (): Chain => this.#chain(resource, this.#filterSet(resource, agent, json)),
      wantsJson: (): boolean =>
        !json && this.#link.online && this.#filterSet(resource, agent).selected.some(isJsonOnly),
      loaded: (): Promise<void> | undefined => {
        const { inputs } = this.#filterSet(resource, agent);
        this.#inputs.need(inputs, client);
        return this.#inputs.loaded(inputs);
      },
      onChange: (listener): (() => void) => this.#chains.onChange(listener),
      saved: (): Promise<unknown> =>
        Promise.race([this.#tables.flushVital?.().catch(() => {}), sleep(SAVE_TIMEOUT_MS)]),
      gone: (object): void => {
        this.#rewritten.delete(resource, object);
        if (resource === ENDPOINT_SLICES || resource === 'pods')
          this.#options.reported?.noticed(resource, object, false);
        if (resource === ENDPOINT_SLICES) this.#options.outage?.gone(object);
      },
    };
  }

  /** Without JSON, the filters that need it are left out. */
  #filterSet(resource: string, agent: string, json = true): FilterSet {
    const selected = filtersFor(this.#selection, resource, agent).filter((it) => json || !isJsonOnly(it));
    const key = selected.reduce((text, { filter }) => `${text} ${filter.name}`, resource);
    let filterSet = this.#filterSets.get(key);
    if (!filterSet) {
      const filters = selected.map(({ filter }) => filter);
      filterSet = { selected, filters, inputs: [...new Set(filters.flatMap((filter) => filter.inputs ?? []))] };
      this.#filterSets.set(key, filterSet);
    }
    return filterSet;
  }

  #chain(resource: string, filterSet: FilterSet): Chain {
    if (filterSet.chain) return filterSet.chain;
    const { selected, filters, inputs } = filterSet;
    const fingerprint = fingerprintOf([
      CORRECTIONS_FORMAT,
      filters.length > 0 && [VERSION, this.#options.hub],
      selected.map(({ filter, source }) => [filter.name, source]),
      inputs.map((name) => this.#inputs.fingerprint(name)),
    ]);
    const witness: Witness = (filter, object, result, error) => {
      this.#stats.count(filter, object, result, error);
      if (result === 'changed' || result === 'hidden') this.#rewritten.add(resource, object);
      if (filter.inputs?.includes('localPods')) this.#options.reported?.noticed(resource, object, result === 'changed');
      if (filter.inputs?.includes('outage')) this.#options.outage?.noticed(object);
    };
    filterSet.chain = new Chain(filters, this.#filterInputs(resource), fingerprint, witness);
    return filterSet.chain;
  }

  #filterInputs(resource: string): Context<InputName> {
    return { ...this.#inputs.values, hub: this.#options.hub, resource };
  }

  #apply({ selection, cacheAgents, mistakes }: LiveSettings): void {
    this.#selection = selection;
    this.#chainVersions.track(
      selection
        .filter(({ enabled }) => enabled)
        .flatMap(({ filter, agents }) => filter.resources.flatMap((it) => agents.map((agent) => [it, agent] as const))),
    );
    this.#stats.mistakes(mistakes);
    this.#options.onCacheAgents?.(cacheAgents);
    this.#changed();
  }

  #changed(): void {
    for (const filterSet of this.#filterSets.values()) filterSet.chain = undefined;
    this.#chains.notify();
  }
}

/** A label selector is let pass, because proxies use one to leave out whole Services. */
function listsAll({ verb, options }: ApiRequest): boolean {
  return (verb === 'list' || options.sendInitialEvents === true) && options.fieldSelector === '';
}
