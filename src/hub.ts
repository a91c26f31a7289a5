import { join } from 'node:path';
import type { Clock } from './base/clock.ts';
import { keepHeapSmall } from './base/runtime-tuning.ts';
import type { Log, Metric } from './base/telemetry.ts';
import { VERSION } from './base/version.ts';
import { type Cache, openCache } from './cache/cache.ts';
import { storeOptions } from './cache/options.ts';
import type { CacheReport } from './cache/report.ts';
import type { Settings } from './cli/settings/index.ts';
import { SelfCheck } from './doctor/self-check.ts';
import { Filtering, type FilteringOptions } from './filtering/filtering.ts';
import type { Selected } from './filtering/selection.ts';
import type { FilteringReport } from './filtering/stats.ts';
import { Forwarding, type ForwardingReport, wantsForwarding } from './forwarding.ts';
import type { Credentials, CredentialsReport } from './host/credentials/credentials.ts';
import { keepInterface } from './host/interface.ts';
import type { KeyPair } from './host/pki/key-pair.ts';
import { openLocalCa } from './host/pki/local-ca.ts';
import { ServingCertificate, type ServingReport } from './host/pki/serving.ts';
import { claimRootDir } from './host/root-dir.ts';
import { compose } from './kube/handler.ts';
import { guardMembership } from './membership.ts';
import { serveAdmin } from './server/admin.ts';
import { hostPort } from './server/listen.ts';
import { Listeners, type ListenersReport } from './server/listeners.ts';
import { gauge, type Histogram } from './server/metrics.ts';
import { Store } from './store/store.ts';
import { createUpstream, type Upstream, type UpstreamReport } from './upstream/upstream.ts';

/** The settings, and what follows from them taken together. */
export interface HubOptions extends Settings {
  readonly nodeName: string;
  /** The hub's address for pods. */
  readonly address: string;
  readonly secureAddresses: readonly string[];
  readonly selection: readonly Selected[];
  readonly credentials: Credentials;
  readonly log: Log;
  readonly clock: Clock;
}

/** The answer of /v1/status. */
export interface HubStatus {
  readonly version: string;
  readonly nodeName: string;
  readonly workingMode: string;
  readonly address: string;
  readonly securePort: number;
  readonly proxyPort: number;
  readonly uptimeSeconds: number;
  readonly memoryBytes: number;
  readonly link: UpstreamReport;
  readonly credentials: CredentialsReport;
  readonly serving: ServingReport;
  /** Absent where `forwardkubesvctraffic` is off, or the hub's address is on loopback. */
  readonly forwarding?: ForwardingReport;
  readonly filtering: FilteringReport;
  /** Absent in cloud mode. */
  readonly cache?: CacheReport;
  readonly traffic: ListenersReport;
}

export interface RunningHub {
  /** Drains, and commits the cache. */
  close(): Promise<void>;
}

type Parts = {
  readonly upstream: Upstream;
  readonly serving: ServingCertificate;
  readonly forwarding: Forwarding | undefined;
  readonly filtering: Filtering;
  readonly cache: Cache | undefined;
  readonly store: Store;
  readonly selfCheck: SelfCheck | undefined;
  readonly listeners: Listeners;
};

/** Resolves once the hub answers, which needs no API server. */
export async function startHub(options: HubOptions, logRequests: boolean): Promise<RunningHub> {
  const { nodeName, address, proxyPort, proxySecurePort, credentials, log } = options;
  await claimRootDir(options.rootDir, log);
  let parts: Parts | undefined;
  let notReady: string | undefined = 'starting';
  await serveAdmin({
    ...options,
    notReady: () => notReady,
    metrics: () => (parts ? metricsOf(options, parts) : []),
    status: () => statusOf(options, parts as Parts),
  });

  parts = await assemble(options, logRequests);
  const { upstream, serving, forwarding, filtering, cache, store, selfCheck, listeners } = parts;
  // First, so that kube-proxy is never told of the real endpoints in between.
  await forwarding?.start(listeners);
  await listeners.listen();
  serving.start();
  await selfCheck?.start(upstream, () => statusOf(options, parts));
  notReady = undefined;
  const ports = { kubelet: `http://127.0.0.1:${proxyPort}`, pods: `https://${hostPort(address, proxySecurePort)}` };
  log.info({ version: VERSION, nodeName, ...ports }, 'the hub is ready');

  return {
    async close(): Promise<void> {
      notReady = 'stopping';
      await listeners.close();
      for (const part of [serving, forwarding, filtering, selfCheck]) part?.close();
      await (cache ?? store).close();
      for (const part of [upstream, credentials]) part.close();
    },
  };
}

/** The node's own client of the API servers. */
export function connect(options: Settings & Pick<HubOptions, 'credentials' | 'log'>): Upstream {
  const { credentials } = options;
  credentials.start((given) => createUpstream({ ...options, ...given }));
  return createUpstream({ ...options, cluster: credentials.cluster });
}

/** What the filters know of the hub. */
export function hubFacts(options: HubOptions, localCa: string): FilteringOptions['hub'] {
  const { hostname, port } = options.credentials.cluster.servers[0] as URL;
  const apiServer = { host: hostname.replace(/^\[|\]$/g, ''), port: Number(port || 443) };
  const { address: host, proxySecurePort, nodeName, selection } = options;
  const redirectsPods = selection.some(({ enabled, filter }) => enabled && filter.name === 'masterservice');
  return { host, port: proxySecurePort, nodeName, localCa, apiServer, redirectsPods };
}

async function assemble(options: HubOptions, logRequests: boolean): Promise<Parts> {
  const { address, credentials, log } = options;
  const upstream = connect(options);
  const { link, nodeLink, send } = upstream;
  await guardMembership(options, send);
  const [cache, local] = await Promise.all([
    options.workingMode === 'edge' ? openCache(options, link, log, nodeLink) : undefined,
    openLocalCa(join(options.rootDir, 'pki'), [...new Set([address, '127.0.0.1', '::1'])], log),
    options.enableDummyIf && keepInterface(options.dummyIfName, address, log),
  ]);
  const store = cache?.store ?? (await openBareStore(options));
  // Before the first connection, which compiles undici's parser under whatever flags are set by then.
  keepHeapSmall();
  upstream.start();

  const serving = new ServingCertificate({ ...options, clusterCa: credentials.cluster.ca, local, send });
  const filtering = new Filtering({
    ...options,
    hub: hubFacts(options, local.ca),
    store,
    link: nodeLink,
    onCacheAgents: (agents): void => cache?.setExtraAgents(agents),
  });
  cache?.setAccepting((request) => filtering.accepting(request));
  filtering.setClusterSigned(serving.clusterSigned);
  serving.onChange(() => filtering.setClusterSigned(serving.clusterSigned));
  const forwarding = wantsForwarding(options)
    ? new Forwarding(options, { local, serving, upstream, publish: (input): void => filtering.setForwarding(input) })
    : undefined;

  const selfCheck = cache && new SelfCheck(options, store);
  const stages = [selfCheck?.remembering, filtering.stage, cache?.stage, selfCheck?.cuttingOff, upstream.resuming];
  const listeners = new Listeners({
    ...options,
    handle: compose(
      stages.filter((stage) => stage !== undefined),
      send,
    ),
    tunnel: upstream.upgrade,
    certificate: (): KeyPair => forwarding?.certificate ?? serving.current,
    logRequests,
  });
  return { upstream, serving, forwarding, filtering, cache, store, selfCheck, listeners };
}

/** With no cache, the filters still have to know after a restart what their clients were given. */
async function openBareStore(options: HubOptions): Promise<Store> {
  const store = new Store(storeOptions(options), options.log);
  const ignore = (): void => {};
  await store.open({ found: ignore, stored: ignore, lost: ignore, recovered: ignore, canRefill: () => true });
  return store;
}

function statusOf(options: HubOptions, parts: Parts): HubStatus {
  const { upstream, serving, forwarding, filtering, cache, listeners } = parts;
  return {
    version: VERSION,
    nodeName: options.nodeName,
    workingMode: options.workingMode,
    address: options.address,
    securePort: options.proxySecurePort,
    proxyPort: options.proxyPort,
    uptimeSeconds: Math.round(process.uptime()),
    memoryBytes: process.memoryUsage.rss(),
    link: upstream.report(),
    credentials: options.credentials.report(),
    serving: serving.report(),
    forwarding: forwarding?.report(),
    filtering: filtering.report(),
    cache: cache?.report(),
    traffic: listeners.report(),
  };
}

function metricsOf(
  { credentials, nodeName }: HubOptions,
  { store: _, selfCheck: __, ...parts }: Parts,
): (Metric | Histogram)[] {
  return [
    gauge('outpost_info', "The hub's version and its node.", 1, { version: VERSION, node: nodeName }),
    ...[credentials, ...Object.values(parts)].flatMap((part) => part?.metrics() ?? []),
  ];
}
