import type { Socket } from 'node:net';
import { createServer, type Server, type TLSSocket } from 'node:tls';
import { LRUCache } from 'lru-cache';
import type { Clock } from '../base/clock.ts';
import type { Log } from '../base/telemetry.ts';
import type { Connection } from './connections.ts';
import { type ClientOrigin, programOf, type Reason, type Unserved } from './unserved.ts';

/** A client certificate is asked for only to notice it. Loading the system's roots would slow the start. */
const TLS_OPTIONS = {
  ALPNProtocols: ['h2', 'http/1.1'],
  handshakeTimeout: 30_000,
  requestCert: true,
  rejectUnauthorized: false,
  ca: [],
};
/** Go dials several connections at once, uses the first, and closes the rest unused. */
const SPARE_MS = 1000;

export interface Certificate {
  readonly cert: string;
  readonly key: string;
}

interface Attempt {
  readonly connection: Connection;
  readonly client: ClientOrigin;
  /** It came by the `kubernetes` Service, so its next connection can be relayed instead. */
  readonly forwarded: boolean;
  readonly begunAt: number;
}

/** Runs the TLS handshakes of pods' connections, and notices the clients that give up on them. */
export class Handshakes {
  readonly #unserved: Unserved;
  readonly #log: Log;
  readonly #clock: Clock;
  readonly #secured: (connection: Connection, socket: TLSSocket) => void;
  readonly #servers = new WeakMap<Certificate, Server>();
  /** Those that have neither sent a request nor failed, by the TCP socket. */
  readonly #undecided = new WeakMap<Socket, Attempt>();
  readonly #failed = new LRUCache<string, Reason>({ max: 512 });
  readonly #servedAt = new LRUCache<string, number>({ max: 512 });

  constructor(
    unserved: Unserved,
    log: Log,
    clock: Clock,
    secured: (connection: Connection, socket: TLSSocket) => void,
  ) {
    this.#unserved = unserved;
    this.#log = log;
    this.#clock = clock;
    this.#secured = secured;
  }

  begin(connection: Connection, client: ClientOrigin, forwarded: boolean, certificate: Certificate): void {
    this.#undecided.set(connection.socket, { connection, client, forwarded, begunAt: this.#clock.now() });
    const server = this.#servers.get(certificate) ?? this.#createServer(certificate);
    server.emit('connection', connection.socket);
  }

  /** A request shows that the client has accepted the certificate. */
  requested({ socket }: Connection): void {
    const attempt = this.#undecided.get(socket);
    if (!attempt) return;
    this.#undecided.delete(socket);
    const program = programOf(attempt.client);
    this.#servedAt.set(program, this.#clock.now());
    this.#unserved.withdraw(attempt.client, 'handshake');
    if (this.#failed.get(program) === 'handshake') this.#failed.delete(program);
  }

  /** Why an earlier forwarded connection of this program failed. */
  failureOf(client: ClientOrigin): Reason | undefined {
    return this.#failed.get(programOf(client));
  }

  #createServer(certificate: Certificate): Server {
    const server = createServer({ ...TLS_OPTIONS, ...certificate }, (socket) => {
      const attempt = this.#undecided.get(parentOf(socket));
      if (!attempt) return void socket.destroy();
      if (socket.getPeerX509Certificate()) {
        this.#fail(attempt, 'client-certificate');
        // On the hub's own address there is no relay, and the client may have a token as well.
        if (attempt.forwarded) return void socket.destroy();
      }
      // Node.js and curl check the certificate after the handshake, and leave without a word.
      socket.once('end', () => this.#left(attempt)).once('error', () => this.#left(attempt));
      this.#secured(attempt.connection, socket);
    });
    server.on('tlsClientError', (error: NodeJS.ErrnoException, socket) => {
      const attempt = this.#undecided.get(parentOf(socket));
      if (attempt && /UNKNOWN_CA|CERTIFICATE|DECRYPTION_FAILED/.test(error.code ?? '')) this.#fail(attempt, 'lacks-ca');
      // On the hub's own address it may be no more than a check that the port is open.
      else if (attempt && (attempt.forwarded || error.code?.startsWith('ERR_SSL'))) this.#left(attempt);
      socket.destroy();
    });
    this.#servers.set(certificate, server);
    return server;
  }

  #left(attempt: Attempt): void {
    const servedAt = this.#servedAt.get(programOf(attempt.client)) ?? Number.NEGATIVE_INFINITY;
    if (attempt.begunAt - servedAt > SPARE_MS) this.#fail(attempt, 'handshake');
  }

  #fail({ connection, client, forwarded }: Attempt, reason: Reason): void {
    if (!this.#undecided.delete(connection.socket)) return;
    this.#unserved.note(client, 'failed', reason);
    if (forwarded) this.#failed.set(programOf(client), reason);
    if (reason !== 'lacks-ca') return;
    this.#log.warn({ address: client.address }, "a client does not trust the hub's certificate");
  }
}

/** Node.js has no public link to the TCP socket, and forgets the addresses of a closed one. */
function parentOf(socket: TLSSocket): Socket {
  return (socket as TLSSocket & { _parent: Socket })._parent;
}
