import type { Command } from 'commander';
import { builtInFilters } from '../../../filters/index.ts';
import { selectFilters } from '../../filtering/selection.ts';
import { columns } from '../columns.ts';
import { addSettings } from '../settings/flags.ts';
import { settingsTable } from '../settings/index.ts';

export function define(command: Command): void {
  const settings = addSettings(command, settingsTable, {
    installed: true,
    shown: ['enableResourceFilter', 'disabledResourceFilters', 'enabledResourceFilters', 'filterModule', 'workingMode'],
  });
  command.action(async () => {
    const rows = (await selectFilters(builtInFilters, await settings())).map(({ filter, enabled, agents }, i) => [
      String(i + 1),
      filter.name,
      enabled ? 'on' : 'off',
      filter.resources.join(','),
      agents.join(','),
      filter.summary,
    ]);
    process.stdout.write(columns([['ORDER', 'NAME', 'STATE', 'RESOURCES', 'AGENTS', 'SUMMARY'], ...rows]));
  });
}
