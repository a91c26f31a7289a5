import { existsSync, readdirSync } from 'node:fs';
import { dirname, join } from 'node:path';
import type { HostPort } from '../base/net.ts';
import { autonomyConditionOf, VERDICT_ANNOTATION } from '../kube/fleet.ts';
import { MISSED_PEERS_ANNOTATION } from '../kube/site.ts';
import type { Changes } from './changes.ts';
import { CNI_DIR, restoreCniConfigs } from './cni.ts';
import { unlinkCommand } from './command-link.ts';
import { installedUnits } from './hub-service.ts';
import { cacheFiles, type Installation, namesEndpoint, removeInterface } from './installation.ts';
import { isInstallerContainer } from './installer-pod.ts';
import { findKubelet, type Kubelet, runningKubelet } from './kubelet.ts';
import {
  DOWNGRADE_DROP_IN,
  dropInOf,
  ENVIRONMENT_FILE,
  HUB_KUBECONFIG,
  HUB_SOCKET_FILE,
  HUB_UNIT_FILE,
  KUBELET_FLAGS_FILE,
  PROGRAM_DIR,
  PROVEN_SETTINGS_FILE,
  REJOIN_UNIT,
  REJOIN_UNIT_FILE,
  SETTINGS_FILE,
  UNIT_DIR,
} from './layout.ts';
import { describeContainers, type KubeletView, restartPods } from './pods.ts';
import { type RunningContainer, Runtime } from './runtime.ts';
import { isActive, output } from './systemd.ts';

export interface UninstallOptions {
  readonly installation: Installation;
  readonly changes: Changes;
  readonly restartPods: boolean;
  readonly force: boolean;
  readonly purge: boolean;
}

const KEY_FILES = ['ca.crt', 'local.pem', 'service.pem', 'cluster-serving.pem', 'client.pem', 'cluster-ca.crt'];

/** Takes kubelet off the hub, then the pods, and only then the hub off the node. It can be run again at any point. */
export async function uninstall(options: UninstallOptions): Promise<void> {
  const { installation, changes } = options;
  const installed = [HUB_UNIT_FILE, HUB_KUBECONFIG].some(existsSync);
  if (installed) await releaseNode(options);
  // An install that was rolled back leaves this directory, a cache and keys.
  const used = installed || existsSync(PROGRAM_DIR);
  if (used) await removeHub(installation, changes);
  else changes.say('kube-outpost is not installed on this node.');
  if (options.purge && (used || existsSync(SETTINGS_FILE))) await purge(installation, changes);
  else if (used) {
    changes.say(
      `${SETTINGS_FILE} and the keys in ${installation.rootDir} stay, for a later install. --purge removes them.`,
    );
  }
}

async function releaseNode(options: UninstallOptions): Promise<void> {
  const { changes } = options;
  if (!options.force || options.restartPods) return releaseEverything(options);
  await releaseKubelet(changes);
  await restoreCniConfigs(changes);
}

async function releaseEverything({
  installation,
  changes,
  restartPods: restart,
  force,
}: UninstallOptions): Promise<void> {
  const { kubelet, view } = await reach(installation);
  const runtime = new Runtime(kubelet.runtimeEndpoint);
  const users = async (): Promise<RunningContainer[]> => usersOf(installation.endpoints.pods, await runtime.running());
  const refuseIfInUse = async (advice: string): Promise<void> => {
    const files = filesNaming(installation.endpoints.pods, CNI_DIR).map((file) => `  ${file}`);
    const lines = [...describeContainers(await users()), ...files];
    if (lines.length === 0) return;
    changes.say(['These name the hub, and would lose the API without it:', ...lines].join('\n'));
    if (!force) throw new Error(`the hub is still in use. ${advice}`);
  };
  if (!restart) await refuseIfInUse('--restart-pods moves the pods off it, and --force removes it all the same');
  await releaseKubelet(changes, view);
  await restoreCniConfigs(changes);
  if (restart) await restartPods(await users(), { view, runtime, changes, leaving: true });
  if (!changes.dryRun) await refuseIfInUse('kubelet is off it. Run this again once the rest is, or add --force');
}

/** Without the hub, an offline kubelet starts no container, so a node that is offline is better left as it is. */
async function reach(installation: Installation): Promise<{ kubelet: Kubelet; view: KubeletView }> {
  try {
    const kubelet = findKubelet();
    if (kubelet.ownKubeconfig && namesEndpoint(kubelet.ownKubeconfig, installation.endpoints.kubelet)) {
      throw new Error(`kubelet's own kubeconfig, ${kubelet.ownKubeconfig}, names the hub's port too`);
    }
    const view = await installation.direct();
    await view.node();
    return { kubelet, view };
  } catch (error) {
    throw new Error(`${(error as Error).message}. --force alone removes the hub without such checks`);
  }
}

/** With `view`, it puts kubelet back behind the hub unless kubelet works without it. */
async function releaseKubelet(changes: Changes, view?: KubeletView): Promise<void> {
  // It would install the hub again.
  if (await isActive(REJOIN_UNIT)) await changes.systemctl('stop', REJOIN_UNIT);
  const running = runningKubelet();
  // An interrupted run may have removed the drop-in without restarting kubelet.
  const unit =
    running?.kubeconfig === HUB_KUBECONFIG
      ? running.unit
      : readdirSync(UNIT_DIR)
          .map((entry) => entry.replace(/\.d$/, ''))
          .find((name) => existsSync(dropInOf(name)));
  if (unit === undefined) return;
  await changes.allOrNothing(async () => {
    changes.onRollback(async () => {
      await output('systemctl', 'daemon-reload');
      await output('systemctl', 'restart', unit);
    });
    await changes.setFile(dropInOf(unit), undefined);
    await changes.systemctl('daemon-reload');
    await changes.systemctl('restart', unit);
    if (!view) return;
    const before = await view.leaseVersion();
    await changes.waitUntil('kubelet renews its lease by itself', async () => (await view.leaseVersion()) !== before);
  });
}

async function removeHub(installation: Installation, changes: Changes): Promise<void> {
  const units = installedUnits();
  if (units.length > 0) await changes.systemctl('disable', '--now', ...units);
  if (installation.interfaceName)
    await changes.make(`remove the interface ${installation.interfaceName}`, () => removeInterface(installation));
  await removeAnnotations(installation, changes);
  const state = [...cacheFiles(installation), join(installation.rootDir, 'doctor.sock')];
  const unitFiles = [HUB_UNIT_FILE, DOWNGRADE_DROP_IN, HUB_SOCKET_FILE, REJOIN_UNIT_FILE];
  const settings = [HUB_KUBECONFIG, KUBELET_FLAGS_FILE, ENVIRONMENT_FILE, PROVEN_SETTINGS_FILE];
  for (const path of [...state, ...unitFiles, ...settings]) await changes.remove(path);
  await changes.systemctl('daemon-reload');
  await unlinkCommand(changes);
  await changes.remove(PROGRAM_DIR);
}

/** By name, as for the cache: the root directory may not be the hub's alone. The settings go last, since they name it. */
async function purge({ rootDir, cacheDir }: Installation, changes: Changes): Promise<void> {
  const pki = join(rootDir, 'pki');
  for (const name of KEY_FILES) await changes.remove(join(pki, name));
  for (const file of [`${SETTINGS_FILE}.rejected`, SETTINGS_FILE]) await changes.remove(file);
  for (const dir of [pki, cacheDir, rootDir, dirname(SETTINGS_FILE), dirname(DOWNGRADE_DROP_IN)]) {
    await changes.removeIfEmpty(dir);
  }
}

/** Nothing would keep them true. With --force the server may be out of reach, which must not stop the rest. */
async function removeAnnotations(installation: Installation, changes: Changes): Promise<void> {
  const keys = [VERDICT_ANNOTATION, MISSED_PEERS_ANNOTATION];
  try {
    const view = await installation.direct();
    const node = await view.node();
    const { annotations = {} } = node.metadata ?? {};
    for (const key of keys.filter((it) => it in annotations))
      await changes.make(`remove the Node's annotation ${key}`, () => view.unannotate(key));
    if (autonomyConditionOf(node))
      await changes.make("remove the Node's condition Autonomy", () => view.removeAutonomyCondition());
  } catch (error) {
    const fix = `kubectl annotate node NAME ${keys.map((key) => `${key}-`).join(' ')}`;
    changes.say(
      `If the Node has the hub's annotations, they stay (${(error as Error).message}). \`${fix}\` removes them.`,
    );
  }
}

/** Static pods, whose UIDs are plain hashes, get the variables too, but have no account to use them with. */
function usersOf({ host, port }: HostPort, running: RunningContainer[]): RunningContainer[] {
  return running
    .filter((container) => !isInstallerContainer(container))
    .filter(
      ({ env, podUid }) =>
        env.KUBERNETES_SERVICE_HOST === host && env.KUBERNETES_SERVICE_PORT === String(port) && podUid.includes('-'),
    );
}

/** Calico and Multus copy the API's address into their files. */
export function filesNaming(endpoint: HostPort, dir: string): string[] {
  const entries = existsSync(dir) ? readdirSync(dir, { recursive: true, encoding: 'utf8' }) : [];
  return entries
    .map((entry) => join(dir, entry))
    .filter((file) => namesEndpoint(file, endpoint))
    .sort();
}
