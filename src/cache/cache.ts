import { Permissions } from '../auth/permissions.ts';
import { Principals } from '../auth/principals.ts';
import type { Log, Observable } from '../base/telemetry.ts';
import { createJournal } from '../journal/journal.ts';
import { type ApiRequest, type ApiResponse, compose, type Handler, type Link, type Stage } from '../kube/handler.ts';
import type { Cached } from '../pods/references.ts';
import { Store } from '../store/store.ts';
import { GarbageCollector } from './gc/gc.ts';
import { Observations } from './observe/observations.ts';
import { type CacheOptions, storeOptions } from './options.ts';
import { CachePolicy } from './policy.ts';
import { Offline } from './read/offline.ts';
import type { Uplink } from './read/offline-watch.ts';
import { savingPodsFirst } from './record/pods-first.ts';
import { recording } from './record/recorder.ts';
import { type CacheReport, cacheMetrics, routesMetric } from './report.ts';
import { Router } from './route.ts';
import { Sharing } from './shared/sharing.ts';
import { RelistBackOff } from './views/feeds.ts';
import { KUBELET, PodList } from './views/pod-list.ts';
import { Views } from './views/views.ts';

const TICK_SECONDS = 10;

export interface Cache extends Observable<CacheReport> {
  /** To be used once. */
  readonly stage: Stage;
  readonly store: Store;
  /** Answers as the hub would offline, and never asks the server. */
  readonly cached: Cached;
  /** Agents to cache besides the defaults and `--cache-agents`. */
  setExtraAgents(agents: readonly string[]): void;
  /** Adapts the requests by which the cache keeps kubelet's objects fresh, as the filters would adapt kubelet's own. */
  setAccepting(accepting: (request: ApiRequest) => ApiRequest): void;
  /** Lets time pass. The cache calls it every few seconds; time counts only if the server answered meanwhile. */
  tick(seconds: number): Promise<void>;
  close(): Promise<void>;
}

/** Never rejects for the disk's sake: without a store the hub still proxies. */
export async function openCache(options: CacheOptions, link: Link, log: Log, nodeLink = link): Promise<Cache> {
  const store = new Store(storeOptions(options), log);
  const views = new Views(store, log);
  await views.copies.open(() => link.online);

  let upstream: Handler;
  let answers = 0;
  let accepting = (request: ApiRequest): ApiRequest => request;
  const principals = new Principals(store);
  const writes = createJournal({ store, principals, link, log });
  const direct = compose([writes.stage, principals.stage], async (request) => {
    const response = await upstream(request);
    if (response.status < 400) answers++;
    return response;
  });
  const policy = new CachePolicy(principals, views.index, store, options);
  const observations = new Observations(views, store);
  const permissions = new Permissions(direct);
  const relists = new RelistBackOff();
  const pods = new PodList(views, options.kubeletRootDir, store.table('pod-directories'), log);
  const recorded = compose([savingPodsFirst(pods, store), recording(views, policy, relists)], direct);
  const readers = { policy, permissions, observations };
  const sharing = new Sharing({ views, link: nodeLink, log, recorded, direct }, readers, options.poolScopeResources);
  const uplink: Uplink = { link, handle: (request) => router.online(request) };
  const offline = new Offline({ views, observations, uplink, isSafe: pods.isSafe.bind(pods) });
  const router = new Router({ ...readers, views, sharing, offline, upstream: recorded });
  const cached: Cached = async (request) => (await offline.answer(request, KUBELET))?.response;
  const gc = new GarbageCollector({
    store,
    views,
    pods,
    principals,
    relists,
    recorded: (request): Promise<ApiResponse> => recorded(accepting(request)),
    cached,
    maxBytes: options.cacheMaxSize,
    log,
  });
  views.hooks = {
    grown: gc.enforceLimits.bind(gc),
    shrunk: pods.noteDirectories.bind(pods),
    received: policy.received.bind(policy),
    recovered: gc.saveShared.bind(gc),
    disturbed: gc.verify.bind(gc),
  };

  async function tick(seconds: number): Promise<void> {
    const online = link.online && answers > 0;
    answers = 0;
    sharing.tick(seconds);
    observations.settle();
    views.memory.releaseIdle();
    if (!online) return;
    await gc.run(seconds);
    await sharing.grants.run();
  }
  let ticking: Promise<void> | undefined;
  const timer = setInterval(() => {
    ticking ??= tick(TICK_SECONDS)
      .catch((error: Error) => log.error({ problem: error.message }, 'the upkeep of the cache failed'))
      .finally(() => (ticking = undefined));
  }, TICK_SECONDS * 1000).unref();
  const unlisten = link.onChange((online) => online || views.settle());

  function report(): CacheReport {
    const all = views.index.all();
    const newest = all.reduce((time, { head }) => Math.max(time, head.confirmedAt), 0);
    return {
      ...writes.report(),
      agents: policy.agents,
      views: all.length,
      behind: all.filter(({ head, unsaved }) => head.behind || unsaved).length,
      bytes: views.copies.bytes,
      maxBytes: options.cacheMaxSize,
      ageSeconds: all.length > 0 ? Math.max(0, Math.round((Date.now() - newest) / 1000)) : undefined,
      problem: store.problem,
      damaged: store.findings.length + views.copies.losses,
      evicted: gc.evicted,
      hits: router.hits,
      misses: router.misses.total,
      recentMisses: router.misses.recent(),
      shared: sharing.report(),
    };
  }

  return {
    stage(next): Handler {
      upstream = next;
      return router.handle;
    },
    store,
    cached,
    tick,
    report,
    setAccepting(given): void {
      accepting = given;
    },
    setExtraAgents: (agents) => policy.setExtraAgents(agents),
    metrics: () => [...cacheMetrics(report()), ...writes.metrics(), routesMetric(router.routes)],
    async close(): Promise<void> {
      clearInterval(timer);
      unlisten();
      for (const part of [sharing, gc, writes]) part.close();
      views.settle();
      await store.close();
    },
  };
}
