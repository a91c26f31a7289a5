import { isDeepStrictEqual } from 'node:util';
import { Notifier } from '../base/notifier.ts';
import type { Glimpse, LocalPod, SlicePort } from '../filtering/api.ts';
import { readBody } from '../kube/body.ts';
import { type ApiRequest, type ApiResponse, type Handler, header, type Link, type Stage } from '../kube/handler.ts';
import { keyOf, type Pod, type PodStatus, type Service } from '../kube/objects.ts';
import { ownRequest } from '../kube/own-request.ts';
import { pathOf } from '../kube/request.ts';
import type { Records, Tables } from '../store/table.ts';
import { contentTypeOf, formatOf } from '../wire/encoding.ts';
import { fields } from '../wire/fields.ts';
import { bufferResponse, frameList, objectIn } from '../wire/framing.ts';
import type { RawObject } from '../wire/raw-object.ts';

/** A strategic merge patch lists the entries that a list ends up with, and marks those that it drops. */
type StatusPatch = PodStatus & { '$setElementOrder/podIPs'?: PodStatus['podIPs'] };

export const MAX_PODS = 1024;
const MAX_PATCH_BYTES = 3 << 20;
/** kubelet patches right after it has read the pod. When it does not, it agrees with what it read. */
const PATCH_WITHIN_MS = 2000;
/** After the link's return: how long the cluster's verdict on the outage may take to arrive. */
const CATCH_UP_MS = 60_000;
/** Agreement has to last, for the history of the outage may pass through states that agree by chance. */
const AGREED_FOR_MS = 5000;
/** That the cluster has caught up goes unseen when no client watches that EndpointSlice any more. */
const DIVERGED_FOR_MS = 3_600_000;

const statusFields = fields<Pod>([
  'metadata.uid',
  'metadata.deletionTimestamp',
  'status.podIP',
  'status.podIPs',
  'status.conditions',
]);

/** Notes the status that kubelet reports for its pods, and publishes it while the cluster may be wrong about them. */
export class ReportedStatus extends Notifier {
  /** By `NAMESPACE/NAME`. Empty while the cluster is right. */
  published: ReadonlyMap<string, LocalPod> = new Map();
  /** Notifies of each change in `pods` or `overriding`. */
  readonly reports = new Notifier();
  readonly close: () => void;
  readonly #reported: Records<LocalPod>;
  readonly #flags: Records<boolean>;
  readonly #link: Link;
  /** A pod that kubelet has just read. It counts as reported unless a patch follows. */
  readonly #justRead = new Map<string, { pod: LocalPod; timer: NodeJS.Timeout }>();
  /** The EndpointSlices and Pods that needed correcting when they last passed. */
  readonly #diverged = new Set<string>();
  /** What kubelet has reported to this process, rather than to an earlier one. */
  readonly #heard = new WeakSet<LocalPod>();
  #release: NodeJS.Timeout | undefined;

  constructor(tables: Tables, link: Link) {
    super();
    this.#reported = tables.table('local-pods');
    this.#flags = tables.table('filter-flags');
    this.#link = link;
    const stop = link.onChange(() => this.#override());
    this.close = (): void => {
      stop();
      clearTimeout(this.#release);
      for (const { timer } of this.#justRead.values()) clearTimeout(timer);
    };
    this.#takeOver(this.overriding, this.#reported);
    this.#flags.onRestore?.((earlier) => {
      const fromLastRun = [...this.#reported].filter(([, pod]) => !this.#heard.has(pod));
      this.#takeOver(earlier.has('holding'), fromLastRun);
    });
  }

  /** All that kubelet has reported, by `NAMESPACE/NAME`. */
  get pods(): ReadonlyMap<string, LocalPod> {
    return this.#reported;
  }

  /** From the start of an outage until the cluster has caught up. */
  get overriding(): boolean {
    return this.#flags.has('holding');
  }

  /** Only the node's own reports count: a User-Agent alone must not steer traffic. */
  readonly stage: Stage = (next) => (request) => {
    const { verb, target, caller, agent, impersonating, rehearsal } = request;
    if (target?.resource !== 'pods' || target.group !== '') return next(request);
    if (caller.kind !== 'node' || agent !== 'kubelet' || impersonating || rehearsal) return next(request);
    if (verb === 'get' && target.subresource === '') return this.#onGet(keyOf(target), request, next);
    if (verb === 'patch' && target.subresource === 'status') return this.#onPatch(keyOf(target), request, next);
    if (verb === 'delete') this.#remember(keyOf(target), undefined);
    return next(request);
  };

  /** An EndpointSlice or a Pod has passed, and did or did not need correcting. */
  noticed(resource: string, object: Glimpse, corrected: boolean): void {
    if (corrected ? !this.overriding : this.#diverged.size === 0) return;
    const key = `${resource} ${keyOf(object.meta)}`;
    if (corrected === this.#diverged.has(key)) return;
    if (corrected) this.#diverged.add(key);
    else this.#diverged.delete(key);
    this.#releaseAfter(AGREED_FOR_MS);
  }

  /** The last run may have died before saving that a pod became ready. The cluster has heard of those that are not. */
  #takeOver(wasOverriding: boolean, pods: Iterable<[string, LocalPod]>): void {
    if (!wasOverriding) for (const [key, { ready }] of pods) if (!ready) this.#reported.delete(key);
    this.#override();
  }

  async #onGet(key: string, request: ApiRequest, next: Handler): Promise<ApiResponse> {
    const response = await next(request);
    const encoding = formatOf(header(response.headers, 'content-type'))?.encoding;
    if (response.status === 404) this.#remember(key, undefined);
    if (response.status !== 200 || !encoding) return response;
    const whole = await bufferResponse(response);
    const object = objectIn(whole, (it) => it);
    if (object?.type.kind !== 'Pod') return whole;
    const read = statusFields.read(object);
    const missing = this.overriding && !read.status?.podIP && !read.metadata?.deletionTimestamp;
    const missingFrom = missing ? await servicesSelecting(object, next, request.signal).catch(() => ({})) : undefined;
    this.#rememberAfter(PATCH_WITHIN_MS, key, merge({ ips: [], ready: false, missingFrom }, read));
    return whole;
  }

  /** The patch holds only what differs from the pod that kubelet has just read. */
  async #onPatch(key: string, request: ApiRequest, next: Handler): Promise<ApiResponse> {
    const body = await readBody(request.body, MAX_PATCH_BYTES);
    try {
      this.#remember(
        key,
        merge(this.#justRead.get(key)?.pod ?? this.#reported.get(key) ?? {}, JSON.parse(body.toString())),
      );
    } catch {
      // A malformed patch is the server's to refuse.
    }
    const response = await next({ ...request, body });
    const { missingFrom, ...pod } = this.#reported.get(key) ?? {};
    if (missingFrom && response.status === 200) this.#rememberAfter(CATCH_UP_MS, key, pod);
    return response;
  }

  #rememberAfter(delayMs: number, key: string, pod: LocalPod): void {
    clearTimeout(this.#justRead.get(key)?.timer);
    this.#justRead.set(key, { pod, timer: setTimeout(() => this.#remember(key, pod), delayMs) });
  }

  #remember(key: string, pod: LocalPod | undefined): void {
    clearTimeout(this.#justRead.get(key)?.timer);
    this.#justRead.delete(key);
    if (isDeepStrictEqual(this.#reported.get(key), pod)) return;
    this.#reported.delete(key);
    if (pod) this.#reported.set(key, pod);
    if (pod) this.#heard.add(pod);
    if (this.#reported.size > MAX_PODS) {
      // The server deletes finished pods without kubelet, so those are what piles up.
      const all = [...this.#reported];
      this.#reported.delete((all.find(([, { ready }]) => !ready) ?? all[0])?.[0] as string);
    }
    if (this.overriding) this.#publish(new Map(this.#reported));
    else this.reports.notify();
  }

  #publish(pods: ReadonlyMap<string, LocalPod>): void {
    this.published = pods;
    this.notify();
    this.reports.notify();
  }

  #override(): void {
    if (this.#link.online && !this.overriding) return;
    if (!this.overriding) this.#flags.set('holding', true);
    this.#publish(new Map(this.#reported));
    this.#releaseAfter(CATCH_UP_MS);
  }

  #releaseAfter(agreedMs: number): void {
    clearTimeout(this.#release);
    if (!this.#link.online) return;
    const release = (): void => {
      this.#flags.delete('holding');
      this.#diverged.clear();
      this.#publish(new Map());
    };
    this.#release = setTimeout(release, this.#diverged.size > 0 ? DIVERGED_FOR_MS : agreedMs);
  }
}

function merge(known: LocalPod, { metadata, status = {} }: Pod & { status?: StatusPatch }): LocalPod {
  const uid = metadata?.uid ?? known.uid;
  const base = known.uid === undefined || known.uid === uid ? known : {};
  const listed = status['$setElementOrder/podIPs'] ?? status.podIPs?.filter((entry) => !('$patch' in entry));
  const ips = listed?.map(({ ip }) => ip as string) ?? (status.podIP ? [status.podIP] : base.ips);
  const condition = status.conditions?.find(({ type }) => type === 'Ready')?.status;
  const ready = condition === undefined ? base.ready : condition === 'True';
  const reported = Object.entries({ uid, ips, ready, missingFrom: base.missingFrom });
  return Object.fromEntries(reported.filter(([, value]) => value !== undefined));
}

const podFields = fields<Pod>(['spec.containers.ports', 'spec.initContainers.ports']);
const serviceFields = fields<Service>(['spec.selector', 'spec.ports']);

/** By name, the Services that select a pod, with the ports that their EndpointSlices would give it. */
async function servicesSelecting(
  pod: RawObject,
  next: Handler,
  signal: AbortSignal,
): Promise<Record<string, SlicePort[]>> {
  const url = pathOf({ group: '', version: 'v1', resource: 'services', namespace: pod.namespace });
  const response = await next(ownRequest('GET', url, { signal, headers: { accept: contentTypeOf('protobuf') } }));
  const { containers = [], initContainers = [] } = podFields.read(pod).spec ?? {};
  const declared = [...containers, ...initContainers].flatMap(({ ports = [] }) => ports);
  const found: Record<string, SlicePort[]> = {};
  await frameList(await bufferResponse(response))?.body.read((batch) => {
    for (const service of batch) {
      const { selector = {}, ports = [] } = serviceFields.read(service).spec ?? {};
      const wanted = Object.entries(selector);
      if (wanted.length === 0 || wanted.some(([key, value]) => pod.label(key) !== value)) continue;
      found[service.meta.name] = ports.flatMap(({ name = '', protocol = 'TCP', targetPort }) => {
        const named = declared.find((it) => it.name === targetPort && it.protocol === protocol);
        const port = typeof targetPort === 'number' ? targetPort : named?.containerPort;
        return port ? [{ name, protocol, port }] : [];
      });
    }
  });
  return found;
}
