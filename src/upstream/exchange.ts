import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { type ApiRequest, type ApiResponse, type Headers, HOP_BY_HOP } from '../kube/handler.ts';
import { isLongRunning } from '../kube/request.ts';
import { ConnectionError, StatusError } from '../kube/status.ts';

/** An answer up to this size is handed on whole. Past it, this much may wait for a slow reader. */
const HELD_BYTES = 64 << 10;
/** What one stalled answer can make its connection hold, and what one busy watch can have under way. */
export const STREAM_WINDOW = 256 << 10;
const NO_BYTES = Buffer.alloc(0);

/** A request as it goes upstream. */
export interface Outgoing {
  readonly request: ApiRequest;
  readonly path: string;
  readonly headers: Headers;
  /** The protocol to switch to. */
  readonly upgrade?: string;
  /** It will be sent again if this attempt is given up. */
  readonly retriable?: boolean;
  /** The server has accepted its credentials before, and so will not close a shared connection because of them. */
  readonly accepted?: boolean;
  /** The attempt before this one, which failed. */
  readonly after?: Exchange;
  /** Throws what the reader of a body is to get where the connection fails under it. */
  readonly explain?: (error: ConnectionError) => Promise<never>;
  /** Sums the bytes of the answer's body. */
  readonly received: { value: number };
}

export interface Answer extends ApiResponse {
  /** The connection, after a 101. */
  readonly socket?: Duplex;
}

/** A connection's hold on the answer that it carries. */
export interface Flow {
  pause(): void;
  resume(): void;
  abort(reason: Error): void;
}

/**
 * One attempt at a request. The connection drives it through the `on…` methods, which are undici's handler, and it is
 * the body of an answer that is too long to be handed on whole.
 */
export class Exchange implements AsyncIterableIterator<Buffer> {
  readonly outgoing: Outgoing;
  readonly answer: Promise<Answer>;
  /** It may have reached the server. */
  sent = false;
  /** Its connection was open before, and may have died unnoticed. */
  reused = false;
  /** Its HTTP/2 stream was reset or refused, on a connection that had not failed. */
  reset = false;
  /** The connection, if it has one to itself. */
  socket: Socket | undefined;
  /** Milliseconds for which it has waited for the server's next bytes. */
  silence = 0;
  status = 0;
  over = false;
  /** Called once, when its connection has no more to do with it. */
  onOver: ((clean: boolean) => void) | undefined;

  readonly #owed: Set<Exchange>;
  #settle: { resolve(answer: Answer): void; reject(error: Error): void } | undefined;
  #reader: ((result: IteratorResult<Buffer> | Promise<never>) => void) | undefined;
  #flow: Flow | undefined;
  #headers: Headers = {};
  #chunks: Buffer[] = [];
  #size = 0;
  #error: Error | undefined;

  /** It is in `owed` for as long as the server's silence would be a bad sign. */
  constructor(outgoing: Outgoing, owed: Set<Exchange>) {
    this.outgoing = outgoing;
    this.#owed = owed.add(this);
    this.answer = new Promise((resolve, reject) => {
      this.#settle = { resolve, reject };
    });
    outgoing.request.signal.addEventListener('abort', this);
  }

  /** It waits for its reader, not for the server. */
  get paused(): boolean {
    return this.#size >= HELD_BYTES;
  }

  /** The signal's listener. */
  handleEvent(): void {
    this.fail(this.outgoing.request.signal.reason);
  }

  fail(error: Error): void {
    if (this.over) return;
    const { signal } = this.outgoing.request;
    const plain = signal.aborted || error instanceof StatusError;
    this.#error = plain ? error : new ConnectionError(error.message, { cause: error, sent: this.sent });
    this.#end(false);
    this.#flow?.abort(this.#error);
    this.#settle?.reject(this.#error);
    this.#reader?.(this.#failure());
  }

  onRequestStart(flow: Flow): void {
    this.#flow = flow;
    this.sent = true;
    if (this.#error) flow.abort(this.#error);
  }

  onRequestUpgrade(_flow: Flow, status: number, headers: Headers, socket: Duplex): void {
    this.#end(false);
    this.#settle?.resolve({ status, headers, body: NO_BYTES, socket });
  }

  onResponseStart(_flow: Flow, status: number, headers: Record<string, string | string[] | undefined>): void {
    this.silence = 0;
    if (status < 200) return;
    for (const name in headers) if (HOP_BY_HOP.has(name)) delete headers[name];
    this.status = status;
    this.#headers = headers;
    if (status < 300 && isLongRunning(this.outgoing.request)) {
      this.#owed.delete(this);
      this.#handOn(this);
    }
  }

  onResponseData(flow: Flow, chunk: Buffer): void {
    if (this.over) return;
    this.silence = 0;
    this.outgoing.received.value += chunk.length;
    this.#chunks.push(chunk);
    this.#size += chunk.length;
    if (this.#reader) {
      this.#reader({ done: false, value: this.#chunks.pop() as Buffer });
      this.#reader = undefined;
      this.#size = 0;
    } else if (this.paused) {
      flow.pause();
      this.#handOn(this);
    }
    if (this.#size > 0) this.outgoing.request.meter?.hold(this, this.#size + (this.paused ? STREAM_WINDOW : 0));
  }

  onResponseEnd(): void {
    if (this.over) return;
    this.#end(true);
    if (this.#settle) this.#handOn(this.#take());
    this.#reader?.({ done: true, value: undefined });
  }

  onResponseError(_flow: Flow, error: Error & { code?: string }): void {
    const clients = ['UND_ERR_INVALID_ARG', 'UND_ERR_NOT_SUPPORTED', 'UND_ERR_REQ_CONTENT_LENGTH_MISMATCH'];
    this.fail(clients.includes(error.code ?? '') ? new StatusError(400, 'BadRequest', error.message) : error);
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  next(): Promise<IteratorResult<Buffer>> {
    if (this.#chunks.length > 0) {
      const { paused } = this;
      const value = this.#take();
      if (paused && !this.over) this.#flow?.resume();
      return Promise.resolve({ done: false, value });
    }
    if (this.#error) return this.#failure();
    if (this.over) return Promise.resolve({ done: true, value: undefined });
    return new Promise((resolve) => {
      this.#reader = resolve;
    });
  }

  async return(): Promise<IteratorResult<Buffer>> {
    if (!this.over) this.fail(new Error('the answer is no longer read'));
    this.outgoing.request.meter?.hold(this, 0);
    return { done: true, value: undefined };
  }

  #failure(): Promise<never> {
    const error = this.#error;
    return (error instanceof ConnectionError && this.outgoing.explain?.(error)) || Promise.reject(error);
  }

  #take(): Buffer {
    const bytes = this.#chunks.length === 1 ? (this.#chunks[0] as Buffer) : Buffer.concat(this.#chunks, this.#size);
    this.#chunks = [];
    this.#size = 0;
    this.outgoing.request.meter?.hold(this, 0);
    return bytes;
  }

  #handOn(body: Answer['body']): void {
    this.#settle?.resolve({ status: this.status, headers: this.#headers, body, meter: this.outgoing.request.meter });
    this.#settle = undefined;
  }

  #end(clean: boolean): void {
    this.over = true;
    this.#owed.delete(this);
    this.outgoing.request.signal.removeEventListener('abort', this);
    this.onOver?.(clean);
  }
}
