import type { ApiRequest } from '../kube/handler.ts';
import { HUB_AGENT } from '../kube/own-request.ts';
import { agentOf } from '../kube/request.ts';
import type { Callers, Identity } from './callers/callers.ts';
import { accountUser } from './callers/identity.ts';
import type { Owner } from './views/subject.ts';

const DEFAULT_AGENTS: readonly string[] = [
  'kubelet',
  'kube-proxy',
  'coredns',
  'flanneld',
  'cilium-agent',
  'nginx-ingress-controller',
  'raven-agent-ds',
];

/** The agent of the shared views. No User-Agent can claim it, since an agent ends at the first slash. */
export const SHARED_AGENT = `${HUB_AGENT}/shared`;

export interface OwnerOptions {
  readonly cacheAgents: readonly string[];
  /** Each `NAMESPACE/NAME`. */
  readonly cacheServiceAccounts: readonly string[];
}

/** Decides whose reads are cached, and under which name. */
export class Owners {
  readonly callers: Callers;
  readonly #configured: readonly string[];
  readonly #users: ReadonlySet<string>;
  #agents: ReadonlySet<string> = new Set();

  constructor(callers: Callers, options: OwnerOptions) {
    this.callers = callers;
    this.#configured = [...DEFAULT_AGENTS, ...options.cacheAgents];
    this.#users = new Set(
      options.cacheServiceAccounts.map((it) => accountUser(...(it.split('/') as [string, string]))),
    );
    this.setExtraAgents([]);
  }

  get agents(): string[] {
    return [...this.#agents];
  }

  setExtraAgents(agents: readonly string[]): void {
    this.#agents = new Set([...this.#configured, ...agents].map(agentOf));
  }

  /** Sends nothing. */
  known(request: ApiRequest): Owner | undefined {
    return this.#mayBeCached(request) ? this.#ownerOf(request, this.callers.known(request)) : undefined;
  }

  /** Asks the server about a token that is new. */
  identify(request: ApiRequest): Owner | undefined | Promise<Owner | undefined> {
    if (!this.#mayBeCached(request)) return undefined;
    const identity = this.callers.known(request);
    if (identity) return this.#ownerOf(request, identity);
    return this.callers.identify(request).then((learnt) => this.#ownerOf(request, learnt));
  }

  #mayBeCached(request: ApiRequest): boolean {
    return this.#cachesAgent(request) || (this.#users.size > 0 && request.caller.kind === 'token');
  }

  #cachesAgent({ agent, caller }: ApiRequest): boolean {
    const own = caller.kind === 'node' && (agent === HUB_AGENT || agent === SHARED_AGENT);
    return own || this.#agents.has(agent) || this.#agents.has('*');
  }

  #ownerOf(request: ApiRequest, identity: Identity | undefined): Owner | undefined {
    if (!identity || !(this.#cachesAgent(request) || this.#users.has(identity.user))) return undefined;
    return { owner: identity.owner, user: identity.user, agent: request.agent };
  }
}
