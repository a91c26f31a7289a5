import { existsSync } from 'node:fs';
import type { Command } from 'commander';
import { PROVEN_SETTINGS_FILE, SETTINGS_FILE } from '../../install/layout.ts';
import { uninstall } from '../../install/uninstall.ts';
import { addChanges } from '../operator/changing.ts';
import { withInstallation } from '../operator/installation.ts';
import { resolveSettings } from '../settings/flags.ts';
import { type Settings, settingsTable } from '../settings/index.ts';

export function define(command: Command): void {
  command
    .option('--restart-pods', "Restart the pods that have the hub's address, one at a time.")
    .option('--force', 'Remove the hub even while something names it, or the API server is out of reach.')
    .option('--purge', "Remove the hub's settings and keys too.");
  const begin = addChanges(command);
  command.action(async ({ restartPods = false, force = false, purge = false }) => {
    const changes = await begin();
    const read = (file: string): Promise<Settings> =>
      resolveSettings(settingsTable, {}, existsSync(file) ? file : undefined);
    // A mistake in the settings may be the very reason to uninstall.
    const settings = await read(SETTINGS_FILE).catch(() => read(PROVEN_SETTINGS_FILE));
    await withInstallation(settings, (installation) => uninstall({ installation, changes, restartPods, force, purge }));
  });
}
