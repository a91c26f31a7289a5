import type { Socket } from 'node:net';
import type { Link } from '../../kube/handler.ts';
import type { Connection, OpenRequest } from '../connections.ts';
import type { ServerContext } from '../exchange.ts';
import type { Certificate, Handshakes } from '../handshakes.ts';
import { COSTS } from '../limits.ts';
import type { ClientOrigin, Reason, Unserved } from '../unserved.ts';
import { peekRecord, serverNameIn } from './client-hello.ts';
import { type ClientProcess, ClientProcesses } from './client-processes.ts';
import { type Authority, doubtAbout } from './trust.ts';

const SERVICE_PORT = 443;

/** What the hub can show under one name. `authority` is absent where the cluster's own CA vouches for it. */
export interface Offer {
  readonly certificate: Certificate;
  readonly authority?: Authority;
}

export interface ForwardOptions {
  readonly host: string;
  readonly port: number;
  readonly link: Link;
  clusterIP(): string | undefined;
  /** For a DNS name, or "" for the ClusterIP. */
  offer(name: string): Offer | undefined;
  dial(signal: AbortSignal): Promise<Socket>;
}

type Doubt = { readonly client: ClientOrigin; readonly reason: Reason };

/**
 * Takes the connections that were meant for the `kubernetes` Service. Their clients worked without the hub, so one
 * that may not accept it is relayed to the server byte for byte. With no server to relay to, the hub tries its luck.
 */
export class Forwarder {
  readonly #options: ForwardOptions;
  readonly #context: ServerContext;
  readonly #handshakes: Handshakes;
  readonly #unserved: Unserved;
  readonly #processes: ClientProcesses;
  /** The last look-up for each address. They run one after another, so a flood delays only its own pod. */
  readonly #lookups = new Map<string, Promise<ClientProcess[]>>();

  constructor(options: ForwardOptions, context: ServerContext, handshakes: Handshakes, unserved: Unserved) {
    this.#options = options;
    this.#context = context;
    this.#processes = new ClientProcesses(context.clock);
    this.#handshakes = handshakes;
    this.#unserved = unserved;
  }

  async accept(connection: Connection): Promise<void> {
    const { socket, address } = connection;
    const record = await peekRecord(socket);
    if (!record) return;
    const name = serverNameIn(record);
    const offer = name === undefined ? undefined : this.#options.offer(name);
    const processes = await this.#lookUp(connection);
    const client = processes[0] ?? { address };
    const doubt = offer ? await this.#doubt(client, processes, offer) : { client, reason: 'unknown-name' as const };
    if (socket.destroyed || (doubt && (await this.#relay(connection, doubt)))) return;
    await this.#context.scheduler.wait();
    if (!offer) this.#unserved.note(client, 'failed', 'unknown-name');
    if (!offer || socket.destroyed) socket.destroy();
    else this.#handshakes.begin(connection, client, true, offer.certificate);
  }

  #lookUp({ socket, address }: Connection): Promise<ClientProcess[]> {
    const { host, port, clusterIP } = this.#options;
    // Cilium rewrites the address in the client's socket itself.
    const targets = [
      { host: clusterIP() ?? host, port: SERVICE_PORT },
      { host, port },
    ];
    const find = async (): Promise<ClientProcess[]> => {
      await this.#context.scheduler.wait();
      return socket.destroyed ? [] : this.#processes.find(address, socket.remotePort ?? 0, targets);
    };
    const lookup = Promise.resolve(this.#lookups.get(address))
      .then(find)
      .catch((): ClientProcess[] => []);
    this.#lookups.set(address, lookup);
    return lookup.finally(() => this.#lookups.get(address) === lookup && this.#lookups.delete(address));
  }

  async #doubt(client: ClientOrigin, processes: ClientProcess[], { authority }: Offer): Promise<Doubt | undefined> {
    if (processes.length === 0) {
      const reason = this.#handshakes.failureOf(client) ?? (authority && 'unknown-process');
      return reason && { client, reason };
    }
    for (const process of processes) {
      const reason = (await doubtAbout(process, authority)) ?? this.#handshakes.failureOf(process);
      if (reason) return { client: process, reason };
    }
    return undefined;
  }

  /** False where no server can be reached. Throws where the pod has too many streams open. */
  async #relay(connection: Connection, { client, reason }: Doubt): Promise<boolean> {
    const { connections, quotas } = this.#context;
    const { socket, address } = connection;
    // Its token is hidden in its TLS, so its address stands for it.
    const release = quotas.streams.take(address);
    const left = new AbortController();
    const request: OpenRequest = { endless: true, close: () => left.abort(), stop: () => void socket.destroy() };
    connections.begin(connection, request);
    const account = connections.budget.open(
      { address, token: address, cuttable: true, cut: request.stop },
      COSTS.watch,
    );
    connections.budget.enforce();
    try {
      const server = await this.#options.dial(left.signal).catch(() => undefined);
      if (!server) return false;
      const entry = this.#unserved.note(client, 'relayed', reason);
      entry.open++;
      await this.#join(socket, server);
      entry.open--;
      return true;
    } finally {
      release();
      account.close();
      connections.end(connection, request);
    }
  }

  /** Resolves when the client's socket has closed. */
  async #join(client: Socket, server: Socket): Promise<void> {
    // Over a dead link it would hang for minutes, whereas the hub may be able to serve the next connection.
    const stopListening = this.#options.link.onChange((online) => online || client.destroy());
    client.allowHalfOpen = true;
    server.once('close', () => (server.readableEnded ? client.destroySoon() : client.destroy()));
    client.pipe(server).pipe(client);
    if (!client.destroyed) await new Promise((resolve) => client.once('close', resolve));
    server.destroy();
    stopListening();
  }
}
