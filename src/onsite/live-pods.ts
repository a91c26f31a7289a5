import type { ContainerState, ContainerStatus, PodCondition } from 'kubernetes-types/core/v1.d.ts';
import { type Container, keyOf, type Pod } from '../kube/objects.ts';
import type { Run, RuntimePod } from './runtime.ts';

const MIRROR = 'kubernetes.io/config.mirror';
const READINESS = ['Ready', 'ContainersReady'];

/** A pod as it is now. */
export interface LivePod {
  /** With the status that the cluster would have if it could hear kubelet. */
  readonly pod: Pod;
  /** The latest first. */
  readonly runs: readonly Run[];
  /** Whether kubelet's list has it, and its reports can be heard. Otherwise nobody knows whether it passes its probes. */
  readonly reported: boolean;
}

/**
 * The runtime says what runs, and where. kubelet's list adds the pods that have not started, and its reports add
 * readiness and why a container waits. `current` says that those reports are still coming.
 */
export function livePods(
  listed: readonly Pod[] | undefined,
  found: readonly RuntimePod[],
  current: boolean,
): LivePod[] {
  const left = new Map(found.map((it) => [it.uid, it]));
  const pods = (listed ?? []).map((pod) => {
    const uid = pod.metadata?.annotations?.[MIRROR] ?? pod.metadata?.uid ?? '';
    const own = left.get(uid);
    left.delete(uid);
    return livePod(pod, own, current);
  });
  // What a deleted pod leaves behind is not shown. A static pod has no mirror until the cluster has heard of it.
  const unlisted = [...left.values()].filter((it) => !listed || it.up);
  // A static pod that was edited offline has a new UID, and still the old one's mirror.
  const replaced = ({ pod }: LivePod): boolean =>
    pod.metadata?.annotations?.[MIRROR] !== undefined && unlisted.some((it) => keyOf(it) === keyOf(pod.metadata));
  return [...pods.filter((it) => !replaced(it)), ...unlisted.map((it) => livePod(outlineOf(it), it, false))].sort(
    (a, b) => (sortKey(a) < sortKey(b) ? -1 : 1),
  );
}

export function isSidecar({ restartPolicy }: Container): boolean {
  return restartPolicy === 'Always';
}

/** The statuses of the containers that are meant to keep running. */
export function lasting({ spec, status }: Pod): ContainerStatus[] {
  const sidecars = status?.initContainerStatuses?.filter((_, i) => isSidecar(spec?.initContainers?.[i] as Container));
  return [...(sidecars ?? []), ...(status?.containerStatuses ?? [])];
}

/** What kubectl has in its column STATUS. */
export function statusWord({ metadata, spec, status = {} }: Pod): string {
  const { phase = '', reason, initContainerStatuses: init = [], containerStatuses: main = [] } = status;
  if (metadata?.deletionTimestamp && !isFinal(phase)) return 'Terminating';
  if (reason) return reason;
  const unfinished = init.findIndex(({ state }, i) =>
    isSidecar(spec?.initContainers?.[i] as Container) ? !state?.running : state?.terminated?.exitCode !== 0,
  );
  if (unfinished >= 0 && main.every(({ state }) => state?.waiting?.reason === 'PodInitializing')) {
    const why = whyNotRunning(init[unfinished]?.state);
    return `Init:${why && why !== 'PodInitializing' ? why : `${unfinished}/${init.length}`}`;
  }
  const whys = main.map(({ state }) => whyNotRunning(state));
  return whys.find((why) => why && why !== 'Completed') ?? (whys.includes(undefined) ? 'Running' : (whys[0] ?? phase));
}

function whyNotRunning({ waiting, terminated }: ContainerState = {}): string | undefined {
  return terminated ? terminated.reason || `ExitCode:${terminated.exitCode}` : waiting?.reason;
}

function sortKey({ pod: { metadata } }: LivePod): string {
  return `${metadata?.namespace} ${metadata?.name}`;
}

/** As much of a pod as the runtime knows, which cannot tell an init container from another. */
function outlineOf({ namespace, name, uid, createdAt, annotations, runs }: RuntimePod): Pod {
  const images = new Map(runs.toReversed().map((run) => [run.name, run.image]));
  const containers = [...images].map(([container, image]) => ({ name: container, image }));
  return {
    metadata: { namespace, name, uid, creationTimestamp: createdAt, annotations },
    spec: { containers: containers.sort((a, b) => a.name.localeCompare(b.name)) },
  };
}

function livePod(pod: Pod, own: RuntimePod | undefined, reported: boolean): LivePod {
  const { metadata, spec, status: report = {} } = pod;
  const { runs = [], ips = [], up = false } = own ?? {};
  const starting = spec?.initContainers?.length ? 'PodInitializing' : 'ContainerCreating';
  // A finished pod keeps its verdict after kubelet has removed its containers.
  const over = isFinal(report.phase) && !runs.some(({ state }) => state === 'running');
  const statusesOf = (containers?: Container[], reports?: ContainerStatus[]): ContainerStatus[] | undefined =>
    containers?.map((container) => {
      const told = reports?.find(({ name }) => name === container.name);
      if (over && told) return told;
      const its = runs.filter(({ name }) => name === container.name);
      return containerStatus(container, its, reported || !its[0] ? told : undefined, starting);
    });
  const addresses = up && spec?.hostNetwork && report.hostIP ? [report.hostIP] : ips;
  const statuses = {
    initContainerStatuses: statusesOf(spec?.initContainers, report.initContainerStatuses),
    containerStatuses: statusesOf(spec?.containers, report.containerStatuses),
  };
  const status = {
    phase: over ? report.phase : phaseOf(statuses.containerStatuses ?? [], spec?.restartPolicy),
    ...(over && { reason: report.reason, message: report.message }),
    conditions: conditionsOf(report.conditions ?? [], lasting({ spec, status: statuses }), reported),
    hostIP: report.hostIP,
    podIP: addresses[0],
    podIPs: addresses[0] ? addresses.map((ip) => ({ ip })) : undefined,
    ...statuses,
  };
  return { pod: { apiVersion: 'v1', kind: 'Pod', metadata, spec, status }, runs, reported };
}

/** A report counts only if it is about the latest run. */
function containerStatus(
  { name, image = '' }: Container,
  [latest, earlier]: readonly Run[],
  told: ContainerStatus | undefined,
  starting: string,
): ContainerStatus {
  const waiting = { waiting: { reason: starting } };
  const known = { name, image, imageID: told?.imageID ?? '', ready: false };
  if (!latest) {
    const state = told?.state && !told.state.running ? told.state : waiting;
    return { ...known, restartCount: told?.restartCount ?? 0, state };
  }
  const report = told?.containerID?.endsWith(`//${latest.id}`) ? told : undefined;
  const waits = latest.state !== 'running' && report?.state?.waiting;
  const last = waits ? latest : earlier;
  return {
    ...known,
    containerID: report?.containerID ?? latest.id,
    ready: report?.ready === true && (latest.state === 'running' || report.state?.terminated !== undefined),
    restartCount: latest.attempt,
    state: waits ? { waiting: waits } : (stateOf(latest) ?? waiting),
    lastState: last && stateOf(last),
  };
}

function stateOf({ id, state, startedAt, finishedAt, exitCode, reason, message }: Run): ContainerState | undefined {
  if (state === 'running') return { running: { startedAt } };
  if (state === 'created') return undefined;
  const why = state === 'unknown' ? 'Unknown' : reason;
  return {
    terminated: { containerID: id, exitCode, reason: why, message: message || undefined, startedAt, finishedAt },
  };
}

function phaseOf(statuses: readonly ContainerStatus[], restartPolicy: string | undefined): string {
  if (!statuses[0] || statuses.some(({ state, lastState }) => state?.waiting && !lastState)) return 'Pending';
  if (!restartPolicy || restartPolicy === 'Always' || !statuses.every(({ state }) => state?.terminated))
    return 'Running';
  if (statuses.every(({ state }) => state?.terminated?.exitCode === 0)) return 'Succeeded';
  return restartPolicy === 'Never' ? 'Failed' : 'Running';
}

function conditionsOf(told: readonly PodCondition[], statuses: ContainerStatus[], reported: boolean): PodCondition[] {
  if (reported && statuses.every(({ ready }) => ready)) return [...told];
  const status = !reported && statuses.every(({ state }) => state?.running) ? 'Unknown' : 'False';
  return [...told.filter(({ type }) => !READINESS.includes(type)), ...READINESS.map((type) => ({ type, status }))];
}

function isFinal(phase: string | undefined): boolean {
  return phase === 'Succeeded' || phase === 'Failed';
}
