import { createServer as createHttp1Server, type Server as Http1Server, type IncomingMessage } from 'node:http';
import {
  createServer as createHttp2Server,
  type Http2Server,
  type IncomingHttpHeaders,
  type ServerHttp2Session,
  type ServerHttp2Stream,
} from 'node:http2';
import { createServer, type Server, type Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import type { TLSSocket } from 'node:tls';
import type { Clock } from '../base/clock.ts';
import { hostPort } from '../base/net.ts';
import { counter, gauge, type Log, type Metric } from '../base/telemetry.ts';
import type { Handler } from '../kube/handler.ts';
import { type Channel, Http1Channel, Http2Channel, upgradeChannel } from './channel.ts';
import { type Connection, Connections, PLAIN_PORT } from './connections.ts';
import { ClientExchange, type ServerContext, type Tunnel } from './exchange.ts';
import { FairScheduler } from './fair-scheduler.ts';
import type { ForwardOptions } from './forward/forwarder.ts';
import { type Certificate, Handshakes } from './handshakes.ts';
import { LIMITS, Quota, Stalls } from './limits.ts';
import { adopt, type ListenError, listen, passedSockets } from './listen.ts';
import type { Histogram } from './metrics.ts';
import { PeerCredentials } from './peer-credentials/peers.ts';
import { Traffic, type TrafficReport } from './traffic.ts';
import { Unserved, type UnservedClient } from './unserved.ts';

const DRAIN_MS = 2500;
const SOCKET_OPTIONS = { noDelay: true, keepAlive: true, keepAliveInitialDelay: 60_000 };

export interface ListenersOptions {
  readonly proxyPort: number;
  readonly proxySecurePort: number;
  readonly secureAddresses: readonly string[];
  readonly trustedExecutables: readonly string[];
  readonly logRequests: boolean;
  readonly log: Log;
  readonly clock: Clock;
}

/** What the listeners serve. */
export interface Backend {
  readonly handle: Handler;
  readonly tunnel: Tunnel;
  /** Asked for each connection. The same object until it changes. */
  certificate(): Certificate;
}

export interface ListenersReport extends TrafficReport {
  readonly connections: number;
  readonly openRequests: number;
  /** Absent from the status of an older hub. */
  readonly unserved?: readonly UnservedClient[];
}

/** The proxy ports. Connections are accepted here and handed on, so that each is counted before it costs much. */
export class Listeners {
  readonly #options: ListenersOptions;
  readonly #context: ServerContext;
  readonly #servers: Server[] = [];
  readonly #bySocket = new WeakMap<Duplex, Connection>();
  readonly #http1 = this.#createHttp1();
  readonly #http2 = this.#createHttp2();
  readonly #unserved: Unserved;
  readonly #certificate: () => Certificate;
  readonly #handshakes: Handshakes;

  constructor(options: ListenersOptions, { handle, tunnel, certificate }: Backend) {
    const { log, clock, logRequests, trustedExecutables } = options;
    this.#options = options;
    this.#certificate = certificate;
    this.#unserved = new Unserved(clock);
    this.#handshakes = new Handshakes(this.#unserved, log, clock, (connection, socket) =>
      this.#secured(connection, socket),
    );
    this.#context = {
      handle,
      tunnel,
      log,
      clock,
      logRequests,
      peers: new PeerCredentials(trustedExecutables, log, this.#unserved),
      connections: new Connections(),
      quotas: { requests: new Quota('requests'), streams: new Quota('streams') },
      scheduler: new FairScheduler(),
      stalls: new Stalls(clock),
      traffic: new Traffic(clock),
    };
  }

  async listen(): Promise<void> {
    const { proxyPort, proxySecurePort, secureAddresses } = this.#options;
    const held = await this.#adoptPlain();
    const plain = async (host: string): Promise<void> => {
      if (!held.has(hostPort({ host, port: proxyPort })))
        await this.#listen(host, proxyPort, '--proxy-port', this.#acceptPlain);
    };
    await plain('127.0.0.1');
    await plain('::1').catch((error: ListenError) => {
      // Many nodes have IPv6 switched off. And where systemd holds kubelet's address, a squatter here must not stop us.
      if (error.code !== 'EADDRNOTAVAIL' && error.code !== 'EAFNOSUPPORT' && held.size === 0) throw error;
    });
    for (const host of secureAddresses)
      await this.#listen(host, proxySecurePort, '--proxy-secure-port', this.#acceptTls);
  }

  /** Opens the port for the traffic of the `kubernetes` Service. */
  async forward(options: ForwardOptions): Promise<void> {
    const { Forwarder } = await import('./forward/forwarder.ts');
    const forwarder = new Forwarder(options, this.#context, this.#handshakes, this.#unserved);
    await this.#listen(options.host, options.port, '--forward-port', (socket) => {
      forwarder.accept(this.#admit(socket)).catch((error: Error) => {
        this.#options.log.warn({ address: socket.remoteAddress, why: error.message }, 'closed a forwarded connection');
        socket.destroy();
      });
    });
  }

  /** Ends watches and tunnels, lets other requests finish for a moment, and closes every connection. */
  async close(): Promise<void> {
    const { connections, clock } = this.#context;
    for (const server of this.#servers) server.close();
    for (const deadline = clock.now() + DRAIN_MS; connections.requests().length > 0; await sleep(10)) {
      if (clock.now() > deadline) break;
      for (const request of connections.requests()) if (request.endless) request.stop();
    }
    connections.destroy();
  }

  report(): ListenersReport {
    const { traffic, connections } = this.#context;
    const open = { connections: connections.all.size, openRequests: connections.requests().length };
    return { ...traffic.report(), ...open, unserved: this.#unserved.report() };
  }

  metrics(): (Metric | Histogram)[] {
    const { traffic, connections } = this.#context;
    const { budget } = connections;
    return [
      ...traffic.metrics(),
      gauge('outpost_client_connections', 'Open connections from clients.', connections.all.size),
      gauge('outpost_open_requests', 'Requests being answered, watches included.', connections.requests().length),
      counter('outpost_evicted_connections_total', 'Idle connections closed at the limit.', connections.evicted),
      gauge('outpost_pod_memory_bytes', 'What the hub holds for pods, of the budget that they share.', budget.bytes),
      counter('outpost_pod_memory_cuts_total', 'Requests and connections ended at that budget.', budget.cuts),
    ];
  }

  /** systemd holds the plain port from early boot and across restarts, so that nobody else can take it. */
  async #adoptPlain(): Promise<Set<string>> {
    const { proxyPort, log } = this.#options;
    const held = new Set<string>();
    for (const fd of passedSockets(process.env)) {
      const server = createServer(SOCKET_OPTIONS, this.#acceptPlain);
      const address = await adopt(server, fd);
      // At any port: kubelet keeps to the socket's when `proxy-port` is edited, until `install` has moved both.
      if (/^(127\.0\.0\.1|\[::1\]):/.test(address)) {
        held.add(address);
        this.#keep(server, proxyPort);
      } else {
        server.close();
        log.warn({ address }, 'ignoring a socket from systemd that is not on loopback');
      }
    }
    return held;
  }

  async #listen(host: string, port: number, flag: string, accept: (socket: Socket) => void): Promise<void> {
    const server = createServer(SOCKET_OPTIONS, accept);
    await listen(server, host, port, flag);
    this.#keep(server, port);
  }

  #keep(server: Server, port: number): void {
    server.on('error', (error) => this.#options.log.error({ port, error }, 'cannot accept a connection'));
    this.#servers.push(server);
  }

  readonly #acceptPlain = (socket: Socket): void => {
    this.#bySocket.set(socket, this.#context.connections.add(socket, PLAIN_PORT, undefined));
    this.#http1.emit('connection', socket);
  };

  readonly #acceptTls = async (socket: Socket): Promise<void> => {
    const connection = this.#admit(socket);
    // A flood of handshakes would hold up the node like a flood of requests.
    await this.#context.scheduler.wait();
    if (socket.destroyed) return;
    this.#handshakes.begin(connection, { address: connection.address }, false, this.#certificate());
  };

  #admit(socket: Socket): Connection {
    const address = socket.remoteAddress?.replace(/^(::ffff:)?127\..*/, '127.0.0.1') ?? '';
    socket.on('error', () => socket.destroy());
    return this.#context.connections.add(socket, address, false);
  }

  #secured(connection: Connection, socket: TLSSocket): void {
    this.#bySocket.set(socket, connection);
    if (socket.alpnProtocol !== 'h2') return void this.#http1.emit('connection', socket);
    this.#http2.once('session', (session) => this.#serveSession(connection, session));
    this.#http2.emit('connection', socket);
  }

  #createHttp1(): Http1Server {
    // Idle connections are swept in one place, which spares a timer for each request.
    const options = { maxHeaderSize: LIMITS.headerBytes, keepAliveTimeout: 0 };
    const serve = (request: IncomingMessage, channel: Channel): void => {
      const connection = this.#bySocket.get(request.socket) as Connection;
      if (connection.requests.size < LIMITS.pipelinedRequests) this.#serve(connection, channel);
      else request.socket.destroy();
    };
    return createHttp1Server(options)
      .on('request', (request, response) => serve(request, new Http1Channel(request, response)))
      .on('upgrade', (request, socket, head) => serve(request, upgradeChannel(request, socket, head)));
  }

  #createHttp2(): Http2Server {
    return createHttp2Server({
      settings: { maxConcurrentStreams: LIMITS.streamsPerSession, maxHeaderListSize: LIMITS.headerBytes },
      // In MB. Past it Node.js resets new streams, and one large list in the queue would exceed its default.
      maxSessionMemory: 1024,
    });
  }

  #serveSession(connection: Connection, session: ServerHttp2Session): void {
    const serve = (stream: ServerHttp2Stream, headers: IncomingHttpHeaders, _: number, raw: string[] = []): void => {
      // A stream that is reset with unread input says `aborted` long before `close`.
      stream.on('aborted', () => stream.destroy());
      this.#serve(connection, new Http2Channel(stream, headers[':method'] ?? '', headers[':path'] ?? '', raw));
    };
    session.on('stream', serve);
  }

  #serve(connection: Connection, channel: Channel): void {
    this.#handshakes.requested(connection);
    const exchange = new ClientExchange(this.#context, connection, channel);
    const close = (): void => exchange.close();
    channel.output.on('close', close).on('error', close);
    if (connection.socket.destroyed) close();
    else void exchange.run();
  }
}
