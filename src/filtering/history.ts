import { compareVersions, namesVersion } from '../kube/resource-version.ts';
import type { Chain } from './chain.ts';

/** Small records that outlive the process. After changing a value, `set` it again. */
export interface Memory {
  table<T>(name: string): Map<string, T>;
}

/** What a client may have been served by: a chain, or undefined for one that is no longer known. */
export type Past = Chain | undefined;

interface Era {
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
export class History {
  readonly #eras = new Map<string, Era>();
  readonly #save: (saved: Saved) => void;
  #latest: string | undefined;

  constructor({ fingerprint, othersUpTo }: Saved, save: (saved: Saved) => void) {
    this.#save = save;
    this.#latest = fingerprint;
    const lastUsed = performance.now();
    if (othersUpTo !== '') this.#eras.set(OTHERS, { chain: undefined, upTo: othersUpTo, lastUsed });
    if (fingerprint) this.#eras.set(fingerprint, { chain: undefined, upTo: undefined, lastUsed });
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
export class Histories {
  readonly #saved: Map<string, Saved>;
  readonly #flags: Map<string, boolean>;
  readonly #byResource = new Map<string, Map<string, History>>();

  constructor(memory: Memory) {
    this.#saved = memory.table('filter-history');
    this.#flags = memory.table('filter-flags');
    for (const [key, saved] of this.#saved) this.#open(key, saved);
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

  of(resource: string, agent: string): History | undefined {
    const byAgent = this.#byResource.get(resource);
    return byAgent?.get(agent) ?? byAgent?.get('*');
  }

  #open(key: string, saved: Saved): void {
    const resource = key.slice(0, key.indexOf(' '));
    const history = new History(saved, (next) => this.#saved.set(key, next));
    const byAgent = this.#byResource.get(resource) ?? new Map<string, History>();
    this.#byResource.set(resource, byAgent.set(key.slice(resource.length + 1), history));
  }
}

function covers({ upTo }: Era, version: string): boolean {
  return upTo === undefined || compareVersions(version, upTo) <= 0;
}

function newest(a: string | undefined, b: string | undefined): string | undefined {
  if (a === undefined || b === undefined) return undefined;
  return compareVersions(a, b) < 0 ? b : a;
}
