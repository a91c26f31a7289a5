import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { builtInFilters } from '../../../filters/index.ts';
import type { Hub, ServiceTraits } from '../../filtering/api.ts';
import { Chain } from '../../filtering/chain.ts';
import { NO_INPUTS, traitsOf } from '../../filtering/inputs.ts';
import { filtersFor, type Selected, selectFilters } from '../../filtering/selection.ts';
import { keyOf } from '../../kube/objects.ts';
import { qualifiedName } from '../../kube/request.ts';
import type { Plain } from '../../wire/plain.ts';
import { RawObject, type TypeMeta } from '../../wire/raw-object.ts';
import type { Settings } from '../settings/index.ts';
import { podAddress } from '../settings/server.ts';
import { fromJson, toJson } from './json.ts';

export interface Verdict {
  /** The same instance where nothing changed; undefined where the object is hidden. */
  readonly result: Plain | undefined;
  readonly title?: string;
  /** Those that changed or hid it. */
  readonly filters?: readonly string[];
}

/** The hub's chain for one agent, with no cluster behind it. */
export class Trial {
  /** By filter, its first. */
  readonly failures = new Map<string, string>();
  readonly #counts = { read: 0, changed: 0, hidden: 0 };
  readonly #services = new Map<string, ServiceTraits>();
  readonly #chains = new Map<string, Chain>();
  readonly #agent: string;
  readonly #resource: string | undefined;
  readonly #makeChain: (resource: string) => Chain;

  private constructor(settings: Settings, selection: Selected[], hub: Hub, agent: string, resource?: string) {
    this.#agent = agent;
    this.#resource = resource;
    const inputs = { ...NO_INPUTS, services: this.#services, pool: settings.nodepoolName ?? '', clusterSigned: true };
    this.#makeChain = (name): Chain => {
      const filters = filtersFor(selection, name, agent).map(({ filter }) => filter);
      return new Chain(filters, { ...inputs, hub, resource: name }, '', () => {});
    };
  }

  static async open(settings: Settings, agent: string, resource?: string): Promise<Trial> {
    const hub: Hub = {
      host: podAddress(settings),
      port: settings.proxySecurePort,
      get nodeName(): string {
        if (settings.nodeName) return settings.nodeName;
        throw new Error('it needs --node-name');
      },
      localCa: await readFile(join(settings.rootDir, 'pki/ca.crt'), 'utf8').catch(() => "# the hub's own CA\n"),
      hostNetworkService: settings.hostNetworkServiceAddr,
      poolTopology: settings.enablePoolServiceTopology,
    };
    return new Trial(settings, await selectFilters(builtInFilters, settings), hub, agent, resource);
  }

  run(value: Plain, type: TypeMeta): Verdict {
    const resource = this.#resource ?? resourceOf(type);
    const chain = this.#chains.get(resource) ?? this.#makeChain(resource);
    this.#chains.set(resource, chain);
    const object = new RawObject('json', Buffer.from(toJson(value)), type);
    const traits = resource === 'services' && traitsOf(object);
    if (traits) this.#services.set(keyOf(object.meta), traits);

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
    return `${failures.join('')}For ${this.#agent}: ${read} read, ${changed} changed, ${hidden} hidden.\n`;
  }
}

/** The guess that Kubernetes itself makes where it has no discovery. */
function resourceOf({ apiVersion, kind }: TypeMeta): string {
  const singular = kind.toLowerCase();
  const resource = singular === 'endpoints' ? singular : `${singular.replace(/s$/, 'se').replace(/y$/, 'ie')}s`;
  return qualifiedName({ group: apiVersion.includes('/') ? (apiVersion.split('/')[0] as string) : '', resource });
}
