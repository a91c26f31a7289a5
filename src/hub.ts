import { join } from 'node:path';
import { Principals } from './auth/principals.ts';
import type { Clock } from './base/clock.ts';
import { hostPort } from './base/net.ts';
import { keepHeapSmall } from './base/runtime-tuning.ts';
import type { Log, Metric } from './base/telemetry.ts';
import { VERSION } from './base/version.ts';
import { Cache } from './cache/cache.ts';
import type { CacheReport } from './cache/report.ts';
import { Views } from './cache/views/views.ts';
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
import { createJournal, type Journal, type JournalReport } from './journal/journal.ts';
import { compose } from './kube/handler.ts';
import { guardMembership } from './membership.ts';
import { NodePods } from './pods/node-pods.ts';
import { serveAdmin } from './server/admin.ts';
import { Listeners, type ListenersReport } from './server/listeners.ts';
import { gauge, type Histogram } from './server/metrics.ts';
import { storeOptions } from './store/protocol.ts';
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
  readonly cache?: CacheReport & JournalReport;
  readonly traffic: ListenersReport;
}

export interface RunningHub {
  /** Drains, and commits the cache. */
  close(): Promise<void>;
}

interface OfflineParts {
  readonly principals: Principals;
  readonly journal: Journal;
  readonly cache: Cache;
  readonly selfCheck: SelfCheck;
}

type Parts = Partial<Omit<OfflineParts, 'principals'>> & {
  readonly upstream: Upstream;
  readonly serving: ServingCertificate;
  readonly forwarding: Forwarding | undefined;
  readonly filtering: Filtering;
  readonly store: Store;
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
  const { upstream, serving, forwarding, filtering, cache, journal, store, selfCheck, listeners } = parts;
  // First, so that kube-proxy is never told of the real endpoints in between.
  await forwarding?.start(listeners);
  await listeners.listen();
  serving.start();
  await selfCheck?.start(upstream, () => statusOf(options, parts));
  notReady = undefined;
  const ports = {
    kubelet: `http://127.0.0.1:${proxyPort}`,
    pods: `https://${hostPort({ host: address, port: proxySecurePort })}`,
  };
  log.info({ version: VERSION, nodeName, ...ports }, 'the hub is ready');

  return {
    async close(): Promise<void> {
      notReady = 'stopping';
      await listeners.close();
      for (const part of [serving, forwarding, filtering, selfCheck, cache, journal]) part?.close();
      await store.close();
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
  const { address, credentials, log, clock } = options;
  const upstream = connect(options);
  const { link, nodeLink, send } = upstream;
  await guardMembership(options, send);
  // With no cache, the filters still have to know after a restart what their clients were given.
  const store = new Store(storeOptions(options), log);
  const views = options.workingMode === 'edge' ? new Views(store, log, clock, () => link.online) : undefined;
  const [local] = await Promise.all([
    openLocalCa(join(options.rootDir, 'pki'), [...new Set([address, '127.0.0.1', '::1'])], log),
    views ? views.open() : store.open(NO_VIEWS),
    options.enableDummyIf && keepInterface(options.dummyIfName, address, log),
  ]);
  // Before the first connection, which compiles undici's parser under whatever flags are set by then.
  keepHeapSmall();
  upstream.start();

  const { principals, journal, cache, selfCheck } = views ? offlineParts(options, upstream, store, views) : {};
  const serving = new ServingCertificate({ ...options, clusterCa: credentials.cluster.ca, local, send });
  const filtering = new Filtering({
    ...options,
    hub: hubFacts(options, local.ca),
    store,
    link: nodeLink,
    onCacheAgents: (agents): void => cache?.policy.setExtraAgents(agents),
  });
  cache?.start((request) => filtering.accepting(request));
  filtering.setClusterSigned(serving.clusterSigned);
  serving.onChange(() => filtering.setClusterSigned(serving.clusterSigned));
  const forwarding = wantsForwarding(options)
    ? new Forwarding(options, { local, serving, upstream, publish: (input): void => filtering.setForwarding(input) })
    : undefined;

  // Every stage that a request passes, in order. Its answer comes back through them in reverse.
  const stages = [
    selfCheck?.remembering, // notes what each client asks, for doctor to rehearse
    filtering.stage, // rewrites the objects in the answer
    cache?.route, // chooses between a shared view, the server and an offline answer
    cache?.record, // keeps the server's answer as a view
    journal?.stage, // answers the writes that may be answered offline
    principals?.stage, // withdraws a token that the server refuses
    selfCheck?.cuttingOff,
    upstream.resuming, // carries a watch across outages
  ];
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
  return { upstream, serving, forwarding, filtering, cache, journal, store, selfCheck, listeners };
}

const ignore = (): void => {};
const NO_VIEWS = { found: ignore, stored: ignore, lost: ignore, recovered: ignore, canRefill: (): boolean => true };

/** All that lets a node work offline. A hub in cloud mode has none of it. */
function offlineParts(options: HubOptions, upstream: Upstream, store: Store, views: Views): OfflineParts {
  const { log, clock } = options;
  const { link, nodeLink, send } = upstream;
  const pods = new NodePods(store, views.sequence);
  const principals = new Principals(store, pods, send, clock);
  const server = upstream.resuming(send);
  return {
    principals,
    journal: createJournal({ store, principals, link, log }),
    cache: new Cache(options, { store, views, principals, pods, server, link, nodeLink, log, clock }),
    selfCheck: new SelfCheck(options, store),
  };
}

function statusOf(options: HubOptions, parts: Parts): HubStatus {
  const { upstream, serving, forwarding, filtering, cache, journal, listeners } = parts;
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
    cache: cache && journal && { ...journal.report(), ...cache.report() },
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
