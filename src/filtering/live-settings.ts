import { isDeepStrictEqual } from 'node:util';
import { type ApiClient, Informer } from '../client/informer.ts';
import type { ConfigMap } from '../kube/objects.ts';
import { agentOf, pathOf } from '../kube/request.ts';
import { isForbidden } from '../kube/status.ts';
import type { Tables } from '../store/table.ts';
import { fields } from '../wire/fields.ts';
import { findFilter, type Selected, unknownFilter } from './selection.ts';

export const CONFIG_MAP = 'yurt-hub-cfg';

type Data = Readonly<Record<string, string>>;

export interface LiveSettings {
  readonly selection: readonly Selected[];
  readonly cacheAgents: readonly string[];
  /** One line for each entry that was left out. */
  readonly mistakes: readonly string[];
}

export interface LiveSettingsOptions {
  readonly tables: Tables;
  readonly namespace: string;
  readonly selection: readonly Selected[];
  apply(settings: LiveSettings): void;
  /** With no error, it is well again. */
  trouble(error?: Error): void;
}

const AGENT = /^(\*|\w[\w.+-]*( [\w.+-]+)*)$/;
/** `-NAME` takes an agent out of `*`. */
const CACHE_AGENT = /^(\*|-?\w[\w.+-]*( [\w.+-]+)*)$/;
const MAX_AGENTS = 100;
const dataFields = fields<ConfigMap>(['data']);

/** Applies the ConfigMap as it was last seen, at once, so that no answer precedes it; then each edit. */
export function followLiveSettings(client: ApiClient, options: LiveSettingsOptions): void {
  const { tables, namespace, selection, apply, trouble } = options;
  const saved = tables.table<Data>('live-settings');
  let applied: Data | undefined;
  let heard = false;
  function use(data: Data): void {
    if (isDeepStrictEqual(data, applied)) return;
    applied = data;
    apply(readLiveSettings(data, selection));
  }
  // After a change of --namespace, the agents that were cached stay so until the new ConfigMap has been read.
  const lastSeen = (): Data => saved.get(namespace) ?? [...saved.values()].at(-1) ?? {};
  use(lastSeen());
  saved.onRestore?.(() => heard || use(lastSeen()));
  const path = pathOf({ group: '', version: 'v1', resource: 'configmaps', namespace });
  new Informer<Data>(client, {
    url: `${path}?${new URLSearchParams({ fieldSelector: `metadata.name=${CONFIG_MAP}` })}`,
    read: (configMap): Data => ({ ...dataFields.read(configMap).data }),
    changed(kept): void {
      trouble();
      const [data = {}] = kept.values();
      heard = true;
      if (!isDeepStrictEqual(data, saved.get(namespace))) saved.set(namespace, data);
      use(data);
    },
    failed: (error, listed): unknown => (!listed || isForbidden(error)) && trouble(error),
  });
}

/** The cluster may add agents, and nothing else: which filters exist and run is the node's own business. */
function readLiveSettings(data: Data, selection: readonly Selected[]): LiveSettings {
  const filters = selection.map(({ filter }) => filter);
  const mistakes: string[] = [];
  const entries = Object.entries(data).flatMap(([key, text]) => {
    const filter = findFilter(filters, key);
    if (!filter && key.toLowerCase() !== 'cache_agents') {
      mistakes.push(unknownFilter(filters, key));
      return [];
    }
    const names = text.split(/[,\n]/).map(agentOf).filter(Boolean);
    const isValid = (name: string): boolean => (filter ? AGENT : CACHE_AGENT).test(name);
    const bad = names.find((name) => !isValid(name));
    if (bad) mistakes.push(`${key}: ${JSON.stringify(bad.slice(0, 80))} is not an agent's name`);
    if (names.length > MAX_AGENTS) mistakes.push(`${key}: only the first ${MAX_AGENTS} agents apply`);
    return [{ filter, agents: names.slice(0, MAX_AGENTS).filter(isValid) }];
  });
  const agentsOf = (filter: unknown): string[] => entries.flatMap((e) => (e.filter === filter ? e.agents : []));
  return {
    selection: selection.map((it) => ({ ...it, agents: [...new Set([...it.agents, ...agentsOf(it.filter)])] })),
    cacheAgents: agentsOf(undefined),
    mistakes,
  };
}
