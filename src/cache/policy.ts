import { accountUser, type Principal } from '../auth/principal.ts';
import { Notifier } from '../base/notifier.ts';
import type { ApiRequest } from '../kube/handler.ts';
import { covers } from '../kube/query.ts';
import { agentOf } from '../kube/request.ts';
import type { NodePods } from '../pods/node-pods.ts';
import type { Store, Table } from '../store/store.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { containing } from '../wire/search.ts';
import type { ViewIndex } from './views/view-index.ts';
import { isHubsOwn, isKubelet, type Reader, type ViewKey } from './views/view-key.ts';
import type { Views } from './views/views.ts';

const DEFAULT_AGENTS: readonly string[] = [
  'kubelet',
  'kube-proxy',
  'coredns',
  'flanneld',
  'cilium-agent',
  'nginx-ingress-controller',
  'raven-agent-ds',
];

export const CACHE_ANNOTATION = 'outpost/cache';
const mentionsCache = containing(CACHE_ANNOTATION);
const annotations = fields<{ metadata?: { annotations?: Record<string, string> } }>(['metadata.annotations']);

export interface CachePolicyOptions {
  readonly cacheAgents: readonly string[];
  /** Each `NAMESPACE/NAME`. */
  readonly cacheServiceAccounts: readonly string[];
}

/** Decides whose reads are cached: by agent, by service account, or because their pod asks for it. It notifies of each change. */
export class CachePolicy extends Notifier {
  readonly #index: ViewIndex;
  readonly #configured: readonly string[];
  readonly #users: ReadonlySet<string>;
  readonly #pods: NodePods;
  /** The uids of the pods that have the annotation. */
  readonly #annotated: Table<true>;
  #agents: ReadonlySet<string> = new Set();

  constructor(options: CachePolicyOptions, views: Views, pods: NodePods, store: Store) {
    super();
    this.#index = views.index;
    this.#configured = [...DEFAULT_AGENTS, ...options.cacheAgents];
    this.#users = new Set(
      options.cacheServiceAccounts.map((it) => accountUser(...(it.split('/') as [string, string]))),
    );
    this.#pods = pods;
    this.#annotated = store.table('cached-pods');
    pods.onChange(() => {
      for (const uid of this.#annotated.keys()) if (!pods.has(uid)) this.#annotated.delete(uid);
    });
    views.received.onChange((key, object) => this.#received(key, object));
    this.setExtraAgents([]);
  }

  get agents(): string[] {
    return [...this.#agents];
  }

  setExtraAgents(agents: readonly string[]): void {
    this.#agents = new Set([...this.#configured, ...agents].map(agentOf));
    this.notify();
  }

  /** Takes the annotation from the pods that the server sends to kubelet. */
  #received(viewKey: ViewKey, object: RawObject): void {
    if (viewKey.scope.resource !== 'pods' || viewKey.scope.group !== '' || !isKubelet(viewKey)) return;
    const value = mentionsCache(object.bytes) ? annotations.read(object).metadata?.annotations?.[CACHE_ANNOTATION] : '';
    const asks = value?.toLowerCase() === 'true';
    const { uid } = object.meta;
    if (asks === this.#annotated.has(uid)) return;
    if (asks) {
      this.#pods.grace(uid);
      this.#annotated.set(uid, true);
    } else this.#annotated.delete(uid);
    this.notify();
  }

  /** Whether the settings or its pod ask for the caching of this principal's reads under this agent. */
  selects({ owner, user, pod }: Principal, agent: string): boolean {
    const agents = this.#agents;
    if (agents.has(agent) || (agents.has('*') && !agents.has(`-${agent}`))) return true;
    return isHubsOwn({ owner, agent }) || this.#users.has(user) || (pod !== undefined && this.#annotated.has(pod));
  }

  /** Undefined where the answer is not to be kept. A view follows all of its principal's agents. */
  readerOf(request: ApiRequest, principal: Principal): Reader | undefined {
    const reader = { owner: principal.owner, user: principal.user, agent: request.agent };
    if (this.selects(principal, request.agent)) return reader;
    const { query } = request;
    const follows = (viewKey: ViewKey): boolean =>
      !isHubsOwn(viewKey) &&
      !isKubelet(viewKey) &&
      covers(viewKey.scope, query) &&
      this.selects(principal, viewKey.agent);
    const view = request.target && this.#index.near(principal, query).find(({ head }) => follows(head.subject));
    return view && { ...reader, agent: view.head.subject.agent };
  }
}
