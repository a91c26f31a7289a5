import { readBody } from '../kube/body.ts';
import type { ApiResponse } from '../kube/handler.ts';
import { ownRequest } from '../kube/own-request.ts';
import type { Dialer, TlsIdentity } from './dialer.ts';
import { Exchange } from './exchange.ts';
import { Pool } from './pool.ts';

/** Silence is counted in ticks, so a hub that is short of CPU, or whose clock jumps, blames nobody else. */
export const TICK_MS = 100;
/** A probe proves most on a new connection, but a run of probes shares one. */
const CONNECTION_MS = 4500;
const TIMEOUT_MS = 60_000;

/** kube-apiserver marks all that it answers or relays, so an error without the mark is a load balancer's. */
export function isGatewayError({ status, headers }: ApiResponse): boolean {
  return status >= 502 && headers['audit-id'] === undefined;
}

/** A probe failed for want of a new connection, which says nothing about those that are open. */
export class DialError extends Error {}

export function probeExchange({ prefix }: Dialer, signal: AbortSignal): Exchange {
  const request = ownRequest('GET', '/readyz', { signal });
  return new Exchange(
    { request, path: prefix + request.url, headers: request.headers, received: { value: 0 } },
    new Set(),
  );
}

/** Asks one server whether it is ready, one probe at a time. */
export class Prober {
  readonly #dialer: Dialer;
  readonly #pool: Pool;
  #idle: NodeJS.Timeout | undefined;
  #silence = 0;
  #connected = false;

  /** It shows the node's certificate, which a front end may demand. */
  constructor(dialer: Dialer, identity: () => TlsIdentity) {
    const onStep = (connected: boolean): void => {
      this.#silence = 0;
      this.#connected = connected;
    };
    this.#dialer = dialer;
    this.#pool = new Pool(dialer.url.origin, (signal) => dialer.dial(identity(), ['http/1.1'], signal, onStep));
  }

  /** The status that the server answers with, or why it does not: an error, or `timeoutMs` without a byte from it. */
  async probe(timeoutMs: number, untilConnected = timeoutMs): Promise<number | Error> {
    clearTimeout(this.#idle);
    const exchange = probeExchange(this.#dialer, AbortSignal.timeout(TIMEOUT_MS));
    let heard = this.#dialer.bytes().received;
    this.#silence = 0;
    const timer = setInterval(() => {
      // On a slow link the probe may be queued behind a download, which is proof enough for now.
      const { received } = this.#dialer.bytes();
      this.#silence = received === heard ? this.#silence + TICK_MS : 0;
      heard = received;
      const limit = this.#connected ? timeoutMs : untilConnected;
      if (this.#silence >= limit) exchange.fail(new Error(`no answer for ${limit / 1000}s`));
    }, TICK_MS).unref();
    try {
      this.#pool.send(exchange);
      const answer = await exchange.answer;
      await readBody(answer.body, 1 << 20);
      this.#idle = setTimeout(() => this.#pool.drop(), CONNECTION_MS).unref();
      return isGatewayError(answer) ? new Error(`a gateway in front of it answers ${answer.status}`) : answer.status;
    } catch (error) {
      this.#pool.drop();
      // An old connection's end says nothing about the server.
      if (exchange.reused && this.#silence < timeoutMs) return this.probe(timeoutMs);
      const cause = ((error as Error).cause ?? error) as Error;
      return exchange.sent ? cause : new DialError(cause.message, { cause });
    } finally {
      clearInterval(timer);
    }
  }
}
