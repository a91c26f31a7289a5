import { type Command, Option } from 'commander';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { judgeReboot } from '../../doctor/reboot.ts';
import { surroundingsOf } from '../../doctor/self-check.ts';
import { fetchRehearsal } from '../../doctor/socket.ts';
import { keyOf, type Pod } from '../../kube/objects.ts';
import { type LivePod, lasting, statusWord } from '../../onsite/live-pods.ts';
import { risksIn, stopContainers, untilStarted, whyFinal } from '../../onsite/restart.ts';
import { addLocalNode, durationOf, type LocalNode, requireContainer } from '../onsite/node.ts';
import { printJson } from '../onsite/print.ts';
import { fetchStatus } from '../status.ts';

interface Options {
  readonly container?: string;
  readonly force?: boolean;
  readonly timeout: number;
  readonly output?: 'json';
}

export function define(command: Command): void {
  command
    .argument('<pod>')
    .option('-c, --container <name>', 'Only this container.')
    .option('--force', 'Even if it might stay down until the link is back.')
    .addOption(
      new Option('--timeout <duration>', 'How long to wait for it to start.')
        .argParser(durationOf)
        .default(60_000, '1m'),
    )
    .addOption(new Option('-o, --output <format>', 'Print the pod afterwards.').choices(['json']));
  const open = addLocalNode(command);
  command.action(async (name: string, { container, force, timeout, output }: Options) => {
    const node = await open();
    const { live, online } = await node.find(name);
    const { pod } = live;
    const key = keyOf(pod.metadata);
    const seeEvents = `see \`outpost events --for ${pod.metadata?.name}\``;
    if (container) requireContainer(pod, container);
    // An init container that has done its work, or a debugger's, is left alone.
    const names = container ? [container] : lasting(pod).map((it) => it.name);
    const runs = live.runs.filter((run) => run.state === 'running' && names.includes(run.name));
    const final = whyFinal(pod, runs) ?? (node.kubelet ? undefined : 'kubelet is not running');
    if (final) throw new Error(`${key} was left alone, since nothing would start it again: ${final}`);
    if (!runs[0]) {
      const what = container ? `${container} is not running in ${key}` : `${key} has nothing to restart`;
      throw new Error(`${what} (${statusWord(pod)}). kubelet keeps trying by itself; ${seeEvents}`);
    }
    const risks = force ? [] : await risksOf(live, online, node);
    if (risks[0])
      throw new Error(
        `${key} was left alone, since it might stay down: ${risks.join('; ')}. To take that risk, add --force`,
      );

    node.note(`Stopping ${runs.map((run) => run.name).join(', ')} in ${key}.`);
    await stopContainers(live, runs, node.runtime, { say: (line) => node.note(line), clock: SYSTEM_CLOCK });
    if (!(await untilStarted(live, runs, node.runtime, { timeoutMs: timeout, clock: SYSTEM_CLOCK }))) {
      throw new Error(
        `${key} has not started yet. After repeated restarts kubelet waits up to 5 minutes; ${seeEvents}`,
      );
    }
    if (!output) return void process.stdout.write(`${key} restarted\n`);
    const after = (await node.survey(pod.metadata?.name)).pods.find((it) => keyOf(it.pod.metadata) === key);
    printJson(after?.pod ?? pod);
  });
}

async function risksOf({ pod }: LivePod, online: boolean | undefined, node: LocalNode): Promise<string[]> {
  if (online === undefined) return ['without the hub, nobody can tell whether kubelet has what it needs'];
  if (!pod.spec?.restartPolicy) return ["it is not in kubelet's cached list, so its settings are unknown"];
  return online ? [] : offlineRisks(pod, node);
}

/** doctor's judgement, of this pod alone. */
async function offlineRisks(pod: Pod, { settings, kubelet }: LocalNode): Promise<string[]> {
  const [{ readiness, clients }, status] = await Promise.all([fetchRehearsal(settings.rootDir), fetchStatus(settings)]);
  // With the phase and the addresses that it has now.
  const pods = (readiness.pods ?? [])
    .filter((it) => it.pod.metadata?.uid === pod.metadata?.uid)
    .map((it) => ({ ...it, pod: { ...it.pod, status: pod.status } }));
  const { address, securePort: proxySecurePort, link } = status;
  const cluster = { servers: link.servers.map(({ url }) => new URL(url)) };
  const { networkPlugin } = settings;
  const around = surroundingsOf({ address, proxySecurePort, cluster, networkPlugin, clock: SYSTEM_CLOCK }, status);
  return risksIn(await judgeReboot({ readiness: { ...readiness, pods }, clients }, kubelet, around), pod);
}
