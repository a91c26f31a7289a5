import { type Command, Option } from 'commander';
import type { Finding } from '../../doctor/finding.ts';
import { columns } from '../columns.ts';
import { examine } from '../operator/examine.ts';
import { withInstallation } from '../operator/installation.ts';
import { addSettings } from '../settings/flags.ts';
import { settingsTable } from '../settings/index.ts';

export function define(command: Command): void {
  command
    .addOption(new Option('-o, --output <format>', 'Print the findings for a program.').choices(['json']))
    .option('--strict', 'Exit with 1 for a warning too, not only for a failure.');
  const read = addSettings(command, settingsTable, { shown: ['kubeconfig', 'rootDir', 'servePort'], installed: true });
  command.action(async ({ output, strict }: { output?: 'json'; strict?: boolean }) => {
    const settings = await read();
    const findings = await withInstallation(settings, (installation) => examine(settings, installation));
    process.stdout.write(output ? `${JSON.stringify(findings, null, 2)}\n` : columns(findings.flatMap(rowsOf), 2));
    if (findings.some(({ level }) => level === 'fail' || (strict && level === 'warn'))) process.exitCode = 1;
  });
}

function rowsOf(finding: Finding): string[][] {
  const { level, check, message } = finding;
  if (level === 'ok') return [[level, check, message]];
  return [
    [level.toUpperCase(), check, message],
    ['', '', `fix: ${finding.fix}`],
  ];
}
