import type { Permissions } from '../auth/permissions.ts';
import type { Principal } from '../auth/principal.ts';
import type { Principals } from '../auth/principals.ts';
import type { Clock } from '../base/clock.ts';
import { Tally } from '../base/telemetry.ts';
import type { ApiRequest, ApiResponse, Handler, Stage } from '../kube/handler.ts';
import { covers, namesVersion } from '../kube/query.ts';
import { isRead, splitUrl } from '../kube/request.ts';
import { ConnectionError, UnreachableError } from '../kube/status.ts';
import { bufferResponse } from '../wire/framing.ts';
import type { Observations } from './observe/observations.ts';
import { observe } from './observe/observe.ts';
import type { CachePolicy } from './policy.ts';
import type { Offline } from './read/offline.ts';
import { Misses } from './report.ts';
import type { Sharing } from './shared/sharing.ts';
import { isMissingResource, type RoutedResponse } from './views/view.ts';
import { isHubsOwn, isKeptCreate, isKeptRead, type ViewKey } from './views/view-key.ts';
import type { Views } from './views/views.ts';

/** With a shorter `timeout`, a caller can make the server fail. */
const SHORTEST_TIMEOUT_MS = 2000;

export interface RouterParts {
  readonly views: Views;
  readonly principals: Principals;
  readonly policy: CachePolicy;
  readonly observations: Observations;
  readonly permissions: Permissions;
  readonly sharing: Sharing;
  readonly offline: Offline;
  readonly clock: Clock;
}

/** The one place that decides where an answer comes from: a shared view, the server, or the past. */
export class Router {
  /** Reads, by the source of their answer and the reason for it. */
  readonly routes = new Tally('source', 'reason');
  readonly misses = new Misses();
  hits = 0;
  /** Set by each success from the server. */
  serverAnswered = false;
  readonly #parts: RouterParts;

  constructor(parts: RouterParts) {
    this.#parts = parts;
  }

  /** Answers a client, and takes note of what the answer tells it. */
  readonly stage: Stage = (next) => async (request) => {
    const { views, principals, observations, permissions } = this.#parts;
    const known = principals.known(request);
    const unobserved = request.rehearsal || (known && isHubsOwn({ owner: known.owner, agent: request.agent }));
    const learning = known ? undefined : principals.identify(request);
    const filled = known && !unobserved && isRead(request) ? views.feeds.filling(known, request.query) : undefined;
    let routed: RoutedResponse;
    try {
      routed = isRead(request) ? await this.#route(request, next) : await this.#write(request, next);
    } finally {
      filled?.();
    }
    const { response, view } = routed;
    const principal = known ?? (await learning);
    if (response.status < 400 && response.headers['cache-status'] === undefined) this.serverAnswered = true;
    if (response.status === 401 || response.status === 403) permissions.forget(request.caller);
    if (principal && response.status < 300 && response.headers['cache-status'] === undefined)
      forgetMissing(views, principal.owner, request);
    // A stored reply that is given again tells the caller nothing new.
    if (!principal || unobserved || view?.head.reply || (view && response.status !== 200)) return response;
    return observe(observations, principal.owner, request, response, view);
  };

  /** A read is answered online. Only where the link is down, or the server fails at it, is it answered offline. */
  async #route(request: ApiRequest, next: Handler): Promise<RoutedResponse> {
    const { principals, permissions } = this.#parts;
    const kept = isKeptRead(request);
    let routed: RoutedResponse;
    try {
      routed = await this.#online(request, next);
    } catch (error) {
      const reason = error instanceof UnreachableError ? 'link down' : failsNode(request, error) && 'server error';
      const remembered = kept && reason && (await this.#offline(request, next, reason));
      if (!remembered) throw error;
      return remembered;
    }
    if (!kept || !isServerFailure(request, routed.response)) return routed;
    const failed = { response: await bufferResponse(routed.response) };
    // A caller that has lost its rights must not get past the server by making it fail.
    const allowed = principals.known(request) && (await permissions.survivesFailure(request));
    return (allowed && (await this.#offline(request, next, 'server error'))) || failed;
  }

  /** Offline, a create may get the server's last 409. Other writes are for the stages below to answer. */
  async #write(request: ApiRequest, next: Handler): Promise<RoutedResponse> {
    try {
      return { response: await next(request) };
    } catch (error) {
      const { principals, policy, offline } = this.#parts;
      const principal = error instanceof UnreachableError && isKeptCreate(request) && principals.known(request);
      if (!principal) throw error;
      const isCached = (agent: string): boolean => [request.agent, agent].some((it) => policy.selects(principal, it));
      const conflict = await offline.conflict(request, principal.owner, isCached);
      if (!conflict) throw error;
      return conflict;
    }
  }

  /** From a shared view where one can answer, and otherwise from the server. */
  async #online(request: ApiRequest, next: Handler): Promise<RoutedResponse> {
    const { views, principals, sharing } = this.#parts;
    const offered = request.rehearsal ? 'rehearsal' : sharing.serve(request);
    const shared = typeof offered === 'string' ? offered : await offered;
    if (typeof shared !== 'string') {
      this.routes.series('shared', 'in step').value++;
      return shared;
    }
    const response = await next(request);
    this.routes.series('upstream', shared).value++;
    const refused = response.status === 403 && request.caller.kind === 'token' && (await principals.identify(request));
    if (refused) withdraw(views, refused.owner, request);
    return { response };
  }

  /** From the principal's views. A watch goes on online once the link is back. */
  async #offline(
    request: ApiRequest,
    next: Handler,
    reason: 'link down' | 'server error',
  ): Promise<RoutedResponse | undefined> {
    const { principals, policy, offline, clock } = this.#parts;
    const principal = principals.known(request);
    const selected = principal !== undefined && policy.selects(principal, request.agent);
    const isCached = (agent: string): boolean => selected || policy.selects(principal as Principal, agent);
    const resume: Handler = async (rest) => (await this.#online(rest, next)).response;
    const routed = principal && (await offline.answer(request, principal.owner, isCached, resume));
    if (request.rehearsal) return routed;
    if (routed) {
      this.hits++;
      this.routes.series('offline', reason).value++;
    } else this.misses.note(request, selected ? 'not in the cache' : 'agent or caller is not cached', clock.date());
    return routed;
  }
}

/** Only the node gets the cache after a failed connection. A pod may have caused the failure, to get past the server. */
function failsNode({ caller, verb }: ApiRequest, error: unknown): boolean {
  return error instanceof ConnectionError && caller.kind === 'node' && verb !== 'watch';
}

/** A 504 for a named version tells the client that the version is from another history. That must reach it. */
function isServerFailure({ verb, options }: ApiRequest, { status }: ApiResponse): boolean {
  const hasty = options.timeoutMs !== 0 && options.timeoutMs < SHORTEST_TIMEOUT_MS;
  if (status < 500 || verb === 'watch' || hasty) return false;
  return !(status === 504 && namesVersion(options.resourceVersion));
}

/** The server has this resource, so the 404 that it once gave for a list of it is over. */
function forgetMissing(views: Views, owner: string, { target, caller, query }: ApiRequest): void {
  if (!target || caller.kind === 'node') return;
  for (const view of views.index.overlapping({ owner }, query)) {
    const { group, version } = view.head.subject.scope;
    if (isMissingResource(view.head) && group === query.group && version === query.version) views.remove(view);
  }
}

/** The server has refused this read. Its caller loses each view that could answer it, under whichever agent. */
function withdraw(views: Views, owner: string, request: ApiRequest): void {
  const asked = request.query;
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
