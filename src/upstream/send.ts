import type { Socket } from 'node:net';
import { LRUCache } from 'lru-cache';
import { Tally } from '../base/telemetry.ts';
import type { Credential, CredentialSource } from '../kube/credentials.ts';
import { type ApiRequest, type Headers, header } from '../kube/handler.ts';
import { isLongRunning, qualifiedName } from '../kube/request.ts';
import { ConnectionError, UnreachableError } from '../kube/status.ts';
import { inflateResponse } from '../wire/framing.ts';
import type { ApiServer } from './api-server.ts';
import type { Answer, Exchange } from './exchange.ts';
import type { ServerLink } from './link.ts';
import { isGatewayError } from './prober.ts';

/** A client that leaves after this much silence has timed out, rather than changed its mind. */
const GAVE_UP_MS = 2000;
/** The server answers 401 to a bad token of this form. It takes any other `Authorization` for anonymous. */
const BEARER = /^bearer \S+$/i;
/** It reads the same in JSON and in protobuf. */
const JWT = /eyJ[\w-]+\.[\w-]+\.[\w-]+/;
const ACCEPTED_TOKENS = {
  max: 512,
  maxSize: 1 << 20,
  sizeCalculation: (_: true, token: string): number => token.length,
};

/**
 * Gets each request to a server that is up, with its caller's credentials. A failure, before the answer or during its
 * body, is an `UnreachableError` only if probes find the link down.
 */
export class Sender {
  /** The bytes of answers' bodies, as they crossed the uplink. */
  readonly received = new Tally('agent', 'resource');
  /** The `Date` header of the server's last answer. */
  date: Headers[string];
  readonly #link: ServerLink;
  readonly #credentials: CredentialSource;
  /** The `Authorization` headers that the server has lately accepted or issued. */
  readonly #accepted = new LRUCache<string, true>(ACCEPTED_TOKENS);

  constructor(link: ServerLink, credentials: CredentialSource) {
    this.#link = link;
    this.#credentials = credentials;
  }

  /** With `upgrade`, asks the server to switch to that protocol. */
  async send(request: ApiRequest, upgrade?: string): Promise<Answer> {
    if (request.rehearsal) throw new UnreachableError('this is a rehearsal');
    const link = this.#link;
    const { caller, target, signal } = request;
    const plainRead = request.method === 'GET' && !upgrade && !isLongRunning(request);
    const inflate = plainRead && !acceptsGzip(request) && request.headers.range === undefined;
    const received = this.received.series(request.agent, target ? qualifiedName(target) : '');
    let failed: ApiServer | undefined;
    let after: Exchange | undefined;
    let rejected: { credential: Credential; answer: Answer } | undefined;

    for (let retries = link.health.length; ; retries--) {
      if (!link.online) throw link.offline;
      let credential = caller.kind === 'node' ? this.#credentials.current() : undefined;
      if (credential instanceof Promise) credential = await credential;
      if (rejected && rejected.credential === credential) return rejected.answer;
      signal.throwIfAborted();
      const server = link.pick(request.verb === 'watch', failed);
      if (!server) throw link.offline;

      // Adding to a spread copy takes V8 ten times as long.
      const headers: Record<string, Headers[string]> = Object.assign({}, request.headers);
      if (caller.kind === 'token') headers.authorization = caller.authorization;
      else if (credential?.token) headers.authorization = `Bearer ${credential.token}`;
      if (inflate) headers['accept-encoding'] = 'gzip';
      if (headers.expect) headers.expect = undefined;
      const retriable = failed === undefined && plainRead && isRepeatable(request, upgrade);
      const accepted = caller.kind === 'token' ? this.#accepted.get(caller.authorization) : caller.kind === 'node';
      const path = server.dialer.prefix + request.url;
      const explain = (error: ConnectionError): Promise<never> => this.#explain(server, error);
      const exchange = server.send(
        { request, path, headers, upgrade, retriable, accepted, after, explain, received },
        credential,
      );

      let answer: Answer;
      try {
        answer = await exchange.answer;
      } catch (error) {
        const broken = !signal.aborted && error instanceof ConnectionError;
        // A client that gave up on an old connection's silence must not get the next one like it.
        const dead = broken ? !exchange.reset : exchange.silence > GAVE_UP_MS;
        if (dead && exchange.reused && exchange.status === 0) server.renew(credential);
        if (!broken) throw error;
        if (retries <= 0 || (exchange.sent && !isRepeatable(request, upgrade))) return this.#explain(server, error);
        if (!exchange.reused) await this.#checkBeforeRetry(server);
        failed = server;
        after = exchange;
        continue;
      }

      if (target?.subresource !== 'proxy' && answer.headers['audit-id']) this.date = answer.headers.date;
      if (caller.kind === 'token') this.#noteToken(caller.authorization, answer.status);
      else if (target?.subresource === 'token' && answer.status === 201) this.#noteIssued(answer);
      if (isGatewayError(answer) && Buffer.isBuffer(answer.body)) {
        if (retries > 0 && isRepeatable(request, upgrade)) {
          await this.#checkBeforeRetry(server);
          failed = server;
          continue;
        }
        if (await link.isOutage(server)) {
          throw new UnreachableError(`a gateway in front of it answers ${answer.status}`, { sent: true });
        }
      } else if (answer.status === 401 && credential && !rejected) {
        // The server did nothing, so even a write may go again if there are newer credentials.
        // What is behind `proxy` has a clock of its own.
        const date = target?.subresource === 'proxy' ? '' : header(answer.headers, 'date');
        this.#credentials.rejected(credential, Date.parse(date));
        rejected = { credential, answer };
        if (request.body === undefined || Buffer.isBuffer(request.body)) continue;
        await this.#credentials.current();
      }
      return inflate && answer.headers['content-encoding'] === 'gzip' ? inflateResponse(answer) : answer;
    }
  }

  /** Opens a bare TCP connection, trying each server that is up. */
  async dialRaw(signal: AbortSignal): Promise<Socket> {
    const link = this.#link;
    let server: ApiServer | undefined;
    for (let others = link.health.length - 1; ; others--) {
      server = link.pick(false, server);
      if (!server) throw link.offline;
      try {
        return await server.dialer.dialRaw(signal);
      } catch (error) {
        signal.throwIfAborted();
        if (others > 0) void link.check(server);
        else await this.#explain(server, new ConnectionError((error as Error).message, { sent: false }));
      }
    }
  }

  /** Has the server probed. A request that can move on to another server does not wait for the verdict. */
  async #checkBeforeRetry(server: ApiServer): Promise<void> {
    const verdict = this.#link.check(server);
    if (!this.#link.health.some((other) => other.server !== server && other.problem === undefined)) await verdict;
  }

  /** Throws an `UnreachableError` where the failure is part of an outage, and otherwise the failure itself. */
  async #explain(server: ApiServer, error: ConnectionError): Promise<never> {
    if (!(await this.#link.isOutage(server))) throw error;
    throw new UnreachableError(this.#link.offline.why, { cause: error, sent: error.sent });
  }

  /** While no new connection can be opened, a pod's renewed token could never prove itself on one. */
  #noteIssued({ body }: Answer): void {
    const token = Buffer.isBuffer(body) && JWT.exec(body.toString('latin1'));
    if (token) this.#accepted.set(`Bearer ${token[0]}`, true);
  }

  #noteToken(authorization: string, status: number): void {
    if (status === 401) this.#accepted.delete(authorization);
    else if (status < 300 && !this.#accepted.has(authorization) && BEARER.test(authorization)) {
      this.#accepted.set(authorization, true);
    }
  }
}

/** Whether sending it twice does no harm. What is behind `proxy` is not Kubernetes', and may act on a GET. */
function isRepeatable({ method, target, body }: ApiRequest, upgrade: string | undefined): boolean {
  const whole = body === undefined || Buffer.isBuffer(body);
  return (
    (method === 'GET' || method === 'HEAD') &&
    whole &&
    !upgrade &&
    !/^(proxy|exec|attach)/.test(target?.subresource ?? '')
  );
}

function acceptsGzip({ headers }: ApiRequest): boolean {
  return /(^|,)\s*gzip\s*($|,|;\s*q=(?!0(\.0*)?\s*($|,)))/i.test(header(headers, 'accept-encoding'));
}
