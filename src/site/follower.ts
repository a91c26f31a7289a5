import { setTimeout as sleep } from 'node:timers/promises';
import { backOff } from '../base/back-off.ts';
import type { Clock } from '../base/clock.ts';
import { until } from '../base/notifier.ts';
import type { Source, SourceTarget } from '../cache/shared/shared-view.ts';
import { contentOf } from '../cache/views/view.ts';
import { cachedVersion } from '../client/relist.ts';
import type { ApiRequest, ApiResponse, Link } from '../kube/handler.ts';
import { compareVersions } from '../kube/query.ts';
import { withQuery } from '../kube/request.ts';
import { StatusError } from '../kube/status.ts';
import { bufferResponse, frameWatch } from '../wire/framing.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { type WatchBody, type WatchEvent, watchResponse } from '../wire/watch.ts';
import { decodeEvents, framesIn, type Held } from './frames.ts';
import { LINK_HEADER, staysOnNode } from './leader.ts';
import type { LeaderClient, Leaders } from './leaders.ts';
import type { SiteAnswer } from './session.ts';

/** How long a leader is left alone after it has failed. */
const RETRIES = { firstMs: 1000, longestMs: 20_000, jitter: 0.3 };
const BEHIND_PENALTY_MS = 600_000;
/** A watch that has lasted this long starts the count of failures again. */
const STEADY_MS = 30_000;
/** How often better sources are tried. A leader that is cut off probes the server every three seconds itself. */
const AUDIT_MS = 4000;
/** The server sends a bookmark each minute, so by then a leader has reached any version that the server had. */
const BEHIND_CHECK_MS = 90_000;
/** A shorter outage is not worth a new list, which every reader would have to take too. */
const RELIST_AFTER_MS = 10_000;
const CUT_OFF = 'it cannot reach the API server, which this node can';

export interface FollowerParts {
  readonly leaders: Leaders;
  readonly link: Link;
  readonly clock: Clock;
  readonly bytes: FollowedBytes;
  /** For a test that cannot wait for a bookmark. */
  readonly behindCheckMs?: number;
}

/** What has come from leaders in watches, and what the server would have sent for it. */
export interface FollowedBytes {
  received: number;
  plain: number;
}

/** A watch on a leader. */
interface Following {
  readonly leader: LeaderClient;
  readonly answer: SiteAnswer;
}

class Behind extends Error {}

/** Why a watch is ended through no fault of its leader. */
const OUTRANKED = new Error('a better leader serves');

function isOnline({ headers }: SiteAnswer): boolean {
  return headers[LINK_HEADER] !== 'offline';
}

/**
 * Fills one shared view from the first leader that serves it, or else from the server. All of them have the server's
 * resourceVersions. So to change the source it only ends the watch, and the reflector resumes where it was.
 */
export class Follower implements Source {
  /** The leader that serves the present watch. */
  leader: LeaderClient | undefined;
  readonly target: SourceTarget;
  readonly #parts: FollowerParts;
  readonly #penalties = new WeakMap<LeaderClient, { readonly failures: number; readonly until: number }>();
  /** The leader that gave the last list, until the next watch. */
  #listing: LeaderClient | undefined;
  /** Since when, in this outage, a leader has said that its history does not reach back to the view. */
  #tooOldSince: number | undefined;
  /** A version that the server had, and when. The leader owes the view that much. */
  #owed: { readonly version: string; readonly at: number };

  constructor(target: SourceTarget, parts: FollowerParts) {
    this.target = target;
    this.#parts = parts;
    this.#owed = { version: '', at: parts.clock.now() };
  }

  async handle(request: ApiRequest): Promise<ApiResponse> {
    if (staysOnNode(request.query)) return this.target.server(request);
    if (request.verb === 'list') return this.#list(request);
    this.#listing = undefined;
    const ended = new AbortController();
    const following = await this.#ask(
      this.#parts.leaders.all,
      request,
      AbortSignal.any([request.signal, ended.signal]),
    );
    if (this.#mustRelist) {
      this.#tooOldSince = undefined;
      ended.abort();
      throw new StatusError(410, 'Expired', "the leader's history does not reach back to this view");
    }
    const events = following ? this.#fromLeader(following, request, ended) : await this.#fromServer(request, ended);
    return 'status' in events ? events : watchResponse(this.target.encoding, events);
  }

  get #version(): string {
    return this.target.view()?.head.resourceVersion ?? '';
  }

  #held(position: string): Held {
    const view = this.target.view();
    const content = view && contentOf(view);
    if (!content || !view.head.type) throw new Error("this hub's own view is gone");
    return {
      encoding: this.target.encoding,
      type: view.head.type,
      // A short watch on the server, which proves the view current, moves it on too.
      aheadTo: compareVersions(this.#version, position) > 0 ? this.#version : '',
      get: (key): RawObject | undefined => content.get(key),
    };
  }

  async #list(request: ApiRequest): Promise<ApiResponse> {
    // A list that was whole is followed by a watch.
    if (this.#listing) this.#penalise(this.#listing, new Error('its list was cut short, or unreadable'));
    // A continue token is the server's.
    const leaders = request.options.continue === '' ? this.#parts.leaders.all : [];
    const following = await this.#ask(leaders, request, request.signal);
    this.#listing = following?.leader;
    return following?.answer ?? this.target.server(request);
  }

  /** The first of them that serves the request. One that is cut off does only as a last resort, for a hub that is too. */
  async #ask(
    leaders: readonly LeaderClient[],
    request: ApiRequest,
    signal: AbortSignal,
  ): Promise<Following | undefined> {
    const { link, clock } = this.#parts;
    let cutOff: Following | undefined;
    let tooOld = false;
    for (const leader of leaders) {
      if (signal.aborted || clock.now() < (this.#penalties.get(leader)?.until ?? 0)) continue;
      try {
        const answer = await leader.ask(request, signal);
        if (link.online && !isOnline(answer)) {
          answer.body.close();
          throw new Error(CUT_OFF);
        }
        leader.served();
        if (isOnline(answer)) {
          this.#tooOldSince = undefined;
          cutOff?.answer.body.close();
          return { leader, answer };
        }
        if (cutOff) answer.body.close();
        else cutOff = { leader, answer };
      } catch (error) {
        if (!link.online && error instanceof StatusError && error.status.code === 410) tooOld = true;
        else if (!signal.aborted) this.#penalise(leader, error as Error);
      }
    }
    this.#tooOldSince = tooOld ? (this.#tooOldSince ?? clock.now()) : undefined;
    return cutOff;
  }

  /** Neither the server nor a leader can bring the changes since the view's version, but a leader has a list. */
  get #mustRelist(): boolean {
    const { link, clock } = this.#parts;
    return !link.online && this.#tooOldSince !== undefined && clock.now() - this.#tooOldSince >= RELIST_AFTER_MS;
  }

  /** What one of them would answer a watch from the view's present version. */
  async #probe(
    leaders: readonly LeaderClient[],
    watch: ApiRequest,
    signal: AbortSignal,
  ): Promise<SiteAnswer | undefined> {
    const probe = await this.#ask(leaders, withQuery(watch, { resourceVersion: this.#version }), signal);
    probe?.answer.body.close();
    return probe?.answer;
  }

  #penalise(leader: LeaderClient, error: Error): void {
    const failures = (this.#penalties.get(leader)?.failures ?? 0) + 1;
    const wait = error instanceof Behind ? BEHIND_PENALTY_MS : backOff(RETRIES, failures);
    this.#penalties.set(leader, { failures, until: this.#parts.clock.now() + wait });
    leader.failed(error);
  }

  async *#fromLeader(
    { leader, answer }: Following,
    request: ApiRequest,
    ended: AbortController,
  ): AsyncGenerator<WatchEvent[]> {
    const { clock, bytes } = this.#parts;
    const openedAt = clock.now();
    const state = { online: isOnline(answer) };
    let position = request.options.resourceVersion;
    let failure = new Error('it has ended the watch');
    this.leader = leader;
    const signal = AbortSignal.any([request.signal, ended.signal]);
    const checks = [this.#audit(state, signal), this.#awaitBetter(leader, state, request, signal)];
    for (const check of checks) check.catch((error) => ended.abort(error));
    try {
      for await (const frames of framesIn(answer.body)) {
        const events = decodeEvents(frames, this.#held(position));
        position = events.at(-1)?.object.meta.resourceVersion ?? position;
        for (const { kind, content } of frames) {
          bytes.received += 5 + content.length;
          if (kind === 'online' || kind === 'offline') state.online = kind === 'online';
        }
        for (const { type, object } of events) if (type !== 'BOOKMARK') bytes.plain += object.bytes.length;
        if (events.length > 0) yield events;
      }
    } catch (error) {
      failure = error as Error;
    } finally {
      this.leader = undefined;
      if (ended.signal.aborted) failure = ended.signal.reason;
      ended.abort();
    }
    const lasted = clock.now() - openedAt;
    if (lasted >= STEADY_MS) this.#penalties.delete(leader);
    const due = lasted >= 1000 * (request.options.timeoutSeconds - 1);
    if (!due && !request.signal.aborted && failure !== OUTRANKED) this.#penalise(leader, failure);
  }

  /** Rejects once the server has shown that it has more to give than the leader. */
  async #audit(leader: { readonly online: boolean }, signal: AbortSignal): Promise<void> {
    const { link, clock, behindCheckMs = BEHIND_CHECK_MS } = this.#parts;
    const { server, resource } = this.target;
    let reachedWithoutLeader = false;
    for (;;) {
      await sleep(Math.min(AUDIT_MS, behindCheckMs), undefined, { signal, ref: false });
      const due = clock.now() - this.#owed.at >= behindCheckMs;
      const asks = link.online && (due || !leader.online);
      const version = asks ? await cachedVersion(server, resource, signal).catch(() => '') : '';
      if (version && !leader.online && reachedWithoutLeader) throw new Error(CUT_OFF);
      reachedWithoutLeader = version !== '' && !leader.online;
      // The time of an outage does not count against the leader.
      if (!link.online || !leader.online) this.#owed = { version: '', at: clock.now() };
      else if (due) {
        const { version: owed } = this.#owed;
        this.#owed = { version, at: clock.now() };
        if (version && compareVersions(this.#version, owed) < 0)
          throw new Behind('it has fallen behind the API server');
      }
    }
  }

  /** Rejects once a leader is online that comes before this one, or any other while this one is cut off. */
  async #awaitBetter(
    leader: LeaderClient,
    state: { readonly online: boolean },
    request: ApiRequest,
    signal: AbortSignal,
  ): Promise<void> {
    for (;;) {
      await sleep(AUDIT_MS, undefined, { signal, ref: false });
      const { all } = this.#parts.leaders;
      const better = state.online ? all.slice(0, all.indexOf(leader)) : all.filter((other) => other !== leader);
      const answer = better.length > 0 && (await this.#probe(better, request, signal));
      if ((answer && isOnline(answer)) || (!state.online && this.#mustRelist)) throw OUTRANKED;
    }
  }

  /** The server's watch, which ends cleanly as soon as a leader would serve it. */
  async #fromServer(request: ApiRequest, ended: AbortController): Promise<ApiResponse | AsyncGenerator<WatchEvent[]>> {
    const signal = AbortSignal.any([request.signal, ended.signal]);
    const wasEnded = (error: unknown): undefined => {
      if (!ended.signal.aborted) throw error;
    };
    async function* events(body: WatchBody): AsyncGenerator<WatchEvent[]> {
      try {
        yield* body.events;
      } catch (error) {
        wasEnded(error);
      } finally {
        ended.abort();
      }
    }
    void this.#awaitLeader(request, signal).then(() => ended.abort());
    let watch: ReturnType<typeof frameWatch>;
    try {
      const response = await this.target.server({ ...request, signal }).catch(wasEnded);
      watch = response && frameWatch(response);
      return watch ? events(watch.body) : await bufferResponse(response ?? watchResponse(this.target.encoding, []));
    } finally {
      if (!watch) ended.abort();
    }
  }

  /** Resolves once a leader would serve the view from its present version, or the signal aborts. */
  async #awaitLeader(request: ApiRequest, signal: AbortSignal): Promise<void> {
    const { leaders } = this.#parts;
    while (!signal.aborted) {
      if (leaders.all.length > 0) await sleep(RETRIES.firstMs, undefined, { signal, ref: false }).catch(() => {});
      else await until(() => leaders.all.length > 0, leaders, Number.POSITIVE_INFINITY, signal);
      if ((await this.#probe(leaders.all, request, signal)) || this.#mustRelist) return;
    }
  }
}
