import { readBody } from '../kube/body.ts';
import { type ApiRequest, type ApiResponse, type Handler, header, type Link, type Stage } from '../kube/handler.ts';
import { withQuery } from '../kube/request.ts';
import { failure, UnreachableError } from '../kube/status.ts';
import { contentTypeOf, type Encoding, parseAccept } from '../wire/encoding.ts';
import { frameWatch } from '../wire/framing.ts';
import type { ListBody } from '../wire/list.ts';
import { bookmark, errorEvent, readStatus, WatchBody, WatchEvent } from '../wire/watch.ts';
import { Progress } from './progress.ts';
import { listFor, Versions } from './versions.ts';

const FIRST_RETRY_MS = 100;
const LONGEST_RETRY_MS = 3000;
/** A server that has just started turns watches away until its cache is filled. After this many, the client hears it. */
const MAX_REFUSALS = 10;
/** The server ends a watch at its timeout; the hub does only where that end fails to arrive. */
const TIMEOUT_GRACE_MS = 2000;
/** Without `timeoutSeconds`, the server by default ends a watch after 30 to 60 minutes. */
const SERVER_TIMEOUT_MS = 30 * 60_000;
/** Newer servers end the initial events of every watch with a bookmark. This is how long it is waited for. */
const MARKER_MS = 100;
const LONGEST_TIMER_MS = 2 ** 31 - 1;

export function resuming(link: Link): Stage {
  return (next) => {
    const versions = new Versions(next, link);
    return (request) => (request.verb === 'watch' ? new Watch(request, next, link, versions).start() : next(request));
  };
}

/** One client's watch, carried by one upstream watch after another. */
class Watch {
  /** The client's, with a signal that also aborts at the timeout. */
  readonly #request: ApiRequest;
  readonly #client: AbortSignal;
  readonly #next: Handler;
  readonly #link: Link;
  readonly #versions: Versions;
  readonly #progress: Progress;
  readonly #ending = new AbortController();
  readonly #deadline: number;
  #timer: NodeJS.Timeout | undefined;
  #retries = 0;
  #refusals = 0;
  #cut = false;
  #encoding: Encoding;

  constructor(request: ApiRequest, next: Handler, link: Link, versions: Versions) {
    this.#request = { ...request, signal: this.#ending.signal };
    this.#client = request.signal;
    this.#next = next;
    this.#link = link;
    this.#versions = versions;
    this.#progress = new Progress(request.options);
    this.#deadline = performance.now() + (request.options.timeoutSeconds * 1000 || Number.POSITIVE_INFINITY);
    this.#encoding =
      parseAccept(header(request.headers, 'accept')).find(({ encoding }) => encoding)?.encoding ?? 'json';
  }

  /** Whether the client already has its 200, from the server or from a view. */
  get #resumed(): boolean {
    return this.#cut || this.#request.waitForLink === true;
  }

  async start(): Promise<ApiResponse> {
    this.#client.throwIfAborted();
    this.#client.addEventListener('abort', () => this.#end(), { signal: this.#ending.signal });
    try {
      const response = this.#request.waitForLink ? await this.#persist(() => this.#open(0)) : await this.#ask({});
      const framed = frameWatch(response);
      if (!framed) {
        // Its body may still be arriving, which only the client's leaving may end.
        clearTimeout(this.#timer);
        if (Buffer.isBuffer(response.body)) this.#end();
        return response;
      }
      this.#encoding = framed.body.encoding;
      this.#endIn(this.#remaining() + TIMEOUT_GRACE_MS);
      return { ...framed, body: new WatchBody(framed.body.encoding, this.#events(framed.body)) };
    } catch (error) {
      const timedOut = this.#timedOut();
      this.#end();
      if (timedOut) return this.#answer([]);
      throw error;
    }
  }

  async *#events(first: WatchBody): AsyncGenerator<WatchEvent[]> {
    try {
      for (let body: WatchBody | undefined = first; body; ) {
        const openedAt = performance.now();
        let lost: UnreachableError | undefined;
        try {
          for await (const batch of body.events) {
            const failed = batch.findIndex(({ type }) => type === 'ERROR');
            const events = this.#progress.pass(failed < 0 ? batch : batch.slice(0, failed));
            if (events.length > 0) yield events;
            const error = batch[failed];
            if (!error) this.#refusals = 0;
            else if (this.#resumed && this.#mayRetry(readStatus(error.object).code)) break;
            else return yield [error];
          }
        } catch (error) {
          if (!(error instanceof UnreachableError)) throw error;
          lost = error;
        }
        const lostAt = performance.now();
        const untimed = this.#deadline === Number.POSITIVE_INFINITY;
        if (!lost && (untimed ? lostAt - openedAt >= SERVER_TIMEOUT_MS : this.#remaining() < 1000)) return;
        if (lostAt - openedAt > LONGEST_RETRY_MS) this.#retries = 0;
        this.#cut = true;
        this.#retries++;
        const response = await this.#persist(() => this.#reopen(lostAt));
        // A refusal ends the watch. The client asks again, with its newest token, and gets the server's own answer.
        body = frameWatch(response)?.body;
        if (body?.encoding !== first.encoding) return;
        this.#endIn(this.#remaining() + TIMEOUT_GRACE_MS);
      }
    } catch (error) {
      if (!this.#timedOut()) throw error;
    } finally {
      this.#end();
    }
  }

  /** Repeats an attempt until a server answers it, or the watch ends. */
  async #persist(attempt: () => Promise<ApiResponse>): Promise<ApiResponse> {
    this.#endIn(this.#remaining());
    for (; ; this.#retries++) {
      if (this.#retries > 0) await this.#pause();
      try {
        const response = await attempt();
        if (!this.#mayRetry(response.status)) return response;
        await readBody(response.body, 1 << 20);
      } catch (error) {
        if (!(error instanceof UnreachableError)) throw error;
      }
    }
  }

  #mayRetry(code: number): boolean {
    return (code === 429 || code >= 500) && this.#refusals++ < MAX_REFUSALS;
  }

  /** Waits for the link, and then for a random while, so that watches do not all come back at once. */
  async #pause(): Promise<void> {
    if (!this.#link.online) {
      await this.#until((done) => this.#link.onChange(done));
      this.#retries = 3;
    }
    await this.#until((done) => {
      const timer = setTimeout(
        done,
        Math.random() * Math.min(FIRST_RETRY_MS * 2 ** (this.#retries - 1), LONGEST_RETRY_MS),
      );
      return (): void => clearTimeout(timer);
    });
  }

  /** `listen` returns what stops it. Rejects once the watch has ended. */
  async #until(listen: (done: () => void) => () => void): Promise<void> {
    const { signal } = this.#ending;
    signal.throwIfAborted();
    await new Promise<void>((resolve) => {
      const stop = listen(done);
      signal.addEventListener('abort', done);
      function done(): void {
        stop();
        signal.removeEventListener('abort', done);
        resolve();
      }
    });
    signal.throwIfAborted();
  }

  /** Opens the watch as the client asked for it, or from where it has come to. */
  async #open(lostAt: number): Promise<ApiResponse> {
    const { version } = this.#progress;
    if (version === '') return this.#ask({});
    if (await this.#versions.isAhead(this.#request, version, lostAt)) {
      return this.#gone(`resourceVersion ${version} is ahead of the server's, which was restored or rebuilt`);
    }
    return this.#ask({ resourceVersion: version, resourceVersionMatch: undefined, sendInitialEvents: undefined });
  }

  async #reopen(lostAt: number): Promise<ApiResponse> {
    const progress = this.#progress;
    const { snapshot } = progress;
    if (!progress.inInitialEvents) {
      progress.version ||= snapshot;
      return progress.version ? this.#open(lostAt) : this.#gone('the watch was cut before its position was known');
    }
    if (this.#request.options.sendInitialEvents) {
      progress.replay();
      return this.#ask({ resourceVersion: undefined });
    }
    // Nothing would mark the end of a second run of initial events, so a list stands in for it. One at the version of
    // the first run loses no event; the latest, where that history is gone, still ends in the right state.
    const exact = { resourceVersion: snapshot, resourceVersionMatch: 'Exact' };
    const asTable = parseAccept(header(this.#request.headers, 'accept'))[0]?.as === 'Table';
    const list =
      !asTable &&
      ((snapshot && (await listFor(this.#next, this.#request, exact))) ||
        (await listFor(this.#next, this.#request, {})));
    if (!list) return this.#gone('the watch was cut during its initial events');
    progress.replay();
    return this.#answer(asEvents(list), list.encoding);
  }

  async #ask(query: Record<string, string | undefined>): Promise<ApiResponse> {
    const { options } = this.#request;
    const seconds = this.#resumed && options.timeoutSeconds > 0 ? Math.max(1, Math.ceil(this.#remaining() / 1000)) : 0;
    const changes = {
      ...query,
      ...(seconds > 0 && { timeoutSeconds: String(seconds) }),
      // They keep a quiet watch's position within the server's history.
      ...(!options.allowWatchBookmarks && { allowWatchBookmarks: 'true' }),
    };
    const response = await this.#next(
      Object.keys(changes).length > 0 ? withQuery(this.#request, changes) : this.#request,
    );
    if (response.status === 200 && this.#progress.version === '' && !options.sendInitialEvents) {
      setTimeout(() => this.#findStart(), MARKER_MS).unref();
    }
    return response;
  }

  /** Learns where a watch began that named no version, in case it is cut before its first bookmark. */
  async #findStart(): Promise<void> {
    if (this.#progress.version !== '' || this.#ending.signal.aborted) return;
    const version = await this.#versions.latest(this.#request).catch(() => '');
    // After a cut, the answer may lie beyond events that never arrived.
    if (!this.#cut) this.#progress.startedBy(version);
  }

  #gone(why: string): ApiResponse {
    return this.#answer([[errorEvent(this.#encoding, failure(410, 'Expired', why))]]);
  }

  #answer(batches: Iterable<WatchEvent[]> | AsyncIterable<WatchEvent[]>, encoding = this.#encoding): ApiResponse {
    const events = (async function* (): AsyncGenerator<WatchEvent[]> {
      yield* batches;
    })();
    return {
      status: 200,
      headers: { 'content-type': contentTypeOf(encoding, 'watch') },
      body: new WatchBody(encoding, events),
    };
  }

  #remaining(): number {
    return this.#deadline - performance.now();
  }

  #endIn(ms: number): void {
    clearTimeout(this.#timer);
    if (ms < LONGEST_TIMER_MS) this.#timer = setTimeout(() => this.#end(), Math.max(0, ms));
  }

  #timedOut(): boolean {
    return this.#ending.signal.aborted && !this.#client.aborted;
  }

  #end(): void {
    clearTimeout(this.#timer);
    this.#ending.abort(this.#client.reason);
  }
}

/** A list as the initial events of a watch, with a bookmark at their end. */
async function* asEvents(list: ListBody): AsyncGenerator<WatchEvent[]> {
  const events: WatchEvent[] = [];
  const observed = list.observe({
    items(batch): void {
      for (const item of batch) events.push(new WatchEvent('ADDED', item));
    },
    end({ type, resourceVersion }): void {
      events.push(bookmark(list.encoding, { ...type, kind: type.kind.replace(/List$/, '') }, resourceVersion));
    },
  });
  for await (const _ of observed) yield events.splice(0);
  yield events;
}
