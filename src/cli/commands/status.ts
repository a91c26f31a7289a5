import { type Command, Option } from 'commander';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { addSettings } from '../settings/flags.ts';
import { settingsTable } from '../settings/index.ts';
import { fetchStatus, statusScreen } from '../status.ts';

export function define(command: Command): void {
  command.addOption(new Option('-o, --output <format>', 'Print all that the hub reports instead.').choices(['json']));
  const settings = addSettings(command, settingsTable, { shown: ['bindAddress', 'servePort'], installed: true });
  command.action(async ({ output }: { output?: 'json' }) => {
    const status = await fetchStatus(await settings());
    process.stdout.write(output ? `${JSON.stringify(status, null, 2)}\n` : statusScreen(status, SYSTEM_CLOCK.date()));
  });
}
