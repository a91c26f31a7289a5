import { once } from 'node:events';
import { type Command, InvalidArgumentError } from 'commander';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { containersOf } from '../../install/pods.ts';
import type { LivePod } from '../../onsite/live-pods.ts';
import { readLog } from '../../onsite/logs.ts';
import { type Run, runOf } from '../../onsite/runtime.ts';
import { addLocalNode, durationOf, type LocalNode, requireContainer } from '../onsite/node.ts';

const DEFAULT_CONTAINER = 'kubectl.kubernetes.io/default-container';

interface Options {
  readonly container?: string;
  readonly follow?: boolean;
  readonly previous?: boolean;
  readonly tail?: number;
  readonly since?: number;
  readonly timestamps?: boolean;
}

export function define(command: Command): void {
  command
    .argument('<pod>')
    .option('-c, --container <name>', "This container's log. (default: the first)")
    .option('-f, --follow', 'Go on until the container ends.')
    .option('-p, --previous', 'The log from before the last restart.')
    .option('--tail <lines>', 'Only the last lines.', linesOf)
    .option('--since <duration>', 'Only what is newer than this, such as 10m.', durationOf)
    .option('--timestamps', 'Begin each line with its time.');
  const open = addLocalNode(command);
  command.action(async (name: string, { container, follow, previous, tail = -1, since, timestamps }: Options) => {
    const node = await open();
    const { live } = await node.find(name);
    const run = chosenRun(live, container ?? defaultContainer(live, node), previous);
    const isRunning = async (): Promise<boolean> => (await runOf(node.runtime, run))?.state === 'running';
    const log = readLog(run.logPath, {
      tail: tail < 0 ? undefined : tail,
      since: since ? SYSTEM_CLOCK.date() - since : undefined,
      timestamps,
      isRunning: follow ? isRunning : undefined,
    });
    for await (const chunk of log) if (!process.stdout.write(chunk)) await once(process.stdout, 'drain');
  });
}

function linesOf(text: string): number {
  if (!/^(\d+|-1)$/.test(text)) throw new InvalidArgumentError('Give a number, or -1 for all.');
  return Number(text);
}

function defaultContainer({ pod }: LivePod, node: LocalNode): string {
  const names = containersOf(pod).map(({ name }) => name);
  const marked = names.find((name) => name === pod.metadata?.annotations?.[DEFAULT_CONTAINER]);
  const chosen = marked ?? pod.spec?.containers[0]?.name ?? '';
  if (!marked && names.length > 1) node.note(`This is the log of ${chosen}. With -c, choose from: ${names.join(', ')}`);
  return chosen;
}

function chosenRun({ pod, runs }: LivePod, container: string, previous: boolean | undefined): Run {
  requireContainer(pod, container);
  const { initContainerStatuses = [], containerStatuses = [] } = pod.status ?? {};
  const waiting = [...initContainerStatuses, ...containerStatuses].find((it) => it.name === container)?.state?.waiting;
  const [latest, earlier] = runs.filter(({ name, state }) => name === container && state !== 'created');
  // Between two runs, the one that has ended is the previous one too.
  const run = previous && (latest?.state === 'running' || !latest?.attempt) && !waiting ? earlier : latest;
  if (run) return run;
  const which = `the container ${container} of ${pod.metadata?.name}`;
  if (!waiting) throw new Error(`the node has no ${previous ? 'earlier ' : ''}log of ${which}`);
  throw new Error(`${which} has not started: ${[waiting.reason, waiting.message].filter(Boolean).join(': ')}`);
}
