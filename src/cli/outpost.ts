import { Command, CommanderError } from 'commander';
import { SettingError } from '../base/setting-error.ts';
import { VERSION } from '../base/version.ts';
import { printable } from './columns.ts';
import { fromGoSyntax } from './settings/flags.ts';

/** Each is `commands/NAME.ts`, which exports `define(command)` and is loaded only when it is the one to run. */
const COMMANDS = {
  serve: 'Run the hub. Flags with no command do the same.',
  status: 'Show how the running hub is doing.',
  doctor: 'Check this node, and whether its pods would start after an offline reboot.',
  pods: "Show this node's pods as they are now, with or without the link.",
  logs: "Print a container's log.",
  restart: "Restart a pod's containers where they are.",
  events: "Show this node's recent Events, and those that wait for the link.",
  filters: 'Show the filter chain.',
  filter: 'Run the filter chain over a file.',
  cache: 'Inspect, verify or purge the cache.',
  upgrade: "Release the upgrade that a DaemonSet's pod on this node waits for.",
  install: 'Install or upgrade the hub on this node, and point kubelet at it.',
  uninstall: 'Restore this node to how it was without the hub.',
  installer: "Run install or uninstall on a node from the chart's DaemonSet.",
  fleet: 'Show every node of a cluster, the worst first.',
  controller: 'Run the cloud-side controller.',
};

const OWN_FLAGS = ['-h', '--help', '--version'];

/** Leaves the exit code in `process.exitCode`: 2 for a wrong command line or setting, 1 for any other failure. */
async function run(given: readonly string[]): Promise<void> {
  const args = given[0]?.startsWith('-') && !OWN_FLAGS.includes(given[0]) ? ['serve', ...given] : given;
  const program = new Command('outpost')
    .description('A node-local proxy for the Kubernetes API that keeps a node working with its uplink down.')
    .version(VERSION, '--version', 'Print the version.')
    .configureOutput({ outputError: (message) => complain(withoutValue(message).replace(/^error: /, '')) })
    .exitOverride();
  try {
    for (const [name, summary] of Object.entries(COMMANDS)) {
      const command = program.command(name).description(summary).summary(summary);
      if (name === args[args[0] === 'help' ? 1 : 0]) await (await import(`./commands/${name}.ts`)).define(command);
    }
    await program.parseAsync(fromGoSyntax(program, args), { from: 'user' });
  } catch (error) {
    if (error instanceof CommanderError) process.exitCode = error.exitCode === 0 ? 0 : 2;
    else {
      complain((error as Error).message);
      process.exitCode = error instanceof SettingError ? 2 : 1;
    }
  }
}

/** The value of a mistyped flag may be a token, and this reaches the journal. */
function withoutValue(message: string): string {
  return message.replace(/(?<=unknown option '[^=]*)=.*'/, "'");
}

function complain(message: string): void {
  process.stderr.write(`outpost: ${printable(message.trim().replace(/\s*[\n\t]\s*/g, ' '))}\n`);
}

void run(process.argv.slice(2));
