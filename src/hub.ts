import { join } from 'node:path';
import { Principals } from './auth/principals.ts';
import type { Clock } from './base/clock.ts';
import { addressOf, hostPort } from './base/net.ts';
import { keepHeapSmall } from './base/runtime-tuning.ts';
import { gauge, type Log, type Metric } from './base/telemetry.ts';
import { VERSION } from './base/version.ts';
import { Cache } from './cache/cache.ts';
import type { CacheReport } from './cache/report.ts';
import { Views } from './cache/views/views.ts';
import type { Calico } from './calico/calico.ts';
import { pluginPath } from './calico/plugin-path.ts';
import type { Settings } from './cli/settings/index.ts';
import { SelfCheck } from './doctor/self-check.ts';
import type { Hub, InputName } from './filtering/api.ts';
import { Filtering } from './filtering/filtering.ts';
import { isEnabled, type Selected } from './filtering/selection.ts';
import type { FilteringReport } from './filtering/stats.ts';
import type { Credentials, CredentialsReport } from './host/credentials/credentials.ts';
import { type ForwardingReport, ServiceForwarding } from './host/forwarding.ts';
import { keepInterface } from './host/interface.ts';
import { holdMembership } from './host/membership.ts';
import type { KeyPair } from './host/pki/key-pair.ts';
import { openLocalCa } from './host/pki/local-ca.ts';
import { ServingCertificate, type ServingReport } from './host/pki/serving.ts';
import { claimRootDir } from './host/root-dir.ts';
import { Journal, type JournalReport } from './journal/journal.ts';
import type { WriteKind } from './journal/kind.ts';
import { events } from './journal/kinds/events.ts';
import { CALICO_ACCOUNTS } from './kube/calico.ts';
import type { Cluster } from './kube/credentials.ts';
import { compose } from './kube/handler.ts';
import { type LeasesReport, openLeases } from './leases/leases.ts';
import { onSiteAnswers } from './onsite/answers.ts';
import { Witness } from './onsite/witness.ts';
import { OtaEndpoints } from './ota/endpoints.ts';
import { NodePods } from './pods/node-pods.ts';
import { OutageTracker } from './pods/outage.ts';
import { ReportedStatus } from './pods/reported-status.ts';
import { type AdminPages, serveAdmin } from './server/admin.ts';
import { Listeners, type ListenersReport } from './server/listeners.ts';
import type { Histogram } from './server/metrics.ts';
import type { SiteReport } from './site/report.ts';
import { Site } from './site/site.ts';
import { storeOptions } from './store/protocol.ts';
import { Store } from './store/store.ts';
import { noticeSeconds } from './upstream/link-options.ts';
import { createUpstream, type Upstream, type UpstreamReport } from './upstream/upstream.ts';

/** The settings, and what follows from them taken together. */
export interface HubOptions extends Settings {
  readonly nodeName: string;
  /** The hub's address for pods. */
  readonly address: string;
  readonly secureAddresses: readonly string[];
  readonly selection: readonly Selected[];
  readonly credentials: Credentials;
  readonly cluster: Cluster;
  readonly logRequests: boolean;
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
  /** Absent in cloud mode, unless the hub serves followers. */
  readonly cache?: CacheReport & JournalReport;
  /** Absent where the hub has no peers, leaders or followers. */
  readonly site?: SiteReport;
  /** Absent without `--offline-leases`. */
  readonly leases?: LeasesReport;
  readonly traffic: ListenersReport;
}

export interface RunningHub {
  /** Drains, and commits the cache. */
  close(): Promise<void>;
}

interface AssembledHub extends RunningHub {
  status(): HubStatus;
  metrics(): (Metric | Histogram)[];
  readonly ota: OtaEndpoints | undefined;
}

/** Resolves once the hub answers, which needs no API server. */
export async function startHub(options: HubOptions): Promise<RunningHub> {
  const { nodeName, address, proxyPort, proxySecurePort, log } = options;
  await claimRootDir(options.rootDir, log);
  // The admin port opens first, and says that the hub is starting.
  const state: { hub?: AssembledHub; notReady?: string } = { notReady: 'starting' };
  const pages: AdminPages = {
    notReady: (): string | undefined => state.notReady,
    metrics: (): (Metric | Histogram)[] => state.hub?.metrics() ?? [],
    status: (): object => state.hub?.status() ?? {},
    guarded: (request, response) => state.hub?.ota?.serve(request, response) ?? false,
  };
  await serveAdmin({ host: options.bindAddress, port: options.servePort }, pages);
  const hub = await assemble(options);
  Object.assign(state, { hub, notReady: undefined });
  const pods = `https://${hostPort({ host: address, port: proxySecurePort })}`;
  log.info({ version: VERSION, nodeName, kubelet: `http://127.0.0.1:${proxyPort}`, pods }, 'the hub is ready');
  return {
    close(): Promise<void> {
      state.notReady = 'stopping';
      return hub.close();
    },
  };
}

async function assemble(options: HubOptions): Promise<AssembledHub> {
  const { nodeName, address, selection, nodepoolName, namespace, credentials, log, clock } = options;
  credentials.start((given) => createUpstream({ ...given, clock }, options));
  const upstream = createUpstream(options, options);
  const { link, nodeLink, send } = upstream;
  await holdMembership(options, send, () => cachedNodeUid(options));
  // With no cache, the filters still have to know after a restart what their clients were given.
  const store = new Store(storeOptions(options), log, clock);
  // A leader serves from views, so it has a cache even in cloud mode.
  const views =
    options.workingMode === 'edge' || options.serveFollowers
      ? new Views(store, log, clock, () => link.online)
      : undefined;
  const [local] = await Promise.all([
    openLocalCa(join(options.rootDir, 'pki'), [...new Set([address, '127.0.0.1', '::1'])], log),
    (views ?? store).open(),
    options.enableDummyIf && keepInterface(options.dummyIfName, address, log),
  ]);
  // Before the first connection, which compiles undici's parser under whatever flags are set by then.
  keepHeapSmall();
  upstream.start();

  const needs = (input: InputName): boolean => selection.some((it) => it.enabled && it.filter.inputs?.includes(input));
  const reported = needs('localPods') ? new ReportedStatus(store, nodeLink) : undefined;
  const outage = needs('outage') ? new OutageTracker(nodeName, store, link, clock) : undefined;
  const site = new Site(options, { tables: store, upstream, reported, outage });
  const { principals, journal, cache, selfCheck, calico } = views
    ? await offlineParts(options, upstream, store, views, site)
    : {};
  const leaseParts = { store, link, noticeSeconds: noticeSeconds(options), log, clock };
  const leases =
    principals && openLeases(options.offlineLeases, { ...leaseParts, principals, server: principals.stage(send) });
  const hub = hubFacts(options, local.ca);
  const onCacheAgents = (agents: readonly string[]): void => cache?.policy.setExtraAgents(agents);
  const known = { selection, hub, nodepoolName, namespace };
  const filtering = new Filtering({ ...known, store, link: nodeLink, reported, outage, onCacheAgents, log, clock });
  cache?.start((request) => filtering.accepting(request));

  const witness = selfCheck && new Witness(clock);

  // Every stage that a request passes, in order. Its answer comes back through them in reverse.
  const stages = [
    pluginPath(journal && calico?.handler(journal.stage)), // gives Calico's CNI plugin each pod's old address offline
    selfCheck?.recorder.stage, // notes what each client asks, for doctor to rehearse
    filtering.stage, // rewrites the objects in the answer
    reported?.stage, // notes the pod status that kubelet reports
    witness?.stage, // notes recent Events, and the reports that the cluster misses, for the commands on site
    leases?.stage, // decides offline who holds the Leases in --offline-leases
    cache?.route, // chooses between a shared view, the server and an offline answer
    cache?.record, // keeps the server's answer as a view
    journal?.tokens.stage, // learns whose each issued token is, and gives the last one again offline
    journal?.stage, // queues the writes that are accepted offline
    principals?.stage, // withdraws a token that the server refuses
    upstream.resuming, // carries a watch across outages
  ];
  const handle = compose(stages, send);

  const closing = new AbortController();
  const client = { handle, clock, signal: closing.signal };
  site.onChange(() => filtering.setInput('peerPods', site.peerPods));
  site.start(cache?.sharing);
  if (site.roster.needsPool)
    filtering.followPool(client, (pool) => pool !== undefined && site.roster.setPool(client, pool));

  const serving = new ServingCertificate(options, local, send);
  const announce = (): void => filtering.setInput('clusterSigned', serving.clusterSigned);
  announce();
  serving.onChange(announce);
  // kube-proxy cannot send a pod's connection to loopback.
  const forwards = isEnabled(selection, 'forwardkubesvctraffic') && !address.startsWith('127.') && address !== '::1';
  const forwarding = forwards
    ? new ServiceForwarding(options, {
        local,
        serving,
        upstream,
        publish: (it): void => filtering.setInput('forwarding', it),
      })
    : undefined;
  const certificate = (): KeyPair => forwarding?.certificate ?? serving.current;
  const listeners = new Listeners(options, { handle, tunnel: upstream.upgrade, certificate });

  const status = (): HubStatus => ({
    version: VERSION,
    nodeName,
    workingMode: options.workingMode,
    address,
    securePort: options.proxySecurePort,
    proxyPort: options.proxyPort,
    uptimeSeconds: Math.round(process.uptime()),
    memoryBytes: process.memoryUsage.rss(),
    link: upstream.report(),
    credentials: credentials.report(),
    serving: serving.report(),
    forwarding: forwarding?.report(),
    filtering: filtering.report(),
    cache: cache && journal && { ...journal.report(), ...cache.report() },
    site: site.report(),
    leases: leases?.report(),
    traffic: listeners.report(),
  });
  // Before the listeners, or kube-proxy would be shown the API server's own endpoints until forwarding is ready.
  await forwarding?.start(listeners);
  await listeners.listen();
  serving.start();
  const onSite = witness ? onSiteAnswers({ nodeName, witness, handle, store, link: nodeLink }) : {};
  await selfCheck?.start(handle, upstream, status, onSite);

  const labels = { version: VERSION, node: nodeName };
  return {
    status,
    ota: options.otaUpgrades ? new OtaEndpoints(options, client, send) : undefined,
    metrics: () => [
      gauge('outpost_info', "The hub's version and its node.", [{ labels, value: 1 }]),
      ...[credentials, upstream, serving, filtering, cache, journal, leases, site, listeners].flatMap(
        (it) => it?.metrics() ?? [],
      ),
    ],
    async close(): Promise<void> {
      await listeners.close();
      closing.abort();
      for (const part of [serving, forwarding, filtering, reported, outage, selfCheck, cache, journal, leases, site])
        part?.close();
      await store.close();
      for (const part of [upstream, credentials]) part.close();
    },
  };
}

/** All that lets a node work offline. A hub in cloud mode has it only to serve followers. */
async function offlineParts(
  options: HubOptions,
  { link, nodeLink, send, resuming }: Upstream,
  store: Store,
  views: Views,
  sources: Site,
): Promise<{ principals: Principals; journal: Journal; cache: Cache; selfCheck: SelfCheck; calico?: Calico }> {
  const { nodeName, log, clock } = options;
  const pods = new NodePods(store, views.sequence);
  const principals = new Principals(store, pods, send, clock);
  const calico =
    options.networkPlugin === 'calico'
      ? new (await import('./calico/calico.ts')).Calico({ nodeName, store, principals, link, server: send, log })
      : undefined;
  const cacheServiceAccounts = [...options.cacheServiceAccounts, ...(calico ? CALICO_ACCOUNTS : [])];
  const cacheSettings = { ...options, cacheServiceAccounts };
  const cache = new Cache(cacheSettings, {
    store,
    views,
    principals,
    pods,
    server: resuming(send),
    link,
    nodeLink,
    sources,
    log,
    clock,
  });
  // The kinds of write that are accepted offline. One that a setting switches on is added here.
  const kinds: WriteKind[] = [events, ...(calico ? [calico.writes] : [])];
  return {
    principals,
    journal: new Journal({ kinds, store, principals, cache, server: principals.stage(send), link, log, clock }),
    cache,
    selfCheck: new SelfCheck(options, store),
    calico,
  };
}

/** What the filters know of the hub. */
export function hubFacts(options: HubOptions, localCa: string): Hub {
  return {
    host: options.address,
    port: options.proxySecurePort,
    nodeName: options.nodeName,
    localCa,
    apiServer: addressOf(options.cluster.servers[0] as URL),
    redirectsPods: isEnabled(options.selection, 'masterservice'),
    hostNetworkService: options.hostNetworkServiceAddr,
    poolTopology: options.enablePoolServiceTopology,
  };
}

async function cachedNodeUid(options: HubOptions): Promise<string | undefined> {
  const { readinessOnDisk } = await import('./doctor/offline-readiness.ts');
  return (await readinessOnDisk(options).catch(() => undefined))?.node?.metadata?.uid;
}
