import { isDeepStrictEqual } from 'node:util';
import { Notifier } from '../base/notifier.ts';
import { type ApiClient, Informer } from '../client/informer.ts';
import type { ConfigMap } from '../kube/objects.ts';
import { pathOf } from '../kube/request.ts';
import { leadersName, MAX_SITE_NODES, rosterName } from '../kube/site.ts';
import { isForbidden } from '../kube/status.ts';
import type { Records } from '../store/table.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { type Member, parseMembers } from './members.ts';

export interface RosterSettings {
  readonly sitePeers: readonly Member[];
  readonly siteLeaders: readonly Member[];
  readonly multiplexerPort: number;
  readonly namespace: string;
}

/** A ConfigMap's list, as it is stored. */
export interface SavedList {
  readonly pool: string;
  readonly members: string;
}

type ListName = 'nodes' | 'leaders';

const dataFields = fields<ConfigMap>(['data']);
const CONFIG_MAPS = { nodes: rosterName, leaders: leadersName };

/** Who is in the site, and who leads: from the settings, or else from the pool's ConfigMaps. It notifies of each change. */
export class Roster extends Notifier {
  pool: string | undefined;
  /** The ConfigMaps that the node may not read. */
  readonly forbidden = new Set<string>();
  readonly #settings: RosterSettings;
  /** They apply from the start, before the cache or the server has been asked. */
  readonly #saved: Records<SavedList>;
  #reading: AbortController | undefined;

  constructor(settings: RosterSettings, saved: Records<SavedList>) {
    super();
    this.#settings = settings;
    this.#saved = saved;
    saved.onRestore?.(() => this.notify());
  }

  get nodes(): readonly Member[] {
    return this.#members('nodes', this.#settings.sitePeers);
  }

  get leaders(): readonly Member[] {
    return this.#members('leaders', this.#settings.siteLeaders);
  }

  /** Whether the settings leave anything to the pool. */
  get needsPool(): boolean {
    return this.#settings.sitePeers.length === 0 || this.#settings.siteLeaders.length === 0;
  }

  /** Reads this pool's ConfigMaps from now on. "" is no pool. */
  setPool(client: ApiClient, pool: string): void {
    if (pool === this.pool) return;
    this.pool = pool;
    this.#reading?.abort();
    this.#reading = new AbortController();
    this.forbidden.clear();
    for (const [list, saved] of this.#saved) if (saved.pool !== pool) this.#saved.delete(list);
    const reading = { ...client, signal: AbortSignal.any([client.signal, this.#reading.signal]) };
    if (this.#settings.sitePeers.length === 0) this.#read(reading, 'nodes', pool);
    if (this.#settings.siteLeaders.length === 0) this.#read(reading, 'leaders', pool);
    this.notify();
  }

  #members(list: ListName, given: readonly Member[]): readonly Member[] {
    if (given.length > 0) return given;
    return parseMembers(this.#saved.get(list)?.members ?? '', this.#settings.multiplexerPort).slice(0, MAX_SITE_NODES);
  }

  #read(client: ApiClient, list: ListName, pool: string): void {
    const name = CONFIG_MAPS[list](pool);
    if (!name) return;
    const path = pathOf({ group: '', version: 'v1', resource: 'configmaps', namespace: this.#settings.namespace });
    new Informer(client, {
      url: `${path}?${new URLSearchParams({ fieldSelector: `metadata.name=${name}` })}`,
      read(configMap: RawObject): string | undefined {
        const { data = {} } = dataFields.read(configMap);
        return data['enable-leader-election']?.toLowerCase() === 'false' ? undefined : data[list];
      },
      changed: (items): void => {
        const [members = ''] = items.values();
        this.forbidden.delete(name);
        if (isDeepStrictEqual(this.#saved.get(list) ?? { pool, members: '' }, { pool, members })) return;
        this.#saved.set(list, { pool, members });
        this.notify();
      },
      failed: (error): unknown => isForbidden(error) && this.forbidden.add(name),
    });
  }
}
