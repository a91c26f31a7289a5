import { homedir } from 'node:os';
import { delimiter, join } from 'node:path';
import { type Command, Option } from 'commander';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { SILENT } from '../../base/telemetry.ts';
import { type Survey, surveyFleet } from '../../fleet/survey.ts';
import { openCredentials } from '../../host/credentials/credentials.ts';
import { LINK_DEFAULTS } from '../../upstream/link-options.ts';
import { createUpstream } from '../../upstream/upstream.ts';
import { fleetTable } from '../fleet.ts';

interface Flags {
  readonly kubeconfig?: string;
  readonly selector?: string;
  readonly output?: 'json' | 'wide';
  readonly strict?: boolean;
}

export function define(command: Command): void {
  command
    .option('--kubeconfig <path>', 'The cluster. (default: the first file in $KUBECONFIG, else ~/.kube/config)')
    .option('-l, --selector <labels>', 'Show only the nodes that match this label selector.')
    .addOption(new Option('-o, --output <format>', 'Print more columns, or JSON.').choices(['wide', 'json']))
    .option('--strict', 'Exit with 1 for a warning too, not only for a failure.')
    .action(run);
}

async function run({ kubeconfig = defaultKubeconfig(), selector, output, strict }: Flags): Promise<void> {
  const { nodes, podsProblem } = await survey(kubeconfig, selector);
  if (podsProblem) process.stderr.write(`outpost: cannot tell when pods will be evicted: ${podsProblem}\n`);
  if (nodes.some(({ level }) => level === 'fail' || (strict && level === 'warn'))) process.exitCode = 1;
  // The worst come first, so `| head` is a way to use it.
  process.stdout.on('error', (error: NodeJS.ErrnoException) => {
    if (error.code !== 'EPIPE') throw error;
  });
  if (output === 'json') process.stdout.write(`${JSON.stringify(nodes, null, 2)}\n`);
  else if (nodes.length === 0) process.stderr.write('No nodes found.\n');
  else process.stdout.write(fleetTable(nodes, SYSTEM_CLOCK.date(), output === 'wide'));
}

function defaultKubeconfig(): string {
  return process.env.KUBECONFIG?.split(delimiter).find(Boolean) ?? join(homedir(), '.kube/config');
}

async function survey(kubeconfig: string, selector: string | undefined): Promise<Survey> {
  const [log, clock] = [SILENT, SYSTEM_CLOCK];
  const credentials = await openCredentials({ kubeconfig }, log, clock);
  const upstream = createUpstream(
    { cluster: credentials.cluster, credentials, log, clock },
    { ...LINK_DEFAULTS, heartbeatTimeoutSeconds: 5 },
  );
  try {
    await credentials.ready();
    return await surveyFleet({ handle: upstream.send, clock, signal: new AbortController().signal }, selector);
  } finally {
    upstream.close();
    credentials.close();
  }
}
