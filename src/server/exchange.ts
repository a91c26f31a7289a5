import { once } from 'node:events';
import type { OutgoingHttpHeaders } from 'node:http';
import type { Duplex } from 'node:stream';
import type { Clock } from '../base/clock.ts';
import type { Log } from '../base/telemetry.ts';
import { TooLargeForProtobuf } from '../kube/body.ts';
import {
  type ApiRequest,
  type ApiResponse,
  type Caller,
  type Handler,
  type Headers,
  HOP_BY_HOP,
  header,
  statusResponse,
} from '../kube/handler.ts';
import { agentOf, isLongRunning, parseRequestInfo, type RequestInfo, renewsLease, splitUrl } from '../kube/request.ts';
import { failure, StatusError } from '../kube/status.ts';
import { type Account, OVER, type Spender } from './budget.ts';
import type { Channel, Upgrade } from './channel.ts';
import type { Connection, Connections, OpenRequest } from './connections.ts';
import type { FairScheduler } from './fair-scheduler.ts';
import { ANONYMOUS, NODE, namesThisMachine, readHead } from './head.ts';
import { COSTS, LIMITS, type Quota, type Stalls, tokenOf } from './limits.ts';
import type { PeerCredentials } from './peer-credentials/peers.ts';
import { receiveBody } from './request-body.ts';
import type { Traffic } from './traffic.ts';

/** Takes over the client's socket, and resolves to the status when it has done with it. */
export type Tunnel = (request: ApiRequest, protocol: string, client: Duplex, head: Buffer) => Promise<number>;

/** What all exchanges share. */
export interface ServerContext {
  readonly handle: Handler;
  readonly tunnel: Tunnel;
  readonly peers: PeerCredentials;
  readonly connections: Connections;
  readonly quotas: { readonly requests: Quota; readonly streams: Quota };
  readonly scheduler: FairScheduler;
  readonly stalls: Stalls;
  readonly traffic: Traffic;
  readonly log: Log;
  readonly clock: Clock;
  readonly logRequests: boolean;
}

const NO_MEMORY = new StatusError(
  429,
  'TooManyRequests',
  `outpost holds at most ${LIMITS.memoryBytes >> 20} MiB for pods, and this caller holds the most of it`,
);
/** TLS copies what it is given, so a pod gets no more than this before it has read the last. */
const SLICE_BYTES = 128 << 10;

/** One request's life: who asks what, the answer, and the end of everything that it opened. */
export class ClientExchange implements OpenRequest, Spender {
  endless = false;
  token = '';
  accepted = false;
  readonly cuttable = true;
  readonly #context: ServerContext;
  readonly #connection: Connection;
  readonly #channel: Channel;
  readonly #controller: AbortController;
  readonly #startedAt: number;
  #request: ApiRequest | undefined;
  #release: (() => void) | undefined;
  #isNode = false;
  #account: Account | undefined;
  /** `whole` is an answer that left nothing open behind it. */
  #answer: 'none' | 'streaming' | 'whole' = 'none';
  #closed = false;

  constructor(context: ServerContext, connection: Connection, channel: Channel) {
    this.#context = context;
    this.#startedAt = context.clock.now();
    this.#connection = connection;
    this.#channel = channel;
    this.#controller = connection.spareController ?? new AbortController();
    connection.spareController = undefined;
    context.connections.begin(connection, this);
  }

  get address(): string {
    return this.#connection.address;
  }

  async run(): Promise<void> {
    const { method, url, rawHeaders, input, bodyFollows, upgrade } = this.#channel;
    try {
      const { headers, impersonating, host, chunked, caller: given } = readHead(rawHeaders);
      const info = parseRequestInfo(method, url);
      const isNode = given === undefined && (this.#connection.isNode ?? (await this.#lookUp()));
      const caller = given ?? (isNode && this.#acceptsHost(host) ? NODE : ANONYMOUS);
      if (this.#closed) return;
      this.endless = upgrade !== undefined || isLongRunning(info);
      const length = headers['content-length'] === undefined ? undefined : Number(headers['content-length']);
      // What follows `proxy` goes to a pod or a Service, which may take any size. No stage keeps it.
      const passesBy = info.target?.subresource === 'proxy';
      this.#isNode = caller === NODE;
      if (caller !== NODE) this.#admit(caller, info, passesBy || !length || length > LIMITS.bodyBytes ? 0 : length);
      const turn = caller !== NODE && this.#context.scheduler.wait();
      if (turn) await turn;
      const { signal } = this.#controller;
      if (this.#closed || signal.aborted) return;

      const { verb, target, options, query } = info;
      const meter = this.#account;
      const hasBody = !upgrade && (length === undefined ? chunked || bodyFollows : length > 0);
      const limit = passesBy ? Number.POSITIVE_INFINITY : LIMITS.bodyBytes;
      let body = hasBody ? await receiveBody(input, length, limit, signal, passesBy ? undefined : meter) : undefined;
      if (caller !== NODE && body && !Buffer.isBuffer(body)) body = this.#context.scheduler.pace(body);
      const agent = agentOf(header(headers, 'user-agent'));
      this.#request = {
        method,
        url,
        verb,
        target,
        options,
        query,
        headers,
        body,
        agent,
        caller,
        impersonating,
        signal,
        meter,
      };

      if (upgrade) await this.#tunnel(this.#request, upgrade);
      else if (this.#isNode && renewsLease(info))
        await this.#context.scheduler.duringRenewal(this.#serve(this.#request));
      else await this.#serve(this.#request);
    } catch (error) {
      this.#fail(error as Error);
    }
  }

  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    // A pod can drop a thousand watches or uploads at once.
    const underWay = this.#account && this.#answer !== 'whole' && !this.#controller.signal.aborted;
    const turn = underWay && this.#context.scheduler.wait();
    if (turn) void turn.then(() => this.#letGo());
    else this.#letGo();
  }

  stop(): void {
    if (this.#answer === 'streaming' && this.#request?.verb === 'watch') this.#channel.output.end();
    else this.#fail(new StatusError(503, 'ServiceUnavailable', 'outpost is stopping'));
    this.#controller.abort(OVER);
  }

  /** The budget needs its memory. A client repeats a request after a 429, so a write that has left never gets one. */
  cut(): void {
    const repeatable = !this.#request || (this.#request.method === 'GET' && !this.#channel.upgrade);
    if (this.#answer === 'none' && repeatable && !this.#closed) {
      this.#fail(NO_MEMORY);
      return;
    }
    this.#context.log.warn({ address: this.address, why: NO_MEMORY.message }, 'cut off a request over a limit');
    this.#controller.abort(OVER);
    this.#channel.drop();
  }

  turn(): Promise<void> | undefined {
    return this.#context.scheduler.wait();
  }

  #letGo(): void {
    if (this.#answer !== 'whole') this.#controller.abort(OVER);
    if (!this.#controller.signal.aborted) this.#connection.spareController = this.#controller;
    this.#release?.();
    this.#account?.close();
    this.#context.connections.end(this.#connection, this);
  }

  async #lookUp(): Promise<boolean | undefined> {
    const connection = this.#connection;
    connection.lookup ??= this.#context.peers.isNode(connection.socket);
    connection.isNode = await connection.lookup;
    connection.lookup = undefined;
    return connection.isNode;
  }

  #acceptsHost(host: string): boolean {
    if (namesThisMachine(host)) return true;
    this.#context.log.warn({ host }, 'a request is anonymous because its Host is a DNS name; use 127.0.0.1');
    return false;
  }

  #admit(caller: Caller, { verb }: RequestInfo, bodyBytes: number): void {
    const { requests, streams } = this.#context.quotas;
    this.token = tokenOf(caller, this.address);
    this.#release = (this.endless ? streams : requests).take(this.token);
    const { rawHeaders, url } = this.#channel;
    // The head is kept as it came and as it goes upstream, and each of its strings has a cost of its own.
    const headBytes = rawHeaders.reduce((sum, text) => sum + text.length + 32, url.length);
    this.#charge((verb === 'watch' ? COSTS.watch : COSTS.request) + 2 * headBytes + bodyBytes);
  }

  #charge(bytes: number): void {
    const { budget } = this.#context.connections;
    this.#account?.close();
    this.#account = budget.open(this, bytes);
    budget.enforce();
  }

  async #serve(request: ApiRequest): Promise<void> {
    const response = await this.#context.handle(request);
    const { status, headers, body } = response;
    if (this.#closed || request.signal.aborted) return;
    this.accepted = status < 300;
    if (!Buffer.isBuffer(body)) return this.#stream(response, body).catch((error) => this.#againInJson(request, error));
    if (this.#isNode || body.length <= SLICE_BYTES) return this.#sendWhole(response, body);
    return this.#stream({ status, headers: { ...headers, 'content-length': String(body.length) }, body }, only(body));
  }

  /** Clients decode by Content-Type, and all of them read JSON. */
  #againInJson(request: ApiRequest, error: Error): Promise<void> {
    const first = request === this.#request && request.method === 'GET' && this.#answer === 'none';
    if (!(error instanceof TooLargeForProtobuf && first)) throw error;
    const accept = header(request.headers, 'accept').replaceAll('vnd.kubernetes.protobuf', 'json');
    return this.#serve({ ...request, headers: { ...request.headers, accept } });
  }

  async #tunnel(request: ApiRequest, { protocol, socket, head }: Upgrade): Promise<void> {
    this.#answer = 'streaming';
    this.#count(await this.#context.tunnel(request, protocol, socket, head));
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
    // Less than this is within the request's own cost.
    if (body.buffer.byteLength > 16 << 10) this.#account?.hold(body.buffer, body.buffer.byteLength);
  }

  /** The headers of a list wait for its first bytes, so that one which fails at once gets a proper `Status`. */
  async #stream(response: ApiResponse, body: AsyncIterable<Buffer>): Promise<void> {
    const { signal } = this.#controller;
    const chunks = body[Symbol.asyncIterator]();
    let served = this.endless ? this.#begin(response) : undefined;
    // A loop's variable would keep the last chunk of a watch in memory until the next one came.
    const pass = async ({ done, value: chunk }: IteratorResult<Buffer>): Promise<boolean> => {
      if (done || signal.aborted) return false;
      served ??= this.#begin(response);
      served.value += chunk.length;
      await this.#write(chunk);
      return !signal.aborted;
    };
    try {
      while (await chunks.next().then(pass));
    } finally {
      await chunks.return?.();
    }
    if (signal.aborted) return;
    if (!served) this.#begin(response);
    this.#channel.output.end();
    this.#controller.abort(OVER);
  }

  /** Undefined where the client has room for more. */
  #write(chunk: Buffer): Promise<unknown> | undefined {
    const { output } = this.#channel;
    if (this.#isNode)
      return output.write(chunk) ? undefined : once(output, 'drain', { signal: this.#controller.signal });
    if (chunk.length <= SLICE_BYTES && output.write(chunk)) return undefined;
    return this.#writeSlowly(chunk, this.#account as Account);
  }

  /** A small chunk has been written already. */
  async #writeSlowly(chunk: Buffer, account: Account): Promise<void> {
    const { output } = this.#channel;
    // A slice keeps all of its buffer alive, and readers of a shared view are sent the same one.
    account.hold(chunk.buffer, chunk.buffer.byteLength);
    if (chunk.length <= SLICE_BYTES) await this.#drained();
    else {
      account.hold(output, SLICE_BYTES);
      for (let at = 0; at < chunk.length && !this.#controller.signal.aborted; at += SLICE_BYTES) {
        if (!output.write(chunk.subarray(at, at + SLICE_BYTES))) await this.#drained();
      }
      account.hold(output, 0);
    }
    account.hold(chunk.buffer, 0);
  }

  #drained(): Promise<unknown> {
    const { output } = this.#channel;
    const { stalls, scheduler } = this.#context;
    const drain = once(output, 'drain', { signal: this.#controller.signal });
    return stalls.during(drain, output).then(() => scheduler.wait());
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
    const { log, traffic } = this.#context;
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
      this.#channel.input.removeAllListeners('data').resume();
      // A pod can leave its refusals unread too.
      if (!this.#isNode && !this.#closed && !this.#connection.isNode) this.#charge(COSTS.refusal);
    } catch {
      // The stream was reset in this same turn, and has yet to say so.
      this.#channel.break();
    }
  }

  /** Returns the running count of the bytes served for such requests. */
  #count(status: number): { value: number } {
    const ms = this.#context.clock.now() - this.#startedAt;
    if (this.#context.logRequests)
      this.#context.log.debug({ ...this.#fields(), status, ms: +ms.toFixed(1) }, 'answered');
    return this.#context.traffic.count(this.#request, status, ms);
  }

  /** Without the query, which for exec holds a command line. */
  #fields(): object {
    const { method, url } = this.#channel;
    return { method, path: splitUrl(url)[0], agent: this.#request?.agent, caller: this.#request?.caller.kind };
  }
}

async function* only(chunk: Buffer): AsyncGenerator<Buffer> {
  yield chunk;
}

function outgoingHeaders(headers: Headers): OutgoingHttpHeaders {
  const outgoing: OutgoingHttpHeaders = {};
  for (const name in headers) if (headers[name] !== undefined && !HOP_BY_HOP.has(name)) outgoing[name] = headers[name];
  return outgoing;
}
