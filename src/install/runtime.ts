import { once } from 'node:events';
import { connect } from 'node:http2';
import { connect as connectSocket } from 'node:net';
import protobuf from 'protobufjs';
import { readBody } from '../kube/body.ts';
import { variablesOf } from './kubelet.ts';

/** The fields of the Container Runtime Interface that we read or set. */
const { root: messages } = protobuf.parse(`
  syntax = "proto3";
  message ListContainersRequest { Filter filter = 1; message Filter { State state = 2; } message State { int32 is = 1; } }
  message ListContainersResponse { repeated Container containers = 1; }
  message Container { string id = 1; string sandbox = 2; map<string, string> labels = 8; }
  message ContainerStatusRequest { string id = 1; bool verbose = 2; }
  message ContainerStatusResponse { map<string, string> info = 2; }
  message ExecSyncRequest { string id = 1; repeated string command = 2; int64 seconds = 3; }
  message ExecSyncResponse { int32 code = 3; }
  message StopContainerRequest { string id = 1; int64 seconds = 2; }
  message StopContainerResponse {}
  message StopPodSandboxRequest { string sandbox = 1; }
  message StopPodSandboxResponse {}
  message ImageStatusRequest { Image image = 1; }
  message ImageStatusResponse { Image image = 1; }
  message Image { string name = 1; }
`);

const RUNNING = 1;
const NOT_FOUND = '5';
const CALL_SECONDS = 120;
const MAX_ANSWER_BYTES = 16 << 20;
const SERVICE_ACCOUNT_MOUNT = '/var/run/secrets/kubernetes.io/serviceaccount';

export interface RunningContainer {
  readonly id: string;
  readonly sandbox: string;
  readonly name: string;
  /** `namespace/name` */
  readonly pod: string;
  readonly podUid: string;
  /** As it was when the container started. */
  readonly env: Readonly<Record<string, string>>;
  /** The host's directory with its token and CA. */
  readonly serviceAccountDir: string | undefined;
}

interface OciSpec {
  process: { env: string[] };
  mounts: { destination: string; source: string }[];
}

/** containerd or CRI-O, asked the way kubelet asks. */
export class Runtime {
  readonly #socket: string;

  constructor(endpoint: string) {
    this.#socket = endpoint.replace(/^unix:\/\//, '');
  }

  /** All of them, or one pod's. */
  async running(podUid?: string): Promise<RunningContainer[]> {
    const list = await this.#call<{ containers: { id: string; sandbox: string; labels: Record<string, string> }[] }>(
      'RuntimeService/ListContainers',
      { filter: { state: { is: RUNNING } } },
    );
    const running: RunningContainer[] = [];
    for (const { id, sandbox, labels } of list?.containers ?? []) {
      const uid = labels['io.kubernetes.pod.uid'] ?? '';
      const spec = uid === (podUid ?? uid) && (await this.#specOf(id));
      if (!spec) continue;
      running.push({
        id,
        sandbox,
        name: labels['io.kubernetes.container.name'] ?? id,
        pod: `${labels['io.kubernetes.pod.namespace']}/${labels['io.kubernetes.pod.name']}`,
        podUid: uid,
        env: variablesOf(spec.process.env),
        serviceAccountDir: spec.mounts.find((mount) => mount.destination === SERVICE_ACCOUNT_MOUNT)?.source,
      });
    }
    return running;
  }

  /** Resolves to the command's exit code. */
  async exec(id: string, command: string[], seconds: number): Promise<number> {
    const answer = await this.#call<{ code: number }>('RuntimeService/ExecSync', { id, command, seconds }, seconds);
    return answer?.code ?? 0;
  }

  /** SIGTERM, and SIGKILL after `seconds`. */
  async stopContainer(id: string, seconds: number): Promise<void> {
    await this.#call('RuntimeService/StopContainer', { id, seconds }, seconds);
  }

  async stopSandbox(sandbox: string): Promise<void> {
    await this.#call('RuntimeService/StopPodSandbox', { sandbox });
  }

  async hasImage(name: string): Promise<boolean> {
    return Boolean((await this.#call<{ image: unknown }>('ImageService/ImageStatus', { image: { name } }))?.image);
  }

  /** Any other call, whose messages are among `types`. */
  ask<T>(types: protobuf.Root, method: string, request: object): Promise<T | undefined> {
    return this.#call(method, request, 0, types);
  }

  async #specOf(id: string): Promise<OciSpec | undefined> {
    const request = { id, verbose: true };
    const status = await this.#call<{ info: { info?: string } }>('RuntimeService/ContainerStatus', request);
    if (!status) return undefined;
    const spec: OciSpec | undefined = JSON.parse(status.info.info ?? '{}').runtimeSpec;
    if (!spec) throw new Error(`the container runtime at ${this.#socket} does not show what its containers were given`);
    return spec;
  }

  /** One unary gRPC call. Undefined where the thing that it names is gone. */
  async #call<T>(method: string, request: object, extraSeconds = 0, types = messages): Promise<T | undefined> {
    const type = method.slice(method.indexOf('/') + 1);
    const message = types.lookupType(`${type}Request`).encode(request).finish();
    const prefix = Buffer.alloc(5);
    prefix.writeUInt32BE(message.length, 1);
    const session = connect('http://localhost', { createConnection: () => connectSocket(this.#socket) });
    try {
      await once(session, 'connect');
      const stream = session.request(
        { ':method': 'POST', ':path': `/runtime.v1.${method}`, 'content-type': 'application/grpc', te: 'trailers' },
        { signal: AbortSignal.timeout((CALL_SECONDS + extraSeconds) * 1000) },
      );
      session.on('error', (error) => stream.destroy(error));
      const outcome: Record<string, string> = {};
      for (const event of ['response', 'trailers']) stream.on(event, (headers) => Object.assign(outcome, headers));
      const body = await readBody(stream.end(Buffer.concat([prefix, message])), MAX_ANSWER_BYTES);
      if (outcome['grpc-status'] === NOT_FOUND) return undefined;
      if (outcome['grpc-status'] !== '0') throw new Error(decodeURIComponent(outcome['grpc-message'] ?? 'no answer'));
      return types.lookupType(`${type}Response`).decode(body.subarray(prefix.length)) as T;
    } catch (error) {
      throw new Error(`the container runtime at ${this.#socket} failed ${type}: ${(error as Error).message}`);
    } finally {
      session.destroy();
    }
  }
}
