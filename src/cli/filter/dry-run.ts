import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { builtInFilters } from '../../../filters/index.ts';
import type { Hub, ServiceTraits } from '../../filtering/api.ts';
import { Chain } from '../../filtering/chain.ts';
import { NO_INPUTS, traitsOf } from '../../filtering/inputs.ts';
import { filtersFor, isEnabled, type Selected, selectFilters } from '../../filtering/selection.ts';
import { keyOf } from '../../kube/objects.ts';
import { qualifiedName } from '../../kube/request.ts';
import { POOL_LABEL } from '../../kube/site.ts';
import type { TypeMeta } from '../../wire/encoding.ts';
import type { Plain } from '../../wire/plain.ts';
import { RawObject } from '../../wire/raw-object.ts';
import type { Settings } from '../settings/index.ts';
import { podAddress } from '../settings/server.ts';
import { fromJson, toJson } from './json.ts';

export interface DryRunResult {
  /** The same instance where nothing changed; undefined where the object is hidden. */
  readonly result: Plain | undefined;
  readonly title?: string;
  /** Those that changed or hid it. */
  readonly filters?: readonly string[];
}

/** The hub's chain for one agent, with no cluster behind it. */
export class DryRun {
  /** By filter, its first. */
  readonly failures = new Map<string, string>();
  readonly #counts = { read: 0, changed: 0, hidden: 0 };
  readonly #services = new Map<string, ServiceTraits>();
  readonly #poolNodes = new Set<string>();
  readonly #pool: string;
  /** The resources in the file that the agent has no filter for. */
  readonly #unfiltered = new Set<string>();
  readonly #chains = new Map<string, Chain>();
  readonly #agent: string;
  readonly #resource: string | undefined;
  readonly #makeChain: (resource: string) => Chain;

  private constructor(settings: Settings, selection: Selected[], hub: Hub, agent: string, resource?: string) {
    this.#agent = agent;
    this.#resource = resource;
    this.#pool = settings.nodepoolName ?? '';
    if (settings.nodeName) this.#poolNodes.add(settings.nodeName);
    const forwarding = { port: settings.forwardPort, ca: "# the hub's CA for the kubernetes Service\n" };
    const known = {
      services: this.#services,
      pool: this.#pool,
      poolNodes: this.#poolNodes,
      clusterSigned: settings.servingCert === 'cluster' || Boolean(settings.tlsCertFile),
      forwarding,
    };
    this.#makeChain = (name): Chain => {
      const filters = filtersFor(selection, name, agent).map(({ filter }) => filter);
      if (filters.length === 0) this.#unfiltered.add(name);
      return new Chain(filters, { ...NO_INPUTS, ...known, hub, resource: name }, '', () => {});
    };
  }

  static async open(settings: Settings, agent: string, resource?: string): Promise<DryRun> {
    const selection = await selectFilters(builtInFilters, settings);
    const hub: Hub = {
      host: podAddress(settings),
      port: settings.proxySecurePort,
      get nodeName(): string {
        if (settings.nodeName) return settings.nodeName;
        throw new Error('it needs --node-name');
      },
      apiServer: { host: "the API server's address", port: 443 },
      localCa: await readFile(join(settings.rootDir, 'pki/ca.crt'), 'utf8').catch(() => "# the hub's own CA\n"),
      hostNetworkService: settings.hostNetworkServiceAddr,
      redirectsPods: isEnabled(selection, 'masterservice'),
      poolTopology: settings.enablePoolServiceTopology,
    };
    return new DryRun(settings, selection, hub, agent, resource);
  }

  run(value: Plain, type: TypeMeta): DryRunResult {
    const resource = this.#resource ?? resourceOf(type);
    const chain = this.#chains.get(resource) ?? this.#makeChain(resource);
    this.#chains.set(resource, chain);
    const object = new RawObject('json', Buffer.from(toJson(value)), type);
    const traits = resource === 'services' && traitsOf(object);
    if (traits) {
      this.#services.set(keyOf(object.meta), traits);
      // A chain decides when it is made whether it has anything to do.
      this.#chains.clear();
    }
    if (resource === 'nodes' && object.label(POOL_LABEL) === this.#pool) this.#poolNodes.add(object.meta.name);

    const title = `${type.kind} ${[object.meta.namespace, object.meta.name].filter(Boolean).join('/')}`;
    const filters: string[] = [];
    const result = chain.apply(object, ({ name }, _, outcome, error) => {
      if (outcome === 'changed' || outcome === 'hidden') filters.push(name);
      else if (outcome === 'failed' && !this.failures.has(name)) this.failures.set(name, `${title}: ${error}`);
    });
    this.#counts.read++;
    if (result === object) return { result: value };
    this.#counts[result ? 'changed' : 'hidden']++;
    return { result: result && fromJson(result.bytes.toString()), title, filters };
  }

  summary(): string {
    const { read, changed, hidden } = this.#counts;
    const failures = [...this.failures].map(([name, why]) => `outpost: the filter ${name} failed on ${why}\n`);
    const unfiltered = this.#unfiltered.size > 0 ? ` It has no filter for ${[...this.#unfiltered].join(', ')}.` : '';
    return `${failures.join('')}For ${this.#agent}: ${read} read, ${changed} changed, ${hidden} hidden.${unfiltered}\n`;
  }
}

/** With no discovery, the plural is English's. */
function resourceOf({ apiVersion, kind }: TypeMeta): string {
  const singular = kind.toLowerCase();
  const resource =
    singular === 'endpoints'
      ? singular
      : `${singular.replace(/(?<=s|x|ch|sh)$/, 'e').replace(/(?<![aeiou])y$/, 'ie')}s`;
  return qualifiedName({ group: apiVersion.includes('/') ? (apiVersion.split('/')[0] as string) : '', resource });
}
