import type { TokenRequest } from 'kubernetes-types/authentication/v1.d.ts';
import { accountPrincipal, claimsOf } from '../auth/principal.ts';
import type { Principals } from '../auth/principals.ts';
import type { Clock } from '../base/clock.ts';
import { readBody } from '../kube/body.ts';
import type { ApiRequest, ApiResponse, Handler, Headers, Stage } from '../kube/handler.ts';
import type { Target } from '../kube/request.ts';
import { UnreachableError } from '../kube/status.ts';
import type { Store, Table } from '../store/store.ts';
import { contentTypeOf } from '../wire/encoding.ts';
import { fields } from '../wire/fields.ts';
import { bufferResponse, objectIn } from '../wire/framing.ts';
import type { RawObject } from '../wire/raw-object.ts';

interface Saved {
  readonly pod: string;
  /** By the server's clock. */
  readonly at: number;
  readonly answer: TokenRequest;
}

/** The API server's own limit. */
const MAX_BODY_BYTES = 3 << 20;

const tokenFields = fields<TokenRequest>([
  'spec.audiences',
  'spec.expirationSeconds',
  'spec.boundObjectRef.kind',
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

/** Remembers the tokens that kubelet gets for its pods, without which no pod starts, and gives them again offline. */
export class TokenReplay {
  replayed = 0;
  readonly #saved: Table<Saved>;
  /** The audiences that the API server itself accepts, which it names when it is asked for none. */
  readonly #audiences: Table<string[]>;
  readonly #principals: Principals;
  readonly #clock: Clock;
  readonly #onIssue: (owner: string, authorization: string) => void;

  constructor(
    store: Store,
    principals: Principals,
    clock: Clock,
    onIssue: (owner: string, authorization: string) => void,
  ) {
    this.#saved = savedIn(store);
    this.#audiences = store.table('audiences');
    this.#principals = principals;
    this.#clock = clock;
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
    return this.#saved.size;
  }

  readonly stage: Stage = (next) => (request) =>
    isNodesTokenRequest(request) ? this.#request(request, next) : next(request);

  async #request(original: ApiRequest, next: Handler): Promise<ApiResponse> {
    const request = { ...original, body: await readBody(original.body, MAX_BODY_BYTES) };
    const target = request.target as Target;
    const asked = readTokenRequest(request);
    const key = asked && tokenKey(target, asked.value);
    if (asked === undefined || key === undefined) return next(request);

    const record = async (response: ApiResponse): Promise<ApiResponse> => {
      // The account or the pod is gone, and the token with it.
      if (response.status === 404) this.#saved.delete(key);
      if (response.status !== 201) return response;
      const whole = await bufferResponse(response);
      this.#principals.serverClock.set(whole.headers);
      const answer = readTokenRequest(whole)?.value;
      if (answer) this.#save(key, target, asked.value, answer);
      return whole;
    };
    return orElse(next(request).then(record), () => this.#replay(key, asked, request.rehearsal));
  }

  #save(key: string, { namespace, name }: Target, asked: TokenRequest, answer: TokenRequest): void {
    const pod = asked.spec.boundObjectRef?.uid as string;
    const { audiences = [] } = answer.spec;
    if (!answer.status?.token) return;
    this.#principals.pods.grace(pod);
    this.#saved.set(key, { pod, at: this.#principals.serverClock.now(), answer });

    const accepted = this.#audiences.get('api') ?? [];
    if (asked.spec.audiences?.length) {
      // A token for some other service is handed to that service, which must not be able to pose as the pod.
      if (!audiences.some((audience) => accepted.includes(audience))) return;
    } else if (accepted.join() !== audiences.join()) {
      this.#audiences.set('api', audiences);
    }
    const authorization = `Bearer ${answer.status.token}`;
    const identity = accountPrincipal(namespace, name, pod, claimsOf(authorization).uid);
    this.#onIssue(this.#principals.issued(authorization, identity).owner, authorization);
  }

  #replay(key: string, asked: Read, rehearsal = false): ApiResponse | undefined {
    const saved = this.#saved.get(key);
    if (saved?.answer.status === undefined) return undefined;
    const { token, expirationTimestamp } = saved.answer.status;
    // kubelet mounts a token whatever its expiry, but asks for the next only when its own clock says that this one
    // is nearly over. That clock may be behind, so the token is declared due: kubelet then asks at every sync of
    // the pod, and the first one after the link's return gets a fresh token.
    const due = new Date(Math.min(Date.parse(expirationTimestamp), this.#clock.date()))
      .toISOString()
      .replace(/\.\d+/, '');
    const answer = { ...saved.answer, status: { token, expirationTimestamp: due } };
    if (!rehearsal) {
      this.#principals.reissued(`Bearer ${token}`);
      this.replayed++;
    }
    return {
      status: 201,
      headers: {
        'content-type': contentTypeOf(asked.object.encoding),
        'cache-status': 'outpost; hit',
        age: String(Math.max(0, Math.floor((this.#principals.serverClock.now() - saved.at) / 1000))),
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

function isNodesTokenRequest(request: ApiRequest): boolean {
  const { verb, target, caller, impersonating } = request;
  if (verb !== 'create' || target?.subresource !== 'token' || target.resource !== 'serviceaccounts') return false;
  return target.group === '' && caller.kind === 'node' && !impersonating && !request.options.dryRun;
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
