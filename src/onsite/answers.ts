import { KUBELET } from '../cache/views/view-key.ts';
import type { QueuedWrite } from '../journal/kind.ts';
import type { QueueEntry } from '../journal/queue.ts';
import { tablesOf } from '../journal/tables.ts';
import type { Handler, Link } from '../kube/handler.ts';
import { keyOf, type Pod } from '../kube/objects.ts';
import { ownRequest } from '../kube/own-request.ts';
import type { Cached } from '../pods/references.ts';
import type { Tables } from '../store/table.ts';
import { contentTypeOf } from '../wire/encoding.ts';
import { fields } from '../wire/fields.ts';
import { frameList } from '../wire/framing.ts';
import type { Witness } from './witness.ts';

export interface PodsAnswer {
  readonly online: boolean;
  /** kubelet's list, with the status that it last reported. Absent where the cache has no such list. */
  readonly pods?: readonly Pod[];
}

export interface EventsAnswer {
  readonly recent: readonly QueuedWrite[];
  readonly queued: readonly QueuedWrite[];
}

const METADATA = ['namespace', 'name', 'uid', 'creationTimestamp', 'deletionTimestamp', 'labels', 'annotations'];
/** Without commands and variables, which may hold passwords. */
const podFields = fields<Pod>([
  ...[...METADATA, 'ownerReferences'].map((field) => `metadata.${field}`),
  ...['nodeName', 'hostNetwork', 'restartPolicy'].map((field) => `spec.${field}`),
  ...['containers', 'initContainers'].flatMap((list) =>
    ['name', 'image', 'imagePullPolicy', 'restartPolicy'].map((field) => `spec.${list}.${field}`),
  ),
  ...['phase', 'reason', 'message', 'conditions', 'hostIP'].map((field) => `status.${field}`),
  ...['containerStatuses', 'initContainerStatuses'].map((field) => `status.${field}`),
]);

interface Parts {
  readonly nodeName: string;
  readonly witness: Witness;
  /** The hub's whole chain of stages. */
  readonly handle: Handler;
  readonly store: Tables;
  readonly link: Link;
}

/** The hub's part of the commands for somebody on site. No answer waits for the link. */
export function onSiteAnswers({ nodeName, witness, handle, store, link }: Parts): {
  pods(): Promise<PodsAnswer>;
  events(): EventsAnswer;
} {
  return {
    async pods(): Promise<PodsAnswer> {
      const pods = await kubeletsPods((it) => handle({ ...it, rehearsal: true }).catch(() => undefined), nodeName);
      return { online: link.online, pods: pods?.map((it) => patched(it, witness.missedReport(keyOf(it.metadata)))) };
    },
    events: () => ({ recent: witness.recentEvents(), queued: queuedEvents(store) }),
  };
}

/** With the status that the cluster last had. */
export async function kubeletsPods(cached: Cached, nodeName: string): Promise<Pod[] | undefined> {
  const done = new AbortController();
  const headers = { accept: `${contentTypeOf('protobuf')}, ${contentTypeOf('json')}` };
  const url = `/api/v1/pods?${new URLSearchParams({ fieldSelector: `spec.nodeName=${nodeName}` })}`;
  try {
    const response = await cached({
      ...ownRequest('GET', url, { signal: done.signal, headers }),
      agent: KUBELET.agent,
    });
    const pods: Pod[] = [];
    const list = response && frameList(response);
    await list?.body.read((batch) => pods.push(...batch.map((object) => podFields.read(object))));
    return list && pods;
  } finally {
    done.abort();
  }
}

/** With a repeat comes the Event's first write, which alone has its reason and its object. */
export function queuedEvents(store: Tables): QueuedWrite[] {
  const entries = [...store.table<QueueEntry>(tablesOf('events').writes).values()];
  return entries
    .sort((a, b) => a.sequence - b.sequence)
    .flatMap(({ original, letter }) => (original ? [original, letter] : [letter]));
}

/** Such a patch replaces the lists of container statuses whole, and merges conditions by their type. */
function patched(pod: Pod, patch: Pod | undefined): Pod {
  if (!patch?.status || patch.metadata?.uid !== pod.metadata?.uid) return pod;
  const conditions = new Map(pod.status?.conditions?.map((it) => [it.type, it]));
  for (const it of patch.status.conditions ?? []) {
    if ('$patch' in it) conditions.delete(it.type);
    else conditions.set(it.type, withoutNulls({ ...conditions.get(it.type), ...it }));
  }
  return { ...pod, status: withoutNulls({ ...pod.status, ...patch.status, conditions: [...conditions.values()] }) };
}

function withoutNulls<T extends object>(object: T): T {
  return Object.fromEntries(Object.entries(object).filter(([, value]) => value !== null)) as T;
}
