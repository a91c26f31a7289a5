import { once } from 'node:events';
import type { OutgoingHttpHeaders } from 'node:http';
import type { Duplex } from 'node:stream';
import { type ApiRequest, type ApiResponse, type Caller, type Handler, type Headers, header } from '../kube/handler.ts';
import { agentOf, parseQuestion, splitUrl } from '../kube/request.ts';
import { failure, StatusError, statusResponse } from '../kube/status.ts';
import type { Log } from '../telemetry.ts';
import type { Channel, Upgrade } from './channel.ts';
import type { Connection, Connections, OpenRequest } from './connections.ts';
import { ANONYMOUS, HOP_BY_HOP, NODE, namesThisMachine, readHead } from './head.ts';
import { isLongRunning, LIMITS, type Quota } from './limits.ts';
import type { Peers } from './peer/peers.ts';
import { receiveBody } from './request-body.ts';
import type { Stalls } from './stalls.ts';
import type { Traffic } from './traffic.ts';
import type { Turns } from './turns.ts';

/** Takes over the client's socket, and resolves to the status when it has done with it. */
export type Tunnel = (request: ApiRequest, protocol: string, client: Duplex, head: Buffer) => Promise<number>;

/** What all exchanges share. */
export interface Front {
  readonly handle: Handler;
  readonly tunnel: Tunnel;
  readonly peers: Peers;
  readonly connections: Connections;
  readonly quotas: { readonly requests: Quota; readonly streams: Quota };
  readonly turns: Turns;
  readonly stalls: Stalls;
  readonly traffic: Traffic;
  readonly log: Log;
  readonly logRequests: boolean;
}

/** Shared, because a new reason would cost a stack trace for each request. */
const OVER = new DOMException('nobody waits for this answer any more', 'AbortError');

/** One request's life: who asks what, the answer, and the end of everything that it opened. */
export class Exchange implements OpenRequest {
  endless = false;
  readonly #front: Front;
  readonly #connection: Connection;
  readonly #channel: Channel;
  readonly #controller: AbortController;
  readonly #startedAt = performance.now();
  #request: ApiRequest | undefined;
  #release: (() => void) | undefined;
  /** `whole` is an answer that left nothing open behind it. */
  #answer: 'none' | 'streaming' | 'whole' = 'none';
  #closed = false;

  constructor(front: Front, connection: Connection, channel: Channel) {
    this.#front = front;
    this.#connection = connection;
    this.#channel = channel;
    this.#controller = connection.spareController ?? new AbortController();
    connection.spareController = undefined;
    front.connections.begin(connection, this);
  }

  async run(): Promise<void> {
    const { method, url, rawHeaders, input, bodyFollows, upgrade } = this.#channel;
    try {
      const { headers, impersonating, host, chunked, caller: given } = readHead(rawHeaders);
      const question = parseQuestion(method, url);
      const isNode = given === undefined && (this.#connection.isNode ?? (await this.#lookUp()));
      const caller = given ?? (isNode && this.#acceptsHost(host) ? NODE : ANONYMOUS);
      if (this.#closed) return;
      this.endless = upgrade !== undefined || isLongRunning(question);
      this.#admit(caller);
      const turn = caller !== NODE && this.#front.turns.wait();
      if (turn) await turn;
      if (this.#closed) return;

      const { verb, target, options } = question;
      const { signal } = this.#controller;
      const length = headers['content-length'] === undefined ? undefined : Number(headers['content-length']);
      const hasBody = !upgrade && (length === undefined ? chunked || bodyFollows : length > 0);
      // What follows `proxy` goes to a pod or a Service, which may take any size.
      const limit = target?.subresource === 'proxy' ? Number.POSITIVE_INFINITY : LIMITS.bodyBytes;
      let body = hasBody ? await receiveBody(input, length, limit, signal) : undefined;
      if (caller !== NODE && body && !Buffer.isBuffer(body)) body = this.#front.turns.pace(body);
      const agent = agentOf(header(headers, 'user-agent'));
      this.#request = { method, url, verb, target, options, headers, body, agent, caller, impersonating, signal };

      if (upgrade) return await this.#tunnel(this.#request, upgrade);
      const response = await this.#front.handle(this.#request);
      if (Buffer.isBuffer(response.body)) this.#sendWhole(response, response.body);
      else await this.#stream(response, response.body);
    } catch (error) {
      this.#fail(error as Error);
    }
  }

  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    // A pod can drop a thousand watches at once.
    const podsWatch = this.#answer === 'streaming' && this.#request?.verb === 'watch' && this.#request.caller !== NODE;
    const turn = podsWatch && this.#front.turns.wait();
    if (turn) void turn.then(() => this.#letGo());
    else this.#letGo();
  }

  stop(): void {
    if (this.#answer === 'streaming' && this.#request?.verb === 'watch') this.#channel.output.end();
    else this.#fail(new StatusError(503, 'ServiceUnavailable', 'outpost is stopping'));
    this.#controller.abort(OVER);
  }

  #letGo(): void {
    if (this.#answer !== 'whole') this.#controller.abort(OVER);
    if (!this.#controller.signal.aborted) this.#connection.spareController = this.#controller;
    this.#release?.();
    this.#front.connections.end(this.#connection, this);
  }

  async #lookUp(): Promise<boolean | undefined> {
    const connection = this.#connection;
    connection.lookup ??= this.#front.peers.isNode(connection.socket);
    connection.isNode = await connection.lookup;
    connection.lookup = undefined;
    return connection.isNode;
  }

  #acceptsHost(host: string): boolean {
    if (namesThisMachine(host)) return true;
    this.#front.log.warn({ host }, 'a request is anonymous because its Host is a DNS name; use 127.0.0.1');
    return false;
  }

  #admit(caller: Caller): void {
    if (caller === NODE) return;
    const { requests, streams } = this.#front.quotas;
    this.#release = (this.endless ? streams : requests).take(caller, this.#connection.address);
  }

  async #tunnel(request: ApiRequest, { protocol, socket, head }: Upgrade): Promise<void> {
    this.#answer = 'streaming';
    this.#count(await this.#front.tunnel(request, protocol, socket, head));
  }

  #sendWhole({ status, headers }: ApiResponse, body: Buffer): void {
    if (this.#closed) return;
    const outgoing = outgoingHeaders(headers);
    const bodiless = this.#channel.method === 'HEAD' || status === 204 || status === 304;
    if (!bodiless) outgoing['content-length'] = body.length;
    this.#channel.respond(status, outgoing, false);
    this.#answer = 'whole';
    this.#channel.output.end(bodiless ? undefined : body);
    this.#count(status).value += body.length;
  }

  /** The headers of a list wait for its first bytes, so that one which fails at once gets a proper `Status`. */
  async #stream(response: ApiResponse, body: AsyncIterable<Buffer>): Promise<void> {
    const { output } = this.#channel;
    const { signal } = this.#controller;
    let served = this.endless ? this.#begin(response) : undefined;
    for await (const chunk of body) {
      if (signal.aborted) return;
      served ??= this.#begin(response);
      served.value += chunk.length;
      if (!output.write(chunk)) await this.#drained();
    }
    if (signal.aborted) return;
    if (!served) this.#begin(response);
    output.end();
    this.#controller.abort(OVER);
  }

  #drained(): Promise<unknown> {
    const { output } = this.#channel;
    const { stalls, turns } = this.#front;
    const drain = once(output, 'drain', { signal: this.#controller.signal });
    return this.#request?.caller === NODE ? drain : stalls.during(drain, output).then(() => turns.wait());
  }

  #begin({ status, headers }: ApiResponse): { value: number } {
    this.#controller.signal.throwIfAborted();
    this.#channel.respond(status, outgoingHeaders(headers), this.endless);
    this.#answer = 'streaming';
    return this.#count(status);
  }

  #fail(error: Error): void {
    if (this.#controller.signal.aborted || this.#answer === 'whole') return;
    this.#controller.abort(OVER);
    const { log, traffic } = this.#front;
    const known = error instanceof StatusError;
    if (!known && !this.#channel.input.errored) log.error({ ...this.#fields(), error }, 'a request failed');
    if (this.#answer === 'streaming') {
      traffic.broken++;
      this.#channel.break();
      return;
    }
    const status = known ? error.status : failure(500, 'InternalError', `outpost failed: ${error.message}`);
    const response = statusResponse(status);
    const limited = status.code === 429 || status.code === 413;
    if (limited) log.warn({ address: this.#connection.address, why: status.message }, 'refused a request over a limit');
    const headers = status.code === 429 ? { ...response.headers, 'retry-after': '1' } : response.headers;
    try {
      this.#sendWhole({ ...response, headers }, response.body as Buffer);
      this.#channel.input.resume();
    } catch {
      // The stream was reset in this same turn, and has yet to say so.
      this.#channel.break();
    }
  }

  /** Returns the running count of the bytes served for such requests. */
  #count(status: number): { value: number } {
    const ms = performance.now() - this.#startedAt;
    if (this.#front.logRequests) this.#front.log.debug({ ...this.#fields(), status, ms: +ms.toFixed(1) }, 'answered');
    return this.#front.traffic.count(this.#request, status, ms);
  }

  /** Without the query, which for exec holds a command line. */
  #fields(): object {
    const { method, url } = this.#channel;
    return { method, path: splitUrl(url)[0], agent: this.#request?.agent, caller: this.#request?.caller.kind };
  }
}

function outgoingHeaders(headers: Headers): OutgoingHttpHeaders {
  const outgoing: OutgoingHttpHeaders = {};
  for (const name in headers) if (headers[name] !== undefined && !HOP_BY_HOP.has(name)) outgoing[name] = headers[name];
  return outgoing;
}
