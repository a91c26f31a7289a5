import type { Credential } from '../kube/credentials.ts';
import type { Dialer, Identity } from './dialer.ts';
import { type Exchange, isLongRunning } from './exchange.ts';
import { Pool } from './pool.ts';
import { Sessions } from './sessions.ts';

/** The connections of one TLS identity. The server prefers a certificate to a token, so identities share none. */
export class Route {
  readonly identity: Identity;
  readonly #pool: Pool;
  readonly #watches: Sessions;
  /**
   * Writes are all that an idle node sends, and HTTP/2's compressed headers make them a sixth smaller. They have a
   * session of their own, so that a lease renewal waits behind no download.
   */
  readonly #writes: Sessions;

  constructor(dialer: Dialer, credential: Credential) {
    const { origin } = dialer.url;
    const sessions = (): Sessions =>
      new Sessions(
        origin,
        (signal) => dialer.dial(this.identity, ['h2', 'http/1.1'], signal),
        (exchange) => this.#pool.send(exchange),
      );
    this.identity = { credential };
    this.#pool = new Pool(origin, (signal) => dialer.dial(this.identity, ['http/1.1'], signal));
    this.#watches = sessions();
    this.#writes = sessions();
  }

  get hasWatches(): boolean {
    return this.#watches.inUse;
  }

  send(exchange: Exchange): void {
    const { request, upgrade } = exchange.outgoing;
    const smallWrite = request.caller.kind === 'node' && Buffer.isBuffer(request.body) && !isLongRunning(request);
    if (upgrade) this.#pool.send(exchange);
    else if (request.verb === 'watch') this.#watches.send(exchange);
    else if (smallWrite) this.#writes.send(exchange);
    else this.#pool.send(exchange);
  }

  /** Has the HTTP/2 sessions show that they are alive. */
  verify(): void {
    this.#watches.verify();
    this.#writes.verify();
  }

  /** Sends no further request over a connection that is open now, watches excepted. */
  renew(reason = new Error('the connection was given up')): void {
    this.#pool.drop();
    this.#writes.drop(reason, 'retire');
  }

  /** Ends every watch too. They resume on a connection that is known to work. */
  abandon(reason: Error): void {
    this.renew(reason);
    this.#watches.drop(reason, 'destroy');
  }
}
