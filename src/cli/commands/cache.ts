import { type Command, Option } from 'commander';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { SettingError } from '../../base/setting-error.ts';
import { type Inspection, inspectCache } from '../../cache/inspect.ts';
import { type Choice, chosen } from '../cache/choice.ts';
import { summarise, type ViewSummary, viewTable } from '../cache/listing.ts';
import { asJson, objectsIn, objectTable } from '../cache/objects.ts';
import { addSettings } from '../settings/flags.ts';
import { settingsTable } from '../settings/index.ts';

interface Options extends Choice {
  readonly name?: string;
  readonly output: 'table' | 'json';
  readonly all?: boolean;
}

type Action = (inspection: Inspection, options: Options) => Promise<void>;

export function define(command: Command): void {
  add(
    command.command('ls [resource]').alias('list').description('List the views: who asked what, and what is kept.'),
    list,
  );
  add(command.command('get <resource> [name]').description('Show cached objects, as the server sent them.'), get);
  add(command.command('verify [resource]').description('Read every view, and exit with 1 if any is damaged.'), verify);
  const purging = command
    .command('purge [resource]')
    .description('Remove views. A running hub reads them again when it can.');
  add(purging.option('--all', 'Remove every view.'), purge);
}

function add(command: Command, action: Action): void {
  command
    .option('-n, --namespace <name>', 'Only this namespace.')
    .addOption(new Option('-A, --all-namespaces', 'The default.').hideHelp())
    .option('--agent <name>', "Only this agent's views.")
    .addOption(new Option('-o, --output <format>', 'How to print.').choices(['table', 'json']).default('table'));
  // The hub's own --namespace is another thing, which only the settings file may name here.
  const table = { ...settingsTable, namespace: { ...settingsTable.nodeName, read: (): undefined => undefined } };
  const settings = addSettings(command, table, { shown: ['rootDir', 'cacheKeyFile'], installed: true });
  command.action(async () => {
    const [resource, name] = command.args.flatMap((word) => (command.name() === 'get' ? word.split('/') : word));
    const options = { ...command.opts<Options>(), resource, name };
    command.setOptionValue('namespace', undefined);
    const inspection = await inspectCache(await settings(), SYSTEM_CLOCK);
    await action(inspection, options).finally(() => inspection.store.close());
  });
}

async function summaries({ views }: Inspection, choice: Choice): Promise<ViewSummary[]> {
  const all: ViewSummary[] = [];
  for (const view of chosen(views.index.all(), choice)) all.push(await summarise(views, view));
  return all;
}

function print({ output }: Options, json: () => unknown, text: () => string): void {
  process.stdout.write(output === 'json' ? `${JSON.stringify(json(), null, 4)}\n` : text());
}

async function list(inspection: Inspection, options: Options): Promise<void> {
  const all = await summaries(inspection, options);
  print(
    options,
    () => all,
    () => (all.length > 0 ? viewTable(all) : 'No views found.\n'),
  );
}

async function get({ views }: Inspection, options: Options): Promise<void> {
  const { resource, namespace, name } = options;
  const objects = await objectsIn(views, chosen(views.index.all(), options), namespace, name);
  if (objects.length === 0)
    throw new Error(`the cache has no ${resource}${name ? ` named ${name}` : ''}; see: outpost cache ls`);
  if (options.output === 'json' && objects.some(({ encoding }) => encoding === 'protobuf')) {
    process.stderr.write('outpost: objects cached in protobuf are shown with only the fields that the hub reads\n');
  }
  const json = (): unknown =>
    name && objects.length === 1
      ? objects.map(asJson)[0]
      : { apiVersion: 'v1', kind: 'List', items: objects.map(asJson) };
  print(options, json, () => objectTable(objects));
}

async function verify(inspection: Inspection, options: Options): Promise<void> {
  const all = await summaries(inspection, options);
  const damaged = all.filter(({ state }) => state === 'damaged');
  const { findings } = inspection.store;
  const verdict = `${all.length} views read, ${damaged.length} damaged.\n`;
  const text = (): string =>
    [damaged.length > 0 ? viewTable(damaged) : '', ...findings.map((it) => `${it}\n`), verdict].join('');
  print(options, () => ({ views: all.length, damaged, findings }), text);
  if (damaged.length + findings.length > 0) process.exitCode = 1;
}

async function purge({ views, store }: Inspection, options: Options): Promise<void> {
  const { all, resource, namespace, agent } = options;
  if (!all && (resource ?? namespace ?? agent) === undefined) {
    throw new SettingError('say what to purge: a resource, --namespace, --agent, or --all');
  }
  // kubelet's pod list spans all namespaces, and purging one of them must not take it.
  const victims = chosen(views.index.all(), options).filter(
    ({ head }) => head.subject.scope.namespace === (namespace ?? head.subject.scope.namespace),
  );
  await store.purge(victims.map(({ id }) => id));
  print(
    options,
    () => ({ purged: victims.length }),
    () => `${victims.length} views purged.\n`,
  );
}
