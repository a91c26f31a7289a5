import type { Command } from 'commander';
import { addSettings } from '../settings/flags.ts';
import { sections, settingsTable } from '../settings/index.ts';

export function define(command: Command): void {
  const settings = addSettings(command, settingsTable, { sections });
  command.action(async () => {
    await settings();
  });
}
