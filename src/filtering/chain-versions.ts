import type { Clock } from '../base/clock.ts';
import { compareVersions, namesVersion } from '../kube/query.ts';
import type { Records, Tables } from '../store/table.ts';
import type { Chain } from './chain.ts';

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
const MAX_VERSIONS = 8;
/** A client that resumes a watch does so within its back-off, which is half a minute in client-go. */
const KEEP_MS = 600_000;

/**
 * Which chains served one agent's reads of one resource, and up to which resourceVersion. A watch that resumes
 * says only where it stopped; this tells whether what it holds may have come from another chain than today's.
 */
export class ChainVersions {
  /** The store has opened late, and told of chains that the open watches know nothing of. */
  restored = false;
  readonly #versions = new Map<string, ChainVersion>();
  readonly #save: (saved: Saved) => void;
  readonly #clock: Clock;
  #latest: string | undefined;

  constructor(saved: Saved, save: (saved: Saved) => void, clock: Clock) {
    this.#clock = clock;
    this.#save = save;
    this.#inherit(saved);
  }

  restore(saved: Saved): void {
    this.#inherit(saved);
    this.#remember();
    this.restored = true;
  }

  served(chain: Chain, version: string): void {
    const entry = this.#versions.get(chain.fingerprint) ?? { chain, upTo: version, lastUsed: 0 };
    entry.chain = chain;
    entry.upTo = newest(entry.upTo, version);
    entry.lastUsed = this.#clock.now();
    if (chain.fingerprint === this.#latest) return;
    this.#latest = chain.fingerprint;
    this.#versions.delete(chain.fingerprint);
    this.#forget();
    this.#remember();
    this.#versions.set(chain.fingerprint, entry);
  }

  /**
   * Nothing that an earlier process served can be newer than a list made now. An informer that lists again names
   * the version it `had`, and ignores objects whose own is unchanged, so it is still owed its corrections.
   */
  listed(version: string, had = ''): void {
    const open = [...this.#versions.values()].filter(
      (entry) => entry.upTo === undefined || (namesVersion(had) && covers(entry, had)),
    );
    for (const entry of open) entry.upTo = newest(entry.upTo ?? version, version);
    if (open.length > 0 && this.#versions.size > 1) this.#remember();
  }

  /** The chains, other than `present`, that a client which has read up to `version` may have been served by. */
  pastsOf(version: string, present: Chain): Past[] {
    this.#forget();
    return [...this.#versions]
      .filter(([fingerprint, entry]) => fingerprint !== present.fingerprint && covers(entry, version))
      .map(([, { chain }]) => chain);
  }

  #inherit({ fingerprint, othersUpTo }: Saved): void {
    const add = (name: string, upTo: string | undefined): void => {
      const entry = this.#versions.get(name) ?? { chain: undefined, upTo };
      this.#versions.set(name, { chain: entry.chain, upTo: newest(entry.upTo, upTo), lastUsed: this.#clock.now() });
    };
    this.#latest ??= fingerprint;
    if (othersUpTo !== '') add(OTHERS, othersUpTo);
    if (fingerprint) add(fingerprint, undefined);
  }

  #remember(): void {
    const others = [...this.#versions].filter(([fingerprint]) => fingerprint !== this.#latest);
    this.#save({ fingerprint: this.#latest, othersUpTo: others.map(([, { upTo }]) => upTo).reduce(newest, '') });
  }

  #forget(): void {
    for (const [fingerprint, entry] of this.#versions) {
      if (fingerprint === this.#latest) continue;
      if (this.#clock.now() - entry.lastUsed > KEEP_MS) this.#versions.delete(fingerprint);
      else if (this.#versions.size > MAX_VERSIONS && fingerprint !== OTHERS) {
        const upTo = newest(entry.upTo, (this.#versions.get(OTHERS) ?? entry).upTo);
        this.#versions.delete(fingerprint);
        this.#versions.set(OTHERS, { chain: undefined, upTo, lastUsed: this.#clock.now() });
      }
    }
  }
}

/** The chain versions of all agents that a filter names or once named, by resource. */
export class ChainVersionsByAgent {
  readonly #saved: Records<Saved>;
  readonly #clock: Clock;
  readonly #flags: Map<string, boolean>;
  readonly #byResource = new Map<string, Map<string, ChainVersions>>();

  /** `restored` is called when a store that opened late has added to them. */
  constructor(tables: Tables, clock: Clock, restored: () => void) {
    this.#clock = clock;
    this.#saved = tables.table('filter-history');
    this.#flags = tables.table('filter-flags');
    for (const [key, saved] of this.#saved) this.#open(key, saved);
    this.#saved.onRestore?.((earlier) => {
      if (earlier.size === 0) return;
      for (const [key, saved] of [...this.#saved]) {
        const [resource, agent] = pairOf(key);
        const chainVersions = this.#byResource.get(resource)?.get(agent);
        if (chainVersions) chainVersions.restore(earlier.get(key) ?? {});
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
    const chainVersions = new ChainVersions(saved, (next) => this.#saved.set(key, next), this.#clock);
    const byAgent = this.#byResource.get(resource) ?? new Map<string, ChainVersions>();
    this.#byResource.set(resource, byAgent.set(agent, chainVersions));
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
