import { hash } from 'node:crypto';
import type { Job } from 'kubernetes-types/batch/v1.d.ts';
import type { Container, ContainerStatus, Pod } from 'kubernetes-types/core/v1.d.ts';
import type { Informer } from '../../client/informer.ts';
import { keyOf } from '../../kube/objects.ts';
import { callJson } from '../../kube/own-request.ts';
import { StatusError } from '../../kube/status.ts';
import { fields } from '../../wire/fields.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { type ControllerContext, inform } from '../context.ts';
import type { Revision } from './revisions.ts';
import type { DaemonPod } from './state.ts';

/** On a Job and its pod: as a label the Job's name, and as an annotation the name of the pod that asked. */
const MARK = 'outpost/image-pull';
const NAME_PREFIX = 'outpost-pull-';
const DEADLINE_SECONDS = 6 * 3600;
const CANNOT_PULL = ['ErrImagePull', 'ImagePullBackOff', 'InvalidImageName', 'ErrImageNeverPull'];
/** kubelet gets this far only with the image. */
const CANNOT_START = ['CreateContainerConfigError', 'CreateContainerError', 'RunContainerError'];
const MAX_PROBLEM_LENGTH = 500;

export interface PullResult {
  /** Absent where the node has all the images. */
  readonly problem?: string;
}

/** A Job, or its pod. */
interface Pull {
  readonly job: string;
  /** The key of the pod that asked. */
  readonly asker: string;
  readonly result: PullResult | undefined;
}

const pullFields = fields<Job & Pod>(['metadata.labels', 'metadata.annotations', 'status']);

/** The Jobs that pull a waiting pod's new images onto its node. */
export class ImagePulls {
  readonly #context: ControllerContext;
  readonly #jobs: Informer<Pull>;
  readonly #pods: Informer<Pull>;
  #jobsByAsker = new Map<string, Pull[]>();
  #podsByAsker = new Map<string, Pull[]>();

  /** `changed` gets the keys of the pods whose pulls have changed. */
  constructor(context: ControllerContext, changed: (askers: string[]) => void) {
    this.#context = context;
    const follow = (path: string, read: (object: RawObject) => Pull | undefined): Informer<Pull> =>
      inform(context, {
        url: `${path}?labelSelector=${encodeURIComponent(MARK)}`,
        encoding: 'json',
        read,
        changed: (items, before): void => {
          this.#jobsByAsker = Map.groupBy(this.#jobs.items.values(), ({ asker }) => asker);
          this.#podsByAsker = Map.groupBy(this.#pods.items.values(), ({ asker }) => asker);
          changed([...before].flatMap(([key, was]) => (items.get(key) ?? was)?.asker ?? []));
        },
      });
    this.#jobs = follow('/apis/batch/v1/jobs', readJob);
    this.#pods = follow('/api/v1/pods', (object) => readPull(object, podResult));
  }

  get listed(): boolean {
    return this.#jobs.listed && this.#pods.listed;
  }

  hasJobs(key: string): boolean {
    return this.#jobsByAsker.has(key);
  }

  /** Starts the pull that this pod asks for, unless it has started. Undefined until it has ended. */
  async pull(pod: DaemonPod, revision: Revision, signal: AbortSignal): Promise<PullResult | undefined> {
    const key = keyOf(pod.metadata);
    const job = pullJob(pod, revision);
    const name = job.metadata?.name;
    await this.removeJobs(pod, signal, name);
    const own = (pulls: Pull[] = []): Pull | undefined => pulls.find((it) => it.job === name);
    const started = own(this.#jobsByAsker.get(key));
    // The Job also fails where an image has arrived and has no `true`, so its pod has the say while there is one.
    if (started) return (own(this.#podsByAsker.get(key)) ?? started).result;
    try {
      await callJson(this.#context.handle, 'POST', jobsUrl(pod), { signal, json: job });
      return undefined;
    } catch (error) {
      // A quota or an admission policy. Whoever asked should learn of it, rather than wait.
      if (!(error instanceof StatusError && [400, 403, 422].includes(error.status.code))) throw error;
      return { problem: error.message.slice(0, MAX_PROBLEM_LENGTH) };
    }
  }

  async removeJobs(pod: DaemonPod, signal: AbortSignal, except?: string): Promise<void> {
    const json = { propagationPolicy: 'Background' };
    for (const { job } of this.#jobsByAsker.get(keyOf(pod.metadata)) ?? []) {
      if (job !== except) await callJson(this.#context.handle, 'DELETE', `${jobsUrl(pod)}/${job}`, { signal, json });
    }
  }
}

function jobsUrl({ metadata }: DaemonPod): string {
  return `/apis/batch/v1/namespaces/${metadata.namespace}/jobs`;
}

/** Anybody who may create a Job can give it the marks, so they must not lead the controller to delete another. */
function readJob(object: RawObject): Pull | undefined {
  const { name } = object.meta;
  const pull = readPull(object, jobResult);
  return name.startsWith(NAME_PREFIX) && pull?.job === name ? pull : undefined;
}

function readPull(object: RawObject, resultOf: (object: Job & Pod) => PullResult | undefined): Pull | undefined {
  const read = pullFields.read(object);
  const [job, asker] = [read.metadata?.labels?.[MARK], read.metadata?.annotations?.[MARK]];
  return job && asker ? { job, asker: `${object.meta.namespace}/${asker}`, result: resultOf(read) } : undefined;
}

function jobResult({ status }: Job): PullResult | undefined {
  const end = status?.conditions?.find((it) => it.status === 'True' && ['Complete', 'Failed'].includes(it.type));
  if (end?.type === 'Complete') return {};
  return end && { problem: end.message ?? 'the Job failed' };
}

/** Whether the command ran does not matter, so an image needs no shell and no `true`. */
function podResult({ status }: Pod): PullResult | undefined {
  const containers = status?.containerStatuses ?? [];
  const waitsFor = ({ state }: ContainerStatus, reasons: string[]): boolean =>
    reasons.includes(state?.waiting?.reason ?? '');
  if (containers.length > 0 && containers.every((it) => it.imageID || waitsFor(it, CANNOT_START))) return {};
  const { reason, message } = containers.find((it) => waitsFor(it, CANNOT_PULL))?.state?.waiting ?? {};
  const problem = message ?? reason ?? (status?.phase === 'Failed' && (status.message ?? 'the pod failed'));
  return problem ? { problem: problem.slice(0, MAX_PROBLEM_LENGTH) } : undefined;
}

/** Its pod has none of the DaemonSet's privileges, volumes or tokens, and fits the Pod Security level `restricted`. */
function pullJob({ metadata, node, imageReady }: DaemonPod, { hash: revision, spec }: Revision): Job {
  // Every replica arrives at this name, and each new request at another.
  const request = `${metadata.uid} ${revision} ${imageReady?.lastTransitionTime}`;
  const name = `${NAME_PREFIX}${hash('sha256', request).slice(0, 16)}`;
  const marks = { labels: { [MARK]: name }, annotations: { [MARK]: metadata.name } };
  const images = new Map([...(spec.initContainers ?? []), ...spec.containers].map((it) => [it.image, it]));
  const containers = [...images.values()].map(
    ({ image, imagePullPolicy }, index): Container => ({
      name: `image-${index}`,
      image,
      imagePullPolicy,
      command: ['true'],
      resources: { requests: { cpu: '0', memory: '0' }, limits: { cpu: '100m', memory: '64Mi' } },
      securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: ['ALL'] } },
    }),
  );
  const owner = { apiVersion: 'v1', kind: 'Pod', name: metadata.name, uid: metadata.uid };
  return {
    metadata: { name, ...marks, ownerReferences: [owner] },
    spec: {
      backoffLimit: 0,
      activeDeadlineSeconds: DEADLINE_SECONDS,
      template: {
        metadata: marks,
        spec: {
          nodeName: node,
          containers,
          restartPolicy: 'Never',
          tolerations: [{ operator: 'Exists' }],
          imagePullSecrets: spec.imagePullSecrets,
          // The image's own `true` runs, so it needs the same sandbox. A runtime may also keep its images apart.
          runtimeClassName: spec.runtimeClassName,
          // For the account's own pull secrets.
          serviceAccountName: spec.serviceAccountName,
          automountServiceAccountToken: false,
          enableServiceLinks: false,
          securityContext: { runAsNonRoot: true, runAsUser: 65534, seccompProfile: { type: 'RuntimeDefault' } },
        },
      },
    },
  };
}
