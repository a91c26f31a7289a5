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

/** A server that is starting refuses for a moment. After this long, the permission has been taken away. */
const REFUSED_FOR_MS = 30_000;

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
  /** What this process has read. It outranks a store that opens late. */
  readonly #current = new Map<ListName, string>();
  #reading: AbortController | undefined;

  constructor(settings: RosterSettings, saved: Records<SavedList>) {
    super();
    this.#settings = settings;
    this.#saved = saved;
    saved.onRestore?.(() => this.#save());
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
    this.#current.clear();
    const reading = { ...client, signal: AbortSignal.any([client.signal, this.#reading.signal]) };
    if (this.#settings.sitePeers.length === 0) this.#read(reading, 'nodes', pool);
    if (this.#settings.siteLeaders.length === 0) this.#read(reading, 'leaders', pool);
    this.#save();
  }

  #save(): void {
    const { pool } = this;
    if (pool !== undefined) {
      for (const [list, saved] of this.#saved) if (saved.pool !== pool) this.#saved.delete(list);
      for (const [list, members] of this.#current) {
        if (members !== (this.#saved.get(list)?.members ?? '')) this.#saved.set(list, { pool, members });
      }
    }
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
    let refusedAt: number | undefined;
    const take = (members: string): void => {
      if (members === this.#current.get(list)) return;
      this.#current.set(list, members);
      this.#save();
    };
    new Informer(client, {
      url: `${path}?${new URLSearchParams({ fieldSelector: `metadata.name=${name}` })}`,
      read(configMap: RawObject): string | undefined {
        const { data = {} } = dataFields.read(configMap);
        return data['enable-leader-election']?.toLowerCase() === 'false' ? undefined : data[list];
      },
      changed: (items): void => {
        const [members = ''] = items.values();
        this.forbidden.delete(name);
        refusedAt = undefined;
        take(members);
      },
      failed: (error): void => {
        refusedAt = isForbidden(error) ? (refusedAt ?? client.clock.now()) : undefined;
        if (refusedAt === undefined) return;
        this.forbidden.add(name);
        // The node would never hear that the ConfigMap has changed, or that a leader is no longer trusted.
        if (client.clock.now() - refusedAt >= REFUSED_FOR_MS) take('');
      },
    });
  }
}
