import { existsSync } from 'node:fs';
import protobuf from 'protobufjs';
import { timestamp } from '../base/clock.ts';
import type { Kubelet } from '../install/kubelet.ts';
import { Runtime } from '../install/runtime.ts';

/** The fields of the Container Runtime Interface that tell a pod's state. */
const { root: messages } = protobuf.parse(`
  syntax = "proto3";
  message ListPodSandboxRequest {}
  message ListPodSandboxResponse { repeated Sandbox items = 1; }
  message Sandbox {
    string id = 1; Name metadata = 2; int32 state = 3; int64 createdAt = 4; map<string, string> annotations = 6;
    message Name { string name = 1; string uid = 2; string namespace = 3; uint32 attempt = 4; }
  }
  message PodSandboxStatusRequest { string id = 1; }
  message PodSandboxStatusResponse { Status status = 1; message Status { Network network = 5; } }
  message Network { string ip = 1; repeated Address more = 2; message Address { string ip = 1; } }
  message ListContainersRequest {}
  message ListContainersResponse { repeated Listed containers = 1; message Listed { string id = 1; string sandbox = 2; } }
  message ContainerStatusRequest { string id = 1; }
  message ContainerStatusResponse { Container status = 1; }
  message Container {
    Name metadata = 2; int32 state = 3; int64 startedAt = 5; int64 finishedAt = 6; int32 exitCode = 7; Image image = 8;
    string reason = 10; string message = 11; map<string, string> annotations = 13; string logPath = 15;
    message Name { string name = 1; uint32 attempt = 2; }
    message Image { string name = 1; }
  }
`);

const SANDBOX_READY = 0;
const STATES = ['created', 'running', 'exited'] as const;
const USUAL_SOCKETS = ['/run/containerd/containerd.sock', '/run/crio/crio.sock'] as const;

type Strings = Readonly<Record<string, string>>;
/** Since 1970, as protobufjs gives a 64-bit number. */
type Nanoseconds = { toString(): string };

interface Sandbox {
  id: string;
  metadata: { name: string; uid: string; namespace: string; attempt: number };
  state: number;
  createdAt: Nanoseconds;
  annotations: Strings;
}

interface ContainerStatus extends Pick<Run, 'exitCode' | 'reason' | 'message' | 'annotations' | 'logPath'> {
  metadata: { name: string; attempt: number };
  state: number;
  startedAt: Nanoseconds;
  finishedAt: Nanoseconds;
  image?: { name: string };
}

/** One run of a container, from its start to its exit. */
export interface Run {
  readonly id: string;
  readonly sandbox: string;
  readonly name: string;
  /** How many came before it. */
  readonly attempt: number;
  readonly state: (typeof STATES)[number] | 'unknown';
  readonly startedAt: string | undefined;
  readonly finishedAt: string | undefined;
  readonly exitCode: number;
  readonly reason: string;
  readonly message: string;
  readonly image: string;
  readonly annotations: Strings;
  readonly logPath: string;
}

/** A pod as the container runtime has it. */
export interface RuntimePod {
  readonly namespace: string;
  readonly name: string;
  readonly uid: string;
  readonly createdAt: string | undefined;
  readonly annotations: Strings;
  /** Its sandbox is up. */
  readonly up: boolean;
  /** None on the host's network. */
  readonly ips: readonly string[];
  /** The latest first. kubelet keeps one that has exited for each container. */
  readonly runs: readonly Run[];
}

/** kubelet's, or where that is not running, the one that is there. */
export function runtimeOf(kubelet: Kubelet | undefined): Runtime {
  return new Runtime(kubelet?.runtimeEndpoint ?? USUAL_SOCKETS.find((path) => existsSync(path)) ?? USUAL_SOCKETS[0]);
}

/** All of them, or those of one name. */
export async function podsIn(runtime: Runtime, name?: string): Promise<RuntimePod[]> {
  const [sandboxes, listed] = await Promise.all([
    runtime.ask<{ items: Sandbox[] }>(messages, 'RuntimeService/ListPodSandbox', {}),
    runtime.ask<{ containers: { id: string; sandbox: string }[] }>(messages, 'RuntimeService/ListContainers', {}),
  ]);
  // Not by their times, since the clock may have jumped.
  const latestFirst = (sandboxes?.items ?? [])
    .filter(({ metadata }) => metadata.name === (name ?? metadata.name))
    .sort((a, b) => b.metadata.attempt - a.metadata.attempt);
  const describe = async (own: Sandbox[]): Promise<RuntimePod> => {
    const { id, metadata, state, annotations } = own[0] as Sandbox;
    const containers = listed?.containers.filter(({ sandbox }) => own.some((it) => it.id === sandbox)) ?? [];
    const runs = await Promise.all(containers.map((container) => runOf(runtime, container)));
    return {
      namespace: metadata.namespace,
      name: metadata.name,
      uid: metadata.uid,
      createdAt: timeOf((own.at(-1) as Sandbox).createdAt),
      annotations,
      up: state === SANDBOX_READY,
      ips: state === SANDBOX_READY ? await addressesOf(runtime, id) : [],
      runs: runs.filter((run) => run !== undefined).sort((a, b) => b.attempt - a.attempt),
    };
  };
  return Promise.all(
    Map.groupBy(latestFirst, ({ metadata }) => metadata.uid)
      .values()
      .map(describe),
  );
}

/** Undefined once kubelet has removed it. */
export async function runOf(runtime: Runtime, { id, sandbox }: Pick<Run, 'id' | 'sandbox'>): Promise<Run | undefined> {
  const answer = await runtime.ask<{ status: ContainerStatus }>(messages, 'RuntimeService/ContainerStatus', { id });
  if (!answer) return undefined;
  const { metadata, state, startedAt, finishedAt, exitCode, reason, message, image, annotations, logPath } =
    answer.status;
  return {
    id,
    sandbox,
    name: metadata.name,
    attempt: metadata.attempt,
    state: STATES[state] ?? 'unknown',
    startedAt: timeOf(startedAt),
    finishedAt: timeOf(finishedAt),
    exitCode,
    reason,
    message,
    image: image?.name ?? '',
    annotations,
    logPath,
  };
}

async function addressesOf(runtime: Runtime, id: string): Promise<string[]> {
  type Answer = { status: { network?: { ip: string; more: { ip: string }[] } } };
  const network = (await runtime.ask<Answer>(messages, 'RuntimeService/PodSandboxStatus', { id }))?.status.network;
  return network?.ip ? [network, ...network.more].map(({ ip }) => ip) : [];
}

function timeOf(nanoseconds: Nanoseconds): string | undefined {
  const seconds = Math.floor(Number(nanoseconds.toString()) / 1e9);
  return seconds > 0 ? timestamp(seconds * 1000) : undefined;
}
