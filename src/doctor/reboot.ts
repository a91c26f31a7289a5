import { isInstallerPod } from '../install/installer-pod.ts';
import type { Kubelet } from '../install/kubelet.ts';
import { containersOf } from '../install/pods.ts';
import { Runtime } from '../install/runtime.ts';
import { keyOf, type Pod } from '../kube/objects.ts';
import { besidesIpam, type Cause, calicoObstacles, lookAtCalico, runsCalico } from './calico.ts';
import { type Circumstances, type ClientProblem, judgeClients } from './clients.ts';
import { type Finding, fail, ok, someOf, warn } from './finding.ts';
import { look, type Routes } from './look.ts';
import type { OfflineReadiness } from './offline-readiness.ts';
import { programsOf } from './programs.ts';
import type { Rehearsal } from './rehearsal.ts';
import { isDnsServer } from './roles.ts';

export interface Obstacle {
  readonly reason: 'uncached' | 'pull-always' | 'image-missing' | 'pod-certificate' | 'network-plugin';
  readonly why: string;
  readonly fix: string;
  /** `namespace/name`. Absent where it stops them all. */
  readonly pod?: string;
}

export interface Verdict {
  /** The pods that a reboot with the link up would start again. */
  readonly pods: readonly Pod[];
  readonly obstacles: readonly Obstacle[];
  readonly clients: readonly ClientProblem[];
  /** Those that have asked more than the hub remembers. */
  readonly partlyRehearsed: readonly string[];
}

/** A stopped hub leaves only the readiness of its cache. */
export type Evidence = Pick<Rehearsal, 'readiness'> & Partial<Rehearsal>;
export type Surroundings = Circumstances & Omit<Routes, 'service'> & { readonly networkPlugin?: string };

/** The fields of Kubernetes 1.31 and 1.34, which kubernetes-types lacks. */
interface NewerVolume {
  readonly image?: { readonly reference?: string; readonly pullPolicy?: string };
  readonly projected?: { readonly sources?: readonly object[] };
}

const CILIUM: Cause = {
  why: 'Cilium must write to the API server before it gives a pod a network',
  fix: 'use a plugin that starts offline, such as Flannel or Calico, or hostNetwork; see docs/network-plugins.md',
};
const PULL_LESS = 'set it to IfNotPresent, unless the registry is on site';
const FILL_CACHE =
  'with the link up and kubelet behind the hub, wait a minute; if this stays, run `systemctl restart kubelet`';

/** If this node rebooted offline now, what would not work, and why? Images and sockets are checked where kubelet runs. */
export async function judgeReboot(
  { readiness, clients = [] }: Evidence,
  kubelet: Kubelet | undefined,
  around: Surroundings,
): Promise<Verdict> {
  const pods = (readiness.pods ?? []).map(({ pod }) => pod).filter(startsAgain);
  const nothing = { processes: [], detours: [], flows: [], pluginFiles: [] };
  const sights = kubelet ? await look({ ...around, service: readiness.apiService }) : nothing;
  const cilium = pods.flatMap(containersOf).some(({ name }) => name === 'cilium-agent');
  const ofPlugin = runsCalico(pods)
    ? calicoObstacles(
        around.networkPlugin,
        { node: readiness.node, pods },
        kubelet && (await lookAtCalico(sights.processes)),
      )
    : (): Cause[] => (cilium ? [CILIUM] : []);
  const programs = programsOf(pods, clients.map(besidesIpam), sights.processes, kubelet?.pid);
  return {
    pods,
    obstacles: await obstaclesIn(readiness, kubelet, ofPlugin),
    clients: judgeClients(programs, sights, around),
    partlyRehearsed: programs.filter(({ overflowed }) => overflowed).map(({ name }) => name),
  };
}

export function isBlocked({ obstacles, clients }: Verdict): boolean {
  return obstacles.length > 0 || clients.some(({ role }) => role);
}

/** What would keep pods from starting. */
async function obstaclesIn(
  readiness: OfflineReadiness,
  kubelet: Kubelet | undefined,
  ofPlugin: (pod: Pod) => Cause[],
): Promise<Obstacle[]> {
  const lists = {
    'its Node': readiness.node,
    'the Services': readiness.hasServices,
    'a current list of its pods': readiness.pods,
  };
  const obstacles: Obstacle[] = Object.entries(lists)
    .filter(([, held]) => !held)
    .map(([what]) => ({ reason: 'uncached', why: `kubelet would not get ${what} from the cache`, fix: FILL_CACHE }));
  const starting = (readiness.pods ?? []).filter(({ pod }) => startsAgain(pod));
  const pods = starting.map(({ pod }) => pod);
  const missing = kubelet ? await missingImages(pods, new Runtime(kubelet.runtimeEndpoint)) : [];

  for (const { pod, uncached } of starting) {
    const add = (reason: Obstacle['reason'], why: string, fix: string): unknown =>
      obstacles.push({ reason, why, fix, pod: keyOf(pod.metadata) });
    if (uncached.length > 0) add('uncached', `the cache lacks ${someOf(uncached)}`, FILL_CACHE);
    if (containersOf(pod).some(({ imagePullPolicy }) => imagePullPolicy === 'Always')) {
      add('pull-always', 'imagePullPolicy is Always', PULL_LESS);
    }
    if (volumesOf(pod).some(({ image }) => image?.pullPolicy === 'Always')) {
      add('pull-always', "an image volume's pullPolicy is Always", PULL_LESS);
    }
    for (const image of missing.filter((name) => imagesOf(pod).includes(name))) {
      add('image-missing', `the image ${image} is not on the node`, 'pull it, and leave the disk room to keep it');
    }
    if (volumesOf(pod).some(({ projected }) => projected?.sources?.some((it) => 'podCertificate' in it))) {
      const fix = 'keep the certificate in a Secret instead';
      add('pod-certificate', 'a podCertificate volume needs a new certificate after every reboot', fix);
    }
    for (const { why, fix } of pod.spec?.hostNetwork ? [] : ofPlugin(pod)) add('network-plugin', why, fix);
  }
  return obstacles;
}

/** One finding for each cause, which names every pod that it stops. */
export function describeVerdict(verdict: Verdict): Finding[] {
  const { pods, obstacles, clients, partlyRehearsed } = verdict;
  const causes = obstacles.filter(({ why }, i) => obstacles.findIndex((other) => other.why === why) === i);
  const findings = causes.map(({ why, fix, pod }) => {
    const stopped = obstacles.filter((other) => other.why === why).map((other) => other.pod);
    return fail('reboot', `${pod ? `${stopped.join(', ')} would not` : 'no pod would'} start: ${why}`, fix);
  });
  for (const { client, role, why, fix } of clients) {
    const who = role === client ? role : `${role} (${client})`;
    if (role) findings.push(fail('reboot', `${who} would not work: ${why}`, fix));
  }
  if (!isBlocked(verdict)) findings.push(ok('reboot', `every pod (${pods.length}) would start with no uplink`));
  const resolving = needingRemoteDns(pods);
  if (resolving.length > 0) {
    const message = `no DNS server runs on this node, so ${someOf(resolving)} could not look up a Service`;
    findings.push(warn('reboot', message, 'run CoreDNS as a DaemonSet, so that every node has one'));
  }
  for (const { client, role, why, fix } of clients) {
    if (!role) findings.push(warn('clients', `${client} would lose the API: ${why}`, fix));
  }
  if (partlyRehearsed.length > 0) {
    const message = `${someOf(partlyRehearsed)} asked more than the hub remembers, so only a part was rehearsed`;
    findings.push(warn('clients', message, 'try it with the uplink cut'));
  }
  return findings;
}

export function needingRemoteDns(pods: readonly Pod[]): string[] {
  if (pods.some(isDnsServer)) return [];
  return pods
    .filter(({ spec }) => spec?.dnsPolicy === (spec?.hostNetwork ? 'ClusterFirstWithHostNet' : 'ClusterFirst'))
    .map(({ metadata }) => keyOf(metadata));
}

function startsAgain(pod: Pod): boolean {
  const { metadata, spec, status } = pod;
  if (metadata?.deletionTimestamp || isInstallerPod(pod)) return false;
  return status?.phase === 'Pending' || (status?.phase === 'Running' && spec?.restartPolicy !== 'Never');
}

async function missingImages(pods: readonly Pod[], runtime: Runtime): Promise<string[]> {
  const missing: string[] = [];
  for (const image of new Set(pods.flatMap(imagesOf))) {
    if (!(await runtime.hasImage(image))) missing.push(image);
  }
  return missing;
}

function volumesOf({ spec }: Pod): readonly NewerVolume[] {
  return spec?.volumes ?? [];
}

function imagesOf(pod: Pod): string[] {
  const mounted = volumesOf(pod).map(({ image }) => image?.reference);
  return [...containersOf(pod).map(({ image }) => image), ...mounted].filter((name) => name !== undefined);
}
