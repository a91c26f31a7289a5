import { type ApiRequest, type ApiResponse, compose, type Handler, type Link, type Stage } from '../kube/handler.ts';
import type { Log, Observable } from '../telemetry.ts';
import { Callers } from './callers/callers.ts';
import { Observations } from './observing/observations.ts';
import { type CacheOptions, storeOptions } from './options.ts';
import { Owners } from './owners.ts';
import { Offline } from './reading/offline.ts';
import type { Uplink } from './reading/offline-watch.ts';
import { recording } from './recording/recorder.ts';
import { RelistPace } from './recording/relist-pace.ts';
import { type CacheReport, cacheMetrics, routesMetric } from './report.ts';
import { Router } from './route.ts';
import { Permissions } from './sharing/permissions.ts';
import { Sharing } from './sharing/sharing.ts';
import { Store } from './store/store.ts';
import { KUBELET, NodePods } from './upkeep/node-pods.ts';
import type { Cached } from './upkeep/pod-needs.ts';
import { savingPodsFirst } from './upkeep/pods-first.ts';
import { Upkeep } from './upkeep/upkeep.ts';
import { Views } from './views/views.ts';
import { createWrites } from './writes/writes.ts';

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
  const callers = new Callers(store);
  const writes = createWrites({ store, callers, link, log });
  const direct = compose([writes.stage, callers.stage], async (request) => {
    const response = await upstream(request);
    if (response.status < 400) answers++;
    return response;
  });
  const owners = new Owners(callers, views.catalog, store, options);
  const observations = new Observations(views, store);
  const permissions = new Permissions(direct);
  const pace = new RelistPace();
  const pods = new NodePods(views, options.kubeletRootDir, store.table('pod-directories'), log);
  const recorded = compose([savingPodsFirst(pods, store), recording(views, owners, pace)], direct);
  const readers = { owners, permissions, observations };
  const sharing = new Sharing({ views, link: nodeLink, log, recorded, direct }, readers, options.poolScopeResources);
  const uplink: Uplink = { link, handle: (request) => router.online(request) };
  const offline = new Offline({ views, observations, uplink, isSafe: pods.isSafe.bind(pods) });
  const router = new Router({ ...readers, views, sharing, offline, upstream: recorded });
  const cached: Cached = async (request) => (await offline.answer(request, KUBELET))?.response;
  const upkeep = new Upkeep({
    store,
    views,
    pods,
    callers,
    pace,
    recorded: (request): Promise<ApiResponse> => recorded(accepting(request)),
    cached,
    maxBytes: options.cacheMaxSize,
    log,
  });
  views.hooks = {
    grown: upkeep.enforceLimits.bind(upkeep),
    shrunk: pods.noteDirectories.bind(pods),
    received: owners.received.bind(owners),
    recovered: upkeep.saveShared.bind(upkeep),
    disturbed: upkeep.verify.bind(upkeep),
  };

  async function tick(seconds: number): Promise<void> {
    const online = link.online && answers > 0;
    answers = 0;
    sharing.tick(seconds);
    observations.settle();
    views.memory.releaseIdle();
    if (!online) return;
    await upkeep.run(seconds);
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
    const all = views.catalog.all();
    const newest = all.reduce((time, { head }) => Math.max(time, head.confirmedAt), 0);
    return {
      ...writes.report(),
      agents: owners.agents,
      views: all.length,
      behind: all.filter(({ head, unsaved }) => head.behind || unsaved).length,
      bytes: views.copies.bytes,
      maxBytes: options.cacheMaxSize,
      ageSeconds: all.length > 0 ? Math.max(0, Math.round((Date.now() - newest) / 1000)) : undefined,
      problem: store.problem,
      damaged: store.findings.length + views.copies.losses,
      evicted: upkeep.evicted,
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
    setExtraAgents: (agents) => owners.setExtraAgents(agents),
    metrics: () => [...cacheMetrics(report()), ...writes.metrics(), routesMetric(router.routes)],
    async close(): Promise<void> {
      clearInterval(timer);
      unlisten();
      for (const part of [sharing, upkeep, writes]) part.close();
      views.settle();
      await store.close();
    },
  };
}
