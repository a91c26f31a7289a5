import { setTimeout as sleep } from 'node:timers/promises';
import { findUnacknowledged } from '../base/net.ts';
import type { Credential } from '../kube/credentials.ts';
import { isLongRunning } from '../kube/request.ts';
import type { Dialer } from './dialer.ts';
import { Exchange, type Outgoing } from './exchange.ts';
import { SUSPECT_MS } from './link-options.ts';
import { Prober, TICK_MS } from './prober.ts';
import { Transport } from './transport.ts';

/** A read that an old connection has not got to the server in this time tries a new one. */
const STALE_MS = 6000;
/** kube-apiserver ends a request after 60 s. */
const STALLED_MS = 75_000;

/** The connections to one server, and the signs of life that come over them. */
export class ApiServer {
  readonly dialer: Dialer;
  readonly prober: Prober;
  /** Why no new connection can be opened, while those that are open still work. */
  dialProblem: string | undefined;
  readonly #owed = new Set<Exchange>();
  readonly #bare: Transport;
  #node: Transport;
  /** Also those of earlier certificates, whose watches run to their end. */
  #transports: Transport[];
  #received = 0;
  /** Milliseconds since any connection received anything, while somebody waited. */
  #quiet = 0;
  /** Nothing has come since a request left, even if its client has given up. */
  #unanswered = false;

  constructor(dialer: Dialer) {
    this.dialer = dialer;
    this.#bare = this.#newTransport({});
    this.#node = this.#newTransport({});
    this.#transports = [this.#bare, this.#node];
    this.prober = new Prober(dialer, () => this.#node.identity);
  }

  /** Whether there is any silence to count. */
  get awaited(): boolean {
    return this.#unanswered || this.#owed.size > 0;
  }

  /** Without a credential, it goes on a connection that has no client certificate. */
  send(outgoing: Outgoing, credential: Credential | undefined): Exchange {
    if (credential && credential.cert !== this.#node.identity.credential.cert) {
      this.#node.renew();
      this.#node = this.#newTransport(credential);
      this.#transports = [...this.#transports.filter((old) => old === this.#bare || old.hasWatches), this.#node];
    }
    const exchange = new Exchange(outgoing, this.#owed);
    this.#unanswered = true;
    this.#transportOf(credential).send(exchange, this.dialProblem !== undefined || outgoing.after?.sent === false);
    return exchange;
  }

  /** Counts one tick. Returns whether the server has been silent for long enough to be probed. */
  tick(up: boolean): boolean {
    const { received } = this.dialer.bytes();
    this.#quiet = received === this.#received ? this.#quiet + TICK_MS : 0;
    this.#received = received;
    this.#unanswered &&= up && this.#quiet > 0;
    let suspect = this.#unanswered && this.#quiet >= SUSPECT_MS;
    let overdue = false;
    for (const exchange of this.#owed) {
      exchange.silence = exchange.paused ? 0 : exchange.silence + TICK_MS;
      if (exchange.silence < SUSPECT_MS) continue;
      // The longer a slow request has run on a server that answers probes, the rarer they get.
      suspect ||= this.#quiet >= Math.max(SUSPECT_MS, exchange.silence / 3);
      if (exchange.silence === SUSPECT_MS) for (const transport of this.#transports) transport.verify();
      overdue ||= exchange.silence === STALE_MS && mayBeStale(exchange);
      if (!up || exchange.silence >= timeoutFor(exchange)) exchange.fail(new Error('no answer'));
    }
    if (overdue) void this.#failUnacknowledged();
    if (!this.awaited) this.#quiet = 0;
    return suspect;
  }

  /** Where one idle connection has died unnoticed, so have the others. */
  renew(credential: Credential | undefined): void {
    if (this.dialProblem === undefined) this.#transportOf(credential).renew();
  }

  /** Whether the server can be heard within `timeoutMs`, and be sent requests, over connections that are open now. */
  async answersOnOpenConnections(timeoutMs: number): Promise<boolean> {
    const transports = [this.#bare, this.#node];
    const isOpen = (): boolean => transports.some((transport) => transport.isOpen);
    if (!isOpen()) return false;
    const before = [...this.dialer.heard()];
    for (const transport of transports) transport.solicit(AbortSignal.timeout(timeoutMs));
    for (let waited = 0; waited < timeoutMs && before.some(([socket]) => !socket.destroyed); waited += TICK_MS) {
      await sleep(TICK_MS, undefined, { ref: false });
      // A server that is shutting down is heard too, but takes no more requests.
      if (isOpen() && before.some(([socket, bytes]) => !socket.destroyed && socket.bytesRead > bytes)) return true;
    }
    return false;
  }

  /** Only the open connections work. The requests that wait for a new one fail, to be sent again on those. */
  keepToOpenConnections(reason: Error): void {
    const known = this.dialProblem !== undefined;
    this.dialProblem = reason.message;
    if (!known) for (const exchange of this.#owed) if (!exchange.sent) exchange.fail(reason);
  }

  /** The server is down. Only answers that are still arriving, logs and tunnels go on: TCP may carry them through. */
  abandon(reason: Error): void {
    this.dialProblem = undefined;
    for (const exchange of this.#owed) if (!exchange.sent || exchange.silence >= SUSPECT_MS) exchange.fail(reason);
    for (const transport of this.#transports) transport.abandon(reason);
  }

  close(): void {
    const reason = new Error('the client has been closed');
    for (const exchange of this.#owed) exchange.fail(reason);
    this.abandon(reason);
    this.dialer.close(reason);
  }

  #newTransport(credential: Credential): Transport {
    // HTTP/1.1 has no PING, but what has silenced one connection has most likely silenced the others.
    return new Transport(this.dialer, credential, () => this.#failStale(({ silence }) => silence >= SUSPECT_MS));
  }

  async #failUnacknowledged(): Promise<void> {
    const isUnacknowledged = await findUnacknowledged();
    this.#failStale(({ silence, socket }) => silence >= STALE_MS && socket !== undefined && isUnacknowledged(socket));
  }

  #failStale(isDead: (exchange: Exchange) => boolean): void {
    for (const exchange of this.#owed) {
      if (mayBeStale(exchange) && isDead(exchange)) exchange.fail(new Error('the connection is silent'));
    }
  }

  #transportOf(credential: Credential | undefined): Transport {
    return credential ? this.#node : this.#bare;
  }
}

/** A read that has had no answer on an old connection, and would be sent again if it failed. */
function mayBeStale({ outgoing, reused, status }: Exchange): boolean {
  return reused && status === 0 && outgoing.retriable === true;
}

function timeoutFor({ outgoing: { upgrade, request } }: Exchange): number {
  return upgrade || (isLongRunning(request) && request.verb !== 'watch') ? Infinity : STALLED_MS;
}
