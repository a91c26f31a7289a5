import { once } from 'node:events';
import { type ClientHttp2Session, connect, constants } from 'node:http2';
import type { TLSSocket } from 'node:tls';
import { StatusError } from '../kube/status.ts';
import type { Exchange, Flow } from './exchange.ts';

/** What one stalled watch can make the hub hold, and what one busy watch can have under way. */
const STREAM_WINDOW = 256 << 10;
const SESSION_WINDOW = 8 << 20;
/** The server sends each watch a bookmark a minute, so a session is asked only once those are overdue. */
const OVERDUE_MS = 70_000;
const PING_PATIENCE_MS = 10_000;

/** One HTTP/2 connection. */
class Session {
  readonly #session: ClientHttp2Session;
  readonly #socket: TLSSocket;
  readonly #timer = setInterval(() => this.#inspect(), PING_PATIENCE_MS / 2).unref();
  #streams = 0;
  #bytesRead = 0;
  #quiet = 0;
  #pingedAt: number | undefined;

  constructor(origin: string, socket: TLSSocket, onClose: () => void) {
    const settings = { enablePush: false, initialWindowSize: STREAM_WINDOW };
    this.#socket = socket;
    this.#session = connect(origin, { createConnection: () => socket, settings })
      .on('error', () => socket.destroy())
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

  get hasRoom(): boolean {
    const { closed, destroyed, remoteSettings } = this.#session;
    return !closed && !destroyed && this.#streams < (remoteSettings.maxConcurrentStreams ?? 100);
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
      .on('error', (error) => exchange.fail(error))
      .on('close', () => {
        this.#streams--;
        // A stream that was reset, or that lost its connection, emits `end` too.
        const whole = exchange.status > 0 && stream.readableEnded && stream.rstCode === constants.NGHTTP2_NO_ERROR;
        if (whole) exchange.onResponseEnd();
        else exchange.fail(new Error('the connection has closed'));
      });
  }

  /** Ends the session unless something arrives soon: a NAT may have forgotten it while new connections work. */
  verify(): void {
    if (this.#pingedAt !== undefined || this.#session.destroyed || this.#session.closed) return;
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

  #listen(): void {
    if (this.#socket.bytesRead === this.#bytesRead) return;
    this.#bytesRead = this.#socket.bytesRead;
    this.#quiet = 0;
    this.#pingedAt &&= 0;
  }

  #inspect(): void {
    this.#quiet += PING_PATIENCE_MS / 2;
    this.#listen();
    const unanswered = this.#quiet - (this.#pingedAt ?? this.#quiet) >= PING_PATIENCE_MS;
    // A session that is closing cannot be pinged.
    const worthAsking = this.#streams > 0 && !this.#session.closed;
    if (unanswered || (this.#quiet >= OVERDUE_MS && !worthAsking)) this.destroy(new Error('the connection is silent'));
    else if (this.#quiet >= OVERDUE_MS) this.verify();
  }
}

/** HTTP/2 connections of one identity to one server, for requests with a whole body or none. Each is filled before the next is opened. */
export class Sessions {
  readonly #origin: string;
  readonly #dial: (signal: AbortSignal) => Promise<TLSSocket>;
  readonly #overHttp1: (exchange: Exchange) => void;
  readonly #sessions = new Set<Session>();
  #waiting: Exchange[] = [];
  #opening: AbortController | undefined;
  /** A load balancer in front of the server speaks only HTTP/1.1. */
  #declined = false;

  constructor(
    origin: string,
    dial: (signal: AbortSignal) => Promise<TLSSocket>,
    overHttp1: (exchange: Exchange) => void,
  ) {
    this.#origin = origin;
    this.#dial = dial;
    this.#overHttp1 = overHttp1;
  }

  get inUse(): boolean {
    return this.#sessions.size > 0 || this.#opening !== undefined;
  }

  send(exchange: Exchange, reused = true): void {
    const session = [...this.#sessions].find((open) => open.hasRoom);
    if (session) {
      exchange.reused = reused;
      try {
        session.send(exchange);
      } catch (error) {
        const { name, message } = error as Error;
        // `node:http2` throws a TypeError for a header that it may not send.
        exchange.fail(name === 'TypeError' ? new StatusError(400, 'BadRequest', message) : new Error(message));
      }
    } else if (this.#declined) {
      this.#overHttp1(exchange);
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
      socket = await this.#dial(this.#opening.signal);
      this.#declined = socket.alpnProtocol !== 'h2';
      if (this.#declined) socket.destroy();
      else {
        const session: Session = new Session(this.#origin, socket, () => this.#sessions.delete(session));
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
