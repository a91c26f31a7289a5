import type { Credential } from '../kube/credentials.ts';
import { isLongRunning } from '../kube/request.ts';
import type { Dialer, TlsIdentity } from './dialer.ts';
import type { Exchange, Outgoing } from './exchange.ts';
import { Pool } from './pool.ts';
import { probeExchange } from './prober.ts';
import { Sessions } from './sessions.ts';

/** Over a larger head, `node:http2` or a front end such as nginx may close the whole connection. */
const MAX_SHARED_HEAD_BYTES = 8 << 10;
/** What HTTP/2 counts for each header beside its name and value. */
const HEADER_OVERHEAD_BYTES = 32;

/** The connections of one TLS identity. The server prefers a certificate to a token, so identities share none. */
export class Transport {
  readonly identity: TlsIdentity;
  readonly #dialer: Dialer;
  readonly #pool: Pool;
  readonly #watches: Sessions;
  /** Watches with a token that the server has yet to accept. It closes an HTTP/2 connection on which it refuses one. */
  readonly #untried: Sessions;
  /**
   * Writes are all that an idle node sends, and HTTP/2's compressed headers make them a sixth smaller. They have a
   * session of their own, so that a lease renewal waits behind no download.
   */
  readonly #writes: Sessions;

  /** `onSilent` hears of each HTTP/2 connection that has died unnoticed. */
  constructor(dialer: Dialer, credential: Credential, onSilent: () => void) {
    const { origin } = dialer.url;
    const sessions = (): Sessions =>
      new Sessions({
        origin,
        dial: (signal) => dialer.dial(this.identity, ['h2', 'http/1.1'], signal),
        overHttp1: (exchange) => this.#pool.send(exchange),
        onSilent,
      });
    this.identity = { credential };
    this.#dialer = dialer;
    this.#pool = new Pool(origin, (signal) => dialer.dial(this.identity, ['http/1.1'], signal));
    this.#watches = sessions();
    this.#untried = sessions();
    this.#writes = sessions();
  }

  get hasWatches(): boolean {
    return this.#watches.inUse;
  }

  /** Whether it has a connection that could take further requests. */
  get isOpen(): boolean {
    return this.#pool.hasRoom || this.#sessions.some((sessions) => sessions.isOpen);
  }

  /** With `dialsFail`, a request takes any open connection that can carry it, rather than wait for a new one. */
  send(exchange: Exchange, dialsFail: boolean): void {
    const { outgoing } = exchange;
    const { request } = outgoing;
    const shared = outgoing.accepted ? this.#watches : this.#untried;
    const smallWrite = request.caller.kind === 'node' && Buffer.isBuffer(request.body) && !isLongRunning(request);
    let carrier = request.verb === 'watch' ? shared : smallWrite ? this.#writes : this.#pool;
    if (dialsFail) carrier = [carrier, shared, this.#writes, this.#pool].find(({ hasRoom }) => hasRoom) ?? carrier;
    (carrier === this.#pool || mayShare(outgoing) ? carrier : this.#pool).send(exchange);
  }

  /** Has the HTTP/2 sessions show that they are alive. */
  verify(): void {
    for (const sessions of this.#sessions) sessions.verify();
  }

  /** Has the server send something on a connection that is open, if it still can. */
  solicit(signal: AbortSignal): void {
    if (this.#sessions.some((sessions) => sessions.isOpen)) this.verify();
    else if (this.#pool.hasRoom) {
      const exchange = probeExchange(this.#dialer, signal);
      exchange.answer.catch(() => undefined);
      this.#pool.send(exchange);
    }
  }

  /** Sends no further request over a connection that is open now, watches excepted. */
  renew(reason = new Error('the connection was given up')): void {
    this.#pool.dropIdle();
    this.#writes.drop(reason, 'retire');
  }

  /** Ends every watch too. They resume on a connection that is known to work. */
  abandon(reason: Error): void {
    this.#pool.drop();
    this.#writes.drop(reason, 'retire');
    for (const sessions of [this.#watches, this.#untried]) sessions.drop(reason, 'destroy');
  }

  get #sessions(): Sessions[] {
    return [this.#watches, this.#untried, this.#writes];
  }
}

/** Whether a request may go on an HTTP/2 connection beside others. Any other gets one to itself, and harms nobody. */
function mayShare({ request, path, headers, upgrade, after }: Outgoing): boolean {
  // The server closes an HTTP/2 connection after an anonymous request.
  if (upgrade || after?.reset || request.caller.kind === 'anonymous') return false;
  if (request.verb !== 'watch' && request.body !== undefined && !Buffer.isBuffer(request.body)) return false;
  let size = path.length;
  for (const name in headers) {
    const values = headers[name] ?? [];
    for (const value of typeof values === 'string' ? [values] : values) {
      size += name.length + value.length + HEADER_OVERHEAD_BYTES;
    }
  }
  return size <= MAX_SHARED_HEAD_BYTES;
}
