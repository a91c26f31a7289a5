import { NODE } from '../../auth/principal.ts';
import type { Clock } from '../../base/clock.ts';
import { Notifier, until } from '../../base/notifier.ts';
import type { Log } from '../../base/telemetry.ts';
import { reflect } from '../../client/reflector.ts';
import { cachedVersion, latestVersion } from '../../client/relist.ts';
import type { ApiRequest, ApiResponse, Handler, Link } from '../../kube/handler.ts';
import { ownRequest } from '../../kube/own-request.ts';
import { compareVersions } from '../../kube/query.ts';
import { pathOf, qualifiedName, type Resource } from '../../kube/request.ts';
import { StatusError, UnreachableError } from '../../kube/status.ts';
import { contentTypeOf, type Encoding, type TypeMeta } from '../../wire/encoding.ts';
import { frameWatch } from '../../wire/framing.ts';
import type { WatchEvent } from '../../wire/watch.ts';
import { describeList } from '../record/lists.ts';
import { contentOf, type View } from '../views/view.ts';
import { idOf, SHARED_AGENT, type ViewKey } from '../views/view-key.ts';
import type { Listing, Views } from '../views/views.ts';

/** How long readers wait for the disk before they go to the server. */
const DISK_TIMEOUT_MS = 2000;
const LIST_TIMEOUT_MS = 30 * 60_000;
/** With the link up, a watch that has not opened after two of these is not going to. */
const WATCH_TIMEOUT_MS = 5000;
/** The server sends a bookmark two seconds before a watch ends. */
const BOOKMARK_TIMEOUT_SECONDS = 3;
/** How long the resumed watch gets to bring what the view has missed, before a second one is opened. */
const RESUME_TIMEOUT_MS = 300;
const RETRY_PROOF_MS = 10 * 60_000;

const SHARED_READER = { owner: NODE.owner, user: NODE.user, agent: SHARED_AGENT };

export interface SharingContext {
  readonly views: Views;
  readonly link: Link;
  readonly log: Log;
  readonly clock: Clock;
  readonly server: Handler;
  readonly sources?: Sources | undefined;
}

/** Other sources than the server. Proofs that a view is current still come from the server. */
export interface Sources {
  /** Whether a view may move on while the link is down. */
  readonly hasLeaders: boolean;
  sourceFor(target: SourceTarget): Source;
}

/** Where a shared view is filled from. */
export interface Source {
  handle: Handler;
}

/** A shared view, as its source sees it. */
export interface SourceTarget {
  readonly resource: Resource;
  readonly encoding: Encoding;
  readonly server: Handler;
  /** Aborts when the view stops. */
  readonly signal: AbortSignal;
  /** Absent where the view has been lost. */
  view(): View | undefined;
}

/** The one list and watch of a resource in one encoding, as the node. */
export class SharedView extends Notifier {
  readonly id: string;
  readonly resource: Resource;
  readonly encoding: Encoding;
  readers = 0;
  idleSeconds = 0;
  /** Why readers pass through instead, while they do. */
  problem: string | undefined;
  /** The node may not read the resource, or the server has none: asking again soon is pointless. */
  refused = false;

  readonly #context: SharingContext;
  readonly #stopped = new AbortController();
  readonly #key: ViewKey;
  readonly #unpin: () => void;
  /** Set while the view counts as watched. */
  #unwatch: (() => void) | undefined;
  #phase: 'loading' | 'syncing' | 'live' = 'loading';
  /** The resourceVersion up to which the reflector's watch has come. */
  #position = '';
  #provableFrom = 0;
  /** Whether it has caught up with the server since it was read from disk, or since the link last dropped. */
  #current: Promise<boolean> | undefined;

  constructor(context: SharingContext, { group, version, resource }: Resource, encoding: Encoding) {
    super();
    const query = { group, version, resource, namespace: '', name: '', labelSelector: '', fieldSelector: '' };
    this.#key = { ...SHARED_READER, verb: 'list', scope: query, form: 'objects', encoding };
    this.id = idOf(this.#key);
    this.resource = query;
    this.encoding = encoding;
    this.#context = context;
    this.#unpin = context.views.pin(this.id);
    const unlisten = context.link.onChange(() => {
      this.#current = undefined;
      this.notify();
    });
    this.#stopped.signal.addEventListener('abort', unlisten);
    void this.#run();
  }

  /** The view, while it follows the server and its objects are in memory. */
  get live(): View | undefined {
    const view = this.#phase === 'live' && !this.problem ? this.#context.views.index.get(this.id) : undefined;
    return view && contentOf(view) && view;
  }

  /** Waits for the first list, or for the watch that resumes from the disk. */
  async settled(signal: AbortSignal): Promise<void> {
    const { link } = this.#context;
    if (!(await until(() => this.#phase !== 'loading', this, DISK_TIMEOUT_MS, signal))) return;
    await until(
      () => this.#phase === 'live' || this.problem !== undefined || !link.online,
      this,
      LIST_TIMEOUT_MS,
      signal,
    );
  }

  /** Resolves to whether the view is shown to hold every write up to this moment. */
  async catchUp(signal: AbortSignal): Promise<boolean> {
    if (this.#context.clock.now() < this.#provableFrom) return false;
    const known = this.#context.views.index.get(this.id)?.head.resourceVersion ?? '';
    const latest = await this.#latest(signal);
    // A view that is ahead of the server is from before a restore of etcd.
    if (latest === '' || compareVersions(known, latest) > 0) return false;
    await this.settled(signal);
    return this.#reach(latest, signal);
  }

  /** Whether it is as recent as the server's own cache, which is what answers `resourceVersion=0`. */
  isCurrent(): Promise<boolean> | boolean {
    if (!this.live) return false;
    if (this.#current) return this.#current;
    const proof = this.#proveCurrent(
      AbortSignal.any([this.#stopped.signal, AbortSignal.timeout(WATCH_TIMEOUT_MS)]),
    ).catch(() => false);
    this.#current = proof;
    // A watch that the link's loss has cut short ends as cleanly as one with nothing to tell.
    return proof.then((proven) => {
      const holds = this.#current === proof;
      if (holds && !proven) this.#current = undefined;
      return holds && proven;
    });
  }

  /** Whether a reader's version is from before a restore of etcd. Usually the view just lags behind its list. */
  async isForeign(version: string, signal: AbortSignal): Promise<boolean> {
    if (compareVersions(version, this.live?.head.resourceVersion ?? '') <= 0) return false;
    const latest = await this.#latest(signal);
    return latest !== '' && compareVersions(version, latest) > 0;
  }

  stop(): void {
    this.#stopped.abort();
    this.#unpin();
    this.#enter('syncing', this.problem ?? 'it has stopped');
  }

  async #run(): Promise<void> {
    const { views, log, clock } = this.#context;
    const saved = views.saving ? views.index.get(this.id) : undefined;
    const resumeFrom = saved && (await views.content(saved)) && saved.head.resourceVersion;
    const { signal } = this.#stopped;
    if (signal.aborted) return;
    this.#enter('syncing');
    let listing: Listing | undefined;
    let type: TypeMeta | undefined;
    const what = { url: pathOf(this.resource), accept: contentTypeOf(this.encoding), resumeFrom, signal, clock };
    const { id, resource, encoding } = this;
    const server: Handler = (request) => this.#ask(request);
    const source = this.#context.sources?.sourceFor({
      resource,
      encoding,
      server,
      signal,
      view: () => views.index.get(id),
    });
    const handle: Handler = source ? (request): Promise<ApiResponse> => source.handle(request) : server;
    await reflect((request) => (request.verb === 'watch' ? this.#watch(request, handle) : handle(request)), what, {
      listing: (): void => {
        listing?.discard();
        [listing, type] = [views.listing(this.#key, views.sequence), undefined];
        this.#enter('syncing', this.problem);
      },
      items: (batch): void => {
        type ??= batch[0]?.type;
        for (const object of batch) listing?.add(object);
      },
      listed: (head): void => {
        listing?.commit(describeList(head, type));
        listing = undefined;
        this.#current = Promise.resolve(true);
        this.#enter('live');
      },
      events: (batch): void => this.#extend(batch),
      failed: (error): void => {
        this.refused = [403, 404, 406].includes((error as UnreachableError).status?.code);
        if (this.refused) this.#stopped.abort();
        if (!this.problem && !(error instanceof UnreachableError)) {
          log.warn(
            { resource: qualifiedName(this.resource), problem: error.message },
            'not shared: each reader goes to the server',
          );
        }
        this.#enter(this.#phase, error.message);
      },
    });
    listing?.discard();
  }

  /** Throws a 410 where the view is gone, on which the reflector lists again. */
  #extend(batch: WatchEvent[]): void {
    const from = this.#position;
    this.#position = batch.at(-1)?.object.meta.resourceVersion ?? from;
    if (!this.#context.views.extend(this.id, from, batch)) throw new StatusError(410, 'Expired', 'the view is gone');
  }

  #latest(signal: AbortSignal): Promise<string> {
    return latestVersion(this.#context.server, ownRequest('GET', pathOf(this.resource), { signal }));
  }

  /** On a quiet resource only a bookmark shows that nothing happened, so a short second watch fetches one. */
  async #reach(version: string, signal: AbortSignal): Promise<boolean> {
    if (!this.live || this.#hasReached(version)) return this.#hasReached(version);
    for await (const batch of this.#watchBriefly(BOOKMARK_TIMEOUT_SECONDS, signal)) {
      if (this.#hasReached(version) || batch.at(-1)?.type === 'ERROR') return this.#hasReached(version);
    }
    // With an etcd that does not report progress, the server's bookmarks never catch up.
    this.#provableFrom = this.#context.clock.now() + RETRY_PROOF_MS;
    return false;
  }

  /** The view has the version of the server's cache, or a watch from the view's version stays empty for a second. */
  async #proveCurrent(signal: AbortSignal): Promise<boolean> {
    const version = await cachedVersion(this.#context.server, this.resource, signal);
    const content = this.live && contentOf(this.live);
    if (!version || !content) return false;
    if (await until(() => this.#hasReached(version), content, RESUME_TIMEOUT_MS, signal)) return true;
    let quiet = true;
    for await (const batch of this.#watchBriefly(1, signal)) {
      if (this.#hasReached(version)) return true;
      quiet &&= batch.every(({ type }) => type === 'BOOKMARK');
    }
    return quiet;
  }

  #hasReached(version: string): boolean {
    return compareVersions(this.live?.head.resourceVersion ?? '', version) >= 0;
  }

  /** A second watch from the view's version. Its events extend the view before they are yielded. */
  async *#watchBriefly(seconds: number, signal: AbortSignal): AsyncGenerator<WatchEvent[]> {
    let from = this.live?.head.resourceVersion ?? '';
    const query = `watch=true&allowWatchBookmarks=true&timeoutSeconds=${seconds}&resourceVersion=${from}`;
    const done = new AbortController();
    const options = {
      signal: AbortSignal.any([signal, done.signal]),
      headers: { accept: contentTypeOf(this.encoding) },
    };
    try {
      const response = await this.#ask(ownRequest('GET', `${pathOf(this.resource)}?${query}`, options));
      const watch = frameWatch(response);
      if (!watch) throw new StatusError(response.status, '', `a watch got HTTP ${response.status}`);
      for await (const batch of watch.body.events) {
        const events = batch.filter(({ type }) => type !== 'ERROR');
        this.#context.views.extend(this.id, from, events);
        from = events.at(-1)?.object.meta.resourceVersion ?? from;
        yield batch;
      }
    } finally {
      done.abort();
    }
  }

  #ask(request: ApiRequest): Promise<ApiResponse> {
    return this.#context.server({ ...request, agent: SHARED_AGENT });
  }

  /** Opens the reflector's watch. Readers stop waiting for it if it stays unanswered with the link up. */
  async #watch(request: ApiRequest, handle: Handler): Promise<ApiResponse> {
    let waits = 0;
    this.#position = request.options.resourceVersion;
    const timer = setInterval(() => {
      waits = this.#context.link.online ? waits + 1 : 0;
      if (waits === 2) this.#enter(this.#phase, 'the node cannot open its watch');
    }, WATCH_TIMEOUT_MS).unref();
    const timeout = this.#context.clock.now() + 1000 * (request.options.timeoutSeconds - 1);
    const response = await handle({ ...request, waitForLink: true }).finally(() => clearInterval(timer));
    if (response.status === 200 && this.#context.clock.now() < timeout) this.#enter('live');
    return response;
  }

  #enter(phase: 'loading' | 'syncing' | 'live', problem?: string): void {
    this.#phase = phase;
    this.problem = problem;
    if (this.live) this.#unwatch ??= this.#context.views.feeds.watch(this.id);
    else {
      this.#unwatch?.();
      this.#unwatch = undefined;
    }
    this.notify();
  }
}
