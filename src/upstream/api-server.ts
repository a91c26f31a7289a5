import type { Credential } from '../kube/credentials.ts';
import type { Dialer } from './dialer.ts';
import { Exchange, isLongRunning, type Outgoing } from './exchange.ts';
import { Prober, TICK_MS } from './prober.ts';
import { Route } from './route.ts';

/** Above the round trip of a slow link. With a probe's patience it stays under 5 s. */
const SUSPECT_MS = 1400;
/** A read that gets nothing on an old connection, from a server that answers others, tries a new one. */
const STALE_MS = 6000;
/** kube-apiserver ends a request after 60 s. */
const STALLED_MS = 75_000;

/** The connections to one server, and the signs of life that come over them. */
export class ApiServer {
  readonly dialer: Dialer;
  readonly prober: Prober;
  readonly #owed = new Set<Exchange>();
  readonly #bare: Route;
  #node: Route;
  /** Also those of earlier certificates, whose watches run to their end. */
  #routes: Route[];
  #received = 0;
  /** Milliseconds since any connection received anything, while somebody waited. */
  #quiet = 0;
  /** Nothing has come since a request left, even if its client has given up. */
  #unanswered = false;

  constructor(dialer: Dialer) {
    this.dialer = dialer;
    this.#bare = new Route(dialer, {});
    this.#node = new Route(dialer, {});
    this.#routes = [this.#bare, this.#node];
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
      this.#node = new Route(this.dialer, credential);
      this.#routes = [...this.#routes.filter((old) => old === this.#bare || old.hasWatches), this.#node];
    }
    const exchange = new Exchange(outgoing, this.#owed);
    this.#unanswered = true;
    this.#routeOf(credential).send(exchange);
    return exchange;
  }

  /** Counts one tick. Returns whether the server has been silent for long enough to be probed. */
  tick(up: boolean): boolean {
    const { received } = this.dialer.bytes();
    this.#quiet = received === this.#received ? this.#quiet + TICK_MS : 0;
    this.#received = received;
    this.#unanswered &&= up && this.#quiet > 0;
    let suspect = this.#unanswered && this.#quiet >= SUSPECT_MS;
    for (const exchange of this.#owed) {
      exchange.silence = exchange.paused ? 0 : exchange.silence + TICK_MS;
      if (exchange.silence < SUSPECT_MS) continue;
      // The longer a slow request has run on a server that answers probes, the rarer they get.
      suspect ||= this.#quiet >= Math.max(SUSPECT_MS, exchange.silence / 3);
      if (exchange.silence === SUSPECT_MS) for (const route of this.#routes) route.verify();
      if (!up || exchange.silence >= patienceFor(exchange)) exchange.fail(new Error('no answer'));
    }
    if (!this.awaited) this.#quiet = 0;
    return suspect;
  }

  /** Where one idle connection has died unnoticed, so have the others. */
  renew(credential: Credential | undefined): void {
    this.#routeOf(credential).renew();
  }

  /** The server is down. Only answers that are still arriving, logs and tunnels go on: TCP may carry them through. */
  abandon(reason: Error): void {
    for (const exchange of this.#owed) if (!exchange.sent || exchange.silence >= SUSPECT_MS) exchange.fail(reason);
    for (const route of this.#routes) route.abandon(reason);
  }

  close(): void {
    const reason = new Error('the client has been closed');
    for (const exchange of this.#owed) exchange.fail(reason);
    this.abandon(reason);
    this.dialer.close(reason);
  }

  #routeOf(credential: Credential | undefined): Route {
    return credential ? this.#node : this.#bare;
  }
}

function patienceFor({ outgoing, reused, status }: Exchange): number {
  if (outgoing.upgrade || (isLongRunning(outgoing.request) && outgoing.request.verb !== 'watch')) return Infinity;
  return reused && status === 0 && outgoing.impatient ? STALE_MS : STALLED_MS;
}
