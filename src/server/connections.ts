import type { Socket } from 'node:net';
import { isConnected } from '../base/net.ts';
import { type Account, Budget, type Spender } from './budget.ts';
import { COSTS, LIMITS } from './limits.ts';

/** In place of an address. Any process can send from any loopback address, so they all count as one. */
export const PLAIN_PORT = 'loopback';

/** Node.js' parsers collect a head unseen. With more idle connections than this, the bytes on each are looked at. */
const UNMETERED_IDLE = 128;
const METER_HEADS_MS = 50;
/** Less is a handshake, a ping, or the node's request on its way. */
const SMALL_HEAD_BYTES = 4 << 10;

/** A request from its arrival until its answer has been sent or its client has left. */
export interface OpenRequest {
  /** It would not end by itself. */
  readonly endless: boolean;
  /** Its connection has gone. */
  close(): void;
  /** Ends it as a server that shuts down would. */
  stop(): void;
}

export interface Connection {
  readonly socket: Socket;
  /** Whose limits it counts against. */
  readonly address: string;
  readonly requests: Set<OpenRequest>;
  /** Undefined until it is known. Only the plain port can be the node's. */
  isNode: boolean | undefined;
  lookup?: Promise<boolean | undefined>;
  idleSince: number;
  /** What the socket had read when it was last busy. */
  idleFromByte: number;
  /** On the plain port only while it has sent much of a head. */
  account?: Account;
  /** From a request that left nothing open. A new one costs Node.js 20 a tenth of a small request's time. */
  spareController?: AbortController;
}

/**
 * No connection is refused, since nobody knows yet whose it is. Busy ones are bounded by the limits on requests.
 * Past the limit on idle ones the longest idle is closed, which is never the one that kubelet has just opened.
 */
export class Connections {
  readonly all = new Set<Connection>();
  readonly budget = new Budget(LIMITS.memoryBytes);
  evicted = 0;
  readonly #idle = new Set<Connection>();
  readonly #idleByAddress = new Map<string, Set<Connection>>();
  #minutes = 0;
  #headTimer: NodeJS.Timeout | undefined;
  readonly #sweeper = setInterval(() => this.#sweep(), 60_000).unref();

  add(socket: Socket, address: string, isNode: false | undefined): Connection {
    const connection: Connection = {
      socket,
      address,
      requests: new Set(),
      isNode,
      lookup: undefined,
      idleSince: 0,
      idleFromByte: 0,
    };
    this.all.add(connection);
    socket.once('close', () => {
      this.all.delete(connection);
      this.#unlist(connection);
      connection.account?.close();
      for (const request of connection.requests) request.close();
    });
    this.#rest(connection);
    if (address !== PLAIN_PORT) connection.account = this.#open(connection, COSTS.tlsConnection);
    this.budget.enforce();
    return connection;
  }

  begin(connection: Connection, request: OpenRequest): void {
    connection.requests.add(request);
    if (connection.isNode) return;
    this.#unlist(connection);
    connection.account?.hold(connection, 0);
  }

  end(connection: Connection, request: OpenRequest): void {
    connection.requests.delete(request);
    if (connection.requests.size === 0 && !connection.socket.destroyed) this.#rest(connection);
  }

  requests(): OpenRequest[] {
    return [...this.all].flatMap(({ requests }) => [...requests]);
  }

  destroy(): void {
    clearInterval(this.#sweeper);
    clearTimeout(this.#headTimer);
    for (const { socket } of this.all) socket.destroy();
  }

  #rest(connection: Connection): void {
    connection.idleSince = this.#minutes;
    if (connection.isNode) return;
    connection.idleFromByte = connection.socket.bytesRead;
    let peers = this.#idleByAddress.get(connection.address);
    if (!peers) {
      peers = new Set();
      this.#idleByAddress.set(connection.address, peers);
    }
    const limit = LIMITS.idleConnections[connection.address === PLAIN_PORT ? 'plain' : 'address'];
    if (peers.add(connection).size > limit) this.#evictOldest(peers);
    if (this.#idle.add(connection).size > LIMITS.idleConnections.all) this.#evictOldest(this.#idle);
    this.#watchHeads();
  }

  #open(connection: Connection, cost: number): Account {
    const spender: Spender = {
      address: connection.address,
      get cuttable(): boolean {
        return connection.requests.size === 0;
      },
      cut: () => this.#evict(connection),
    };
    return this.budget.open(spender, cost);
  }

  #watchHeads(): void {
    if (this.#idle.size <= UNMETERED_IDLE) return;
    this.#headTimer ??= setTimeout(() => {
      this.#headTimer = undefined;
      this.budget.enforceAfter(() => this.#meterHeads());
      this.#watchHeads();
    }, METER_HEADS_MS).unref();
  }

  #meterHeads(): void {
    for (const connection of this.#idle) {
      const bytes = connection.socket.bytesRead - connection.idleFromByte;
      if (bytes < SMALL_HEAD_BYTES) continue;
      connection.account ??= this.#open(connection, 0);
      connection.account.hold(connection, Math.min(bytes, LIMITS.headerBytes));
    }
  }

  #unlist(connection: Connection): void {
    this.#idle.delete(connection);
    this.#idleByAddress.get(connection.address)?.delete(connection);
  }

  #evictOldest(idle: Set<Connection>): void {
    this.#evict(idle.values().next().value as Connection);
  }

  #evict(connection: Connection): void {
    this.#unlist(connection);
    connection.account?.close();
    connection.socket.destroy();
    this.evicted++;
  }

  /** Also ends a handshake or headers that never finish. Go closes its own idle connections sooner, after 90 s. */
  #sweep(): void {
    this.#minutes++;
    for (const { socket, requests, idleSince } of this.all) {
      const idle = requests.size === 0 && this.#minutes - idleSince > LIMITS.idleMinutes;
      if (idle || !isConnected(socket)) socket.destroy();
    }
    for (const [address, idle] of this.#idleByAddress) if (idle.size === 0) this.#idleByAddress.delete(address);
  }
}
