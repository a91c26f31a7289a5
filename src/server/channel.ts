import { type IncomingMessage, type OutgoingHttpHeaders, type ServerResponse, STATUS_CODES } from 'node:http';
import type { ServerHttp2Stream } from 'node:http2';
import type { Duplex, Readable, Writable } from 'node:stream';

/** One request and the way back to its client, in whichever protocol. */
export interface Channel {
  readonly method: string;
  readonly url: string;
  readonly rawHeaders: readonly string[];
  readonly input: Readable;
  /** Emits `close` when the answer is out or the client has left. */
  readonly output: Writable;
  /** A body follows, though no header may say so. */
  readonly bodyFollows?: boolean;
  readonly upgrade?: Upgrade;
  /** `now` is for an answer whose first bytes may be long in coming. */
  respond(status: number, headers: OutgoingHttpHeaders, now: boolean): void;
  /** Ends the answer so that no client takes it for whole. */
  break(): void;
  /** As `break`, and drops what has not been sent yet. */
  drop(): void;
}

export interface Upgrade {
  readonly protocol: string;
  readonly socket: Duplex;
  readonly head: Buffer;
}

export class Http1Channel implements Channel {
  readonly method: string;
  readonly url: string;
  readonly rawHeaders: string[];

  constructor(
    readonly input: IncomingMessage,
    readonly output: ServerResponse,
  ) {
    this.method = input.method as string;
    this.url = input.url as string;
    this.rawHeaders = input.rawHeaders;
  }

  respond(status: number, headers: OutgoingHttpHeaders, now: boolean): void {
    this.output.writeHead(status, headers);
    if (now) this.output.flushHeaders();
  }

  break(): void {
    this.input.socket.destroySoon();
  }

  drop(): void {
    this.input.socket.destroy();
  }
}

export class Http2Channel implements Channel {
  readonly input: ServerHttp2Stream;
  readonly bodyFollows: boolean;

  constructor(
    readonly output: ServerHttp2Stream,
    readonly method: string,
    readonly url: string,
    readonly rawHeaders: string[],
  ) {
    this.input = output;
    this.bodyFollows = !output.endAfterHeaders;
  }

  respond(status: number, headers: OutgoingHttpHeaders): void {
    headers[':status'] = status;
    this.output.respond(headers);
  }

  break(): void {
    // `close` with an error code can still send a clean end first.
    this.output.destroy(new Error('the answer was cut short'));
  }

  drop(): void {
    this.break();
  }
}

/** Node.js has let go of an upgrade's socket, so a refusal is written to it by hand. */
export function upgradeChannel(raw: IncomingMessage, socket: Duplex, head: Buffer): Channel {
  socket.allowHalfOpen = true;
  return {
    method: raw.method as string,
    url: raw.url as string,
    rawHeaders: raw.rawHeaders,
    input: raw,
    output: socket,
    upgrade: { protocol: raw.headers.upgrade ?? '', socket, head },
    respond(status, headers): void {
      const lines = Object.entries({ ...headers, connection: 'close' }).map(([name, value]) => `${name}: ${value}\r\n`);
      socket.write(`HTTP/1.1 ${status} ${STATUS_CODES[status]}\r\n${lines.join('')}\r\n`);
      socket.once('finish', () => socket.destroy());
    },
    break: () => socket.destroy(),
    drop: () => socket.destroy(),
  };
}
