import { ignored, text, toggle } from './kinds.ts';

const NO_COORDINATOR = 'the hub uses no Yurt-Coordinator';
const NO_ELECTION = 'the controller elects leaders, not the hubs';
const ONE_LOG = 'the log is JSON lines on standard error, and only --v changes it';

/** Accepted so that Yurthub's command line starts the hub. */
export const yurthubSettings = {
  enableIptables: ignored('the hub needs no iptables rules', toggle),
  kubeletHealthGracePeriod: ignored("the hub never renews a lease on kubelet's behalf"),
  minRequestTimeout: ignored('a watch lasts as long as its client asks'),
  maxRequestsInFlight: ignored('the limits are fixed, and count each caller apart'),
  profiling: ignored('a profile of the heap would show Secrets on the admin port', toggle),
  enableNodePool: ignored('pools come from node labels; see --enable-pool-service-topology', toggle),
  accessServerThroughHub: ignored('the filters decide that; see --disabled-resource-filters', toggle),
  enableCoordinator: ignored(NO_COORDINATOR, toggle),
  coordinatorServerAddr: ignored(NO_COORDINATOR),
  coordinatorStorageAddr: ignored(NO_COORDINATOR),
  coordinatorStoragePrefix: ignored(NO_COORDINATOR),
  leaderElect: ignored(NO_ELECTION, toggle),
  leaderElectLeaseDuration: ignored(NO_ELECTION),
  leaderElectRenewDeadline: ignored(NO_ELECTION),
  leaderElectRetryPeriod: ignored(NO_ELECTION),
  leaderElectResourceLock: ignored(NO_ELECTION),
  leaderElectResourceName: ignored(NO_ELECTION),
  leaderElectResourceNamespace: ignored(NO_ELECTION),
  logtostderr: ignored(ONE_LOG, toggle),
  alsologtostderr: ignored(ONE_LOG, toggle),
  addDirHeader: ignored(ONE_LOG, toggle),
  oneOutput: ignored(ONE_LOG, toggle),
  skipHeaders: ignored(ONE_LOG, toggle),
  skipLogHeaders: ignored(ONE_LOG, toggle),
  logBacktraceAt: ignored(ONE_LOG),
  logDir: ignored(ONE_LOG),
  logFile: ignored(ONE_LOG),
  logFileMaxSize: ignored(ONE_LOG),
  logFlushFrequency: ignored(ONE_LOG),
  stderrthreshold: ignored(ONE_LOG),
  vmodule: ignored(ONE_LOG),
  hostControlPlaneAddress: text('Refused: it belongs to --working-mode=local.'),
};
