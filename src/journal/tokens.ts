import type { TokenRequest } from 'kubernetes-types/authentication/v1.d.ts';
import { accountPrincipal, claimsOf, NODE, type Principal } from '../auth/principal.ts';
import type { Origin } from '../auth/principals.ts';
import { timestamp } from '../base/clock.ts';
import { readBody } from '../kube/body.ts';
import {
  type ApiRequest,
  type ApiResponse,
  type Handler,
  type Headers,
  isBodilessRehearsal,
  REHEARSED,
  type Stage,
} from '../kube/handler.ts';
import type { Target } from '../kube/request.ts';
import { UnreachableError } from '../kube/status.ts';
import type { Store, Table } from '../store/store.ts';
import { contentTypeOf } from '../wire/encoding.ts';
import { fields } from '../wire/fields.ts';
import { bufferResponse, objectIn } from '../wire/framing.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { CallerTokens, type Issued } from './caller-tokens.ts';
import type { JournalParts } from './parts.ts';

interface Saved extends Issued {
  readonly pod: string;
}

/** The API server's own limit. */
const MAX_BODY_BYTES = 3 << 20;

const tokenFields = fields<TokenRequest>([
  'spec.audiences',
  'spec.expirationSeconds',
  'spec.boundObjectRef.kind',
  'spec.boundObjectRef.name',
  'spec.boundObjectRef.uid',
  'status.token',
  'status.expirationTimestamp',
]);

function savedIn(store: Store): Table<Saved> {
  return store.table('pod-tokens');
}

/** The uids of the pods that would get a token offline. */
export function podsWithTokens(store: Store): Set<string> {
  return new Set(Array.from(savedIn(store).values(), ({ pod }) => pod));
}

/**
 * Learns whose each token is that the server issues. Offline it gives kubelet its pods' last tokens, without which no
 * pod starts, and any other cached caller the last reply to the same request.
 */
export class TokenReplay {
  replayed = 0;
  readonly #saved: Table<Saved>;
  /** The audiences that the API server itself accepts, which it names when it is asked for none. */
  readonly #audiences: Table<string[]>;
  readonly #callers: CallerTokens;
  readonly #parts: JournalParts;
  readonly #onIssue: (owner: string, authorization: string) => void;

  constructor(parts: JournalParts, onIssue: (owner: string, authorization: string) => void) {
    const { store, principals } = parts;
    this.#saved = savedIn(store);
    this.#audiences = store.table('audiences');
    this.#callers = new CallerTokens(store, principals);
    this.#parts = parts;
    this.#onIssue = onIssue;
    const recall = (): void => {
      const newestFirst = [...this.#saved.values()].sort((a, b) => b.at - a.at);
      for (const { answer } of newestFirst) principals.recall(`Bearer ${answer.status?.token}`);
    };
    recall();
    this.#saved.onRestore(recall);
    principals.pods.onChange(() => {
      for (const [key, { pod }] of this.#saved.entries()) if (!principals.pods.has(pod)) this.#saved.delete(key);
    });
  }

  get size(): number {
    return this.#saved.size + this.#callers.size;
  }

  readonly stage: Stage = (next) => (request) => {
    if (!isTokenRequest(request)) return next(request);
    return request.caller.kind === 'node' && !request.impersonating
      ? this.#forNode(request, next)
      : this.#forOther(request, next);
  };

  async #forNode(original: ApiRequest, next: Handler): Promise<ApiResponse> {
    const request = { ...original, body: await readBody(original.body, MAX_BODY_BYTES) };
    const target = request.target as Target;
    const asked = readTokenRequest(request);
    const key = asked && tokenKey(target, asked.value);
    if (asked === undefined || key === undefined) return this.#forOther(request, next);

    const record = (response: ApiResponse): Promise<ApiResponse> => {
      // The account or the pod is gone, and the token with it.
      if (response.status === 404) this.#saved.delete(key);
      return this.#whenIssued(response, (answer) => this.#save(key, target, asked.value, answer));
    };
    return orElse(next(request).then(record), () => {
      const saved = this.#saved.get(key);
      return saved && this.#replay(this.#dueNow(saved), asked, request.rehearsal);
    });
  }

  /** Unlike the node, such a caller gets nothing while the server fails: it could bring that about, to get past it. */
  async #forOther(request: ApiRequest, next: Handler): Promise<ApiResponse> {
    const { principals, cache } = this.#parts;
    const { body, headers, agent, rehearsal } = request;
    const target = request.target as Target;
    const asked = Buffer.isBuffer(body) ? readTokenRequest({ headers, body }) : undefined;
    const isCached = (it: Principal | undefined): it is Principal => !!it && it !== NODE && cache.selects(it, agent);
    let response: ApiResponse;
    try {
      response = await next(request);
    } catch (error) {
      const caller = error instanceof UnreachableError ? principals.known(request) : undefined;
      if (!isCached(caller)) throw error;
      if (isBodilessRehearsal(request) && this.#callers.hasAny(caller, target)) return REHEARSED;
      const issued = asked && this.#callers.get(caller, target, asked.value);
      if (!issued) throw error;
      return this.#replay(issued, asked, rehearsal);
    }
    const caller = await principals.identify(request);
    if (caller && (response.status === 403 || response.status === 404)) this.#callers.refused(caller, target);
    return this.#whenIssued(response, (answer) => {
      const kept = asked && isCached(caller) && this.#callers.keep(caller, target, asked.value, answer);
      this.#learn(target, asked?.value, answer, { renewer: kept ? caller.pod : undefined });
    });
  }

  async #whenIssued(response: ApiResponse, take: (answer: TokenRequest) => void): Promise<ApiResponse> {
    if (response.status !== 201) return response;
    const whole = await bufferResponse(response);
    this.#parts.principals.serverClock.set(whole.headers);
    const answer = readTokenRequest(whole)?.value;
    if (answer?.status?.token) take(answer);
    return whole;
  }

  #save(key: string, target: Target, asked: TokenRequest, answer: TokenRequest): void {
    const { pods, serverClock } = this.#parts.principals;
    const pod = asked.spec.boundObjectRef?.uid as string;
    const { audiences = [] } = answer.spec;
    pods.grace(pod);
    this.#saved.set(key, { pod, at: serverClock.now(), answer });
    if (!asked.spec.audiences?.length && this.#audiences.get('api')?.join() !== audiences.join()) {
      this.#audiences.set('api', audiences);
    }
    this.#learn(target, asked, answer, { issued: true });
  }

  /** Makes the token known before its first use. `asked` is absent where the hub could not read the request. */
  #learn(
    { namespace, name }: Target,
    asked: Partial<TokenRequest> | undefined,
    answer: TokenRequest,
    origin: Origin,
  ): void {
    const accepted = this.#audiences.get('api') ?? [];
    const forServer =
      (asked && !asked.spec?.audiences?.length) || answer.spec.audiences?.some((it) => accepted.includes(it));
    // A token for some other service is handed to that service, which must not be able to pose as the account.
    if (!forServer) return;
    const authorization = `Bearer ${answer.status?.token}`;
    const { pod, uid } = claimsOf(authorization);
    const identity = accountPrincipal(namespace, name, pod, uid);
    this.#onIssue(this.#parts.principals.issued(authorization, identity, origin).owner, authorization);
  }

  /**
   * kubelet mounts a token whatever its expiry, but asks for the next only when its own clock says that this one is
   * nearly over. That clock may be behind, so the token is declared due: kubelet then asks at every sync of the pod,
   * and the first one after the link's return gets a fresh token.
   */
  #dueNow({ at, answer }: Issued): Issued {
    const { token = '', expirationTimestamp = '' } = answer.status ?? {};
    const due = Math.min(Date.parse(expirationTimestamp), this.#parts.clock.date());
    return {
      at,
      answer: { ...answer, status: { token, expirationTimestamp: timestamp(due) } },
    };
  }

  #replay({ at, answer }: Issued, asked: Read, rehearsal = false): ApiResponse {
    const { principals } = this.#parts;
    if (!rehearsal) {
      principals.reissued(`Bearer ${answer.status?.token}`);
      this.replayed++;
    }
    return {
      status: 201,
      headers: {
        'content-type': contentTypeOf(asked.object.encoding),
        'cache-status': 'outpost; hit',
        age: String(Math.max(0, Math.floor((principals.serverClock.now() - at) / 1000))),
      },
      body: tokenFields.write(asked.object, asked.value, answer).standalone(),
    };
  }
}

interface Read {
  readonly object: RawObject;
  readonly value: TokenRequest;
}

function readTokenRequest(message: { headers: Headers; body: Buffer }): Read | undefined {
  return objectIn(message, (object) => ({ object, value: tokenFields.read(object) }));
}

/** Undefined for a token that is bound to no pod: nothing would ever say when to forget it. */
function tokenKey({ namespace, name }: Target, { spec }: Partial<TokenRequest>): string | undefined {
  if (spec?.boundObjectRef?.kind !== 'Pod' || !spec.boundObjectRef.uid) return undefined;
  return JSON.stringify([namespace, name, spec.boundObjectRef.uid, [...(spec.audiences ?? [])].sort()]);
}

function isTokenRequest({ verb, target, options }: ApiRequest): boolean {
  if (verb !== 'create' || target?.subresource !== 'token' || target.resource !== 'serviceaccounts') return false;
  return target.group === '' && !options.dryRun;
}

/** The server's answer or, where the server is out of reach or out of order, the hub's own if it has one. */
async function orElse(
  attempt: Promise<ApiResponse>,
  own: () => Promise<ApiResponse | undefined> | ApiResponse | undefined,
): Promise<ApiResponse> {
  let failed: ApiResponse;
  try {
    const response = await attempt;
    if (response.status < 500) return response;
    failed = await bufferResponse(response);
  } catch (error) {
    const answer = error instanceof UnreachableError ? await own() : undefined;
    if (answer === undefined) throw error;
    return answer;
  }
  return (await own()) ?? failed;
}
