import type { Handler } from '../kube/handler.ts';
import type { Service } from '../kube/objects.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import type { Hub, InputName, Inputs, ServiceTraits } from './api.ts';
import { fingerprintOf } from './fingerprint.ts';
import { type Mirrored, mirror } from './mirror.ts';

export const POOL_LABEL = 'apps.openyurt.io/nodepool';
const TOPOLOGY = 'openyurt.io/topologyKeys';
const TOPOLOGIES = new Map<string | undefined, ServiceTraits['topology']>([
  ['kubernetes.io/hostname', 'node'],
  ['kubernetes.io/zone', 'pool'],
  ['openyurt.io/nodepool', 'pool'],
]);
/** How long an answer is held for an input's first value. What arrives later reaches the client by its watch. */
const PATIENCE_MS = 3000;

const serviceFields = fields<Service>(['metadata.annotations', 'spec.publishNotReadyAddresses']);

export const NO_INPUTS: Inputs = {
  services: new Map(),
  pool: undefined,
  poolNodes: undefined,
  localPods: new Map(),
  clusterSigned: false,
  forwarding: undefined,
};

export interface InputOptions {
  readonly next: Handler;
  readonly hub: Hub;
  readonly nodepoolName: string | undefined;
  readonly signal: AbortSignal;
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
  readonly #waiting = new Set<() => void>();
  #members: { pool: string; reading: AbortController } | undefined;

  constructor(options: InputOptions) {
    this.#options = options;
    this.values = { ...NO_INPUTS, pool: options.nodepoolName };
    options.signal.addEventListener('abort', () => this.#members?.reading.abort());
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

  need(names: readonly InputName[]): void {
    for (const name of names) {
      if (this.#needed.has(name)) continue;
      this.#needed.add(name);
      if (name === 'services') this.#readServices();
      if (name === 'pool' && this.values.pool === undefined) this.#readPool();
      if (name === 'poolNodes') this.#readMembers();
    }
  }

  /** Undefined when there is nothing to wait for. Nobody waits again for an input that was too slow once. */
  loaded(names: readonly InputName[]): Promise<void> | undefined {
    const loading = (): boolean => names.some((name) => this.#loading.has(name));
    if (this.#loading.size === 0 || !loading()) return undefined;
    return new Promise((resolve) => {
      const timer = setTimeout(() => this.#giveUpOn(names), PATIENCE_MS);
      const check = (): void => {
        if (loading()) return;
        this.#waiting.delete(check);
        clearTimeout(timer);
        resolve();
      };
      this.#waiting.add(check);
    });
  }

  #giveUpOn(names: readonly InputName[]): void {
    const error = new Error(`it has not arrived within ${PATIENCE_MS / 1000} s`);
    for (const name of names) if (this.#loading.has(name)) this.#options.trouble(name, error);
    this.#stopWaitingFor(names);
  }

  #stopWaitingFor(names: readonly InputName[]): void {
    for (const name of names) this.#loading.delete(name);
    for (const check of this.#waiting) check();
  }

  #readServices(): void {
    const what = { url: '/api/v1/services', project: traitsOf, signal: this.#options.signal };
    this.#read('services', what, (services) => services);
  }

  #readPool(): void {
    const { hub, signal } = this.#options;
    const url = `/api/v1/nodes?${new URLSearchParams({ fieldSelector: `metadata.name=${hub.nodeName}` })}`;
    const project = (node: RawObject): string | undefined => node.labels[POOL_LABEL];
    this.#read('pool', { url, metadataOnly: true, project, signal }, (pools) => [...pools.values()][0] ?? '');
  }

  /** Other nodes' updates cost uplink, so they are watched only while some Service depends on them. */
  #readMembers(): void {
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
    const project = (node: RawObject): string => node.meta.name;
    const what = { url, metadataOnly: true, project, signal: this.#members.reading.signal };
    this.#read('poolNodes', what, (names) => new Set([hub.nodeName, ...names.values()]));
  }

  #read<Name extends InputName, T>(
    name: Name,
    what: Omit<Mirrored<T>, 'changed' | 'failed'>,
    valueFrom: (kept: Map<string, T>) => Inputs[Name],
  ): void {
    const { next, trouble } = this.#options;
    this.#loading.add(name);
    mirror(next, {
      ...what,
      changed: (kept) => {
        this.set(name, valueFrom(kept));
        trouble(name);
        this.#readMembers();
        this.#stopWaitingFor([name]);
      },
      failed: (error) => {
        trouble(name, error);
        this.#stopWaitingFor([name]);
      },
    });
  }
}

export function traitsOf(service: RawObject): ServiceTraits | undefined {
  const { metadata, spec } = serviceFields.read(service);
  const topology = TOPOLOGIES.get(metadata?.annotations?.[TOPOLOGY]);
  const publishesNotReady = spec?.publishNotReadyAddresses;
  return topology || publishesNotReady ? { topology, publishesNotReady } : undefined;
}
