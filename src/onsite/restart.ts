import { setTimeout as sleep } from 'node:timers/promises';
import type { Clock } from '../base/clock.ts';
import type { Obstacle, Verdict } from '../doctor/reboot.ts';
import { stopPod } from '../install/hooks.ts';
import { containersOf } from '../install/pods.ts';
import type { Runtime } from '../install/runtime.ts';
import { type Container, keyOf, type Pod } from '../kube/objects.ts';
import type { LivePod } from './live-pods.ts';
import { podsIn, type Run } from './runtime.ts';

const POLL_MS = 250;
/** These stop a pod only once it has lost its sandbox, or kubelet its memory. */
const ONLY_AFTER_REBOOT: readonly Obstacle['reason'][] = ['network-plugin', 'pod-certificate'];

/** Why kubelet would not start these containers again, whatever the link does. */
export function whyFinal({ metadata, spec }: Pod, runs: readonly Run[]): string | undefined {
  if (metadata?.deletionTimestamp) return 'it is being deleted';
  if (spec?.restartPolicy && spec.restartPolicy !== 'Always') return `its restartPolicy is ${spec.restartPolicy}`;
  for (const { name } of runs) {
    const policy = containersOf({ spec }).find((it) => it.name === name)?.restartPolicy ?? 'Always';
    if (policy !== 'Always') return `the restartPolicy of ${name} is ${policy}`;
  }
  return undefined;
}

/** What in doctor's verdict could keep this pod down until the link is back. */
export function risksIn({ obstacles, clients }: Verdict, pod: Pod): string[] {
  const key = keyOf(pod.metadata);
  return [
    ...obstacles.filter((it) => it.pod === key && !ONLY_AFTER_REBOOT.includes(it.reason)).map(({ why }) => why),
    ...clients.filter(({ client }) => client === key).map(({ why }) => `it may need the API to start, and ${why}`),
  ];
}

/**
 * Stops containers as kubelet would, but leaves the sandbox. So the pod keeps its address, and no network plugin is
 * asked for another, which some cannot give offline.
 */
export async function stopContainers(
  { pod }: LivePod,
  runs: readonly Run[],
  runtime: Runtime,
  reporting: { say(line: string): void; clock: Clock },
): Promise<void> {
  // kubelet notes on each container what it takes to stop it, so this needs neither the hub nor the cluster.
  const noted = <T>(run: Run | undefined, key: string): T | undefined => {
    const json = run?.annotations[`io.kubernetes.${key}`];
    return json ? JSON.parse(json) : undefined;
  };
  const withHook = ({ name }: Container): Container => {
    const run = runs.find((it) => it.name === name);
    return {
      name,
      ports: noted(run, 'container.ports'),
      lifecycle: { preStop: noted(run, 'container.preStopHandler') },
    };
  };
  const spec = {
    containers: pod.spec?.containers.map(withHook) ?? [],
    initContainers: pod.spec?.initContainers?.map(withHook),
    terminationGracePeriodSeconds: noted<number>(runs[0], 'pod.terminationGracePeriod'),
  };
  const given = { pod: keyOf(pod.metadata), podUid: '', env: {}, serviceAccountDir: undefined };
  const stopper = {
    exec: runtime.exec.bind(runtime),
    stopContainer: runtime.stopContainer.bind(runtime),
    stopSandbox: async (): Promise<void> => {},
  };
  const running = runs.map(({ id, sandbox, name }) => ({ id, sandbox, name, ...given }));
  await stopPod({ spec, status: pod.status }, running, stopper, reporting);
}

/** Whether kubelet starts each of these containers again in time. */
export async function untilStarted(
  { pod }: LivePod,
  stopped: readonly Run[],
  runtime: Runtime,
  { timeoutMs, clock }: { timeoutMs: number; clock: Clock },
): Promise<boolean> {
  for (const deadline = clock.now() + timeoutMs; ; await sleep(POLL_MS)) {
    const found = await podsIn(runtime, pod.metadata?.name);
    const { runs = [] } = found.find((it) => it.runs.some(({ sandbox }) => sandbox === stopped[0]?.sandbox)) ?? {};
    const isBack = (old: Run): boolean =>
      runs.some(({ name, attempt, state }) => name === old.name && attempt > old.attempt && state !== 'created');
    if (stopped.every(isBack)) return true;
    if (clock.now() >= deadline) return false;
  }
}
