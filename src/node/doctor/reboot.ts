import { keyOf, type Pod } from '../../kube/objects.ts';
import type { Survey } from '../../kube/survey.ts';
import type { Kubelet } from '../install/kubelet.ts';
import { containersOf } from '../install/pods.ts';
import { Runtime } from '../install/runtime.ts';
import { type Finding, fail, ok, someOf, warn } from './finding.ts';

export interface Obstacle {
  readonly reason: 'uncached' | 'pull-always' | 'image-missing' | 'network-plugin';
  readonly why: string;
  readonly fix: string;
  /** `namespace/name`. Absent where it stops them all. */
  readonly pod?: string;
}

export interface Verdict {
  /** The pods that a reboot with the link up would start again. */
  readonly pods: readonly Pod[];
  readonly obstacles: readonly Obstacle[];
}

/** By the name of the agent's container. Each exits, or sets up no pod, unless the API server takes its writes. */
const PLUGINS_THAT_WRITE = new Map([
  ['calico-node', 'Calico'],
  ['cilium-agent', 'Cilium'],
]);
const FILL_CACHE = 'with the link up and kubelet behind the hub, wait a minute, then restart kubelet if this stays';

/** If this node rebooted offline now, which pods would not start, and why? Images are checked where kubelet runs. */
export async function judgeReboot(survey: Survey, kubelet: Kubelet | undefined): Promise<Verdict> {
  const lists = {
    'its Node': survey.node,
    'the Services': survey.hasServices,
    'a current list of its pods': survey.pods,
  };
  const obstacles: Obstacle[] = Object.entries(lists)
    .filter(([, held]) => !held)
    .map(([what]) => ({ reason: 'uncached', why: `kubelet would not get ${what} from the cache`, fix: FILL_CACHE }));
  const starting = (survey.pods ?? []).filter(({ pod }) => startsAgain(pod));
  const pods = starting.map(({ pod }) => pod);
  const plugin = pods.flatMap(containersOf).flatMap(({ name }) => PLUGINS_THAT_WRITE.get(name) ?? [])[0];
  const missing = kubelet ? await missingImages(pods, new Runtime(kubelet.runtimeEndpoint)) : [];

  for (const { pod, uncached } of starting) {
    const add = (reason: Obstacle['reason'], why: string, fix: string): unknown =>
      obstacles.push({ reason, why, fix, pod: keyOf(pod.metadata) });
    if (uncached.length > 0) add('uncached', `the cache lacks ${someOf(uncached)}`, FILL_CACHE);
    if (containersOf(pod).some(({ imagePullPolicy }) => imagePullPolicy === 'Always')) {
      add('pull-always', 'imagePullPolicy is Always', 'set it to IfNotPresent, unless the registry is on site');
    }
    for (const image of missing.filter((name) => containersOf(pod).some(({ image }) => image === name))) {
      add('image-missing', `the image ${image} is not on the node`, 'pull it, and leave the disk room to keep it');
    }
    if (plugin && !pod.spec?.hostNetwork) {
      const fix = 'use a plugin that starts offline, such as Flannel, or hostNetwork; see docs/network-plugins.md';
      add('network-plugin', `${plugin} must write to the API server before it gives a pod a network`, fix);
    }
  }
  return { pods, obstacles };
}

/** One finding for each cause, which names every pod that it stops. */
export function describeVerdict({ pods, obstacles }: Verdict): Finding[] {
  const causes = obstacles.filter(({ why }, i) => obstacles.findIndex((other) => other.why === why) === i);
  const findings = causes.map(({ why, fix, pod }) => {
    const stopped = obstacles.filter((other) => other.why === why).map((other) => other.pod);
    return fail('reboot', `${pod ? `${stopped.join(', ')} would not` : 'no pod would'} start: ${why}`, fix);
  });
  if (findings.length === 0) findings.push(ok('reboot', `every pod (${pods.length}) would start with no uplink`));
  const resolving = needingRemoteDns(pods);
  if (resolving.length > 0) {
    const message = `no DNS server runs on this node, so ${someOf(resolving)} could not look up a Service`;
    findings.push(warn('reboot', message, 'run CoreDNS as a DaemonSet, so that every node has one'));
  }
  return findings;
}

/** NodeLocal DNSCache does not count: it only forwards, and starts empty. */
export function needingRemoteDns(pods: readonly Pod[]): string[] {
  if (pods.some(({ metadata }) => ['kube-dns', 'coredns'].includes(metadata?.labels?.['k8s-app'] ?? ''))) return [];
  return pods
    .filter(({ spec }) => spec?.dnsPolicy === (spec?.hostNetwork ? 'ClusterFirstWithHostNet' : 'ClusterFirst'))
    .map(({ metadata }) => keyOf(metadata));
}

function startsAgain({ spec, status }: Pod): boolean {
  return status?.phase === 'Pending' || (status?.phase === 'Running' && spec?.restartPolicy !== 'Never');
}

async function missingImages(pods: readonly Pod[], runtime: Runtime): Promise<string[]> {
  const missing: string[] = [];
  for (const image of new Set(pods.flatMap(containersOf).map(({ image = '' }) => image))) {
    if (!(await runtime.hasImage(image))) missing.push(image);
  }
  return missing;
}
