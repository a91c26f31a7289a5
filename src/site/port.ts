import { createServer as createHttp2Server, type ServerHttp2Session, type ServerHttp2Stream } from 'node:http2';
import { createServer, type Socket } from 'node:net';
import { TLSSocket } from 'node:tls';
import { LRUCache } from 'lru-cache';
import type { Log } from '../base/telemetry.ts';
import { listen } from '../server/listen.ts';
import type { NodeIdentity, NodeTrust } from './trust.ts';

/** docs/sites.md states these figures. */
export const PORT_LIMITS = {
  handshakesPerSecond: 100,
  handshakeMs: 3000,
  /** Connections that have yet to show a certificate. Past either limit the oldest is closed. */
  unproven: { address: 64, all: 512 },
  connections: { node: 4, all: 1024 },
  streamsPerConnection: 32,
  headerBytes: 4096,
};
const SWEEP_MS = 45_000;
const RETRY_LISTEN_MS = 2000;
const CALL_BACK_MS = 2000;
const LOG_EACH_MS = 600_000;

/** A request of another hub. */
export interface SiteRequest {
  readonly node: string;
  readonly path: string;
  readonly accept: string;
  readonly stream: ServerHttp2Stream;
  /** Aborts when the stream closes. */
  readonly signal: AbortSignal;
}

export interface PortOptions {
  /** Absent for all of the machine's addresses. */
  readonly host: string | undefined;
  readonly port: number;
  readonly trust: NodeTrust;
  readonly log: Log;
  admits(node: string): boolean;
  /** Where it rejects, the stream is closed. */
  serve(request: SiteRequest): Promise<void>;
}

interface Proven {
  readonly identity: NodeIdentity;
  bytesRead: number;
}

/** The port for other hubs. Anybody on the LAN can reach it, so nothing costs much before a certificate has passed. */
export class SitePort {
  /** Why it is not open. */
  problem: string | undefined;
  refused = 0;
  readonly #options: PortOptions;
  readonly #server = createServer({ pauseOnConnect: true, noDelay: true }, (socket) => this.#accept(socket));
  readonly #http2 = createHttp2Server({
    settings: { maxConcurrentStreams: PORT_LIMITS.streamsPerConnection, maxHeaderListSize: PORT_LIMITS.headerBytes },
    maxSessionMemory: 64,
  });
  /** With their addresses, oldest first. */
  readonly #unproven = new Map<Socket, string>();
  /** Those among them that wait for their handshake to begin. */
  readonly #queue = new Set<Socket>();
  readonly #proven = new Map<TLSSocket, Proven>();
  readonly #logged = new LRUCache<string, true>({ max: 256, ttl: LOG_EACH_MS });
  readonly #sweeper = setInterval(() => this.#sweep(), SWEEP_MS).unref();
  #pacer: NodeJS.Timeout | undefined;
  #retry: NodeJS.Timeout | undefined;
  #closed = false;

  constructor(options: PortOptions) {
    this.#options = options;
    this.#server.on('error', () => {});
    void this.#listen();
  }

  /** Closes the connections of the nodes that are no longer admitted. */
  review(): void {
    const { admits, trust } = this.#options;
    for (const [socket, { identity }] of this.#proven) {
      if (!admits(identity.name) || trust.hasExpired(identity)) socket.destroy();
    }
  }

  /** Counts a refusal, and logs it once in a while for each caller and reason. */
  refuse(caller: string, why: string): void {
    this.refused++;
    if (this.#logged.has(`${caller} ${why}`)) return;
    this.#logged.set(`${caller} ${why}`, true);
    this.#options.log.warn({ caller, why }, "refused a caller on the site's port");
  }

  close(): void {
    this.#closed = true;
    this.#server.close();
    for (const timer of [this.#sweeper, this.#pacer, this.#retry]) clearTimeout(timer);
    for (const socket of [...this.#unproven.keys(), ...this.#proven.keys()]) socket.destroy();
  }

  /** The node's address may come only after the hub has started, as it does by DHCP. */
  async #listen(): Promise<void> {
    const { host, port, log } = this.#options;
    try {
      await listen(this.#server, host, port, '--node-ip, --multiplexer-port');
      this.problem = undefined;
      if (this.#closed) this.#server.close();
    } catch (error) {
      if (!this.problem) log.error({ error }, "the site's port is not open; trying again");
      this.problem = (error as Error).message;
      if (!this.#closed) this.#retry = setTimeout(() => this.#listen(), RETRY_LISTEN_MS).unref();
    }
  }

  #accept(socket: Socket): void {
    const address = socket.remoteAddress?.replace(/^::ffff:/, '') ?? '';
    socket.on('error', () => socket.destroy()).once('close', () => this.#forget(socket));
    this.#unproven.set(socket, address);
    this.#queue.add(socket);
    const alike = [...this.#unproven].filter(([, other]) => other === address);
    const [oldest] = alike.length > PORT_LIMITS.unproven.address ? alike : this.#unproven;
    if (oldest && (alike.length > PORT_LIMITS.unproven.address || this.#unproven.size > PORT_LIMITS.unproven.all)) {
      this.#drop(oldest[0], 'too many connections at once');
    }
    if (!this.#pacer) this.#next();
  }

  /** A handshake takes a millisecond or two of the thread that serves kubelet, so they are spaced out. */
  #next(): void {
    const [socket] = this.#queue;
    this.#pacer = socket && setTimeout(() => this.#next(), 1000 / PORT_LIMITS.handshakesPerSecond);
    if (!socket) return;
    this.#queue.delete(socket);
    try {
      this.#handshake(socket);
    } catch (error) {
      this.#drop(socket, (error as Error).message);
    }
  }

  #handshake(raw: Socket): void {
    const { trust, admits } = this.#options;
    const tls = { isServer: true, requestCert: true, rejectUnauthorized: false, ALPNProtocols: ['h2'] };
    const socket = new TLSSocket(raw, { ...tls, secureContext: trust.context });
    const timer = setTimeout(() => this.#drop(raw, 'it does not finish the TLS handshake'), PORT_LIMITS.handshakeMs);
    socket.once('close', () => clearTimeout(timer));
    socket.on('error', () => this.#drop(raw, 'it does not speak TLS 1.3')).once('end', () => raw.destroy());
    socket.once('secure', () => {
      clearTimeout(timer);
      try {
        const identity = trust.identify(socket);
        if (!admits(identity.name)) return this.#dropStranger(raw, identity.name);
        if (socket.alpnProtocol !== 'h2') throw new Error('it does not speak HTTP/2');
        if (this.#proven.size >= PORT_LIMITS.connections.all) throw new Error('too many hubs are connected');
        this.#forget(raw);
        this.#serve(socket, identity);
      } catch (error) {
        this.#drop(raw, (error as Error).message);
      }
    });
  }

  #serve(socket: TLSSocket, identity: NodeIdentity): void {
    // A hub that has lost power leaves its connections behind.
    const earlier = [...this.#proven].filter(([, other]) => other.identity.name === identity.name);
    if (earlier.length >= PORT_LIMITS.connections.node) earlier[0]?.[0].destroy();
    this.#proven.set(socket, { identity, bytesRead: 0 });
    socket.once('close', () => this.#proven.delete(socket));
    this.#http2.once('session', (session: ServerHttp2Session) => {
      session.on('error', () => socket.destroy());
      session.on('stream', (stream, { ':path': path = '', accept = '' }) => {
        const closed = new AbortController();
        stream.on('error', () => stream.destroy()).once('close', () => closed.abort());
        const request = { node: identity.name, path, accept, stream, signal: closed.signal };
        this.#options.serve(request).catch(() => stream.destroy());
      });
    });
    this.#http2.emit('connection', Object.assign(socket, { secureConnecting: false }));
  }

  /** A peer that is given by its address has no name until this hub has called it in turn, so the log waits for that. */
  #dropStranger(socket: Socket, node: string): void {
    const address = this.#unproven.get(socket) ?? '';
    const log = (): unknown =>
      this.#options.admits(node) || this.refuse(address, `${node} is not in this site's roster`);
    setTimeout(log, CALL_BACK_MS).unref();
    this.#forget(socket);
    socket.destroy();
  }

  #drop(socket: Socket, why: string): void {
    const address = this.#unproven.get(socket);
    if (address !== undefined) this.refuse(address, why);
    this.#forget(socket);
    socket.destroy();
  }

  #forget(socket: Socket): void {
    this.#unproven.delete(socket);
    this.#queue.delete(socket);
  }

  /** A hub that only listens still pings. */
  #sweep(): void {
    for (const [socket, proven] of this.#proven) {
      if (socket.bytesRead === proven.bytesRead) socket.destroy();
      proven.bytesRead = socket.bytesRead;
    }
    this.review();
  }
}

/** Ends a request with a status, and a reason for the other hub's log. */
export function decline({ stream }: SiteRequest, status: number, why: string): void {
  if (!stream.destroyed) stream.respond({ ':status': status, 'outpost-reason': encodeURI(why) }, { endStream: true });
}
