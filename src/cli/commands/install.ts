import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { type Command, Option } from 'commander';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { SettingError } from '../../base/setting-error.ts';
import { SILENT } from '../../base/telemetry.ts';
import { openCredentials } from '../../host/credentials/credentials.ts';
import { readIfPresent } from '../../install/changes.ts';
import { prepareDowngrade } from '../../install/hub-service.ts';
import { install } from '../../install/install.ts';
import { namesEndpoint } from '../../install/installation.ts';
import { findKubelet, type Kubelet } from '../../install/kubelet.ts';
import { PROVEN_SETTINGS_FILE, SETTINGS_FILE } from '../../install/layout.ts';
import type { Pods } from '../../install/pods.ts';
import { PACKAGE_DIR } from '../../install/program.ts';
import { withSettings } from '../../install/settings-file.ts';
import { addChanges } from '../operator/changing.ts';
import { withInstallation } from '../operator/installation.ts';
import { readSettingsFile } from '../settings/file.ts';
import { addSettings, resolveSettings } from '../settings/flags.ts';
import { type Settings, settingsTable } from '../settings/index.ts';
import { flagOf, type SettingsTable } from '../settings/kinds.ts';

const YURTHUB = { host: '127.0.0.1', port: 10261 };

export function define(command: Command): void {
  command.option('--restart-pods', 'Restart the pods that still have the old API address, one at a time.');
  command.option('--require-link', 'Change nothing while the API server is out of reach.');
  // For `installer`. After an install with npm, the link could hide the command that npm upgrades.
  command.addOption(new Option('--link-command').hideHelp());
  // For the hub's unit; see `downgradeDropIn`.
  command.addOption(new Option('--prepare-downgrade').hideHelp());
  const begin = addChanges(command);
  const read = addSettings(command, settingsTable, { shown: ['nodeName', 'kubeconfig', 'rootDir'], installed: true });
  command.addHelpText('after', `\nEvery flag of \`outpost serve\` is accepted too, and saved in ${SETTINGS_FILE}.`);
  command.action(
    async ({
      restartPods = false,
      requireLink = false,
      linkCommand = false,
      config,
      prepareDowngrade: downgrading,
      ...flags
    }) => {
      if (downgrading) return withInstallation(await installedSettings(), prepareDowngrade);
      const changes = await begin();
      const kubelet = findKubelet();
      const given = await read();
      const found = await learnFrom(kubelet, given);
      const settings = { ...given, ...found };

      const text = config
        ? readFileSync(config, 'utf8')
        : (readIfPresent(SETTINGS_FILE) ?? readFileSync(join(PACKAGE_DIR, 'config/outpost.yaml'), 'utf8'));
      const inFile = config ? readSettingsFile(config, settingsTable) : {};
      const values = Object.entries(settingsTable as SettingsTable).flatMap(([key, { placeholder, many }]) => {
        // A relative path would mean another file in /etc/outpost.
        const resolved = key in found || (placeholder.startsWith('path') && (key in flags || key in inFile));
        if (resolved) return [[flagOf(key), settings[key as keyof Settings]]];
        return key in flags ? [[flagOf(key), many ? flags[key] : flags[key].at(-1)]] : [];
      });
      await withInstallation(settings, async (installation) => {
        await installation.connect();
        const edited = withSettings(text, Object.fromEntries(values));
        await install({
          installation,
          kubelet,
          changes,
          restartPods,
          requireLink,
          linkCommand,
          networkPlugin: settings.networkPlugin,
          settings: edited,
          podsAsInstalled,
        });
      });
    },
  );
}

function installedSettings(): Promise<Settings> {
  return resolveSettings(settingsTable, {}, [PROVEN_SETTINGS_FILE, SETTINGS_FILE].find(existsSync));
}

async function podsAsInstalled(): Promise<Pods> {
  return withInstallation(await installedSettings(), async (installation) => (await installation.filtered()).pods());
}

/** The settings that kubelet's own supply, where the operator has not. */
async function learnFrom(kubelet: Kubelet, given: Settings): Promise<Partial<Settings>> {
  const { ownKubeconfig: kubeconfig, rootDir, hostnameOverride } = kubelet;
  const found: { kubeconfig?: string; kubeletRootDir?: string; nodeName?: string } = {};
  if (!given.kubeconfig && !given.bootstrapMode) {
    if (!kubeconfig) throw new Error('kubelet runs without --kubeconfig, so this node has not joined a cluster');
    if (!namesEndpoint(kubeconfig, YURTHUB)) found.kubeconfig = kubeconfig;
    else if (!given.bootstrapFile && !given.joinToken) {
      const fix = 'stop it, and give this command its flags; see docs/moving-from-yurthub.md';
      throw new SettingError(`kubelet already goes through a proxy on port ${YURTHUB.port}, such as Yurthub: ${fix}`);
    }
  }
  if (rootDir && rootDir !== given.kubeletRootDir) found.kubeletRootDir = rootDir;
  const credentials = await openCredentials({ ...given, ...found }, SILENT, SYSTEM_CLOCK);
  credentials.close();
  if (!credentials.nodeName && hostnameOverride) found.nodeName = hostnameOverride;
  return found;
}
