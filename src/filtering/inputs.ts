import { Notifier, until } from '../base/notifier.ts';
import { type ApiClient, Informer, type InformerOptions } from '../client/informer.ts';
import type { Service } from '../kube/objects.ts';
import { POOL_LABEL } from '../kube/site.ts';
import { isForbidden } from '../kube/status.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import type { Hub, InputName, Inputs, ServiceTraits } from './api.ts';
import { fingerprintOf } from './chain.ts';

const TOPOLOGY = 'openyurt.io/topologyKeys';
const TOPOLOGIES = new Map<string | undefined, ServiceTraits['topology']>([
  ['kubernetes.io/hostname', 'node'],
  ['kubernetes.io/zone', 'pool'],
  ['openyurt.io/nodepool', 'pool'],
]);
/** How long an answer is held for an input's first value. What arrives later reaches the client by its watch. */
const TIMEOUT_MS = 3000;

const serviceFields = fields<Service>(['metadata.annotations', 'spec.publishNotReadyAddresses']);

export const NO_INPUTS: Inputs = {
  services: new Map(),
  pool: undefined,
  poolNodes: undefined,
  localPods: new Map(),
  peerPods: new Map(),
  outage: undefined,
  clusterSigned: false,
  forwarding: undefined,
};

export interface InputOptions {
  readonly hub: Hub;
  readonly nodepoolName: string | undefined;
  changed(): void;
  /** With no error, it is well again. */
  trouble(name: InputName, error?: Error): void;
}

/** The inputs' present values. Those that cost traffic are read from the first time that a filter needs them. */
export class LiveInputs {
  /** Replaced, never changed, so a chain can keep it. */
  values = NO_INPUTS;
  readonly #options: InputOptions;
  readonly #fingerprints = new Map<InputName, string>();
  readonly #needed = new Set<InputName>();
  readonly #loading = new Set<InputName>();
  readonly #loaded = new Notifier();
  #members: { pool: string; reading: AbortController } | undefined;

  constructor(options: InputOptions) {
    this.#options = options;
    this.values = { ...NO_INPUTS, pool: options.nodepoolName };
  }

  fingerprint(name: InputName): string {
    const fingerprint = this.#fingerprints.get(name) ?? fingerprintOf(this.values[name]);
    this.#fingerprints.set(name, fingerprint);
    return fingerprint;
  }

  set<Name extends InputName>(name: Name, value: Inputs[Name]): void {
    const before = this.fingerprint(name);
    this.values = { ...this.values, [name]: value };
    this.#fingerprints.delete(name);
    if (this.fingerprint(name) !== before) this.#options.changed();
  }

  need(names: readonly InputName[], client: ApiClient): void {
    for (const name of names) {
      if (this.#needed.has(name)) continue;
      this.#needed.add(name);
      if (name === 'services') this.#readServices(client);
      if (name === 'pool' && this.values.pool === undefined) this.#readPool(client);
      if (name === 'poolNodes') this.#readMembers(client);
    }
  }

  /** Undefined when there is nothing to wait for. Nobody waits again for an input that was too slow once. */
  loaded(names: readonly InputName[]): Promise<void> | undefined {
    const isLoaded = (): boolean => !names.some((name) => this.#loading.has(name));
    if (this.#loading.size === 0 || isLoaded()) return undefined;
    return until(isLoaded, this.#loaded, TIMEOUT_MS).then((loaded) => (loaded ? undefined : this.#giveUpOn(names)));
  }

  #giveUpOn(names: readonly InputName[]): void {
    const error = new Error(`it has not arrived within ${TIMEOUT_MS / 1000} s`);
    for (const name of names) if (this.#loading.has(name)) this.#options.trouble(name, error);
    this.#stopWaitingFor(names);
  }

  #stopWaitingFor(names: readonly InputName[]): void {
    for (const name of names) this.#loading.delete(name);
    this.#loaded.notify();
  }

  #readServices(client: ApiClient): void {
    this.#read(client, 'services', { url: '/api/v1/services', read: traitsOf }, (services) => new Map(services));
  }

  #readPool(client: ApiClient): void {
    const url = `/api/v1/nodes?${new URLSearchParams({ fieldSelector: `metadata.name=${this.#options.hub.nodeName}` })}`;
    const read = (node: RawObject): string | undefined => node.labels[POOL_LABEL];
    this.#read(client, 'pool', { url, metadataOnly: true, read }, (pools) => [...pools.values()][0] ?? '');
  }

  /** Other nodes' updates cost uplink, so they are watched only while some Service depends on them. */
  #readMembers(client: ApiClient): void {
    const { hub, trouble } = this.#options;
    const used = [...this.values.services.values()].some(({ topology }) => topology === 'pool');
    const pool = (this.#needed.has('poolNodes') && hub.poolTopology && used && this.values.pool) || undefined;
    if (pool === this.#members?.pool) return;
    this.#members?.reading.abort();
    this.#members = pool === undefined ? undefined : { pool, reading: new AbortController() };
    if (!this.#members) {
      this.set('poolNodes', undefined);
      this.#stopWaitingFor(['poolNodes']);
      trouble('poolNodes');
      return;
    }
    const url = `/api/v1/nodes?${new URLSearchParams({ labelSelector: `${POOL_LABEL}=${pool}` })}`;
    const what = { url, metadataOnly: true, read: (node: RawObject): string => node.meta.name };
    const signal = AbortSignal.any([client.signal, this.#members.reading.signal]);
    this.#read(client, 'poolNodes', what, (names) => new Set([hub.nodeName, ...names.values()]), signal);
  }

  #read<Name extends InputName, T>(
    client: ApiClient,
    name: Name,
    what: Omit<InformerOptions<T>, 'changed' | 'failed'>,
    valueFrom: (items: ReadonlyMap<string, T>) => Inputs[Name],
    signal = client.signal,
  ): void {
    const { trouble } = this.#options;
    this.#loading.add(name);
    new Informer(
      { ...client, signal },
      {
        ...what,
        changed: (items): void => {
          this.set(name, valueFrom(items));
          trouble(name);
          this.#readMembers(client);
          this.#stopWaitingFor([name]);
        },
        failed: (error, listed): void => {
          // An outage leaves the last value, which is all that can be had.
          if (!listed || isForbidden(error)) trouble(name, error);
          this.#stopWaitingFor([name]);
        },
      },
    );
  }
}

export function traitsOf(service: RawObject): ServiceTraits | undefined {
  const { metadata, spec } = serviceFields.read(service);
  const topology = TOPOLOGIES.get(metadata?.annotations?.[TOPOLOGY]);
  const publishesNotReady = spec?.publishNotReadyAddresses;
  return topology || publishesNotReady ? { topology, publishesNotReady } : undefined;
}
