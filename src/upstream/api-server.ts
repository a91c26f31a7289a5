import { readBody } from '../kube/body.ts';
import type { Credential } from '../kube/credentials.ts';
import type { ApiResponse } from '../kube/handler.ts';
import { ownRequest } from '../kube/own-request.ts';
import type { Dialer, Identity } from './dialer.ts';
import { Exchange, isLongRunning, type Outgoing } from './exchange.ts';
import { Pool } from './pool.ts';
import { Sessions } from './sessions.ts';

/** Silence is counted in ticks, so a hub that is short of CPU, or whose clock jumps, blames nobody else. */
export const TICK_MS = 100;
/** Above the round trip of a slow link. With a probe's patience it stays under 5 s. */
const SUSPECT_MS = 1400;
/** A read that gets nothing on an old connection, from a server that answers others, tries a new one. */
const STALE_MS = 6000;
/** kube-apiserver ends a request after 60 s. */
const STALLED_MS = 75_000;
/** A probe proves most on a new connection, but a run of probes shares one. */
const PROBE_CONNECTION_MS = 4500;

/** The connections of one TLS identity. The server prefers a certificate to a token, so identities share none. */
interface Route {
  readonly identity: Identity;
  readonly pool: Pool;
  readonly sessions: Sessions;
}

/** kube-apiserver marks all that it answers or relays, so an error without the mark is a load balancer's. */
export function isGatewayError({ status, headers }: ApiResponse): boolean {
  return status >= 502 && headers['audit-id'] === undefined;
}

/** The connections to one server, and the signs of life that come over them. */
export class ApiServer {
  readonly dialer: Dialer;
  /** The path under which a front end such as Rancher's serves the API. */
  readonly prefix: string;
  readonly #owed = new Set<Exchange>();
  readonly #bare: Route;
  #node: Route;
  readonly #probes: Pool;
  #probeIdle: NodeJS.Timeout | undefined;
  #probeSilence = 0;
  #received = 0;
  /** Milliseconds since any connection received anything, while somebody waited. */
  #quiet = 0;
  /** Nothing has come since a request left, even if its client has given up. */
  #unanswered = false;

  constructor(dialer: Dialer) {
    this.dialer = dialer;
    this.prefix = dialer.url.pathname.replace(/\/+$/, '');
    this.#bare = this.#route({});
    this.#node = this.#route({});
    const onStep = (): void => {
      this.#probeSilence = 0;
    };
    this.#probes = new Pool(dialer.url.origin, (signal) =>
      dialer.dial(this.#node.identity, ['http/1.1'], signal, onStep),
    );
  }

  /** Whether there is any silence to count. */
  get awaited(): boolean {
    return this.#unanswered || this.#owed.size > 0;
  }

  /** Without a credential, it goes on a connection that has no client certificate. */
  send(outgoing: Outgoing, credential: Credential | undefined): Exchange {
    if (credential && credential.cert !== this.#node.identity.credential.cert) {
      // Watches on the old certificate run to their end.
      this.#node.pool.drop();
      this.#node = this.#route(credential);
    }
    const route = credential ? this.#node : this.#bare;
    const exchange = new Exchange(outgoing, this.#owed);
    this.#unanswered = true;
    if (outgoing.request.verb === 'watch' && !outgoing.upgrade) route.sessions.send(exchange);
    else route.pool.send(exchange);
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
      if (exchange.silence === SUSPECT_MS) for (const { sessions } of [this.#bare, this.#node]) sessions.verify();
      if (!up || exchange.silence >= patienceFor(exchange)) exchange.fail(new Error('no answer'));
    }
    if (!this.awaited) this.#quiet = 0;
    return suspect;
  }

  /** Asks whether the server is ready. It fails once the server has been silent, on every connection, for `patience`. */
  async probe(patience: number): Promise<number> {
    clearTimeout(this.#probeIdle);
    const request = ownRequest('GET', '/readyz', { signal: AbortSignal.timeout(STALLED_MS) });
    const outgoing = { request, path: this.prefix + request.url, headers: request.headers, received: { value: 0 } };
    const exchange = new Exchange(outgoing, new Set());
    let heard = this.dialer.bytes().received;
    this.#probeSilence = 0;
    const timer = setInterval(() => {
      const { received } = this.dialer.bytes();
      this.#probeSilence = received === heard ? this.#probeSilence + TICK_MS : 0;
      heard = received;
      if (this.#probeSilence >= patience) exchange.fail(new Error(`no answer for ${patience / 1000}s`));
    }, TICK_MS).unref();
    try {
      this.#probes.send(exchange);
      const answer = await exchange.answer;
      await readBody(answer.body, 1 << 20);
      if (isGatewayError(answer)) throw new Error(`a gateway in front of it answers ${answer.status}`);
      return answer.status;
    } catch (error) {
      if (exchange.status === 0) this.#probes.drop();
      throw (error as Error).cause ?? error;
    } finally {
      clearInterval(timer);
      this.#probeIdle = setTimeout(() => this.#probes.drop(), PROBE_CONNECTION_MS).unref();
    }
  }

  /** Where one idle connection has died unnoticed, so have the others. */
  dropIdle(): void {
    for (const { pool } of [this.#bare, this.#node]) pool.drop();
  }

  /** The server is down. Only answers that are still arriving, logs and tunnels go on: TCP may carry them through. */
  abandon(reason: Error): void {
    for (const exchange of this.#owed) if (!exchange.sent || exchange.silence >= SUSPECT_MS) exchange.fail(reason);
    for (const { sessions } of [this.#bare, this.#node]) sessions.drop(reason);
    this.dropIdle();
  }

  close(): void {
    const reason = new Error('the client has been closed');
    for (const exchange of this.#owed) exchange.fail(reason);
    this.abandon(reason);
    this.dialer.close();
  }

  #route(credential: Credential): Route {
    const identity = { credential };
    const { origin } = this.dialer.url;
    const pool = new Pool(origin, (signal) => this.dialer.dial(identity, ['http/1.1'], signal));
    const sessions = new Sessions(
      origin,
      (signal) => this.dialer.dial(identity, ['h2', 'http/1.1'], signal),
      (exchange) => pool.send(exchange),
    );
    return { identity, pool, sessions };
  }
}

function patienceFor({ outgoing, reused, status }: Exchange): number {
  if (outgoing.upgrade || (isLongRunning(outgoing.request) && outgoing.request.verb !== 'watch')) return Infinity;
  return reused && status === 0 && outgoing.impatient ? STALE_MS : STALLED_MS;
}
