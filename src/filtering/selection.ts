import { SettingError } from '../base/setting-error.ts';
import { agentOf } from '../kube/request.ts';
import type { Filter, Setup } from './api.ts';
import type { Addition, Rule } from './declaration.ts';

export interface SelectionSettings {
  readonly enableResourceFilter: boolean;
  readonly enabledResourceFilters: readonly string[];
  readonly disabledResourceFilters: readonly string[];
  /** More agents, by the filter's name. */
  readonly filterAgents: Readonly<Record<string, readonly string[]>>;
  readonly filterModule: readonly string[];
  readonly filterRules: readonly Rule[];
  readonly workingMode: string;
  readonly servingCert: 'local' | 'cluster';
  readonly networkPlugin?: string | undefined;
  readonly tlsCertFile?: string | undefined;
}

export interface Selected {
  readonly filter: Filter;
  readonly enabled: boolean;
  readonly agents: readonly string[];
  /** For a user's filter: its module's or rule's text, by which a restarted hub sees that it was edited. */
  readonly source?: string;
}

/** Every known filter, in the order in which they run. Throws a `SettingError` for a set that cannot work. */
export async function selectFilters(builtIn: readonly Filter[], settings: SelectionSettings): Promise<Selected[]> {
  const { filterModule, filterRules } = settings;
  const additions = [
    ...(filterModule.length > 0 ? await (await import('./modules.ts')).loadModules(filterModule) : []),
    ...(filterRules.length > 0 ? (await import('./rules.ts')).compileRules(filterRules) : []),
  ];
  const filters = arrange(builtIn, additions);
  const resolve = (flag: string, name: string): Filter => {
    const filter = findFilter(filters, name);
    if (!filter) throw new SettingError(`${flag}: ${unknownFilter(filters, name)}`);
    return filter;
  };
  const on = settings.enabledResourceFilters.map((name) => resolve('--enabled-resource-filters', name));
  const off = settings.disabledResourceFilters.map((name) => resolve('--disabled-resource-filters', name));
  const both = on.find((filter) => off.includes(filter));
  if (both)
    throw new SettingError(`${both.name} is in both --enabled-resource-filters and --disabled-resource-filters`);
  const more = Object.entries(settings.filterAgents).map(([name, agents]) => ({
    filter: resolve('filter-agents', name),
    agents,
  }));

  const setup: Setup = {
    workingMode: settings.workingMode,
    servingCert: settings.tlsCertFile ? 'file' : settings.servingCert,
    networkPlugin: settings.networkPlugin,
    isEnabled(name): boolean {
      const filter = findFilter(filters, name);
      if (!filter || !settings.enableResourceFilter || off.includes(filter)) return false;
      return on.includes(filter) || (filter.enabledByDefault?.(setup) ?? true);
    },
  };
  return filters.map((filter) => {
    const enabled = setup.isEnabled(filter.name);
    const refusal = enabled ? filter.refusal?.(setup) : undefined;
    if (refusal) {
      const flag = on.includes(filter) ? '--enabled-resource-filters' : '--disabled-resource-filters';
      throw new SettingError(`${flag}: the filter ${filter.name} cannot run like this: ${refusal}`);
    }
    const agents = [filter, ...more.filter((entry) => entry.filter === filter)].flatMap((entry) => entry.agents);
    const source = additions.find((addition) => addition.filter === filter)?.source;
    return { filter, enabled, agents: [...new Set(agents.map(agentOf))], source };
  });
}

export function isEnabled(selection: readonly Selected[], name: string): boolean {
  return selection.some(({ enabled, filter }) => enabled && filter.name === name);
}

/** The enabled filters that rewrite this resource for this agent. */
export function filtersFor(selection: readonly Selected[], resource: string, agent: string): Selected[] {
  return selection.filter(
    ({ filter, enabled, agents }) =>
      enabled && filter.resources.includes(resource) && (agents.includes(agent) || agents.includes('*')),
  );
}

export function findFilter(filters: readonly Filter[], name: string): Filter | undefined {
  return filters.find((filter) => namesOf(filter).includes(name.toLowerCase()));
}

export function unknownFilter(filters: readonly Filter[], name: string): string {
  return `there is no filter ${JSON.stringify(name)}; the filters are ${filters.map((f) => f.name).join(', ')}`;
}

function namesOf({ name, aliases = [] }: Filter): string[] {
  return [name, ...aliases];
}

/** Users' filters that ask for the same place keep the order in which they were given. */
function arrange(builtIn: readonly Filter[], additions: readonly Addition[]): Filter[] {
  const known = [...builtIn];
  const places = new Map(builtIn.map((filter, i) => [filter, i]));
  for (const { filter, origin } of additions) {
    const taken = namesOf(filter).find((name) => findFilter(known, name));
    if (taken) throw new SettingError(`${origin}: there is already a filter named ${taken}`);
    const { before, after } = filter;
    if (before && after) throw new SettingError(`${origin}: give before or after, not both`);
    const neighbour = before ?? after;
    const anchor = neighbour === undefined ? undefined : findFilter(builtIn, neighbour);
    if (neighbour !== undefined && !anchor) throw new SettingError(`${origin}: ${unknownFilter(builtIn, neighbour)}`);
    places.set(filter, anchor ? builtIn.indexOf(anchor) + (before ? -0.25 : 0.25) : builtIn.length);
    known.push(filter);
  }
  return known.sort((a, b) => (places.get(a) as number) - (places.get(b) as number));
}
