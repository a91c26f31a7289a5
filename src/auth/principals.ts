import { hash } from 'node:crypto';
import type { SelfSubjectReview } from 'kubernetes-types/authentication/v1.d.ts';
import { LRUCache } from 'lru-cache';
import type { Clock } from '../base/clock.ts';
import { type ApiRequest, type ApiResponse, type Handler, type Headers, header, type Stage } from '../kube/handler.ts';
import { callJson } from '../kube/own-request.ts';
import { UnreachableError } from '../kube/status.ts';
import type { NodePods } from '../pods/node-pods.ts';
import type { Store, Table } from '../store/store.ts';
import { claimsOf, NODE, type Principal, principalOf, withUid } from './principal.ts';

/** Stored under the hash of an `Authorization` header. */
interface Token {
  readonly identity: Principal;
  /** By the server's clock, like `expires`. */
  readonly learnt: number;
  readonly expires?: number;
  /** kubelet got it through this hub. */
  readonly issued?: boolean;
  /** The uid of a pod that got it through this hub, and that would be given it again offline. */
  readonly renewer?: string;
  /** The server answered 401. Only the fact that it was issued here remains. */
  readonly withdrawn?: 'expired' | 'refused';
}

/** Who got a token through this hub. */
export type Origin = Pick<Token, 'issued' | 'renewer'>;

const REVIEW_URL = '/apis/authentication.k8s.io/v1/selfsubjectreviews';
const REVIEW = { apiVersion: 'authentication.k8s.io/v1', kind: 'SelfSubjectReview' };
const DATE_LAG_MS = 10_000;
const REVIEW_TIMEOUT_MS = 15_000;
const MAX_REVIEWS = 128;
/** For tokens that belong to no pod on this node. */
const MAX_STRANGERS = 1024;
/** For one pod, or for one user's tokens that are bound to no pod. */
const MAX_TOKENS_PER_HOLDER = 8;
/** A refusal is not for ever: the authenticator may only have been down. */
const REFUSAL_MS = 10_000;
const MAX_REFUSALS = 1024;

/** Turns a token into a user. It asks the server once, by a SelfSubjectReview, and stores the answer. */
export class Principals {
  readonly pods: NodePods;
  readonly serverClock: ServerClock;
  readonly #server: Handler;
  readonly #tokens: Table<Token>;
  readonly #lastUse = new WeakMap<Token, number>();
  readonly #reviews = new Map<string, Promise<void>>();
  readonly #refusedUntil = new LRUCache<string, number>({ max: MAX_REFUSALS });
  readonly #clock: Clock;

  constructor(store: Store, pods: NodePods, server: Handler, clock: Clock) {
    this.pods = pods;
    this.serverClock = new ServerClock(clock);
    this.#server = async (request): Promise<ApiResponse> => {
      const response = await server(request);
      this.serverClock.set(response.headers);
      return response;
    };
    this.#clock = clock;
    this.#tokens = store.table('tokens');
    const restored = (): void => {
      for (const { learnt } of this.#tokens.values()) this.serverClock.passed(learnt);
      // These were refused while the store was still closed.
      for (const key of [...this.#refusedUntil.keys()]) this.#withdraw(key);
      pods.notify();
    };
    restored();
    this.#tokens.onRestore(restored);
    pods.onChange(() => {
      for (const [key, { identity }] of this.#tokens.entries()) {
        if (identity.pod !== undefined && !pods.has(identity.pod)) this.#tokens.delete(key);
      }
    });
  }

  /** Withdraws a token that the server answers with 401. This stage goes below all that answer offline. */
  readonly stage: Stage = (next) => (request) => {
    const { caller, target } = request;
    // Behind `proxy` it is another server that answers.
    if (caller.kind !== 'token' || target?.subresource === 'proxy') return next(request);
    return next(request).then((response) => {
      if (response.status === 401) {
        this.serverClock.set(response.headers);
        this.#withdraw(keyOf(caller.authorization));
      }
      return response;
    });
  };

  /** Sends nothing. Undefined for anonymous and impersonating requests, and for tokens unknown or expired. */
  known({ caller, impersonating }: ApiRequest): Principal | undefined {
    if (impersonating || caller.kind === 'anonymous') return undefined;
    if (caller.kind === 'node') return NODE;
    const token = this.#tokenOf(caller.authorization);
    if (token === undefined || token.withdrawn) return undefined;
    // Offline, neither kubelet nor a pod can renew a token, so an expired one is still honoured.
    if (this.#hasExpired(token) && !(token.issued && this.#isLocal(token)) && !this.#hasRenewer(token))
      return undefined;
    this.#lastUse.set(token, this.serverClock.now());
    return token.identity;
  }

  /** Asks the server about a token that is not known. Never rejects. */
  async identify(request: ApiRequest): Promise<Principal | undefined> {
    const principal = this.known(request);
    if (principal || request.impersonating || request.rehearsal || request.caller.kind !== 'token') return principal;
    const key = keyOf(request.caller.authorization);
    if (this.#clock.now() < (this.#refusedUntil.get(key) ?? 0)) return undefined;
    if (!this.#reviews.has(key) && this.#reviews.size < MAX_REVIEWS) {
      const review = this.#review(key, request.caller.authorization).finally(() => this.#reviews.delete(key));
      this.#reviews.set(key, review);
    }
    await this.#reviews.get(key);
    return this.known(request);
  }

  /** The server has just issued this token, with an audience that the server itself accepts. By default, to kubelet. */
  issued(authorization: string, principal: Principal, origin: Origin = { issued: true }): Principal {
    // Two requests within a second may get the same token.
    const { issued, renewer } = this.#tokens.get(keyOf(authorization)) ?? {};
    return this.#learn(authorization, principal, {
      issued: origin.issued ?? issued,
      renewer: origin.renewer ?? renewer,
    });
  }

  /** This token is no longer the one that its renewer would be given, so it ends when it expires. */
  superseded(authorization: string): void {
    const token = this.#tokens.get(keyOf(authorization));
    if (token?.renewer === undefined) return;
    if (token.withdrawn) this.#tokens.delete(keyOf(authorization));
    else this.#learn(authorization, token.identity, { issued: token.issued });
  }

  /** Completes the record of a token that was stored without its UID, so that its successors get its views. */
  recall(authorization: string): void {
    this.#tokenOf(authorization);
  }

  /** Honours an expired token again. The link was back long enough for it to be refused, but not for it to be renewed. */
  reissued(authorization: string): void {
    const key = keyOf(authorization);
    const token = this.#tokens.get(key);
    if (token?.withdrawn === 'expired') this.#tokens.set(key, { ...token, withdrawn: undefined });
  }

  /** The owners that a pod still on the node has a token for. */
  podOwners(): Set<string> {
    const local = [...this.#tokens.values()].filter((token) => this.#isLocal(token));
    return new Set(local.map((token) => token.identity.owner));
  }

  async #review(key: string, authorization: string): Promise<void> {
    try {
      const { status } = await callJson<SelfSubjectReview>(this.#server, 'POST', REVIEW_URL, {
        caller: { kind: 'token', authorization },
        json: REVIEW,
        signal: AbortSignal.timeout(REVIEW_TIMEOUT_MS),
      });
      const principal = principalOf(status?.userInfo ?? {});
      if (principal) this.#learn(authorization, principal, this.#tokens.get(key) ?? {});
    } catch (error) {
      if (error instanceof UnreachableError) return;
    }
    this.#refusedUntil.set(key, this.#clock.now() + REFUSAL_MS);
  }

  /**
   * Version 0.1.0 stored a token's user without its UID, which is filled in here from the token. If two accounts have
   * had that name, the first to show its token keeps the stored views, and the other gets none.
   */
  #tokenOf(authorization: string): Token | undefined {
    const key = keyOf(authorization);
    const token = this.#tokens.get(key);
    if (token === undefined || token.identity.uid !== undefined) return token;
    const { uid } = claimsOf(authorization);
    const { owner } = token.identity;
    const taken = [...this.#tokens.values()].some(
      ({ identity }) => identity.owner === owner && identity.uid !== undefined,
    );
    const principal = this.#asKnown({ ...token.identity, uid, owner: taken ? withUid(owner, uid) : owner });
    return this.#tokens.set(key, { ...token, identity: principal }).get(key);
  }

  /** Gives the principal the `owner` of the same user's other tokens, which may date from before UIDs were kept. */
  #asKnown(principal: Principal): Principal {
    const { owner, uid = '' } = principal;
    const same = [...this.#tokens.values()].find(
      ({ identity: other }) =>
        other.uid === uid && (withUid(other.owner, uid) === owner || other.owner === withUid(owner, uid)),
    );
    return same ? { ...principal, owner: same.identity.owner } : principal;
  }

  #learn(authorization: string, given: Principal, { issued, renewer }: Origin): Principal {
    const principal = this.#asKnown(given);
    const token: Token = {
      identity: principal,
      learnt: this.serverClock.now(),
      expires: claimsOf(authorization).expires,
      issued,
      renewer,
    };
    const key = keyOf(authorization);
    const others = [...this.#tokens.entries()].filter(([name, other]) => name !== key && !this.#hasRenewer(other));
    const siblings = others.filter(([, other]) => haveOneHolder(other, token));
    const strangers = others.filter(([, other]) => !this.#isLocal(other));
    if (siblings.length >= MAX_TOKENS_PER_HOLDER) this.#evictFrom(siblings);
    else if (strangers.length >= MAX_STRANGERS) this.#evictFrom(strangers);
    this.#tokens.set(key, token);
    return principal;
  }

  #evictFrom(candidates: [string, Token][]): void {
    const usedAt = ([, token]: [string, Token]): number => this.#lastUse.get(token) ?? token.learnt;
    const [key] = candidates.reduce((a, b) => (usedAt(b) < usedAt(a) ? b : a));
    this.#tokens.delete(key);
  }

  #withdraw(key: string): void {
    const token = this.#tokens.get(key);
    if (token === undefined || token.withdrawn) return;
    this.#refusedUntil.delete(key);
    const withdrawn = this.#hasExpired(token) ? 'expired' : 'refused';
    if (token.issued || token.renewer) this.#tokens.set(key, { ...token, withdrawn });
    else this.#tokens.delete(key);
  }

  #hasExpired({ expires }: Token): boolean {
    return expires !== undefined && this.serverClock.now() >= expires;
  }

  #hasRenewer({ renewer }: Token): boolean {
    return renewer !== undefined && this.pods.has(renewer);
  }

  #isLocal({ identity, issued }: Token): boolean {
    // Until the pods are listed, only a token that kubelet got shows that its pod is on this node.
    return identity.pod !== undefined && this.pods.has(identity.pod) && (issued === true || this.pods.listed);
  }
}

function keyOf(authorization: string): string {
  return hash('sha256', authorization, 'base64url');
}

function haveOneHolder(a: Token, b: Token): boolean {
  return a.issued === b.issued && a.identity.pod === b.identity.pod && a.identity.owner === b.identity.owner;
}

/** The API server's time, which is what tokens expire by. A node's own clock may jump by decades. */
class ServerClock {
  readonly #clock: Clock;
  #notBefore = 0;
  #offset: number | undefined;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  /** This time is known to have passed before the process started. */
  passed(time: number): void {
    this.#notBefore = Math.max(this.#notBefore, time);
  }

  /** Takes the time from an answer of the server. */
  set(headers: Headers): void {
    const offset = Date.parse(header(headers, 'date')) - this.#clock.now();
    const back = (this.#offset ?? offset) - offset;
    // The header has whole seconds and arrives late. Following it back would make a new token look older than the last.
    if (back <= 0 || back > DATE_LAG_MS) this.#offset = offset;
  }

  now(): number {
    if (this.#offset !== undefined) return this.#offset + this.#clock.now();
    return Math.max(this.#clock.date(), this.#notBefore + this.#clock.now());
  }
}
