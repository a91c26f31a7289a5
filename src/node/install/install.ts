import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { VERSION } from '../../version.ts';
import { type Changes, putFile, readIfPresent } from './changes.ts';
import { type Kubelet, runningKubelet } from './kubelet.ts';
import {
  dropInOf,
  ENVIRONMENT_FILE,
  HUB_KUBECONFIG,
  HUB_UNIT,
  HUB_UNIT_FILE,
  PROVEN_SETTINGS_FILE,
  SETTINGS_FILE,
} from './layout.ts';
import { describeContainers, type Pods, replacedByKubelet, restartPods, withOldAddress } from './pods.ts';
import { PACKAGE_DIR } from './program.ts';
import { placeRelease, removeOldReleases } from './release.ts';
import { Runtime } from './runtime.ts';
import { summaryOf } from './settings-file.ts';
import { cacheFiles, isTaken, removeInterface, type Site } from './site.ts';
import { lastLogLines, mainPid, output } from './systemd.ts';
import { environmentFile, hubKubeconfig, hubUnit, kubeletDropIn } from './units.ts';

export interface InstallOptions {
  readonly site: Site;
  readonly kubelet: Kubelet;
  readonly changes: Changes;
  /** The text of the settings file. */
  readonly settings: string;
  readonly restartPods: boolean;
  /** As the filters of the last install show them to kubelet. */
  podsAsInstalled(): Promise<Pods>;
}

/**
 * Installs or upgrades. What to do follows from the node's present state alone, and kubelet is touched only once the
 * hub is ready and enabled, so the node works wherever a power cut stops this, and running it again finishes the job.
 */
export async function install(options: InstallOptions): Promise<void> {
  const { site, kubelet, changes } = options;
  const upgrade = kubelet.kubeconfig === HUB_KUBECONFIG;
  if ((await mainPid(kubelet.unit)) !== kubelet.pid) {
    throw new Error(`kubelet is not the main process of ${kubelet.unit}, so a drop-in cannot change its flags`);
  }
  const dropIn = kubeletDropIn(await output('systemctl', 'cat', kubelet.unit));
  const online = await site
    .direct()
    .then((view) => view.node())
    .then(
      () => true,
      async (error: Error) => {
        // An upgrade needs no link. But where the running hub has one, the new settings are at fault.
        if (upgrade && !(await site.state())?.online) return false;
        throw new Error(`the hub could not read its Node with these settings: ${error.message}`);
      },
    );

  await changes.allOrNothing(async () => {
    await startHub(options, upgrade);
    await pointKubelet(options, dropIn);
    if (online) await awaitLeaseRenewal(site, changes);
  });
  await changes.setFile(PROVEN_SETTINGS_FILE, options.settings, '');
  if (!changes.dryRun) changes.say(`kube-outpost ${VERSION} is running, and kubelet goes through it.`);
  try {
    if (online) await movePods(options, upgrade);
    else if (options.restartPods) throw new Error('pods are not restarted while the API server is out of reach');
  } finally {
    // Last, since this command may be running from one of them.
    await removeOldReleases(changes);
  }
}

async function startHub({ site, kubelet, changes, settings }: InstallOptions, upgrade: boolean): Promise<void> {
  const template = readFileSync(join(PACKAGE_DIR, 'config', HUB_UNIT), 'utf8');
  const unit = hubUnit(template, site.rootDir, kubelet.unit);
  const running = (await mainPid(HUB_UNIT)) !== 0;
  if (!running) await requireFreePorts(site);
  const before = await site.state();

  const installed = existsSync(HUB_UNIT_FILE);
  changes.onRollback(async () => {
    await output('systemctl', 'daemon-reload');
    if (!installed) return removeInterface(site);
    await restoreProvenSettings(changes);
    await output('systemctl', 'restart', HUB_UNIT);
  });
  await placeRelease(changes);
  await changes.setFile(SETTINGS_FILE, settings, summaryOf(settings));
  const names = Object.keys(kubelet.environment).sort().join(', ');
  await changes.setFile(ENVIRONMENT_FILE, environmentFile(kubelet.environment), `kubelet's values of ${names}`);
  await changes.setFile(HUB_UNIT_FILE, unit);
  await changes.systemctl('daemon-reload');
  // kubelet has seen changes that this cache has not, and an old list of pods makes it kill the newer ones.
  if (!upgrade && cacheFiles(site).length > 0) {
    if (running) await changes.systemctl('stop', HUB_UNIT);
    for (const file of cacheFiles(site)) await changes.remove(file);
  }
  if (!installed) changes.onRollback(() => output('systemctl', 'disable', '--now', HUB_UNIT));
  await changes.systemctl('enable', HUB_UNIT);
  await changes.systemctl('restart', HUB_UNIT);

  const started = await mainPid(HUB_UNIT);
  await changes.waitUntil('the hub is ready', async () => {
    if (started !== 0 && (await mainPid(HUB_UNIT)) === started) return (await site.state()) !== undefined;
    changes.say(await lastLogLines(HUB_UNIT));
    throw new Error('the hub exited as it started');
  });
  // The hub runs on without its cache, so nothing else would tell before the next outage.
  const problem = (await site.state())?.cacheProblem;
  if (problem && !before?.cacheProblem) throw new Error(`the hub cannot save its cache: ${problem}`);
}

async function requireFreePorts(site: Site): Promise<void> {
  for (const { host, port } of Object.values(site.endpoints)) {
    if (!(await isTaken({ host, port }))) continue;
    throw new Error(`something already listens on ${host} port ${port}. If it is Yurthub, stop it first`);
  }
}

/** The operator edits the settings before an upgrade, so the release before it needs the settings before it too. */
async function restoreProvenSettings(changes: Changes): Promise<void> {
  const [edited, proven] = [readIfPresent(SETTINGS_FILE), readIfPresent(PROVEN_SETTINGS_FILE)];
  if (proven === undefined || edited === proven) return;
  await putFile(`${SETTINGS_FILE}.rejected`, edited);
  await putFile(SETTINGS_FILE, proven);
  changes.say(`The settings are those of the last install again. Yours are in ${SETTINGS_FILE}.rejected.`);
}

async function pointKubelet({ site, kubelet, changes }: InstallOptions, dropIn: string): Promise<void> {
  let restarted = false;
  changes.onRollback(async () => {
    await output('systemctl', 'daemon-reload');
    if (restarted) await output('systemctl', 'restart', kubelet.unit);
  });
  const moved = await changes.setFile(HUB_KUBECONFIG, hubKubeconfig(site.endpoints.kubelet.port));
  if (await changes.setFile(dropInOf(kubelet.unit), dropIn)) await changes.systemctl('daemon-reload');
  if (kubelet.kubeconfig === HUB_KUBECONFIG && !moved) return;
  restarted = true;
  await changes.systemctl('restart', kubelet.unit);
  await changes.waitUntil('kubelet runs with that kubeconfig', () => runningKubelet()?.kubeconfig === HUB_KUBECONFIG);
}

async function awaitLeaseRenewal(site: Site, changes: Changes): Promise<void> {
  const renewals = async (): Promise<number> => (await site.state())?.leaseRenewals ?? 0;
  const before = await renewals();
  await changes.waitUntil("kubelet's lease renewal passes through the hub", async () => (await renewals()) > before);
}

async function movePods(options: InstallOptions, upgrade: boolean): Promise<void> {
  const { site, kubelet, changes, restartPods: restart } = options;
  const runtime = new Runtime(kubelet.runtimeEndpoint);
  const [running, view] = await Promise.all([runtime.running(), site.filtered()]);
  if (changes.dryRun) {
    const before = await (upgrade ? options.podsAsInstalled() : (await site.direct()).pods());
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
