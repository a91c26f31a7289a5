import { buffer } from 'node:stream/consumers';
import { Principals } from '../../../src/auth/principals.ts';
import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { Notifier } from '../../../src/base/notifier.ts';
import { SILENT } from '../../../src/base/telemetry.ts';
import { Cache, type CacheSettings } from '../../../src/cache/cache.ts';
import { Views } from '../../../src/cache/views/views.ts';
import { Journal } from '../../../src/journal/journal.ts';
import { events } from '../../../src/journal/kinds/events.ts';
import { type ApiRequest, type ApiResponse, compose, type Handler } from '../../../src/kube/handler.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { UnreachableError } from '../../../src/kube/status.ts';
import { NodePods } from '../../../src/pods/node-pods.ts';
import { type StoreLocation, storeOptions } from '../../../src/store/protocol.ts';
import { Store } from '../../../src/store/store.ts';
import { protobuf, sharedCluster, tempDir, unique } from '../../support/index.ts';

const ignore = () => {};

/** The cache alone in front of the real server, for tests that need days to pass. */
export async function cacheInProcess(
  given: Partial<CacheSettings & StoreLocation> = {},
  nodeName = unique('node'),
  kinds = [events],
) {
  const cluster = sharedCluster();
  const node = cluster.client(await cluster.nodeCertificate(nodeName));
  const pods = cluster.client();
  const link = Object.assign(new Notifier<[boolean]>(), { online: true });
  const sent: ApiRequest[] = [];
  const open = new Set<ApiRequest>();
  const options = {
    ...{ rootDir: tempDir(), kubeletRootDir: tempDir(), cacheMaxSize: 1 << 30 },
    ...{ cacheAgents: [], cacheServiceAccounts: [], poolScopeResources: [], ...given },
  };
  const send: Handler = async (request) => {
    const { caller, method, body, signal } = request;
    const headers = { ...request.headers, ...(caller.kind === 'token' && { authorization: caller.authorization }) };
    sent.push(request);
    const response = await (caller.kind === 'node' ? node : pods).open(request.url, { method, headers, body, signal });
    open.add(request);
    response.on('error', ignore).on('close', () => open.delete(request));
    return { status: response.statusCode!, headers: response.headers, body: response };
  };
  /** A test may come between the cache and the server. */
  const between = { intercept: (request: ApiRequest, send: Handler): Promise<ApiResponse> => send(request) };
  const server: Handler = async (request) => {
    if (!link.online || request.rehearsal) throw new UnreachableError('the test has cut the link');
    return between.intercept(request, send);
  };
  const [log, clock] = [SILENT, SYSTEM_CLOCK];
  const store = new Store(storeOptions(options), log, SYSTEM_CLOCK);
  const views = new Views(store, log, clock, () => link.online);
  await views.open();
  const nodePods = new NodePods(store, views.sequence);
  const principals = new Principals(store, nodePods, server, clock);
  const inner = new Cache(options, {
    store,
    views,
    principals,
    pods: nodePods,
    server,
    link,
    nodeLink: link,
    log,
    clock,
  });
  const journal = new Journal({
    kinds,
    store,
    principals,
    cache: inner,
    server: principals.stage(server),
    link,
    log,
    clock,
  });
  inner.start((request) => request);
  const handle = compose([inner.route, inner.record, journal.tokens.stage, journal.stage, principals.stage], server);
  const cache = {
    store,
    report: () => ({ ...journal.report(), ...inner.report() }),
    close() {
      for (const part of [inner, journal]) part.close();
      return store.close();
    },
  };

  const start = (
    url: string,
    {
      token = '',
      agent = 'kubelet',
      accept = `${protobuf}, application/json`,
      signal = new AbortController().signal,
    } = {},
  ) => {
    const caller = token ? ({ kind: 'token', authorization: `Bearer ${token}` } as const) : undefined;
    return handle({ ...ownRequest('GET', url, { caller, signal, headers: { accept } }), agent });
  };
  const ask = async (...args: Parameters<typeof start>) => {
    const response = await start(...args).catch((error) =>
      error instanceof UnreachableError ? undefined : Promise.reject(error),
    );
    const body = response && (Buffer.isBuffer(response.body) ? response.body : await buffer(response.body));
    return { status: response?.status ?? 503, text: body?.toString('latin1') ?? '' };
  };

  return {
    ...{ cache, handle, link, between, sent, open, options, nodeName, start, ask },
    ownPods: `/api/v1/pods?fieldSelector=spec.nodeName%3D${nodeName}`,
    /** Time passes, and kubelet talks to the server if it can. */
    async pass(seconds: number) {
      await ask('/healthz');
      await inner.tick(seconds);
    },
    /** Tells the hub's parts too, which setting `link.online` does not. */
    setOnline(online: boolean) {
      Object.assign(link, { online }).notify(online);
    },
    async offline(...args: Parameters<typeof start>) {
      link.online = false;
      return ask(...args).finally(() => Object.assign(link, { online: true }));
    },
  };
}
