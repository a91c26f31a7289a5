import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import type { Lease } from 'kubernetes-types/coordination/v1.d.ts';
import type { ConfigMap, Container, Node, Pod, Service } from 'kubernetes-types/core/v1.d.ts';
import { pinsIn } from '../host/credentials/bootstrap.ts';
import { setAutonomyCondition } from '../kube/fleet.ts';
import type { Handler } from '../kube/handler.ts';
import { annotateNode, callJson } from '../kube/own-request.ts';
import { type Changes, readIfPresent } from './changes.ts';
import { stopPod } from './hooks.ts';
import { isInstallerContainer } from './installer-pod.ts';
import type { RunningContainer, Runtime } from './runtime.ts';

const ANSWER_MS = 30_000;
const HOST = 'KUBERNETES_SERVICE_HOST';
/** From this minor version on, kubelet restarts a container for a new image, but no longer for any other change. */
const HASHES_IMAGE_ONLY = 31;

/** By UID. Static pods run under other UIDs than their mirrors have, so they are never found here. */
export type Pods = ReadonlyMap<string | undefined, Pod>;

/** The cluster as kubelet sees it, directly or through the filters. */
export class KubeletView {
  readonly #handle: Handler;
  readonly #nodeName: string;

  constructor(handle: Handler, nodeName: string) {
    this.#handle = (request): ReturnType<Handler> => handle({ ...request, agent: 'kubelet' });
    this.#nodeName = nodeName;
  }

  get<T>(url: string): Promise<T> {
    return callJson(this.#handle, 'GET', url, { signal: AbortSignal.timeout(ANSWER_MS) });
  }

  node(): Promise<Node> {
    return this.get(`/api/v1/nodes/${encodeURIComponent(this.#nodeName)}`);
  }

  unannotate(key: string): Promise<unknown> {
    return annotateNode(this.#handle, this.#nodeName, { [key]: null });
  }

  removeAutonomyCondition(): Promise<unknown> {
    return setAutonomyCondition(this.#handle, this.#nodeName, null);
  }

  async leaseVersion(): Promise<string | undefined> {
    const leases = '/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases';
    return (await this.get<Lease>(`${leases}/${encodeURIComponent(this.#nodeName)}`)).metadata?.resourceVersion;
  }

  async pods(): Promise<Pods> {
    const query = new URLSearchParams({ fieldSelector: `spec.nodeName=${this.#nodeName}` });
    const { items } = await this.get<{ items: Pod[] }>(`/api/v1/pods?${query}`);
    return new Map(items.map((pod) => [pod.metadata?.uid, pod]));
  }
}

/** Those that would be given another API address if they started now. */
export async function withOldAddress(running: RunningContainer[], view: KubeletView): Promise<RunningContainer[]> {
  const pods = await view.pods();
  const service = await view.get<Service>('/api/v1/namespaces/default/services/kubernetes');
  return running.filter((container) => {
    if (isInstallerContainer(container)) return false;
    const spec = specOf(container, pods);
    const own = spec?.env?.findLast(({ name }) => name === HOST);
    const address = own ? own.value : spec?.envFrom ? undefined : service.spec?.clusterIP;
    return spec && address && !address.includes('$(') && address !== container.env[HOST];
  });
}

/** Those that kubelet replaces of its own accord when its view of their pods changes. */
export async function replacedByKubelet(
  running: RunningContainer[],
  before: Pods,
  view: KubeletView,
): Promise<RunningContainer[]> {
  const [node, after] = await Promise.all([view.node(), view.pods()]);
  const minor = Number(node.status?.nodeInfo?.kubeletVersion.split('.')[1]);
  return running.filter((container) => {
    const [was, is] = [specOf(container, before), specOf(container, after)];
    return minor < HASHES_IMAGE_ONLY ? !isDeepStrictEqual(was, is) : was?.image !== is?.image;
  });
}

/**
 * Restarts these containers' pods where they are, one at a time, so they keep their volumes and need no controller.
 * Stops at the first that does not come back. `leaving` says that they move off the hub.
 */
export async function restartPods(
  containers: RunningContainer[],
  { view, runtime, changes, leaving }: { view: KubeletView; runtime: Runtime; changes: Changes; leaving?: boolean },
): Promise<void> {
  const pods = await view.pods();
  for (const uid of new Set(containers.map(({ podUid }) => podUid))) {
    const old = await runtime.running(uid);
    const { spec, metadata } = pods.get(uid) ?? {};
    if (!spec || !old[0]) continue;
    const { pod } = old[0];
    if (spec.restartPolicy !== 'Always') {
      changes.say(`Leaving ${pod} to finish: its restartPolicy is ${spec.restartPolicy}.`);
      continue;
    }
    // Clients read their CA once, as they start.
    const dir = old.find(({ serviceAccountDir }) => serviceAccountDir)?.serviceAccountDir;
    if (dir) {
      await changes.waitUntil(`kubelet has renewed the CA file of ${pod}`, async () => {
        const roots = await view.get<ConfigMap>(
          `/api/v1/namespaces/${metadata?.namespace}/configmaps/kube-root-ca.crt`,
        );
        const [mounted = '', bundle = ''] = [readIfPresent(join(dir, 'ca.crt')), roots.data?.['ca.crt']];
        // The running hub may add more CAs than this command knows of, and in another order.
        return leaving ? mounted === bundle : pinsIn(bundle).every((pin) => pinsIn(mounted).includes(pin));
      });
    }
    await changes.make(`restart ${pod}`, async () => {
      // Its address may have changed while the pods before it restarted.
      const current = (await view.pods()).get(uid) ?? { spec };
      await stopPod(current, old, runtime, { say: (line) => changes.say(line), clock: changes.clock });
    });
    await changes.waitUntil(`${pod} runs again`, async () => {
      const fresh = (await runtime.running(uid)).filter(({ sandbox }) => sandbox !== old[0]?.sandbox);
      return spec.containers.every(({ name }) => !has(old, name) || has(fresh, name));
    });
  }
}

/** One line for each pod, with its containers. */
export function describeContainers(containers: readonly RunningContainer[]): string[] {
  const pods = [...new Set(containers.map(({ pod }) => pod))].sort();
  const namesIn = (pod: string): string[] => containers.filter((one) => one.pod === pod).map(({ name }) => name);
  return pods.map((pod) => `  ${pod} (${namesIn(pod).sort().join(', ')})`);
}

export function containersOf(pod: Pod | undefined): Container[] {
  return [...(pod?.spec?.initContainers ?? []), ...(pod?.spec?.containers ?? [])];
}

function has(containers: readonly RunningContainer[], name: string): boolean {
  return containers.some((container) => container.name === name);
}

function specOf(container: RunningContainer, pods: Pods): Container | undefined {
  return containersOf(pods.get(container.podUid)).find(({ name }) => name === container.name);
}
