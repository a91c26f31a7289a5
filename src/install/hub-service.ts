import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { type Changes, putFile, readIfPresent } from './changes.ts';
import { cacheFiles, type Installation, isTaken, removeInterface } from './installation.ts';
import type { Kubelet } from './kubelet.ts';
import {
  DOWNGRADE_DROP_IN,
  ENVIRONMENT_FILE,
  HUB_SOCKET,
  HUB_SOCKET_FILE,
  HUB_UNIT,
  HUB_UNIT_FILE,
  PROVEN_SETTINGS_FILE,
  REJOIN_UNIT,
  REJOIN_UNIT_FILE,
  SETTINGS_FILE,
} from './layout.ts';
import type { Pods } from './pods.ts';
import { PACKAGE_DIR, releaseName } from './program.ts';
import { placeRelease } from './release.ts';
import { summaryOf } from './settings-file.ts';
import { isActive, lastLogLines, mainPid, output, unitProperty } from './systemd.ts';
import { downgradeDropIn, environmentFile, hubSocket, hubUnit } from './units.ts';

/** Leaves the hub enabled and ready, as the settings describe it. Returns false where it already was. */
export async function startHub(options: InstallOptions, upgrade: boolean): Promise<boolean> {
  const { installation, changes } = options;
  if (!(await isActive(HUB_UNIT)) && !(await isActive(HUB_SOCKET))) await requireFreePorts(installation);
  const before = await installation.state();
  const socket = hubSocket(template(HUB_SOCKET), installation.endpoints.kubelet.port);
  const rebinding = readIfPresent(HUB_SOCKET_FILE) !== socket || !(await isActive(HUB_SOCKET));
  // kubelet has seen changes that this cache has not, and an old list of pods makes it kill the newer ones.
  const stale = upgrade ? [] : cacheFiles(installation);

  const units = installedUnits();
  changes.onRollback(async () => {
    await output('systemctl', 'daemon-reload');
    if (units.length === 0) return removeInterface(installation);
    await restoreProvenSettings(changes);
    await output('systemctl', 'restart', HUB_UNIT);
  });
  // First what takes time, while the hub still runs.
  const placed = await placeRelease(changes);
  if (units.length > 0 && (rebinding || stale.length > 0)) await changes.systemctl('stop', ...units);
  for (const file of stale) await changes.remove(file);
  const written = await writeFiles(options, socket);
  const sealed = await sealKey(installation, changes);

  const added = [HUB_SOCKET, HUB_UNIT].filter((unit) => !units.includes(unit));
  if (added.length > 0) changes.onRollback(() => output('systemctl', 'disable', ...added));
  if (rebinding) changes.onRollback(() => output('systemctl', 'stop', HUB_SOCKET, HUB_UNIT));
  const changed = placed || written || sealed || rebinding || !upgrade || !before || !(await installation.isUpToDate());
  if (changed) await changes.systemctl('daemon-reload');
  for (const unit of [HUB_SOCKET, HUB_UNIT]) {
    if ((await unitProperty(unit, 'UnitFileState')) !== 'enabled') await changes.systemctl('enable', unit);
  }
  if (!changed) return false;

  await changes.systemctl('restart', HUB_UNIT);
  const started = await mainPid(HUB_UNIT);
  await changes.waitUntil('the hub is ready', async () => {
    if (started !== 0 && (await mainPid(HUB_UNIT)) === started) return (await installation.state()) !== undefined;
    changes.say(await lastLogLines(HUB_UNIT));
    throw new Error('the hub exited as it started');
  });
  // The hub runs on without its cache, so nothing else would tell before the next outage.
  const problem = (await installation.state())?.cacheProblem;
  if (problem && !before?.cacheProblem) throw new Error(`the hub cannot save its cache: ${problem}`);
  return true;
}

/** To stop the hub, stop both: a connection to the socket would start the service again. */
export function installedUnits(): string[] {
  return [...(existsSync(HUB_SOCKET_FILE) ? [HUB_SOCKET] : []), ...(existsSync(HUB_UNIT_FILE) ? [HUB_UNIT] : [])];
}

/** Gives the port and a plain key to a release that has neither the socket unit nor the TPM. */
export async function prepareDowngrade(installation: Installation): Promise<void> {
  await output('systemctl', 'stop', HUB_SOCKET);
  installation.key.unseal();
}

async function writeFiles(
  { installation, kubelet, changes, settings }: InstallOptions,
  socket: string,
): Promise<boolean> {
  const names = Object.keys(kubelet.environment).sort().join(', ');
  const unit = hubUnit(
    template(HUB_UNIT),
    installation.rootDir,
    kubelet.unit,
    await installation.usesCredentialPlugin(),
  );
  // The socket before the service that requires it, for the sake of a power cut.
  return [
    await changes.setFile(SETTINGS_FILE, settings, summaryOf(settings)),
    await changes.setFile(ENVIRONMENT_FILE, environmentFile(kubelet.environment), `kubelet's values of ${names}`),
    await changes.setFile(HUB_SOCKET_FILE, socket),
    await changes.setFile(HUB_UNIT_FILE, unit),
    await changes.setFile(DOWNGRADE_DROP_IN, downgradeDropIn(releaseName())),
    await changes.setFile(REJOIN_UNIT_FILE, template(REJOIN_UNIT)),
  ].includes(true);
}

/** Returns whether it did. A TPM that will not seal costs the node nothing that it had. */
async function sealKey({ key }: Installation, changes: Changes): Promise<boolean> {
  if (!changes.dryRun) key.wipeRetired();
  if (!key.canSeal()) return false;
  changes.onRollback(async () => key.unseal());
  let sealed = true;
  await changes.make("seal the cache's key with the TPM", async () => {
    try {
      key.seal();
    } catch (error) {
      sealed = false;
      changes.say(`The key stays in a plain file, because the TPM failed: ${(error as Error).message}`);
    }
  });
  return sealed;
}

function template(unit: string): string {
  return readFileSync(join(PACKAGE_DIR, 'config', unit), 'utf8');
}

async function requireFreePorts(installation: Installation): Promise<void> {
  for (const { host, port } of Object.values(installation.endpoints)) {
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

export interface InstallOptions {
  readonly networkPlugin: string;
  readonly installation: Installation;
  readonly kubelet: Kubelet;
  readonly changes: Changes;
  /** The text of the settings file. */
  readonly settings: string;
  readonly restartPods: boolean;
  /** Refuses an upgrade that only an API server could prove right. */
  readonly requireLink: boolean;
  readonly linkCommand: boolean;
  /** As the filters of the last install show them to kubelet. */
  podsAsInstalled(): Promise<Pods>;
}
