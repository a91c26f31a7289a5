import { VERSION } from '../base/version.ts';
import { readKubeconfig } from '../host/credentials/kubeconfig.ts';
import { continues, membershipOf } from '../host/membership.ts';
import { type Changes, readIfPresent } from './changes.ts';
import { adviseOnCalico, restoreCniConfigs } from './cni.ts';
import { linkCommand } from './command-link.ts';
import { type InstallOptions, startHub } from './hub-service.ts';
import { type Installation, namesEndpoint } from './installation.ts';
import { runningKubelet } from './kubelet.ts';
import { dropInOf, HUB_KUBECONFIG, KUBELET_FLAGS_FILE, PROVEN_SETTINGS_FILE, SETTINGS_FILE } from './layout.ts';
import { describeContainers, replacedByKubelet, restartPods, withOldAddress } from './pods.ts';
import { removeOldReleases } from './release.ts';
import { Runtime } from './runtime.ts';
import { summaryOf } from './settings-file.ts';
import { mainPid, output } from './systemd.ts';
import { hubKubeconfig, kubeletDropIn, kubeletFlagsFile } from './units.ts';

/**
 * Installs or upgrades. What to do follows from the node's present state alone, and kubelet is touched only once the
 * hub is ready and enabled, so the node works wherever a power cut stops this, and running it again finishes the job.
 */
export async function install(options: InstallOptions): Promise<void> {
  const { installation, kubelet, changes } = options;
  const upgrade = kubelet.kubeconfig === HUB_KUBECONFIG;
  if ((await mainPid(kubelet.unit)) !== kubelet.pid) {
    throw new Error(`kubelet is not the main process of ${kubelet.unit}, so a drop-in cannot change its flags`);
  }
  const dropIn = kubeletDropIn(await output('systemctl', 'cat', kubelet.unit));
  if (!upgrade) await requireSameCluster(options);
  const online = await installation
    .direct()
    .then((view) => view.node())
    .then(
      () => true,
      async (error: Error) => {
        // An upgrade needs no link. But where the running hub has one, the new settings are at fault.
        if (upgrade && !options.requireLink && !(await installation.state())?.online) return false;
        throw new Error(`the hub could not read its Node with these settings: ${error.message}`);
      },
    );

  await changes.allOrNothing(async () => {
    const kubeconfig = hubKubeconfig(installation.endpoints.kubelet.port);
    const moving = upgrade && !namesEndpoint(HUB_KUBECONFIG, installation.endpoints.kubelet);
    if (moving) await stopKubelet(options, kubeconfig);
    const restarted = [await startHub(options, upgrade), await pointKubelet(options, dropIn, moving)].includes(true);
    // An install that was killed while it waited here has proven nothing.
    const proven = !restarted && readIfPresent(PROVEN_SETTINGS_FILE) === options.settings;
    if (proven) changes.say('Nothing has changed, so nothing is restarted.');
    else if (online) await awaitLeaseRenewal(installation, changes);
  });
  await changes.setFile(PROVEN_SETTINGS_FILE, options.settings, '');
  if (options.linkCommand) await linkCommand(changes);
  if (!changes.dryRun) changes.say(`kube-outpost ${VERSION} is running, and kubelet goes through it.`);
  try {
    if (options.networkPlugin !== 'calico') await restoreCniConfigs(changes);
    if (!online && !changes.dryRun) await nameWaitingFilters(installation, changes);
    if (online) await movePods(options, upgrade);
    else if (options.restartPods) throw new Error('pods are not restarted while the API server is out of reach');
    adviseOnCalico(options.networkPlugin, changes);
  } finally {
    // Last, since this command may be running from one of them.
    await removeOldReleases(changes);
  }
}

/** The hub's settings may have credentials of their own, which outlive a join to another cluster. */
async function requireSameCluster({ installation, kubelet: { ownKubeconfig } }: InstallOptions): Promise<void> {
  if (!ownKubeconfig) return;
  const own = await readKubeconfig(ownKubeconfig).catch((error: NodeJS.ErrnoException) => {
    if (error.code === 'ENOENT') throw new Error(`kubelet has yet to join a cluster: ${error.message}`);
  });
  if (!own || continues(membershipOf('', own.cluster.ca), membershipOf('', await installation.clusterCa()))) return;
  throw new Error(`the settings are for another cluster than kubelet's: they share no CA with ${ownKubeconfig}`);
}

/** kubelet must never dial a port that systemd has let go of, so it is stopped while the port changes. */
async function stopKubelet({ kubelet, changes, settings }: InstallOptions, kubeconfig: string): Promise<void> {
  changes.onRollback(() => output('systemctl', 'start', kubelet.unit));
  await changes.systemctl('stop', kubelet.unit);
  // First, so that after a power cut the hub listens where kubelet dials.
  await changes.setFile(SETTINGS_FILE, settings, summaryOf(settings));
  await changes.setFile(HUB_KUBECONFIG, kubeconfig);
}

/** Returns whether it restarted kubelet. */
async function pointKubelet(
  { installation, kubelet, changes }: InstallOptions,
  dropIn: string,
  stopped: boolean,
): Promise<boolean> {
  const restart = stopped || kubelet.kubeconfig !== HUB_KUBECONFIG;
  changes.onRollback(async () => {
    await output('systemctl', 'daemon-reload');
    if (restart) await output('systemctl', stopped ? 'stop' : 'restart', kubelet.unit);
  });
  if (!stopped) await changes.setFile(HUB_KUBECONFIG, hubKubeconfig(installation.endpoints.kubelet.port));
  await changes.setFile(KUBELET_FLAGS_FILE, kubeletFlagsFile(kubelet));
  if (await changes.setFile(dropInOf(kubelet.unit), dropIn)) await changes.systemctl('daemon-reload');
  if (!restart) return false;
  await changes.systemctl('restart', kubelet.unit);
  await changes.waitUntil('kubelet runs with that kubeconfig', () => runningKubelet()?.kubeconfig === HUB_KUBECONFIG);
  return true;
}

async function awaitLeaseRenewal(installation: Installation, changes: Changes): Promise<void> {
  const renewals = async (): Promise<number> => (await installation.state())?.leaseRenewals ?? 0;
  const before = await renewals();
  await changes.waitUntil("kubelet's lease renewal passes through the hub", async () => (await renewals()) > before);
}

async function nameWaitingFilters(installation: Installation, changes: Changes): Promise<void> {
  // A hub takes the link for up until its first probe fails.
  await changes.waitUntil('the hub has tried the link', async () => {
    const state = await installation.state();
    return !state?.online || state.leaseRenewals > 0;
  });
  for (const message of (await installation.state())?.waitingFilters ?? []) changes.say(`The filter ${message}.`);
}

async function movePods(options: InstallOptions, upgrade: boolean): Promise<void> {
  const { installation, kubelet, changes, restartPods: restart } = options;
  const runtime = new Runtime(kubelet.runtimeEndpoint);
  const [running, view] = await Promise.all([runtime.running(), installation.filtered()]);
  if (changes.dryRun) {
    const before = await (upgrade ? options.podsAsInstalled() : (await installation.direct()).pods());
    const replaced = await replacedByKubelet(running, before, view);
    changes.say(`kubelet itself would restart ${replaced.length > 0 ? 'these containers:' : 'no container.'}`);
    for (const line of describeContainers(replaced)) changes.say(line);
  }
  let old = await withOldAddress(running, view);
  if (restart) {
    await restartPods(old, { view, runtime, changes });
    if (changes.dryRun) return;
    old = await withOldAddress(await runtime.running(), view);
  }
  if (old.length === 0) return;
  changes.say('These pods keep the old API address, and so bypass the hub, until they restart:');
  for (const line of describeContainers(old)) changes.say(line);
  if (!restart) changes.say('`outpost install --restart-pods` restarts them, one at a time.');
}
