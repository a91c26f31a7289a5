import { keyOf, type Pod } from '../kube/objects.ts';
import type { Process } from './processes.ts';
import type { RehearsedClient, RehearsedRequest } from './rehearsal.ts';
import { daemonRole, type Role, roleOf } from './roles.ts';

/** One client of the API as an operator thinks of it: kubelet, a pod, a program on the host, or a token's holder. */
export interface Program {
  readonly name: string;
  readonly role: Role | undefined;
  /** It cannot work without the API. */
  readonly mustAsk: boolean;
  readonly pod?: Pod;
  /** For a token that is bound to no pod. */
  readonly user?: string;
  readonly processes: readonly Process[];
  /** In seconds since the boot. 0 where it has no process. */
  readonly startedAt: number;
  /** Of what it has asked the hub since it started. */
  readonly outcomes: readonly RehearsedRequest[];
  readonly overflowed: boolean;
}

/** Matches what the hub has been asked with what runs on the node. */
export function programsOf(
  pods: readonly Pod[],
  clients: readonly RehearsedClient[],
  processes: readonly Process[],
  kubeletPid: number | undefined,
): Program[] {
  const kubelet = processes.filter(({ pid }) => pid === kubeletPid);
  const node = clients.find(({ holder }) => !holder);
  const onHost = processes.filter(({ pid, podUid }) => !podUid && pid !== kubeletPid);

  const ofPods = pods.map((pod): Program => {
    // A static pod runs under the UID that its mirror's annotation holds.
    const uid = pod.metadata?.annotations?.['kubernetes.io/config.mirror'] ?? pod.metadata?.uid;
    const own = processes.filter(({ podUid }) => podUid !== undefined && podUid === uid);
    const client = clients.find(({ holder }) => holder?.pod && holder.pod.uid === uid);
    return { name: keyOf(pod.metadata), pod, ...standing(pod, own), ...askedSinceStart(client, own) };
  });
  const ofHost = onHost.map((it): Program => {
    const name = `the program ${it.name} (process ${it.pid})`;
    return { name, ...standing(undefined, [it]), ...askedSinceStart(undefined, [it]) };
  });
  const ofTokens = clients.flatMap((client): Program[] => {
    if (!client.holder || client.holder.pod) return [];
    const { user } = client.holder;
    const agents = [...new Set(client.outcomes.map(({ agent }) => agent))];
    const role = roleOf(undefined, agents);
    const name = `${agents.join(', ')} as ${user}`;
    return [{ name, user, role, mustAsk: false, ...askedSinceStart(client, []) }];
  });
  return [
    { name: 'kubelet', role: 'kubelet', mustAsk: true, ...askedSinceStart(node, kubelet) },
    ...ofPods,
    ...ofHost,
    ...ofTokens,
  ];
}

function standing(pod: Pod | undefined, processes: readonly Process[]): Pick<Program, 'role' | 'mustAsk'> {
  const names = processes.map(({ name }) => name);
  return { role: roleOf(pod, names), mustAsk: daemonRole(pod, names) !== undefined };
}

/** A pod starts with its sandbox, which is its oldest process. So its init containers' requests count. */
function askedSinceStart(
  client: RehearsedClient | undefined,
  processes: readonly Process[],
): Pick<Program, 'processes' | 'startedAt' | 'outcomes' | 'overflowed'> {
  const start = processes.length > 0 ? Math.min(...processes.map(({ startedAt }) => startedAt)) : 0;
  const outcomes = client?.outcomes.filter(({ at }) => at >= start) ?? [];
  return { processes, startedAt: start, outcomes, overflowed: client?.overflowed ?? false };
}
