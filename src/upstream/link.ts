import { randomInt } from 'node:crypto';
import { backOff } from '../base/back-off.ts';
import type { Clock } from '../base/clock.ts';
import { Notifier } from '../base/notifier.ts';
import type { Log } from '../base/telemetry.ts';
import type { Link } from '../kube/handler.ts';
import { UnreachableError } from '../kube/status.ts';
import type { ApiServer } from './api-server.ts';
import type { LinkOptions } from './link-options.ts';
import { DialError, TICK_MS } from './prober.ts';

const PROBES = { firstMs: 100, factor: 1.5, jitter: 0.3 };
/** While another server carries the traffic, a dead one can wait. */
const STANDBY_PROBE_MS = 30_000;
/** A server that is starting answers 403 until it has read its roles, then 500. One that stays so is used anyway. */
const FORBIDDEN_GRACE_MS = 3000;
const UNREADY_GRACE_MS = 30_000;

interface Health {
  readonly server: ApiServer;
  /** Why it is down. */
  problem?: string;
  checking?: Promise<boolean>;
  /** The next check, while only its open connections work. */
  recheck?: NodeJS.Timeout;
  /** Cuts short the wait for its next probe. */
  wake?: () => void;
}

/** Which servers are up. They are taken to be until one fails or leaves a request unanswered, and only then probed. */
export class ServerLink extends Notifier<[online: boolean]> implements Link {
  online = true;
  outages = 0;
  probes = 0;
  since: number;
  /** What a request gets while no server is up. */
  offline = new UnreachableError('no server is known');
  readonly health: readonly Health[];

  readonly #options: LinkOptions;
  readonly #log: Log;
  readonly #clock: Clock;
  /** Differs between nodes, so that a fleet's watches spread over the servers. */
  #home: number;
  #turn = 0;
  #ticker: NodeJS.Timeout | undefined;
  #closed = false;

  constructor(servers: readonly ApiServer[], options: LinkOptions, log: Log, clock: Clock) {
    super();
    this.#clock = clock;
    this.since = clock.date();
    this.health = servers.map((server) => ({ server }));
    this.#options = options;
    this.#log = log;
    this.#home = options.lbMode === 'priority' ? 0 : randomInt(servers.length);
  }

  /** A server that is up, other than `failed` where there is a choice. Watches keep to one, to share connections. */
  pick(watch: boolean, failed?: ApiServer): ApiServer | undefined {
    const { lbMode } = this.#options;
    const rotates = !watch && (lbMode === 'rr' || lbMode === 'round-robin');
    const first = failed
      ? this.health.findIndex(({ server }) => server === failed) + 1
      : rotates
        ? this.#turn
        : this.#home;
    for (let step = 0; step < this.health.length; step++) {
      const at = (first + step) % this.health.length;
      const { server, problem } = this.health[at] as Health;
      if (problem !== undefined || (server.dialProblem !== undefined && this.#hasBetterThan(server, failed))) continue;
      if (rotates) this.#turn = at + 1;
      else if (lbMode !== 'priority') this.#home = at;
      this.#ticker ??= setInterval(() => this.#tick(), TICK_MS).unref();
      return server;
    }
    return undefined;
  }

  /**
   * Probes before any request has to. A node that boots with no uplink waits for this verdict, and a wrong one costs
   * nothing that was working, so a connection gets half the usual time to open.
   */
  start(): void {
    for (const { server } of this.health) void this.check(server, 0.5);
  }

  /** Finds out whether a server that has failed a request is up. */
  check(server: ApiServer, connectShare = 1): Promise<boolean> {
    const health = this.health.find((known) => known.server === server) as Health;
    if (health.problem !== undefined) return Promise.resolve(false);
    health.checking ??= this.#confirm(health, connectShare).finally(() => {
      health.checking = undefined;
    });
    return health.checking;
  }

  /** Whether a request's failure at this server is part of an outage. Only probes decide, which no caller can shape. */
  async isOutage(server: ApiServer): Promise<boolean> {
    if (await this.check(server)) return false;
    await Promise.all(this.health.map((other) => this.check(other.server)));
    return this.health.every(({ problem }) => problem !== undefined);
  }

  close(): void {
    this.#closed = true;
    clearInterval(this.#ticker);
    for (const health of this.health) {
      health.problem = 'the client has been closed';
      health.wake?.();
      health.server.close();
    }
  }

  /** Whether some server other than these is up and takes new connections. */
  #hasBetterThan(...servers: (ApiServer | undefined)[]): boolean {
    return this.health.some(
      ({ server, problem }) => !servers.includes(server) && problem === undefined && server.dialProblem === undefined,
    );
  }

  #tick(): void {
    const silent = this.health.filter(({ server, problem }) => server.tick(problem === undefined));
    // The fault may be the uplink's, and asking the servers one after another would take too long.
    if (silent.length > 0) for (const { server } of this.health) void this.check(server);
    if (this.health.some(({ server }) => server.awaited)) return;
    clearInterval(this.#ticker);
    this.#ticker = undefined;
  }

  #probe({ server }: Health, connectShare = 1): Promise<number | Error> {
    this.probes++;
    const timeoutMs = this.#options.heartbeatTimeoutSeconds * 1000;
    return server.prober.probe(timeoutMs, timeoutMs * connectShare);
  }

  /** Probes. Where the probe gets no connection, `alive` says that the server answers on those that are open. */
  async #examine(health: Health, connectShare: number): Promise<{ result: number | Error; alive: boolean }> {
    const timeoutMs = this.#options.heartbeatTimeoutSeconds * 1000;
    let asking: Promise<boolean> | undefined;
    const askOpen = (): Promise<boolean> => (asking ??= health.server.answersOnOpenConnections((timeoutMs * 2) / 3));
    // They are asked while a slow probe still runs, so that a silent link is known no later for it.
    const timer = setTimeout(askOpen, timeoutMs / 3).unref();
    const result = await this.#probe(health, connectShare);
    clearTimeout(timer);
    return { result, alive: result instanceof DialError && (isOwnShortage(result) || (await askOpen())) };
  }

  #setDialProblem(health: Health, reason: Error | undefined): void {
    const { server } = health;
    const fields = { server: server.dialer.url.host, reason: reason?.message };
    clearTimeout(health.recheck);
    if (!reason) {
      if (server.dialProblem !== undefined) this.#log.info(fields, 'new connections work again');
      server.dialProblem = undefined;
      return;
    }
    if (server.dialProblem === undefined) this.#log.warn(fields, 'new connections fail; using those that are open');
    server.keepToOpenConnections(reason);
    health.recheck = setTimeout(() => this.check(server), this.#options.heartbeatIntervalSeconds * 1000).unref();
  }

  async #confirm(health: Health, connectShare: number): Promise<boolean> {
    for (let failures = 1; ; failures++) {
      const { result, alive } = await this.#examine(health, connectShare);
      if (this.#closed) return false;
      if (typeof result === 'number' || alive) {
        this.#setDialProblem(health, typeof result === 'number' ? undefined : result);
        return true;
      }
      if (failures < this.#options.heartbeatFailedRetry) continue;
      this.#set(health, result.message);
      health.server.abandon(result);
      void this.#awaitReturn(health);
      return false;
    }
  }

  async #awaitReturn(health: Health): Promise<void> {
    let successes = 0;
    let answeringSince: number | undefined;
    let took = 0;
    for (let round = 0; successes < this.#options.heartbeatHealthyThreshold; round++) {
      const longestMs = Math.max(this.#options.heartbeatIntervalSeconds * 1000, this.online ? STANDBY_PROBE_MS : 0);
      const gap = backOff({ ...PROBES, longestMs }, round + 1);
      await new Promise<void>((resolve) => {
        health.wake = resolve;
        setTimeout(resolve, Math.max(0, gap - took)).unref();
      });
      if (this.#closed) return;
      const start = this.#clock.now();
      const result = await this.#probe(health);
      if (this.#closed) return;
      took = this.#clock.now() - start;
      if (typeof result === 'number') {
        if (answeringSince === undefined) round = 0;
        answeringSince ??= start;
        const grace = result === 403 ? FORBIDDEN_GRACE_MS : result >= 500 ? UNREADY_GRACE_MS : 0;
        successes = start - answeringSince >= grace ? successes + 1 : 0;
      } else {
        [successes, answeringSince] = [0, undefined];
        this.#set(health, result.message);
      }
    }
    this.#set(health, undefined);
  }

  #set(health: Health, problem: string | undefined): void {
    const changed = (problem === undefined) !== (health.problem === undefined);
    const server = health.server.dialer.url.host;
    const online =
      problem === undefined || this.health.some((other) => other !== health && other.problem === undefined);
    health.problem = problem;
    if (problem !== undefined) this.offline = new UnreachableError(`${server}: ${problem}`);
    if (!changed) return;
    if (online === this.online) {
      if (problem === undefined) this.#log.info({ server }, 'an API server is back');
      else this.#log.warn({ server, reason: problem }, 'an API server is down; using the others');
      return;
    }
    this.online = online;
    this.since = this.#clock.date();
    if (online) this.#log.info({ server }, 'the link is up');
    else {
      this.outages++;
      this.#log.warn({ server, reason: problem }, 'the link is down');
      for (const other of this.health) other.wake?.();
    }
    this.notify(online);
  }
}

/** The hub has run out of file descriptors, which its callers can bring about. */
function isOwnShortage({ cause }: DialError): boolean {
  return ['EMFILE', 'ENFILE'].includes((cause as NodeJS.ErrnoException).code ?? '');
}
