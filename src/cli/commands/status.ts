import { type Command, Option } from 'commander';
import { addSettings } from '../settings/flags.ts';
import { settingsTable } from '../settings/index.ts';
import { fetchStatus } from '../status/client.ts';
import { statusScreen } from '../status/screen.ts';

export function define(command: Command): void {
  command.addOption(new Option('-o, --output <format>', 'Print all that the hub reports instead.').choices(['json']));
  const settings = addSettings(command, settingsTable, { shown: ['bindAddress', 'servePort'], installed: true });
  command.action(async ({ output }: { output?: 'json' }) => {
    const status = await fetchStatus(await settings());
    process.stdout.write(output ? `${JSON.stringify(status, null, 2)}\n` : statusScreen(status, Date.now()));
  });
}
