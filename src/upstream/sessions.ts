import { once } from 'node:events';
import { type ClientHttp2Session, connect, constants } from 'node:http2';
import type { TLSSocket } from 'node:tls';
import { isConnected } from '../base/net.ts';
import { type Exchange, type Flow, STREAM_WINDOW } from './exchange.ts';

const SESSION_WINDOW = 8 << 20;
/** The server sends each watch a bookmark a minute, so a session is asked only once those are overdue. */
const OVERDUE_MS = 70_000;
const PING_TIMEOUT_MS = 10_000;
/** Each admission warning is a header. */
const MAX_HEADERS = 1024;

export interface SessionsOptions {
  readonly origin: string;
  dial(signal: AbortSignal): Promise<TLSSocket>;
  /** Takes the requests that HTTP/2 cannot carry. */
  overHttp1(exchange: Exchange): void;
  /** A connection has left a PING unanswered. */
  onSilent(): void;
}

/** One HTTP/2 connection. */
class Session {
  readonly #session: ClientHttp2Session;
  readonly #socket: TLSSocket;
  readonly #onSilent: () => void;
  readonly #timer = setInterval(() => this.#inspect(), PING_TIMEOUT_MS / 2).unref();
  #streams = 0;
  #bytesRead = 0;
  #quiet = 0;
  #pingedAt: number | undefined;

  constructor({ origin, onSilent }: SessionsOptions, socket: TLSSocket, onClose: () => void) {
    const settings = { enablePush: false, initialWindowSize: STREAM_WINDOW };
    this.#socket = socket;
    this.#onSilent = onSilent;
    this.#session = connect(origin, { createConnection: () => socket, settings, maxHeaderListPairs: MAX_HEADERS })
      .on('error', () => socket.destroy())
      .on('goaway', () => queueMicrotask(() => this.#closeIfSpent()))
      .on('close', () => {
        clearInterval(this.#timer);
        onClose();
      });
  }

  /** Waits for the server's limit on streams, past which `node:http2` queues them without a word. */
  async open(signal: AbortSignal): Promise<void> {
    const closed = once(this.#session, 'close').then(() => Promise.reject(new Error('the connection has closed')));
    await Promise.race([once(this.#session, 'remoteSettings', { signal }), closed]);
    this.#session.setLocalWindowSize(SESSION_WINDOW);
  }

  get isOpen(): boolean {
    return !this.#session.closed && !this.#session.destroyed;
  }

  get hasRoom(): boolean {
    return this.isOpen && this.#streams < (this.#session.remoteSettings.maxConcurrentStreams ?? 100);
  }

  send(exchange: Exchange): void {
    const { request, path, headers } = exchange.outgoing;
    const body = request.verb === 'watch' ? undefined : request.body;
    const head = { ...headers, 'content-length': undefined, ':method': request.method, ':path': path };
    const stream = this.#session.request(head, { endStream: body === undefined });
    if (body) stream.end(body as Buffer);
    const flow: Flow = {
      pause: () => stream.pause(),
      resume: () => stream.resume(),
      abort: () => stream.destroy(),
    };
    this.#streams++;
    exchange.onRequestStart(flow);
    stream
      .on('response', ({ ':status': status = 0, ...rest }) => exchange.onResponseStart(flow, status, rest))
      .on('data', (chunk: Buffer) => exchange.onResponseData(flow, chunk))
      .on('error', (error: NodeJS.ErrnoException) => {
        exchange.reset = error.code === 'ERR_HTTP2_STREAM_ERROR';
        // The server promises that it has done nothing with a stream that it refuses, as it does after a GOAWAY.
        if (stream.rstCode === constants.NGHTTP2_REFUSED_STREAM) exchange.sent = false;
        exchange.fail(error);
      })
      .on('close', () => {
        this.#streams--;
        // A stream that was reset, or that lost its connection, emits `end` too.
        const whole = exchange.status > 0 && stream.readableEnded && stream.rstCode === constants.NGHTTP2_NO_ERROR;
        if (whole) exchange.onResponseEnd();
        else exchange.fail(new Error('the connection has closed'));
        this.#closeIfSpent();
      });
  }

  /** Ends the session unless something arrives soon: a NAT may have forgotten it while new connections work. */
  verify(): void {
    if (this.#pingedAt !== undefined || !this.isOpen) return;
    this.#listen();
    this.#pingedAt = this.#quiet;
    this.#session.ping(() => {
      this.#pingedAt = undefined;
    });
  }

  /** Takes no more requests, and ends after those that it has. */
  retire(reason: Error): void {
    if (this.#streams === 0) this.destroy(reason);
    else this.#session.close();
  }

  destroy(reason: Error): void {
    this.#session.destroy(reason);
    this.#socket.destroy();
  }

  /**
   * After a GOAWAY and the last stream, `node:http2` stops reading and ignores a failed write. Were the connection
   * reset just then, its socket would stay open for good.
   */
  #closeIfSpent(): void {
    if (this.#streams === 0 && !this.isOpen) this.#socket.destroy();
  }

  #listen(): void {
    if (this.#socket.bytesRead === this.#bytesRead) return;
    this.#bytesRead = this.#socket.bytesRead;
    this.#quiet = 0;
    this.#pingedAt &&= 0;
  }

  #inspect(): void {
    this.#quiet += PING_TIMEOUT_MS / 2;
    this.#listen();
    const unanswered = this.#quiet - (this.#pingedAt ?? this.#quiet) >= PING_TIMEOUT_MS;
    // A session that is closing cannot be pinged.
    const worthAsking = this.#streams > 0 && !this.#session.closed;
    const silent = unanswered || (this.#quiet >= OVERDUE_MS && !worthAsking);
    if (silent || !isConnected(this.#socket)) this.destroy(new Error('the connection is silent'));
    else if (this.#quiet >= OVERDUE_MS) this.verify();
    if (unanswered) this.#onSilent();
  }
}

/** HTTP/2 connections of one identity to one server, for requests with a whole body or none. Each is filled before the next is opened. */
export class Sessions {
  readonly #options: SessionsOptions;
  readonly #sessions = new Set<Session>();
  #waiting: Exchange[] = [];
  #opening: AbortController | undefined;
  /** A load balancer in front of the server speaks only HTTP/1.1. */
  #declined = false;

  constructor(options: SessionsOptions) {
    this.#options = options;
  }

  get inUse(): boolean {
    return this.#sessions.size > 0 || this.#opening !== undefined;
  }

  get isOpen(): boolean {
    return [...this.#sessions].some((session) => session.isOpen);
  }

  get hasRoom(): boolean {
    return [...this.#sessions].some((session) => session.hasRoom);
  }

  send(exchange: Exchange, reused = true): void {
    const session = [...this.#sessions].find((open) => open.hasRoom);
    if (session) {
      exchange.reused = reused;
      try {
        session.send(exchange);
      } catch (error) {
        // `node:http2` throws a TypeError for a header that it may not send.
        exchange.reused = false;
        if ((error as Error).name === 'TypeError') this.#options.overHttp1(exchange);
        else exchange.fail(error as Error);
      }
    } else if (this.#declined) {
      this.#options.overHttp1(exchange);
    } else {
      this.#waiting.push(exchange);
      if (!this.#opening) void this.#open();
    }
  }

  verify(): void {
    for (const session of this.#sessions) session.verify();
  }

  /** Later requests get a new connection. Those under way are cut, or with `retire` left to finish. */
  drop(reason: Error, how: 'destroy' | 'retire'): void {
    this.#declined = false;
    this.#opening?.abort(reason);
    for (const session of this.#sessions) session[how](reason);
  }

  async #open(): Promise<void> {
    this.#opening = new AbortController();
    let socket: TLSSocket | undefined;
    try {
      socket = await this.#options.dial(this.#opening.signal);
      this.#declined = socket.alpnProtocol !== 'h2';
      if (this.#declined) socket.destroy();
      else {
        const session: Session = new Session(this.#options, socket, () => this.#sessions.delete(session));
        await session.open(this.#opening.signal);
        this.#sessions.add(session);
        if (!session.hasRoom) throw new Error('the server allows no streams');
      }
    } catch (error) {
      socket?.destroy();
      const { aborted, reason } = this.#opening.signal;
      for (const exchange of this.#waiting) exchange.fail(aborted ? reason : error);
    }
    this.#opening = undefined;
    for (const exchange of this.#waiting.splice(0)) if (!exchange.over) this.send(exchange, false);
  }
}
