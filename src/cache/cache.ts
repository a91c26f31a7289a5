import { Permissions } from '../auth/permissions.ts';
import type { Principal } from '../auth/principal.ts';
import type { Principals } from '../auth/principals.ts';
import type { Clock } from '../base/clock.ts';
import type { Log, Metric, Observable } from '../base/telemetry.ts';
import type { ApiRequest, Handler, Link, Stage } from '../kube/handler.ts';
import type { Resource } from '../kube/request.ts';
import type { NodePods } from '../pods/node-pods.ts';
import type { Store } from '../store/store.ts';
import { GarbageCollector } from './gc/gc.ts';
import { Plugins } from './gc/plugins.ts';
import { Prefetcher } from './gc/prefetch.ts';
import { Observations } from './observe/observations.ts';
import { CachePolicy, type CachePolicyOptions } from './policy.ts';
import { Offline } from './read/offline.ts';
import { recording } from './record/recorder.ts';
import { type CacheReport, cacheMetrics } from './report.ts';
import { Router } from './route.ts';
import { Grants } from './shared/grants.ts';
import type { Sources } from './shared/shared-view.ts';
import { Sharing } from './shared/sharing.ts';
import { RelistBackOff } from './views/feeds.ts';
import { PodList } from './views/pod-list.ts';
import { isStale } from './views/view.ts';
import type { Views } from './views/views.ts';

const TICK_SECONDS = 10;

export interface CacheSettings extends CachePolicyOptions {
  readonly kubeletRootDir: string;
  readonly cacheMaxSize: number;
  readonly poolScopeResources: readonly Resource[];
}

export interface CacheParts {
  readonly store: Store;
  /** Opened already. */
  readonly views: Views;
  readonly principals: Principals;
  readonly pods: NodePods;
  /** For the cache's own requests. */
  readonly server: Handler;
  readonly link: Link;
  /** Online only while the node's credentials work too. */
  readonly nodeLink: Link;
  readonly sources?: Sources;
  readonly log: Log;
  readonly clock: Clock;
}

/** Puts the cache's parts together. Its two stages are `route` and, below that, `record`. */
export class Cache implements Observable<CacheReport> {
  readonly route: Stage;
  readonly record: Stage;
  readonly policy: CachePolicy;
  readonly sharing: Sharing;

  readonly #maxBytes: number;
  readonly #parts: CacheParts;
  readonly #observations: Observations;
  readonly #grants: Grants;
  readonly #router: Router;
  readonly #gc: GarbageCollector;
  readonly #plugins: Plugins;
  #prefetcher: Prefetcher | undefined;
  #stop: (() => void) | undefined;

  constructor(settings: CacheSettings, parts: CacheParts) {
    const { store, views, principals, pods, server, link, nodeLink, log, clock } = parts;
    const policy = new CachePolicy(settings, views, pods, store);
    const observations = new Observations(views, store);
    const permissions = new Permissions(server);
    const relists = new RelistBackOff(clock);
    const podList = new PodList(views, store, settings.kubeletRootDir, log);
    const grants = new Grants(views, policy, server);
    const plugins = new Plugins(views, store);
    const access = { principals, permissions, observations, grants };
    const sharing = new Sharing(
      settings.poolScopeResources,
      { views, server, sources: parts.sources, link: nodeLink, log, clock },
      access,
    );
    const offline = new Offline({ views, observations, podList, link, clock, keepFilling: sharing.keepFilling });
    const maxBytes = settings.cacheMaxSize;

    this.#router = new Router({ views, principals, policy, observations, permissions, sharing, offline, clock });
    this.#gc = new GarbageCollector({ views, pods, podList, offline, plugins, relists, maxBytes, log, clock });
    this.route = this.#router.stage;
    this.record = recording({ store, views, principals, policy, podList, plugins, relists, clock });
    this.policy = policy;
    this.#maxBytes = maxBytes;
    this.#parts = parts;
    this.#observations = observations;
    this.#grants = grants;
    this.#plugins = plugins;
    this.sharing = sharing;
  }

  /** Starts the periodic work. `accepting` gives a request of kubelet the Accept header that its filters need. */
  start(accepting: (request: ApiRequest) => ApiRequest): void {
    const { views, server, link, log, clock } = this.#parts;
    const recorded = this.record(server);
    this.#prefetcher = new Prefetcher(views, (request) => recorded(accepting(request)), clock);
    let ticking: Promise<void> | undefined;
    const timer = setInterval(() => {
      ticking ??= this.tick(TICK_SECONDS)
        .catch((error: Error) => log.error({ problem: error.message }, 'the upkeep of the cache failed'))
        .finally(() => (ticking = undefined));
    }, TICK_SECONDS * 1000).unref();
    // etcd may have been restored while the hub was away, so the next list must count even with a lower version.
    this.#observations.settle();
    const unlisten = link.onChange((online) => (online ? this.#observations.settle() : views.savePositions()));
    this.#stop = (): void => {
      clearInterval(timer);
      unlisten();
    };
  }

  /** Whether this principal's reads under this agent are cached. */
  selects(principal: Principal, agent: string): boolean {
    return this.policy.selects(principal, agent);
  }

  /** Lets time pass. It counts towards the age of views only if the server answered meanwhile. */
  async tick(seconds: number): Promise<void> {
    const { views, link } = this.#parts;
    const online = link.online && this.#router.serverAnswered;
    this.#router.serverAnswered = false;
    this.sharing.tick(seconds);
    this.#observations.settle();
    views.releaseIdle();
    if (!online) return;
    const references = await this.#gc.collect(seconds);
    if (references) await this.#prefetcher?.reconcile(references);
    if (references) await this.#plugins.catchUp(this.record(this.#parts.server));
    await this.#gc.verifySome(seconds);
    await this.#grants.review();
  }

  report(): CacheReport {
    const { store, views, clock } = this.#parts;
    const { hits, misses } = this.#router;
    const all = views.index.all();
    const newest = all.reduce((time, { head }) => Math.max(time, head.confirmedAt), 0);
    return {
      agents: this.policy.agents,
      views: all.length,
      behind: all.filter((view) => isStale(view) || view.state.name === 'unsaved').length,
      bytes: views.bytes,
      maxBytes: this.#maxBytes,
      ageSeconds: all.length > 0 ? Math.max(0, Math.round((clock.date() - newest) / 1000)) : undefined,
      problem: store.problem,
      damaged: store.findings.length + views.losses,
      evicted: this.#gc.evicted,
      hits,
      misses: misses.total,
      recentMisses: misses.recent(),
      shared: this.sharing.report(),
    };
  }

  metrics(): Metric[] {
    return cacheMetrics(this.report(), this.#router.routes.samples());
  }

  /** Before the store closes. */
  close(): void {
    this.#stop?.();
    this.sharing.close();
    this.#prefetcher?.close();
    this.#parts.views.savePositions();
  }
}
