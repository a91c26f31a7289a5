import { backOff } from '../base/back-off.ts';
import type { Clock } from '../base/clock.ts';
import { aheadOfServer, LatestVersions, latestVersion } from '../client/relist.ts';
import { readBody } from '../kube/body.ts';
import {
  type ApiRequest,
  type ApiResponse,
  type Handler,
  header,
  type Link,
  RETURN_SPREAD_MS,
  type Stage,
} from '../kube/handler.ts';
import { withQuery } from '../kube/request.ts';
import { ConnectionError, UnreachableError } from '../kube/status.ts';
import { type Encoding, parseAccept } from '../wire/encoding.ts';
import { frameWatch } from '../wire/framing.ts';
import { expiredEvent, readStatus, UnreadableEvent, WatchBody, type WatchEvent, watchResponse } from '../wire/watch.ts';
import { initialEventsAgain, unlessRefused } from './initial-events.ts';
import { Lifetime } from './lifetime.ts';
import { Progress } from './progress.ts';

const RETRIES = { firstMs: RETURN_SPREAD_MS / 4, longestMs: 3000, jitter: 1 };
/** The wait after this many is up to `RETURN_SPREAD_MS`. */
const RETRIES_AT_RETURN = 3;
/**
 * A server that has just started turns watches away until its cache is filled, and a connection can break. After this
 * many attempts in a row that bring nothing while the link is up, the client hears of it.
 */
const MAX_FAILURES = 10;
/** The server ends a watch at its timeout; the hub does only where that end fails to arrive. */
const TIMEOUT_GRACE_MS = 2000;
/** Without `timeoutSeconds`, the server by default ends a watch after 30 to 60 minutes. */
const SERVER_TIMEOUT_MS = 30 * 60_000;
/** Newer servers end the initial events of every watch with a bookmark. This is how long it is waited for. */
const MARKER_MS = 100;

export function resuming(link: Link, nodeLink: Link, clock: Clock): Stage {
  return (next) => {
    const versions = new LatestVersions(next, link, clock);
    const watch: Handler = async (request) =>
      new Watch(request, next, request.caller.kind === 'node' ? nodeLink : link, versions, clock).start();
    return (request) => (request.verb === 'watch' ? watch(request) : next(request));
  };
}

/** One client's watch, carried by one upstream watch after another. */
class Watch {
  /** The client's, with the lifetime's signal. */
  readonly #request: ApiRequest;
  readonly #next: Handler;
  readonly #link: Link;
  readonly #versions: LatestVersions;
  readonly #clock: Clock;
  readonly #progress: Progress;
  readonly #life: Lifetime;
  #encoding: Encoding;
  #retries = 0;
  #failures = 0;
  #cut = false;

  constructor(request: ApiRequest, next: Handler, link: Link, versions: LatestVersions, clock: Clock) {
    this.#clock = clock;
    this.#life = new Lifetime(request.signal, request.options.timeoutSeconds, clock);
    this.#request = { ...request, signal: this.#life.signal };
    this.#next = next;
    this.#link = link;
    this.#versions = versions;
    this.#progress = new Progress(request.options);
    this.#encoding = parseAccept(header(request.headers, 'accept')).find((range) => range.encoding)?.encoding ?? 'json';
  }

  async start(): Promise<ApiResponse> {
    try {
      const response = await (this.#request.waitForLink ? this.#persist(() => this.#open(0)) : this.#begin());
      const framed = frameWatch(response);
      if (!framed) {
        if (Buffer.isBuffer(response.body)) this.#life.end();
        return response;
      }
      this.#encoding = framed.body.encoding;
      this.#life.enforce(TIMEOUT_GRACE_MS);
      return { ...framed, body: new WatchBody(this.#encoding, this.#events(framed.body)) };
    } catch (error) {
      const { timedOut } = this.#life;
      this.#life.end();
      if (timedOut) return watchResponse(this.#encoding, []);
      throw error;
    }
  }

  async *#events(first: WatchBody): AsyncGenerator<WatchEvent[]> {
    const life = this.#life;
    try {
      for (let body: WatchBody | undefined = first; body?.encoding === this.#encoding;) {
        const openedAt = this.#clock.now();
        let lost = false;
        let refused = false;
        // From bytes that are no events there is no position to resume at.
        let unreadable = false;
        try {
          for await (const batch of body.events) {
            const failed = batch.findIndex(({ type }) => type === 'ERROR');
            const { version } = this.#progress;
            const events = this.#progress.pass(failed < 0 ? batch : batch.slice(0, failed));
            if (events.length > 0) yield events;
            const error = batch[failed];
            unreadable = error instanceof UnreadableEvent;
            if (events.length > 0 || version !== this.#progress.version) this.#failures = 0;
            if (!error) continue;
            if (unreadable) yield [error];
            else {
              refused = this.#hidesErrors && this.#mayRetry(readStatus(error.object).code);
              if (refused) break;
              return yield [error];
            }
          }
        } catch (error) {
          if (unreadable || !this.#mayOutlast(error)) throw error;
          lost = true;
        }
        if (unreadable) return;
        // A server that is shutting down ends its watches as cleanly as one whose time is up.
        const lostAt = this.#clock.now();
        const due = Number.isFinite(life.remaining) ? life.remaining < 1000 : lostAt - openedAt >= SERVER_TIMEOUT_MS;
        if (!lost && (due || (!refused && this.#failures++ >= MAX_FAILURES))) return;
        if (lostAt - openedAt > RETRIES.longestMs) this.#retries = 0;
        this.#cut = true;
        this.#retries++;
        // A refusal ends the watch. The client asks again, with its newest token, and gets the server's own answer.
        body = frameWatch(await this.#persist(() => this.#reopen(lostAt)))?.body;
        life.enforce(TIMEOUT_GRACE_MS);
      }
    } catch (error) {
      if (!life.timedOut) throw error;
    } finally {
      life.end();
    }
  }

  /** Whether an error may be the doing of a request that the client did not make. */
  get #hidesErrors(): boolean {
    return this.#cut || this.#request.waitForLink === true || (this.#mayBecomeStreaming && this.#progress.isEmpty);
  }

  /** Newer servers take a watch from no version for a streaming list once it has bookmarks, and old etcd fails those. */
  get #mayBecomeStreaming(): boolean {
    const { allowWatchBookmarks, sendInitialEvents } = this.#request.options;
    return this.#progress.inInitialEvents && !allowWatchBookmarks && sendInitialEvents === undefined;
  }

  /** Repeats an attempt until a server answers it, or the watch ends. */
  async #persist(attempt: () => Promise<ApiResponse>): Promise<ApiResponse> {
    this.#life.enforce(0);
    for (; ; this.#retries++) {
      if (!this.#link.online) {
        await this.#life.until((done) => this.#link.onChange(done));
        this.#retries = RETRIES_AT_RETURN;
        this.#failures = 0;
      }
      await this.#life.until((done) => {
        const timer = setTimeout(done, backOff(RETRIES, this.#retries));
        return (): void => clearTimeout(timer);
      });
      try {
        const response = await attempt();
        if (!this.#mayRetry(response.status)) return response;
        await readBody(response.body, 1 << 20);
      } catch (error) {
        if (!this.#mayOutlast(error)) throw error;
      }
    }
  }

  #mayRetry(code: number): boolean {
    return (code === 429 || code >= 500) && this.#failures++ < MAX_FAILURES;
  }

  /** An outage is waited out however long it lasts. A connection that fails may be this very watch's doing. */
  #mayOutlast(error: unknown): boolean {
    return error instanceof UnreachableError || (error instanceof ConnectionError && this.#mayRetry(error.status.code));
  }

  /** Opens the watch as the client asked for it. */
  async #begin(): Promise<ApiResponse> {
    let response = await this.#ask({});
    if (response.status === 200 && !this.#request.options.allowWatchBookmarks) {
      response = (await this.#ifBookmarksDoNoHarm(response)) ?? (await this.#next(this.#request));
    }
    const unplaced = this.#progress.version === '' && !this.#request.options.sendInitialEvents;
    if (unplaced && response.status === 200) setTimeout(() => this.#findStart(), MARKER_MS).unref();
    return response;
  }

  /** Gives the watch up where the server fails it for them, or where they cannot be taken out of its encoding. */
  async #ifBookmarksDoNoHarm(response: ApiResponse): Promise<ApiResponse | undefined> {
    const framed = frameWatch(response);
    if (!framed) {
      if (!Buffer.isBuffer(response.body)) await response.body[Symbol.asyncIterator]().return?.();
      return undefined;
    }
    const events = this.#mayBecomeStreaming ? await unlessRefused(framed.body) : framed.body.events;
    return events && { ...framed, body: new WatchBody(framed.body.encoding, events) };
  }

  /** Learns where a watch began that named no version, in case it is cut before its first bookmark. */
  async #findStart(): Promise<void> {
    if (this.#progress.version !== '' || this.#cut) return;
    const version = await latestVersion(this.#next, this.#request).catch(() => '');
    // After a cut, the answer may lie beyond events that never arrived.
    if (!this.#cut) this.#progress.startedBy(version);
  }

  /** Opens it from where it has come to, if that is anywhere. */
  async #open(lostAt: number): Promise<ApiResponse> {
    const { version } = this.#progress;
    if (version === '') return this.#begin();
    if (await this.#versions.isAhead(this.#request, version, lostAt)) {
      return this.#gone(aheadOfServer(version));
    }
    return this.#ask({ resourceVersion: version, resourceVersionMatch: undefined, sendInitialEvents: undefined });
  }

  async #reopen(lostAt: number): Promise<ApiResponse> {
    const progress = this.#progress;
    if (!progress.inInitialEvents) {
      progress.version ||= progress.snapshot;
      return progress.version ? this.#open(lostAt) : this.#gone('the watch was cut before its position was known');
    }
    if (this.#request.options.sendInitialEvents) {
      progress.replay();
      // The latest state, since another server's cache may be older than what the client has.
      return this.#ask({ resourceVersion: undefined });
    }
    const events = await initialEventsAgain(this.#next, this.#request, progress.snapshot);
    if (!events) return progress.isEmpty ? this.#begin() : this.#gone('the watch was cut during its initial events');
    progress.replay();
    return watchResponse(this.#encoding, events);
  }

  #ask(query: Record<string, string | undefined>): Promise<ApiResponse> {
    const { timeoutSeconds, allowWatchBookmarks } = this.#request.options;
    const seconds = Math.max(1, Math.ceil(this.#life.remaining / 1000));
    const changes = {
      ...query,
      ...(seconds < timeoutSeconds && { timeoutSeconds: String(seconds) }),
      // They keep a quiet watch's position within the server's history.
      ...(!allowWatchBookmarks && { allowWatchBookmarks: 'true' }),
    };
    return this.#next(Object.keys(changes).length > 0 ? withQuery(this.#request, changes) : this.#request);
  }

  #gone(why: string): ApiResponse {
    return watchResponse(this.#encoding, [expiredEvent(this.#encoding, why)]);
  }
}
