import { accountUser } from '../auth/principal.ts';
import type { Principal, Principals } from '../auth/principals.ts';
import type { ApiRequest } from '../kube/handler.ts';
import { covers, queryOf } from '../kube/query.ts';
import { agentOf } from '../kube/request.ts';
import type { Store, Table } from '../store/store.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { containing } from '../wire/search.ts';
import type { ViewIndex } from './views/view-index.ts';
import { isHubsOwn, isKubelet, type Reader, type ViewKey } from './views/view-key.ts';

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

export interface CachePolicyOptions {
  readonly cacheAgents: readonly string[];
  /** Each `NAMESPACE/NAME`. */
  readonly cacheServiceAccounts: readonly string[];
}

/** Decides whose reads are cached: by agent, by service account, or because their pod asks for it. */
export class CachePolicy {
  readonly principals: Principals;
  readonly #catalog: ViewIndex;
  readonly #configured: readonly string[];
  readonly #users: ReadonlySet<string>;
  /** The uids of the pods that have the annotation. */
  readonly #pods: Table<true>;
  readonly #listeners = new Set<() => void>();
  #agents: ReadonlySet<string> = new Set();

  constructor(principals: Principals, catalog: ViewIndex, store: Store, options: CachePolicyOptions) {
    this.principals = principals;
    this.#catalog = catalog;
    this.#configured = [...DEFAULT_AGENTS, ...options.cacheAgents];
    this.#users = new Set(
      options.cacheServiceAccounts.map((it) => accountUser(...(it.split('/') as [string, string]))),
    );
    this.#pods = store.table('cached-pods');
    principals.pods.onGone(() => {
      for (const uid of this.#pods.keys()) if (!principals.pods.has(uid)) this.#pods.delete(uid);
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
  received(viewKey: ViewKey, object: RawObject): void {
    if (viewKey.scope.resource !== 'pods' || viewKey.scope.group !== '' || !isKubelet(viewKey)) return;
    const value = mentionsCache(object.bytes) ? annotations.read(object).metadata?.annotations?.[CACHE_ANNOTATION] : '';
    const asks = value?.toLowerCase() === 'true';
    const { uid } = object.meta;
    if (asks === this.#pods.has(uid)) return;
    if (asks) {
      this.principals.pods.grace(uid);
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
  selects({ owner, user, pod }: Principal, agent: string): boolean {
    const agents = this.#agents;
    if (agents.has(agent) || (agents.has('*') && !agents.has(`-${agent}`))) return true;
    return isHubsOwn({ owner, agent }) || this.#users.has(user) || (pod !== undefined && this.#pods.has(pod));
  }

  /** Undefined where the answer is not to be kept. A view follows all of its principal's agents. */
  ownerOf(request: ApiRequest, principal: Principal): Reader | undefined {
    const owner = { owner: principal.owner, user: principal.user, agent: request.agent };
    if (this.selects(principal, request.agent)) return owner;
    const query = queryOf(request);
    const follows = (viewKey: ViewKey): boolean =>
      !isHubsOwn(viewKey) &&
      !isKubelet(viewKey) &&
      covers(viewKey.scope, query) &&
      this.selects(principal, viewKey.agent);
    const view = request.target && this.#catalog.near(principal, query).find(({ head }) => follows(head.subject));
    return view && { ...owner, agent: view.head.subject.agent };
  }

  #changed(): void {
    for (const listener of this.#listeners) listener();
  }
}
