import { once } from 'node:events';
import { get as getPlain, type IncomingMessage } from 'node:http';
import { get as getSecure } from 'node:https';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Container, HTTPGetAction, Pod } from 'kubernetes-types/core/v1.d.ts';
import type { Clock } from '../base/clock.ts';
import type { RunningContainer, Runtime } from './runtime.ts';

const DEFAULT_GRACE_SECONDS = 30;
/** What kubelet gives a container between SIGTERM and SIGKILL, however long its hook took. */
const MIN_GRACE_SECONDS = 2;
const MAX_REDIRECTS = 10;

type Stopper = Pick<Runtime, 'exec' | 'stopContainer' | 'stopSandbox'>;

/**
 * Stops a pod as kubelet would, within its grace period: all `preStop` hooks start at once, each container is stopped
 * after its own hook, and sidecars last, in reverse order. With its sandbox gone, kubelet runs its init containers again.
 */
export async function stopPod(
  pod: Pod,
  running: readonly RunningContainer[],
  runtime: Stopper,
  { say, clock }: { say(line: string): void; clock: Clock },
): Promise<void> {
  const { containers = [], initContainers = [], terminationGracePeriodSeconds: grace } = pod.spec ?? {};
  const deadline = clock.now() + (grace ?? DEFAULT_GRACE_SECONDS) * 1000;
  const secondsLeft = (): number => Math.ceil((deadline - clock.now()) / 1000);

  async function stop({ id, name, pod: podName }: RunningContainer, before?: Promise<unknown>): Promise<void> {
    const spec = [...containers, ...initContainers].find((container) => container.name === name);
    if (spec && secondsLeft() > 0) {
      await runPreStop(pod, spec, secondsLeft(), (command, seconds) => runtime.exec(id, command, seconds)).catch(
        (error: Error) => say(`The preStop hook of ${podName} (${name}) failed: ${error.message}`),
      );
    }
    await before;
    await runtime.stopContainer(id, Math.max(secondsLeft(), MIN_GRACE_SECONDS));
  }

  const sidecars = initContainers.toReversed().flatMap(({ name }) => running.filter((one) => one.name === name));
  const stops = running.filter((one) => !sidecars.includes(one)).map((one) => stop(one));
  for (const sidecar of sidecars) stops.push(stop(sidecar, Promise.allSettled(stops)));
  await Promise.all(stops);
  if (running[0]) await runtime.stopSandbox(running[0].sandbox);
}

async function runPreStop(
  pod: Pod,
  container: Container,
  seconds: number,
  exec: (command: string[], seconds: number) => Promise<number>,
): Promise<void> {
  const hook = container.lifecycle?.preStop ?? {};
  const pause = (hook as { sleep?: { seconds: number } }).sleep;
  if (pause) await sleep(Math.min(pause.seconds, seconds) * 1000);
  else if (hook.httpGet) await httpGet(pod, container, hook.httpGet, AbortSignal.timeout(seconds * 1000));
  else if (hook.exec?.command) {
    const code = await exec(hook.exec.command, seconds);
    if (code !== 0) throw new Error(`exit code ${code}`);
  }
}

/** Like kubelet it takes any status for success, checks no certificate, and follows redirects on the same host. */
async function httpGet(pod: Pod, container: Container, action: HTTPGetAction, signal: AbortSignal): Promise<void> {
  const host = action.host || pod.status?.podIP;
  const port = container.ports?.find(({ name }) => name === action.port)?.containerPort ?? Number(action.port);
  if (!host || !port) throw new Error(host ? `it has no port named ${action.port}` : 'the pod has no address');
  const headers: Record<string, string> = {};
  for (const { name, value } of action.httpHeaders ?? []) {
    headers[name] = Object.hasOwn(headers, name) ? `${headers[name]}, ${value}` : value;
  }
  const origin = `${action.scheme ?? 'HTTP'}://${host.includes(':') ? `[${host}]` : host}:${port}`;
  let url = new URL(`${origin}/${(action.path ?? '').replace(/^\//, '')}`);
  for (let redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
    const get = url.protocol === 'https:' ? getSecure : getPlain;
    const request = get(url, { headers, signal, agent: false, rejectUnauthorized: false });
    const [response] = (await once(request, 'response')) as [IncomingMessage];
    await once(response.resume(), 'end');
    const { statusCode = 0, headers: answered } = response;
    const next = statusCode >= 300 && statusCode < 400 && answered.location && new URL(answered.location, url);
    if (!next || next.hostname !== url.hostname) return;
    url = next;
  }
}
