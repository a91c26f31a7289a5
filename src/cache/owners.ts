import type { ApiRequest } from '../kube/handler.ts';
import { agentOf } from '../kube/request.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { containing } from '../wire/search.ts';
import type { Callers, Identity } from './callers/callers.ts';
import { accountUser } from './callers/identity.ts';
import type { Store, Table } from './store/store.ts';
import type { Catalog } from './views/catalog.ts';
import { covers, scopeOf } from './views/scope.ts';
import { isHubsOwn, isKubelet, type Owner, type Subject } from './views/subject.ts';

const DEFAULT_AGENTS: readonly string[] = [
  'kubelet',
  'kube-proxy',
  'coredns',
  'flanneld',
  'cilium-agent',
  'nginx-ingress-controller',
  'raven-agent-ds',
];

const CACHE_ANNOTATION = 'outpost/cache';
const mentionsCache = containing(CACHE_ANNOTATION);
const annotations = fields<{ metadata?: { annotations?: Record<string, string> } }>(['metadata.annotations']);

export interface OwnerOptions {
  readonly cacheAgents: readonly string[];
  /** Each `NAMESPACE/NAME`. */
  readonly cacheServiceAccounts: readonly string[];
}

/** Decides whose reads are cached: by agent, by service account, or because their pod asks for it. */
export class Owners {
  readonly callers: Callers;
  readonly #catalog: Catalog;
  readonly #configured: readonly string[];
  readonly #users: ReadonlySet<string>;
  /** The uids of the pods that have the annotation. */
  readonly #pods: Table<true>;
  readonly #listeners = new Set<() => void>();
  #agents: ReadonlySet<string> = new Set();

  constructor(callers: Callers, catalog: Catalog, store: Store, options: OwnerOptions) {
    this.callers = callers;
    this.#catalog = catalog;
    this.#configured = [...DEFAULT_AGENTS, ...options.cacheAgents];
    this.#users = new Set(
      options.cacheServiceAccounts.map((it) => accountUser(...(it.split('/') as [string, string]))),
    );
    this.#pods = store.table('cached-pods');
    callers.pods.onGone(() => {
      for (const uid of this.#pods.keys()) if (!callers.pods.has(uid)) this.#pods.delete(uid);
    });
    this.setExtraAgents([]);
  }

  get agents(): string[] {
    return [...this.#agents];
  }

  setExtraAgents(agents: readonly string[]): void {
    this.#agents = new Set([...this.#configured, ...agents].map(agentOf));
    this.#changed();
  }

  /** Takes the annotation from the pods that the server sends to kubelet. */
  received(subject: Subject, object: RawObject): void {
    if (subject.scope.resource !== 'pods' || subject.scope.group !== '' || !isKubelet(subject)) return;
    const value = mentionsCache(object.bytes) ? annotations.read(object).metadata?.annotations?.[CACHE_ANNOTATION] : '';
    const asks = value?.toLowerCase() === 'true';
    const { uid } = object.meta;
    if (asks === this.#pods.has(uid)) return;
    if (asks) {
      this.callers.pods.grace(uid);
      this.#pods.set(uid, true);
    } else this.#pods.delete(uid);
    this.#changed();
  }

  /** The listener is called when more may be cached than before. Returns the function that stops the calls. */
  onChange(listener: () => void): () => void {
    this.#listeners.add(listener);
    return (): void => void this.#listeners.delete(listener);
  }

  /** Whether the settings or its pod ask for the caching of this principal's reads under this agent. */
  selects({ owner, user, pod }: Identity, agent: string): boolean {
    const agents = this.#agents;
    if (agents.has(agent) || (agents.has('*') && !agents.has(`-${agent}`))) return true;
    return isHubsOwn({ owner, agent }) || this.#users.has(user) || (pod !== undefined && this.#pods.has(pod));
  }

  /** Undefined where the answer is not to be kept. A view follows all of its principal's agents. */
  ownerOf(request: ApiRequest, identity: Identity): Owner | undefined {
    const owner = { owner: identity.owner, user: identity.user, agent: request.agent };
    if (this.selects(identity, request.agent)) return owner;
    const scope = scopeOf(request);
    const follows = (subject: Subject): boolean =>
      !isHubsOwn(subject) &&
      !isKubelet(subject) &&
      covers(subject.scope, scope) &&
      this.selects(identity, subject.agent);
    const view = request.target && this.#catalog.near(identity, scope).find(({ head }) => follows(head.subject));
    return view && { ...owner, agent: view.head.subject.agent };
  }

  #changed(): void {
    for (const listener of this.#listeners) listener();
  }
}
