import { createReadStream } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import type { Command } from 'commander';
import { structuredPatch } from 'diff';
import { agentOf } from '../../kube/request.ts';
import { DryRun } from '../filter/dry-run.ts';
import { readSaved } from '../filter/saved.ts';
import type { Part, Syntax } from '../filter/syntax.ts';
import { toYaml } from '../filter/yaml.ts';
import { addSettings } from '../settings/flags.ts';
import { settingsTable } from '../settings/index.ts';

const ABOUT = `
It reads what "kubectl get -o json" or "-o yaml" prints, and needs no cluster. Filters that depend on
Services or on the pool's Nodes know those that come earlier in the file:
  kubectl get services,endpointslices -o yaml | outpost filter - --agent kube-proxy --node-name a --diff`;

export function define(command: Command): void {
  command
    .argument('<file>', 'JSON or YAML: an object, a List or several documents. "-" is standard input.')
    .option('--agent <name>', 'The client that would read the objects.', 'kubelet')
    .option('--diff', 'Print only what changes.')
    .option('--resource <plural.group>', 'The resource that the objects belong to, where their kind does not tell.')
    .addHelpText('after', ABOUT);
  const settings = addSettings(command, settingsTable, {
    installed: true,
    shown: [
      'disabledResourceFilters',
      'enabledResourceFilters',
      'filterModule',
      'hostNetworkServiceAddr',
      'nodeName',
      'nodepoolName',
    ],
  });
  command.action(async (file: string, options: { agent: string; diff?: true; resource?: string }) => {
    const dryRun = await DryRun.open(await settings(), agentOf(options.agent), options.resource);
    const [input, name] = file === '-' ? [process.stdin, 'standard input'] : [createReadStream(file), file];
    try {
      const { syntax, parts } = await readSaved(input);
      await pipeline(options.diff ? differences(parts, dryRun) : filtered(parts, dryRun, syntax), process.stdout);
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code === 'EPIPE') return;
      throw new Error(`${name}: ${(error as Error).message}`);
    }
    process.stderr.write(dryRun.summary());
    if (dryRun.failures.size > 0) process.exitCode = 1;
  });
}

async function* filtered(parts: AsyncIterable<Part>, dryRun: DryRun, syntax: Syntax): AsyncGenerator<string> {
  const print = syntax.printer();
  for await (const part of parts) {
    const value = part.type ? dryRun.run(part.value, part.type).result : part.value;
    if (value) yield print({ ...part, value });
  }
}

async function* differences(parts: AsyncIterable<Part>, dryRun: DryRun): AsyncGenerator<string> {
  for await (const { value, type } of parts) {
    const { result, title, filters } = type ? dryRun.run(value, type) : { result: value };
    if (result === value) continue;
    yield `${title}: ${result ? 'changed' : 'hidden'} by ${filters?.join(', ')}\n`;
    for (const hunk of result
      ? structuredPatch('', '', toYaml(value), toYaml(result), '', '', { context: 2 }).hunks
      : []) {
      yield `@@ -${hunk.oldStart},${hunk.oldLines} +${hunk.newStart},${hunk.newLines} @@\n${hunk.lines.join('\n')}\n`;
    }
    yield '\n';
  }
}
