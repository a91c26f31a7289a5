import type { Readable } from 'node:stream';
import type { TLSSocket } from 'node:tls';
import Client from 'undici/lib/dispatcher/client.js';
import type { ApiRequest } from '../kube/handler.ts';
import { renewsLease } from '../kube/request.ts';
import type { Exchange } from './exchange.ts';

/** A burst waits for whichever connection comes free first, since each handshake costs kilobytes. */
const MAX_DIALS = 4;
/** kube-apiserver closes an idle connection after 90 s, and a write must not meet that. */
const IDLE_MS = 80_000;
const SPARE_MS = 5000;

interface Connection {
  readonly socket: TLSSocket;
  readonly client: Client;
  /** It has not been used since the last sweep. */
  spare: boolean;
}

/** HTTP/1.1 connections of one identity to one server. There is no cap, so long streams hold nobody up. */
export class Pool {
  readonly #origin: string;
  readonly #dial: (signal: AbortSignal) => Promise<TLSSocket>;
  /** The last used comes last. */
  #idle: Connection[] = [];
  #waiting: Exchange[] = [];
  #dials = new Set<AbortController>();
  #sweeper: NodeJS.Timeout | undefined;

  constructor(origin: string, dial: (signal: AbortSignal) => Promise<TLSSocket>) {
    this.#origin = origin;
    this.#dial = dial;
  }

  get hasRoom(): boolean {
    return this.#idle.length > 0;
  }

  send(exchange: Exchange): void {
    const connection = this.#idle.pop();
    if (connection) {
      exchange.reused = true;
      this.#dispatch(connection, exchange);
      return;
    }
    if (renewsLease(exchange.outgoing.request)) this.#waiting.unshift(exchange);
    else this.#waiting.push(exchange);
    this.#grow();
  }

  dropIdle(): void {
    for (const { socket } of this.#idle.splice(0)) socket.destroy();
  }

  /** Gives up the connections that carry nothing, open or still opening. */
  drop(): void {
    this.dropIdle();
    for (const dial of this.#dials) dial.abort();
    this.#dials = new Set();
    this.#grow();
  }

  #grow(): void {
    this.#waiting = this.#waiting.filter((exchange) => !exchange.over);
    while (this.#dials.size < Math.min(this.#waiting.length, MAX_DIALS)) void this.#open();
  }

  async #open(): Promise<void> {
    const dial = new AbortController();
    this.#dials.add(dial);
    try {
      const socket = await this.#dial(dial.signal);
      const connection = { socket, client: clientOn(socket, this.#origin), spare: false };
      socket.on('close', () => {
        this.#idle = this.#idle.filter((idle) => idle !== connection);
      });
      // undici minds a connection only from its first request on.
      socket.setTimeout(IDLE_MS, () => socket.destroy());
      this.#release(connection);
    } catch (error) {
      if (!dial.signal.aborted) for (const exchange of this.#waiting.splice(0)) exchange.fail(error as Error);
    }
    this.#dials.delete(dial);
    this.#grow();
  }

  #dispatch(connection: Connection, exchange: Exchange): void {
    const { request, path, headers, upgrade } = exchange.outgoing;
    connection.spare = false;
    exchange.socket = connection.socket;
    if (connection.socket.timeout) connection.socket.setTimeout(0);
    exchange.onOver = (clean): void => {
      // undici is inside its parser here, and takes the next request only once it has left.
      if (clean) queueMicrotask(() => this.#release(connection));
      else queueMicrotask(() => void connection.client.destroy());
    };
    const options = { method: request.method, path, headers, body: bodyOf(request), upgrade };
    connection.client.dispatch(options, exchange);
  }

  #release(connection: Connection): void {
    if (connection.socket.destroyed) return;
    let next = this.#waiting.shift();
    while (next?.over) next = this.#waiting.shift();
    if (next) {
      this.#dispatch(connection, next);
      return;
    }
    this.#idle.push(connection);
    if (this.#idle.length > 1) this.#sweeper ??= setTimeout(() => this.#sweep(), SPARE_MS).unref();
  }

  /** Closes what a burst has left behind. */
  #sweep(): void {
    for (const idle of this.#idle.slice(0, -1)) {
      if (idle.spare) idle.socket.destroy();
      idle.spare = true;
    }
    this.#idle = this.#idle.filter((idle) => !idle.socket.destroyed);
    this.#sweeper = this.#idle.length > 1 ? this.#sweeper?.refresh() : undefined;
  }
}

/** undici destroys a stream when an attempt fails, though it has read nothing. A bare iterable can be offered again. */
function bodyOf({ body }: ApiRequest): Buffer | Readable | undefined {
  if (body === undefined || Buffer.isBuffer(body)) return body;
  return { [Symbol.asyncIterator]: () => body[Symbol.asyncIterator]() } as Readable;
}

/** A client that has this one connection and never opens another, so it cannot send a request again by itself. */
function clientOn(socket: TLSSocket, origin: string): Client {
  let used = false;
  return new Client(origin, {
    connect(_options, done): void {
      queueMicrotask(() => {
        if (used || socket.destroyed) done(new Error('the connection has closed'), null);
        else done(null, socket);
        used = true;
      });
    },
    allowH2: false,
    keepAliveTimeout: IDLE_MS,
    headersTimeout: 0,
    bodyTimeout: 0,
    // Admission warnings come as headers.
    maxHeaderSize: 256 << 10,
  });
}
