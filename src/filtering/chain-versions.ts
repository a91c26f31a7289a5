import { compareVersions, namesVersion } from '../kube/resource-version.ts';
import type { Chain } from './chain.ts';

/** Small records that outlive the process. After changing a value, `set` it again. */
export interface Tables {
  table<T>(name: string): Table<T>;
  /** Resolves once the tables are on disk as they are now. */
  flushVital?(): Promise<void>;
}

export interface Table<T> extends Map<string, T> {
  /** The listener is called if the store opens after the start, with what the last run left. This run's values stay. */
  onRestore?(listener: (earlier: ReadonlyMap<string, T>) => void): void;
}

/** What a client may have been served by: a chain, or undefined for one that is no longer known. */
export type Past = Chain | undefined;

interface ChainVersion {
  chain: Past;
  /** The newest resourceVersion served under it. Undefined while an earlier process's is not known. */
  upTo: string | undefined;
  lastUsed: number;
}

interface Saved {
  /** Of the chain that served last. Absent while nobody has read. */
  readonly fingerprint?: string;
  /** Clients up to this version may have been served by others. "" for none; absent where it is not known. */
  readonly othersUpTo?: string;
}

const OTHERS = 'others';
const MAX_ERAS = 8;
/** A client that resumes a watch does so within its back-off, which is half a minute in client-go. */
const KEEP_MS = 600_000;

/**
 * Which chains served one agent's reads of one resource, and up to which resourceVersion. A watch that resumes
 * says only where it stopped; this tells whether what it holds may have come from another chain than today's.
 */
export class ChainVersions {
  /** The store has opened late, and told of chains that the open watches know nothing of. */
  restored = false;
  readonly #eras = new Map<string, ChainVersion>();
  readonly #save: (saved: Saved) => void;
  #latest: string | undefined;

  constructor(saved: Saved, save: (saved: Saved) => void) {
    this.#save = save;
    this.#inherit(saved);
  }

  restore(saved: Saved): void {
    this.#inherit(saved);
    this.#remember();
    this.restored = true;
  }

  served(chain: Chain, version: string): void {
    const era = this.#eras.get(chain.fingerprint) ?? { chain, upTo: version, lastUsed: 0 };
    era.chain = chain;
    era.upTo = newest(era.upTo, version);
    era.lastUsed = performance.now();
    if (chain.fingerprint === this.#latest) return;
    this.#latest = chain.fingerprint;
    this.#eras.delete(chain.fingerprint);
    this.#forget();
    this.#remember();
    this.#eras.set(chain.fingerprint, era);
  }

  /**
   * Nothing that an earlier process served can be newer than a list made now. An informer that lists again names
   * the version it `had`, and ignores objects whose own is unchanged, so it is still owed its corrections.
   */
  listed(version: string, had = ''): void {
    const open = [...this.#eras.values()].filter(
      (era) => era.upTo === undefined || (namesVersion(had) && covers(era, had)),
    );
    for (const era of open) era.upTo = newest(era.upTo ?? version, version);
    if (open.length > 0 && this.#eras.size > 1) this.#remember();
  }

  /** The chains, other than `present`, that a client which has read up to `version` may have been served by. */
  pastsOf(version: string, present: Chain): Past[] {
    this.#forget();
    return [...this.#eras]
      .filter(([fingerprint, era]) => fingerprint !== present.fingerprint && covers(era, version))
      .map(([, { chain }]) => chain);
  }

  #inherit({ fingerprint, othersUpTo }: Saved): void {
    const add = (name: string, upTo: string | undefined): void => {
      const era = this.#eras.get(name) ?? { chain: undefined, upTo };
      this.#eras.set(name, { chain: era.chain, upTo: newest(era.upTo, upTo), lastUsed: performance.now() });
    };
    this.#latest ??= fingerprint;
    if (othersUpTo !== '') add(OTHERS, othersUpTo);
    if (fingerprint) add(fingerprint, undefined);
  }

  #remember(): void {
    const others = [...this.#eras].filter(([fingerprint]) => fingerprint !== this.#latest);
    this.#save({ fingerprint: this.#latest, othersUpTo: others.map(([, { upTo }]) => upTo).reduce(newest, '') });
  }

  #forget(): void {
    for (const [fingerprint, era] of this.#eras) {
      if (fingerprint === this.#latest) continue;
      if (performance.now() - era.lastUsed > KEEP_MS) this.#eras.delete(fingerprint);
      else if (this.#eras.size > MAX_ERAS && fingerprint !== OTHERS) {
        const upTo = newest(era.upTo, (this.#eras.get(OTHERS) ?? era).upTo);
        this.#eras.delete(fingerprint);
        this.#eras.set(OTHERS, { chain: undefined, upTo, lastUsed: performance.now() });
      }
    }
  }
}

/** The histories of all agents that a filter names or once named, by resource. */
export class ChainVersionsByAgent {
  readonly #saved: Table<Saved>;
  readonly #flags: Map<string, boolean>;
  readonly #byResource = new Map<string, Map<string, ChainVersions>>();

  /** `restored` is called when a store that opened late has added to them. */
  constructor(memory: Tables, restored: () => void) {
    this.#saved = memory.table('filter-history');
    this.#flags = memory.table('filter-flags');
    for (const [key, saved] of this.#saved) this.#open(key, saved);
    this.#saved.onRestore?.((earlier) => {
      if (earlier.size === 0) return;
      for (const [key, saved] of [...this.#saved]) {
        const [resource, agent] = pairOf(key);
        const history = this.#byResource.get(resource)?.get(agent);
        if (history) history.restore(earlier.get(key) ?? {});
        else this.#open(key, saved);
      }
      restored();
    });
  }

  /** Pairs of resource and agent. One that is new to a hub that has run before was served unfiltered so far. */
  track(pairs: readonly (readonly [string, string])[]): void {
    const saved: Saved = this.#flags.has('started') ? {} : { othersUpTo: '' };
    if (!this.#flags.has('started')) this.#flags.set('started', true);
    for (const key of pairs.map((pair) => pair.join(' '))) {
      if (this.#saved.has(key)) continue;
      this.#saved.set(key, saved);
      this.#open(key, saved);
    }
  }

  tracks(resource: string): boolean {
    return this.#byResource.has(resource);
  }

  of(resource: string, agent: string): ChainVersions | undefined {
    const byAgent = this.#byResource.get(resource);
    return byAgent?.get(agent) ?? byAgent?.get('*');
  }

  #open(key: string, saved: Saved): void {
    const [resource, agent] = pairOf(key);
    const history = new ChainVersions(saved, (next) => this.#saved.set(key, next));
    const byAgent = this.#byResource.get(resource) ?? new Map<string, ChainVersions>();
    this.#byResource.set(resource, byAgent.set(agent, history));
  }
}

function pairOf(key: string): [resource: string, agent: string] {
  const space = key.indexOf(' ');
  return [key.slice(0, space), key.slice(space + 1)];
}

function covers({ upTo }: ChainVersion, version: string): boolean {
  return upTo === undefined || compareVersions(version, upTo) <= 0;
}

function newest(a: string | undefined, b: string | undefined): string | undefined {
  if (a === undefined || b === undefined) return undefined;
  return compareVersions(a, b) < 0 ? b : a;
}
