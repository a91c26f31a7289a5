import type { Permissions } from '../auth/permissions.ts';
import type { Principal } from '../auth/principals.ts';
import { Tally } from '../base/telemetry.ts';
import type { ApiRequest, ApiResponse, Handler } from '../kube/handler.ts';
import { covers, queryOf } from '../kube/query.ts';
import { splitUrl } from '../kube/request.ts';
import { namesVersion } from '../kube/resource-version.ts';
import { ConnectionError, UnreachableError } from '../kube/status.ts';
import { bufferResponse } from '../wire/framing.ts';
import type { Observations } from './observe/observations.ts';
import { observe } from './observe/observe.ts';
import type { CachePolicy } from './policy.ts';
import type { Offline } from './read/offline.ts';
import { Misses } from './report.ts';
import type { Sharing } from './shared/sharing.ts';
import type { RoutedResponse } from './views/view.ts';
import { isHubsOwn, isKeptRead, isRead, type ViewKey } from './views/view-key.ts';
import type { Views } from './views/views.ts';

/** With a shorter `timeout`, a caller can make the server fail. */
const SHORTEST_TIMEOUT_MS = 2000;

export interface RouterParts {
  readonly views: Views;
  readonly policy: CachePolicy;
  readonly observations: Observations;
  readonly permissions: Permissions;
  readonly sharing: Sharing;
  readonly offline: Offline;
  /** To the server, by way of the recorder and the writes that are answered offline. */
  readonly upstream: Handler;
}

/** The one place that decides where an answer comes from: a shared view, the server, or the past. */
export class Router {
  /** Reads, by the source of their answer and the reason for it. */
  readonly routes = new Tally('source', 'reason');
  readonly misses = new Misses();
  hits = 0;
  readonly #parts: RouterParts;

  constructor(parts: RouterParts) {
    this.#parts = parts;
  }

  /** Answers a client, and takes note of what the answer tells it. */
  readonly handle: Handler = async (request) => {
    const { views, policy, observations, permissions } = this.#parts;
    const known = policy.principals.known(request);
    if (request.rehearsal || (known && isHubsOwn({ ...known, agent: request.agent })))
      return (await this.#route(request)).response;
    const learning = known ? undefined : policy.principals.identify(request);
    const filled = known && isRead(request) ? views.filling(known, queryOf(request)) : undefined;
    let answer: RoutedResponse;
    try {
      answer = await this.#route(request);
    } finally {
      filled?.();
    }
    const { response, view } = answer;
    const principal = known ?? (await learning);
    if (response.status === 401 || response.status === 403) permissions.forget(request.caller);
    // A document that is given again tells nothing new.
    if (!principal || view?.head.reply || (view && response.status !== 200)) return response;
    return observe(observations, principal.owner, request, response, view);
  };

  /** For a watch that began offline and goes on: from a shared view or the server, and never from the past again. */
  readonly online: Handler = async (request) => (await this.#online(request)).response;

  async #route(request: ApiRequest): Promise<RoutedResponse> {
    if (!isRead(request)) return { response: await this.#parts.upstream(request) };
    const kept = isKeptRead(request);
    let answer: RoutedResponse;
    try {
      answer = await this.#online(request);
    } catch (error) {
      const reason = error instanceof UnreachableError ? 'link down' : failsNode(request, error) && 'server error';
      const remembered = kept && reason && (await this.#offline(request, reason));
      if (!remembered) throw error;
      return remembered;
    }
    if (!kept || !isServerFailure(request, answer.response)) return answer;
    const failed = { response: await bufferResponse(answer.response) };
    // A caller that has lost its rights must not get past the server by making it fail.
    const allowed =
      this.#parts.policy.principals.known(request) && (await this.#parts.permissions.survivesFailure(request));
    return (allowed && (await this.#offline(request, 'server error'))) || failed;
  }

  async #online(request: ApiRequest): Promise<RoutedResponse> {
    const { views, policy, sharing, upstream } = this.#parts;
    const offered = request.rehearsal ? 'rehearsal' : sharing.serve(request);
    const shared = typeof offered === 'string' ? offered : await offered;
    if (typeof shared !== 'string') {
      this.routes.series('shared', 'in step').value++;
      return shared;
    }
    const response = await upstream(request);
    this.routes.series('upstream', shared).value++;
    const refused =
      response.status === 403 && request.caller.kind === 'token' && (await policy.principals.identify(request));
    if (refused) withdraw(views, refused.owner, request);
    return { response };
  }

  async #offline(request: ApiRequest, reason: 'link down' | 'server error'): Promise<RoutedResponse | undefined> {
    const { policy, offline } = this.#parts;
    const principal = policy.principals.known(request);
    const selected = principal !== undefined && policy.selects(principal, request.agent);
    const isCached = (agent: string): boolean => selected || policy.selects(principal as Principal, agent);
    const answer = principal && (await offline.answer(request, principal, isCached));
    if (request.rehearsal) return answer;
    if (answer) {
      this.hits++;
      this.routes.series('offline', reason).value++;
    } else this.misses.note(request, selected ? 'not in the cache' : 'agent or caller is not cached');
    return answer;
  }
}

/** A pod may have made its own connection fail, to get past the server. The node would gain nothing by that. */
function failsNode({ caller, verb }: ApiRequest, error: unknown): boolean {
  return error instanceof ConnectionError && caller.kind === 'node' && verb !== 'watch';
}

/** A 504 for a named version tells the client that the version is from another history. That must reach it. */
function isServerFailure({ verb, options }: ApiRequest, { status }: ApiResponse): boolean {
  const hasty = options.timeoutMs !== 0 && options.timeoutMs < SHORTEST_TIMEOUT_MS;
  if (status < 500 || verb === 'watch' || hasty) return false;
  return !(status === 504 && namesVersion(options.resourceVersion));
}

/** The server has refused this read. Its caller loses each view that could answer it, under whichever agent. */
export function withdraw(views: Views, owner: string, request: ApiRequest): void {
  const asked = queryOf(request);
  const [path] = splitUrl(request.url);
  const couldAnswer = ({ verb, scope, request: document }: ViewKey): boolean => {
    // RBAC has rules of their own for a subresource and for a URL that is no resource. Only documents hold those.
    if (request.target?.subresource !== '') return document?.split(/[ ?]/)[0] === path;
    if (scope.resource !== asked.resource || scope.group !== asked.group) return false;
    // RBAC does not look at selectors, so a refusal holds for all of them.
    const place = { ...scope, labelSelector: '', fieldSelector: '' };
    return (verb === 'list' || request.verb === 'get') && covers(place, asked);
  };
  for (const view of [...views.index.ownedBy(owner)]) {
    if (view.head.reply?.status !== 403 && couldAnswer(view.head.subject)) views.remove(view);
  }
}
