import { promises as dns, type LookupAddress } from 'node:dns';
import { once } from 'node:events';
import { connect as connectTcp, isIP, type LookupFunction, type Socket } from 'node:net';
import {
  checkServerIdentity,
  connect as connectTls,
  createSecureContext,
  type SecureContext,
  type TLSSocket,
} from 'node:tls';
import { addressOf } from '../base/net.ts';
import type { Cluster, Credential } from '../kube/credentials.ts';
import { connectThrough, proxyFor } from './proxy.ts';

const DIAL_TIMEOUT_MS = 20_000;
/** Longer than any other idle time here, so that only quiet logs and terminals pay for TCP keep-alives. */
const KEEP_ALIVE_MS = 120_000;
/** A slow link's round trip: Node.js gives up on one address of a name when it tries the next. */
const NEXT_ADDRESS_MS = 2000;

/** What stands between the hub and the network, for a test to replace. */
export interface Network {
  readonly env?: NodeJS.ProcessEnv;
  readonly resolve?: (host: string) => Promise<LookupAddress[]>;
}

/** One TLS identity towards one server. A resumed session carries its certificate, so sessions are kept here. */
export interface TlsIdentity {
  readonly credential: Credential;
  trust?: { readonly ca: string | undefined; readonly context: SecureContext; session?: Buffer };
}

/** Opens connections to one server, and counts their bytes. */
export class Dialer {
  readonly url: URL;
  /** The path under which a front end such as Rancher's serves the API. */
  readonly prefix: string;
  readonly #cluster: Cluster;
  readonly #proxy: URL | undefined;
  readonly #resolve: (host: string) => Promise<LookupAddress[]>;
  /** Each with the bytes that its proxy has sent, which say nothing about the server. */
  readonly #sockets = new Map<Socket, number>();
  /** Those on which the server has proved who it is. */
  readonly #verified = new WeakSet<Socket>();
  readonly #past = { received: 0, sent: 0 };
  #resolving: Promise<LookupAddress[]> | undefined;

  constructor(url: URL, cluster: Cluster, network: Network) {
    this.url = url;
    this.prefix = url.pathname.replace(/\/+$/, '');
    this.#cluster = cluster;
    this.#proxy = proxyFor(url, cluster.proxyUrl, network.env ?? process.env);
    this.#resolve = network.resolve ?? ((host): Promise<LookupAddress[]> => dns.lookup(host, { all: true }));
  }

  get connections(): number {
    return this.#sockets.size;
  }

  /** Since the start, TLS included. */
  bytes(): { received: number; sent: number } {
    let { received, sent } = this.#past;
    for (const [socket, fromProxy] of this.#sockets) {
      received += Math.max(0, socket.bytesRead - fromProxy);
      sent += socket.bytesWritten;
    }
    return { received, sent };
  }

  /** The bytes received on each open connection on which the server has proved who it is. */
  heard(): Map<Socket, number> {
    const verified = [...this.#sockets.keys()].filter((socket) => this.#verified.has(socket));
    return new Map(verified.map((socket) => [socket, socket.bytesRead]));
  }

  /** `onStep` hears of each round trip before TLS. The signal ends the attempt, not the connection. */
  async dial(
    identity: TlsIdentity,
    protocols: string[],
    signal: AbortSignal,
    onStep?: (connected: boolean) => void,
  ): Promise<TLSSocket> {
    const trust = this.#trust(identity);
    const carrier = await this.dialRaw(signal, onStep);
    try {
      const name = this.#cluster.serverName ?? addressOf(this.url).host;
      const socket = connectTls({
        socket: carrier,
        servername: isIP(name) ? undefined : name,
        checkServerIdentity: (_, certificate) => checkServerIdentity(name, certificate),
        rejectUnauthorized: !this.#cluster.insecureSkipVerify,
        secureContext: trust.context,
        session: trust.session,
        ALPNProtocols: protocols,
      });
      socket.on('error', () => carrier.destroy());
      socket.on('session', (session) => {
        trust.session = session;
      });
      await opening(socket, signal, once(socket, 'secureConnect'));
      this.#verified.add(carrier);
      return socket;
    } catch (error) {
      trust.session = undefined;
      carrier.destroy();
      throw error;
    }
  }

  /** A TCP connection to the server, through the proxy if there is one. */
  async dialRaw(signal: AbortSignal, onStep?: (connected: boolean) => void): Promise<Socket> {
    signal.throwIfAborted();
    const socket = this.#open().on('lookup', () => onStep?.(false));
    try {
      await opening(socket, signal, once(socket, this.#proxy?.protocol === 'https:' ? 'secureConnect' : 'connect'));
      onStep?.(true);
      if (this.#proxy) {
        await opening(socket, signal, connectThrough(socket, this.#proxy, this.url));
        onStep?.(true);
      }
      this.#sockets.set(socket, socket.bytesRead);
      return socket;
    } catch (error) {
      socket.destroy();
      // Where a name has several addresses, the error that sums them up has no message.
      throw error instanceof AggregateError ? error.errors[0] : error;
    }
  }

  close(reason: Error): void {
    for (const socket of this.#sockets.keys()) socket.destroy(reason);
  }

  #open(): Socket {
    const { host, port } = addressOf(this.#proxy ?? this.url);
    const options = { host, port, lookup: this.#lookup, autoSelectFamilyAttemptTimeout: NEXT_ADDRESS_MS };
    const socket: Socket =
      this.#proxy?.protocol === 'https:'
        ? connectTls({ ...options, servername: isIP(host) ? undefined : host })
        : connectTcp(options);
    this.#sockets.set(socket, Number.POSITIVE_INFINITY);
    return socket
      .setNoDelay(true)
      .setKeepAlive(true, KEEP_ALIVE_MS)
      .on('error', () => socket.destroy())
      .on('close', () => {
        this.#past.received += Math.max(0, socket.bytesRead - (this.#sockets.get(socket) ?? 0));
        this.#past.sent += socket.bytesWritten;
        this.#sockets.delete(socket);
      });
  }

  /** One query at a time: with no network each holds a thread for many seconds, and a queue would outlast the outage. */
  readonly #lookup: LookupFunction = (host, _options, done) => {
    this.#resolving ??= this.#resolve(host).finally(() => {
      this.#resolving = undefined;
    });
    this.#resolving.then(
      (addresses) => done(null, addresses),
      (error) => done(error, []),
    );
  };

  #trust(identity: TlsIdentity): NonNullable<TlsIdentity['trust']> {
    const { ca } = this.#cluster;
    if (ca === '') throw new Error("the cluster's CA is not known yet");
    if (!identity.trust || identity.trust.ca !== ca) {
      const { cert, key } = identity.credential;
      // As for kubectl, the CA may be an intermediate whose root is not given.
      identity.trust = { ca, context: createSecureContext({ ca, cert, key, allowPartialTrustChain: true }) };
    }
    return identity.trust;
  }
}

/** Waits for one step of opening a connection. The signal, or too long a wait, fails it by destroying the socket. */
async function opening(socket: Socket, signal: AbortSignal, step: Promise<unknown>): Promise<void> {
  const abort = (): void => void socket.destroy(signal.reason);
  const timer = setTimeout(() => socket.destroy(new Error('connecting timed out')), DIAL_TIMEOUT_MS);
  if (signal.aborted) abort();
  signal.addEventListener('abort', abort);
  try {
    await step;
  } finally {
    clearTimeout(timer);
    signal.removeEventListener('abort', abort);
  }
}
