import type { Socket } from 'node:net';
import type { Credential, CredentialSource } from '../kube/credentials.ts';
import { type ApiRequest, type Headers, header } from '../kube/handler.ts';
import { qualifiedName } from '../kube/request.ts';
import { StatusError, UnreachableError } from '../kube/status.ts';
import { Tally } from '../telemetry.ts';
import { inflateResponse } from '../wire/framing.ts';
import type { ApiServer } from './api-server.ts';
import { type Answer, isLongRunning } from './exchange.ts';
import type { ServerLink } from './link.ts';
import { isGatewayError } from './prober.ts';

/** A client that leaves after this much silence has timed out, rather than changed its mind. */
const IMPATIENT_MS = 2000;

/** Gets each request to a server that is up, with its caller's credentials. */
export class Sender {
  /** The bytes of answers' bodies, as they crossed the uplink. */
  readonly received = new Tally('agent', 'resource');
  readonly #link: ServerLink;
  readonly #credentials: CredentialSource;

  constructor(link: ServerLink, credentials: CredentialSource) {
    this.#link = link;
    this.#credentials = credentials;
  }

  /** With `upgrade`, asks the server to switch to that protocol. */
  async send(request: ApiRequest, upgrade?: string): Promise<Answer> {
    const link = this.#link;
    const { caller, target, signal } = request;
    const plainRead = request.method === 'GET' && !upgrade && !isLongRunning(request);
    const inflate = plainRead && !acceptsGzip(request) && request.headers.range === undefined;
    const received = this.received.series(request.agent, target ? qualifiedName(target) : '');
    let failed: ApiServer | undefined;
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
      const impatient = failed === undefined && plainRead && isRead(request, upgrade);
      const exchange = server.send(
        { request, path: server.dialer.prefix + request.url, headers, upgrade, impatient, received },
        credential,
      );

      let answer: Answer;
      try {
        answer = await exchange.answer;
      } catch (error) {
        // A client that gave up on an old connection's silence must not get the next one like it.
        const stale = exchange.reused && exchange.status === 0 && (!signal.aborted || exchange.silence > IMPATIENT_MS);
        if (stale) server.renew(credential);
        if (signal.aborted || !(error instanceof UnreachableError)) throw error;
        const again = retries > 0 && (!exchange.sent || isRead(request, upgrade));
        if (!again || !exchange.reused) await this.#check(server, again);
        if (!again) throw error;
        failed = server;
        continue;
      }

      if (isGatewayError(answer) && Buffer.isBuffer(answer.body)) {
        const again = retries > 0 && isRead(request, upgrade);
        const up = await this.#check(server, again);
        failed = server;
        if (again) continue;
        if (!up) throw new UnreachableError(`a gateway in front of it answers ${answer.status}`, { sent: true });
      } else if (answer.status === 401 && credential && !rejected) {
        // The server did nothing, so even a write may go again if there are newer credentials.
        this.#credentials.rejected(credential, Date.parse(header(answer.headers, 'date')));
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
        await this.#check(server, others > 0);
        if (others === 0)
          throw link.online ? new StatusError(502, 'BadGateway', (error as Error).message) : link.offline;
      }
    }
  }

  /** Has the server probed. A request that can move on to another server does not wait for the verdict. */
  async #check(server: ApiServer, movesOn: boolean): Promise<boolean> {
    const verdict = this.#link.check(server);
    const others = this.#link.health.some((other) => other.server !== server && other.problem === undefined);
    return movesOn && others ? false : verdict;
  }
}

/** Whether sending it twice does no harm. What is behind `proxy` is not Kubernetes', and may act on a GET. */
function isRead({ method, target, body }: ApiRequest, upgrade: string | undefined): boolean {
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
