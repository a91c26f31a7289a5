import type { Socket } from 'node:net';
import { LIMITS } from './limits.ts';

/** In place of an address. Any process can send from any loopback address, so they all count as one. */
export const PLAIN_PORT = 'loopback';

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
  /** From a request that left nothing open. A new one costs Node.js 20 a tenth of a small request's time. */
  spareController?: AbortController;
}

/**
 * No connection is refused, since nobody knows yet whose it is. Busy ones are bounded by the limits on requests.
 * Past the limit on idle ones the longest idle is closed, which is never the one that kubelet has just opened.
 */
export class Connections {
  readonly all = new Set<Connection>();
  evicted = 0;
  readonly #idle = new Set<Connection>();
  readonly #idleByAddress = new Map<string, Set<Connection>>();
  #minutes = 0;
  readonly #sweeper = setInterval(() => this.#sweep(), 60_000).unref();

  add(socket: Socket, address: string, isNode: false | undefined): Connection {
    const connection: Connection = { socket, address, requests: new Set(), isNode, lookup: undefined, idleSince: 0 };
    this.all.add(connection);
    socket.once('close', () => {
      this.all.delete(connection);
      this.#unlist(connection);
      for (const request of connection.requests) request.close();
    });
    this.#rest(connection);
    return connection;
  }

  begin(connection: Connection, request: OpenRequest): void {
    connection.requests.add(request);
    if (!connection.isNode) this.#unlist(connection);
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
    for (const { socket } of this.all) socket.destroy();
  }

  #rest(connection: Connection): void {
    connection.idleSince = this.#minutes;
    if (connection.isNode) return;
    let peers = this.#idleByAddress.get(connection.address);
    if (!peers) {
      peers = new Set();
      this.#idleByAddress.set(connection.address, peers);
    }
    const limit = LIMITS.idleConnections[connection.address === PLAIN_PORT ? 'plain' : 'address'];
    if (peers.add(connection).size > limit) this.#evictOldest(peers);
    if (this.#idle.add(connection).size > LIMITS.idleConnections.all) this.#evictOldest(this.#idle);
  }

  #unlist(connection: Connection): void {
    this.#idle.delete(connection);
    this.#idleByAddress.get(connection.address)?.delete(connection);
  }

  #evictOldest(idle: Set<Connection>): void {
    const oldest = idle.values().next().value as Connection;
    this.#unlist(oldest);
    oldest.socket.destroy();
    this.evicted++;
  }

  /** Also ends a handshake or headers that never finish. Go closes its own idle connections sooner, after 90 s. */
  #sweep(): void {
    this.#minutes++;
    for (const { socket, requests, idleSince } of this.all) {
      if (requests.size === 0 && this.#minutes - idleSince > LIMITS.idleMinutes) socket.destroy();
    }
    for (const [address, idle] of this.#idleByAddress) if (idle.size === 0) this.#idleByAddress.delete(address);
  }
}
