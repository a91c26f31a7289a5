import type { IncomingMessage, ServerResponse } from 'node:http';
import { pipeline } from 'node:stream/promises';
import type { Clock } from '../base/clock.ts';
import type { Log } from '../base/telemetry.ts';
import { type ApiClient, Informer } from '../client/informer.ts';
import type { Credentials } from '../host/credentials/credentials.ts';
import { type Body, readBody } from '../kube/body.ts';
import { type Caller, type Handler, header } from '../kube/handler.ts';
import { HUB_AGENT, ownRequest } from '../kube/own-request.ts';
import { reviewAccess } from '../kube/permission.ts';
import { agentOf, splitUrl } from '../kube/request.ts';
import { StatusError } from '../kube/status.ts';
import { NODE, namesThisMachine, readHead } from '../server/head.ts';
import { PeerCredentials } from '../server/peer-credentials/peers.ts';
import { Unserved } from '../server/unserved.ts';
import { releaseUpgrade, requestImages } from './actions.ts';
import { takeJoinToken } from './join-token.ts';

const POD_ACTION = /^\/openyurt\.io\/v1\/namespaces\/([a-z\d-]+)\/pods\/([a-z\d][a-z\d.-]*)\/(upgrade|imagepull)$/;
const ACTIONS = {
  upgrade: { act: releaseUpgrade, verb: 'delete', subresource: undefined },
  imagepull: { act: requestImages, verb: 'patch', subresource: 'status' },
};
const TIMEOUT_MS = 30_000;
/** These requests bypass the proxy ports' budget, so this is what bounds them. The node's own are not counted. */
const MAX_TOKEN_REQUESTS = 8;
const MAX_BODY_BYTES = 4096;
const MAX_STATUS_BYTES = 64 << 10;
/** The codes that the endpoints answer with. Any other failure is a 500. */
const CODES = [400, 401, 403, 405, 413, 429, 503];

export interface OtaOptions {
  readonly nodeName: string;
  readonly workingMode: string;
  readonly trustedExecutables: readonly string[];
  readonly credentials: Credentials;
  readonly log: Log;
  readonly clock: Clock;
}

interface Call {
  readonly request: IncomingMessage;
  readonly caller: Caller;
  readonly signal: AbortSignal;
}

interface Route {
  readonly methods: readonly string[];
  /** Text, or JSON as a body. */
  answer(call: Call): Promise<string | Body>;
}

/** What a caller with a token must be allowed. */
interface Access {
  readonly verb: string;
  readonly resource: string;
  readonly subresource: string | undefined;
  readonly namespace?: string;
  readonly name: string;
}

/** Yurthub's endpoints for upgrades, on the admin port. */
export class OtaEndpoints {
  readonly #options: OtaOptions;
  readonly #handle: Handler;
  readonly #send: Handler;
  readonly #peers: PeerCredentials;
  readonly #podsUrl: string;
  #tokenRequests = 0;

  /** `client` goes through the hub's whole chain of stages, and `send` straight to the server. */
  constructor(options: OtaOptions, client: ApiClient, send: Handler) {
    const { nodeName, trustedExecutables, log, clock } = options;
    this.#options = options;
    this.#handle = client.handle;
    this.#send = send;
    this.#peers = new PeerCredentials(trustedExecutables, log, new Unserved(clock));
    this.#podsUrl = `/api/v1/pods?${new URLSearchParams({ fieldSelector: `spec.nodeName=${nodeName}` })}`;
    if (options.workingMode !== 'edge') return;
    // kubelet's cached pods are protobuf, which the hub cannot turn into JSON. This watch keeps a JSON copy cached.
    const ignore = (): undefined => undefined;
    new Informer(client, { url: this.#podsUrl, encoding: 'json', read: ignore, changed: ignore, failed: ignore });
  }

  /** Answers the request, and returns true, if its path is one of these endpoints. */
  serve(request: IncomingMessage, response: ServerResponse): boolean {
    const route = this.#routeOf(splitUrl(request.url ?? '')[0]);
    if (route) this.#serve(route, request, response).catch((error: Error) => fail(response, error));
    return route !== undefined;
  }

  #routeOf(path: string): Route | undefined {
    if (path === '/pods') return { methods: ['GET'], answer: this.#pods.bind(this) };
    if (path === '/v1/token') return { methods: ['POST', 'PUT'], answer: this.#token.bind(this) };
    const [, namespace, name, action] = POD_ACTION.exec(path) ?? [];
    if (!namespace || !name) return undefined;
    return {
      methods: ['POST'],
      answer: (call): Promise<string> => this.#act(call, action as keyof typeof ACTIONS, namespace, name),
    };
  }

  async #serve({ methods, answer }: Route, request: IncomingMessage, response: ServerResponse): Promise<void> {
    if (!methods.includes(request.method ?? '')) {
      throw new StatusError(405, 'MethodNotAllowed', `only ${methods.join(' or ')} is allowed`);
    }
    const ended = new AbortController();
    response.on('close', () => ended.abort());
    const signal = AbortSignal.any([ended.signal, AbortSignal.timeout(TIMEOUT_MS)]);
    const caller = await this.#callerOf(request);
    const counted = Number(caller !== NODE);
    if (this.#tokenRequests + counted > MAX_TOKEN_REQUESTS) {
      throw new StatusError(429, 'TooManyRequests', `${MAX_TOKEN_REQUESTS} such requests are open; try again`);
    }
    this.#tokenRequests += counted;
    try {
      const body = await answer({ request, caller, signal });
      if (typeof body === 'string') return sendText(response, 200, body);
      response.writeHead(200, { 'content-type': 'application/json' });
      await pipeline(Buffer.isBuffer(body) ? [body] : body, response, { signal });
    } finally {
      this.#tokenRequests -= counted;
    }
  }

  async #callerOf({ rawHeaders, socket }: IncomingMessage): Promise<Caller> {
    const { caller, host, impersonating } = readHead(rawHeaders);
    if (impersonating) throw new StatusError(400, 'BadRequest', 'this endpoint takes no Impersonate-* headers');
    if (caller?.kind === 'token') return caller;
    if (!caller && namesThisMachine(host) && (await this.#peers.isNode(socket))) return NODE;
    const advice = 'send a token in an Authorization header, or call from one of --trusted-executables';
    throw new StatusError(401, 'Unauthorized', advice);
  }

  /** A token's list is its own read, so the server authorises it, and offline it gets only what was cached for it. */
  async #pods({ request, caller, signal }: Call): Promise<Body> {
    const agent = caller === NODE ? HUB_AGENT : agentOf(header(request.headers, 'user-agent'));
    const { status, body } = await this.#handle({ ...ownRequest('GET', this.#podsUrl, { caller, signal }), agent });
    if (status === 200) return body;
    throw new StatusError(status, '', messageIn((await readBody(body, MAX_STATUS_BYTES)).toString()));
  }

  async #act(call: Call, action: keyof typeof ACTIONS, namespace: string, name: string): Promise<string> {
    const { nodeName, log, clock } = this.#options;
    const { caller, signal } = call;
    const { act, verb, subresource } = ACTIONS[action];
    // The server judges the write itself. Asking first keeps the checks from telling a stranger about the pod.
    await this.#authorize(caller, { verb, resource: 'pods', subresource, namespace, name });
    const done = await act({ send: this.#send, nodeName, caller, clock, signal }, { namespace, name });
    log.info({ pod: `${namespace}/${name}`, action, caller: caller.kind }, 'accepted a request for an upgrade');
    return done;
  }

  async #token({ request, caller }: Call): Promise<string> {
    const { nodeName, credentials } = this.#options;
    // The server has no such subresource. It is a name that RBAC can grant, for one node or for all.
    await this.#authorize(caller, { verb: 'update', resource: 'nodes', subresource: 'token', name: nodeName });
    const body = await readBody(request.iterator({ destroyOnReturn: false }), MAX_BODY_BYTES);
    return takeJoinToken(body.toString(), credentials, this.#send);
  }

  async #authorize(caller: Caller, access: Access): Promise<void> {
    if (caller === NODE || (await reviewAccess(this.#send, { resourceAttributes: access }, caller))) return;
    const { verb, resource, subresource, name } = access;
    const what = subresource ? `${resource}/${subresource}` : resource;
    throw new StatusError(403, 'Forbidden', `the API server does not let this token ${verb} ${what} "${name}"`);
  }
}

function messageIn(status: string): string {
  try {
    return JSON.parse(status).message ?? status;
  } catch {
    return status;
  }
}

function fail(response: ServerResponse, error: Error): void {
  const code = error instanceof StatusError && CODES.includes(error.status.code) ? error.status.code : 500;
  if (response.headersSent) response.destroy();
  else sendText(response, code, `${error.message}\n`);
}

function sendText(response: ServerResponse, code: number, text: string): void {
  response.writeHead(code, { 'content-type': 'text/plain; charset=utf-8', 'x-content-type-options': 'nosniff' });
  response.end(text);
}
