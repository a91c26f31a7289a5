import type { ApiRequest, ApiResponse, Handler, Link, Stage } from '../kube/handler.ts';
import { ENDPOINT_SLICES } from '../kube/objects.ts';
import { qualifiedName, withQuery } from '../kube/request.ts';
import type { Log, Metric, Observable } from '../telemetry.ts';
import { VERSION } from '../version.ts';
import { acceptingRewritable, carriesObjects, filterAnswer } from './answers.ts';
import type { Address, Filter, Forwarding, Hub, InputName } from './api.ts';
import { Chain, needsJson, type Witness } from './chain.ts';
import type { Lane } from './filtered-watch.ts';
import { fingerprintOf } from './fingerprint.ts';
import { Histories, type History, type Memory } from './history.ts';
import { LiveInputs } from './inputs.ts';
import { Ledger } from './ledger.ts';
import { CONFIG_MAP, followLiveSettings, type LiveSettings } from './live-settings.ts';
import { LocalPods } from './local-pods.ts';
import { type FilteringReport, FilterRecord } from './record.ts';
import { filtersFor, type Selected } from './selection.ts';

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
  readonly store?: Memory | undefined;
  /** Without it, the cluster is taken to be always right about this node's pods. */
  readonly link?: Link;
  readonly log: Log;
  /** Gets the `cache_agents` of `yurt-hub-cfg`, at once and after each edit. */
  onCacheAgents?(agents: readonly string[]): void;
}

/** The filters that one or more agents have for a resource. */
interface Lineup {
  readonly selected: readonly Selected[];
  readonly filters: readonly Filter[];
  readonly inputs: readonly InputName[];
  chain?: Chain | undefined;
}

/** The filter chain as a stage. Inputs are read through the handler that `stage` is given. */
export class Filtering implements Observable<FilteringReport> {
  readonly #options: FilteringOptions;
  readonly #hub: Hub;
  readonly #memory: Memory;
  readonly #record: FilterRecord;
  readonly #histories: Histories;
  readonly #ledger: Ledger;
  readonly #inputs: LiveInputs;
  readonly #localPods: LocalPods | undefined;
  readonly #closing = new AbortController();
  readonly #listeners = new Set<() => void>();
  /** By resource and the filters' names, so that agents with the same filters share a chain. */
  readonly #lineups = new Map<string, Lineup>();
  #selection: readonly Selected[];
  #next!: Handler;

  constructor(options: FilteringOptions) {
    const { hub, link, nodepoolName, selection } = options;
    const poolTopology = options.enablePoolServiceTopology ?? false;
    this.#options = options;
    this.#selection = selection;
    this.#hub = { ...hub, hostNetworkService: options.hostNetworkServiceAddr, poolTopology };
    this.#memory = options.store ?? { table: <T>(): Map<string, T> => new Map() };
    this.#record = new FilterRecord(options.log);
    this.#histories = new Histories(this.#memory);
    this.#ledger = new Ledger(this.#memory);
    this.#inputs = new LiveInputs({
      next: (request): Promise<ApiResponse> => this.#next(request),
      hub: this.#hub,
      nodepoolName,
      signal: this.#closing.signal,
      changed: (): void => this.#changed(),
      trouble: (name, error): void => this.#record.trouble(name, error),
    });
    if (link && selection.some(({ enabled, filter }) => enabled && filter.inputs?.includes('localPods'))) {
      this.#localPods = new LocalPods(this.#memory, link, (pods) => this.#inputs.set('localPods', pods));
    }
  }

  readonly stage: Stage = (next) => {
    const { namespace, selection } = this.#options;
    this.#next = next;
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
      return concerned ? this.#handle(request, resource) : next(request);
    };
  };

  /** Whether the certificate that the hub serves now is one that the cluster signed. */
  setClusterSigned(signed: boolean): void {
    this.#inputs.set('clusterSigned', signed);
  }

  setForwarding(forwarding: Forwarding | undefined): void {
    this.#inputs.set('forwarding', forwarding);
  }

  report(): FilteringReport {
    return { ...this.#record.report(this.#selection), correctingEndpoints: this.#localPods?.holding ?? false };
  }

  metrics(): Metric[] {
    return this.#record.metrics();
  }

  close(): void {
    this.#closing.abort();
    this.#localPods?.close();
  }

  async #handle(asked: ApiRequest, resource: string): Promise<ApiResponse> {
    const { filters, inputs } = this.#lineup(resource, asked.agent);
    const version = asked.options.resourceVersion;
    let request = filters.length > 0 ? acceptingRewritable(asked, needsJson(filters)) : asked;
    // A client may resume from a correction, whose version has leading zeros.
    if (/^0+[1-9]/.test(version)) request = withQuery(request, { resourceVersion: version.replace(/^0+/, '') });
    this.#inputs.need(inputs);
    const listener = resource === 'pods' ? this.#localPods : undefined;
    const response = await (listener ? listener.overhear(request, this.#next) : this.#next(request));
    if (response.status >= 300) return response;
    if (inputs.length > 0) await this.#inputs.loaded(inputs);
    return filterAnswer(request, response, this.#lane(resource, request), this.#next);
  }

  #lane(resource: string, { agent }: ApiRequest): Lane {
    return {
      resource,
      ledger: this.#ledger,
      history: (): History | undefined => this.#histories.of(resource, agent),
      chain: (): Chain => this.#chain(resource, this.#lineup(resource, agent)),
      loaded: (): Promise<void> | undefined => {
        const { inputs } = this.#lineup(resource, agent);
        this.#inputs.need(inputs);
        return this.#inputs.loaded(inputs);
      },
      onChange: (listener) => {
        this.#listeners.add(listener);
        return (): void => void this.#listeners.delete(listener);
      },
      gone: (object): void => {
        this.#ledger.delete(resource, object);
        if (resource === ENDPOINT_SLICES) this.#localPods?.noticed(object, false);
      },
    };
  }

  #lineup(resource: string, agent: string): Lineup {
    const selected = filtersFor(this.#selection, resource, agent);
    const key = selected.reduce((text, { filter }) => `${text} ${filter.name}`, resource);
    let lineup = this.#lineups.get(key);
    if (!lineup) {
      const filters = selected.map(({ filter }) => filter);
      lineup = { selected, filters, inputs: [...new Set(filters.flatMap((filter) => filter.inputs ?? []))] };
      this.#lineups.set(key, lineup);
    }
    return lineup;
  }

  #chain(resource: string, lineup: Lineup): Chain {
    if (lineup.chain) return lineup.chain;
    const { selected, filters, inputs } = lineup;
    const fingerprint = fingerprintOf([
      filters.length > 0 && [VERSION, this.#hub],
      selected.map(({ filter, source }) => [filter.name, source]),
      inputs.map((name) => this.#inputs.fingerprint(name)),
    ]);
    const witness: Witness = (filter, object, result, error) => {
      this.#record.count(filter, object, result, error);
      if (result === 'changed' || result === 'hidden') this.#ledger.add(resource, object);
      if (filter.inputs?.includes('localPods')) this.#localPods?.noticed(object, result === 'changed');
    };
    lineup.chain = new Chain(filters, { ...this.#inputs.values, hub: this.#hub, resource }, fingerprint, witness);
    return lineup.chain;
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
