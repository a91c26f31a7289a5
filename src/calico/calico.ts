import { accountUser } from '../auth/principal.ts';
import type { Principals } from '../auth/principals.ts';
import type { Log } from '../base/telemetry.ts';
import type { WriteKind } from '../journal/kind.ts';
import { CALICO_ACCOUNTS, PLUGIN_ACCOUNTS } from '../kube/calico.ts';
import type { ApiRequest, ApiResponse, Handler, Link, Stage } from '../kube/handler.ts';
import type { Target } from '../kube/request.ts';
import { UnreachableError } from '../kube/status.ts';
import type { Tables } from '../store/table.ts';
import { bufferResponse } from '../wire/framing.ts';
import { answererOf, isHubsAnswer } from './calls.ts';
import type { PluginHandler } from './plugin-path.ts';
import { PodNetworks } from './pod-networks.ts';
import { asksForPluginToken, warmUp } from './warm-up.ts';
import { calicoWrites, isCalicoCall } from './writes.ts';

export interface CalicoParts {
  readonly nodeName: string;
  readonly store: Tables;
  readonly principals: Principals;
  readonly link: Link;
  /** Past the cache. */
  readonly server: Handler;
  readonly log: Log;
}

/** Lets Calico's CNI plugin set up pods offline, each with the address that it had. docs/network-plugins.md says how. */
export class Calico {
  readonly writes: WriteKind;
  readonly #parts: CalicoParts;
  /** By the plugin's user. */
  readonly #networks: ReadonlyMap<string | undefined, PodNetworks>;
  #warmingUp: Promise<void> | undefined;

  constructor(parts: CalicoParts) {
    const { nodeName, store, principals, log } = parts;
    const users = PLUGIN_ACCOUNTS.map(userOf);
    this.#parts = parts;
    this.#networks = new Map(users.map((user) => [user, new PodNetworks(user, store, principals.pods)]));
    this.writes = calicoWrites({
      nodeName,
      log,
      principalOf: (request) => principals.known(request),
      networksOf: (user) => this.#networks.get(user),
    });
  }

  /** `journal` is the stage of the journal that has `writes`. */
  handler(journal: Stage): PluginHandler {
    const { nodeName, principals, link } = this.#parts;
    const queue = journal(() => Promise.reject(new UnreachableError("Calico's IPAM has yet to be brought up to date")));
    const serve: PluginHandler = (request, adapted, next) => {
      if (request.caller.kind !== 'token' || request.options.dryRun) return next(request);
      if (asksForPluginToken(request)) return this.#issueToken(request, next, (own) => serve(own, false, next));
      if (isCalicoCall(request, 'create', 'tiers')) return this.#createTier(request, next);
      const answer = answererOf(request);
      if (!answer) return next(request);
      return principals.identify(request).then((principal) => {
        const networks = this.#networks.get(principal?.user);
        if (!networks) return next(request);
        return answer({ request, target: request.target as Target, adapted, networks, nodeName, link, next, queue });
      });
    };
    return serve;
  }

  /**
   * calico-node creates the default tiers at every start, and exits unless it gets 201 or 409. The first one in a
   * cluster has seen no 409 that the cache could give again, so its create is sent a second time.
   */
  async #createTier(request: ApiRequest, next: Handler): Promise<ApiResponse> {
    const response = await next(request);
    if (response.status !== 201 || !Buffer.isBuffer(request.body)) return response;
    const whole = await bufferResponse(response);
    const user = this.#parts.principals.known(request)?.user;
    if (CALICO_ACCOUNTS.some((account) => userOf(account) === user))
      await next(request)
        .then(bufferResponse)
        .catch(() => {});
    return whole;
  }

  async #issueToken(request: ApiRequest, next: Handler, asPlugin: Handler): Promise<ApiResponse> {
    const { nodeName, server, log } = this.#parts;
    const response = await next(request);
    if (response.status !== 201 || isHubsAnswer(response)) return response;
    const whole = await bufferResponse(response);
    this.#warmingUp ??= warmUp(whole, { nodeName, server, asPlugin })
      .catch(({ message }: Error) => log.warn({ problem: message }, "cannot read ahead for Calico's CNI plugin"))
      .finally(() => (this.#warmingUp = undefined));
    return whole;
  }
}

function userOf(account: string): string {
  return accountUser(...(account.split('/') as [string, string]));
}
