import type { Principal } from '../auth/principal.ts';
import type { Log } from '../base/telemetry.ts';
import {
  type Delivery,
  type Draft,
  type QueuedWrite,
  queuedWriteOf,
  type Write,
  type WriteKind,
} from '../journal/kind.ts';
import { CONTAINER_ID, POD_IP, POD_IPS } from '../kube/calico.ts';
import { type ApiRequest, type ApiResponse, statusResponse } from '../kube/handler.ts';
import { keyOf, type Pod } from '../kube/objects.ts';
import { parseRequestInfo, pathOf, qualifiedName, type RequestInfo, type Target } from '../kube/request.ts';
import { failure, StatusError } from '../kube/status.ts';
import { awaitsRename, type PodNetworks } from './pod-networks.ts';
import { CALICO_API, claim, settle, unlessAbsent } from './settle.ts';

const MAX_PATCH_BYTES = 2048;

export interface WritesParts {
  readonly nodeName: string;
  readonly log: Log;
  principalOf(request: ApiRequest): Principal | undefined;
  /** Undefined for anybody but the CNI plugin. */
  networksOf(user: string | undefined): PodNetworks | undefined;
}

/** Part of the store's format. */
interface Note {
  readonly user: string;
  /** The pod's, for a patch. */
  readonly uid?: string;
}

/**
 * What the CNI plugin leaves to be done after an outage: its last patch of each pod, and each handle that it was told
 * does not exist, so that it would go on without freeing the addresses.
 */
export function calicoWrites({ nodeName, principalOf, networksOf, log }: WritesParts): WriteKind {
  // One at a time, since two deliveries may concern one handle.
  let lastAttempt: Promise<void> = Promise.resolve();
  return {
    name: 'calico',
    matches: (request) => isStatusPatch(request) || isHandleGet(request),
    isFor: ({ user }) => networksOf(user) !== undefined,
    // The plugin's role is for the whole cluster.
    scopeOf: () => '',
    holdsAuthor: true,
    draft(write): Draft | undefined {
      const user = principalOf(write)?.user as string;
      if (isStatusPatch(write))
        return draftPatch(write, { user, uid: networksOf(user)?.get(write.target)?.uid }, nodeName);
      const queued = { ...queuedWriteOf(write, write.body, write.target.name), sets: 'handle', note: { user } };
      return { queued, receipt: noSuchHandle(write.target) };
    },
    // The link may have returned since the plugin was offered the addresses. They have to change hands all the same.
    queuesOnline: (write) =>
      isStatusPatch(write) && awaitsRename(networksOf(principalOf(write)?.user)?.get(write.target)),
    deliver(write, delivery): Promise<void> {
      const { user } = write.note as Note;
      const attempt = lastAttempt.then(() => deliver(write, networksOf(user) as PodNetworks, delivery, log));
      lastAttempt = attempt.catch(() => {});
      return attempt;
    },
  };
}

async function deliver(write: QueuedWrite, networks: PodNetworks, delivery: Delivery, log: Log): Promise<void> {
  const target = parseRequestInfo(write.method, write.url).target as Target;
  if (target.resource === 'ipamhandles') return settle(target.name, networks, delivery);
  const pod = await unlessAbsent(delivery.call<Pod>('GET', pathOf({ ...target, subresource: '' })));
  if (pod?.metadata?.uid !== (write.note as Note).uid) return;
  if (await claim(target, networks, delivery)) return delivery.send(write);
  log.warn({ pod: keyOf(target) }, "Calico's IPAM no longer has the address that this pod got offline; delete the pod");
  throw new StatusError(410, 'Gone', "the pod's address is no longer allocated to it");
}

export function isStatusPatch({ verb, target }: RequestInfo): boolean {
  return verb === 'patch' && target?.group === '' && target.resource === 'pods' && target.subresource === 'status';
}

export function isCalicoCall({ verb, target }: RequestInfo, wanted: string, resource: string): boolean {
  return verb === wanted && target?.group === CALICO_API.group && target.resource === resource;
}

/** Of a handle that may be a pod's. calico-node reads those of its tunnels. */
export function isHandleGet(request: RequestInfo): boolean {
  return isCalicoCall(request, 'get', 'ipamhandles') && !request.target?.name.includes('-tunnel-addr-');
}

export function noSuchHandle(target: Target): ApiResponse {
  const { name, group, resource: kind } = target;
  return statusResponse(
    failure(404, 'NotFound', `${qualifiedName(target)} "${name}" not found`, { name, group, kind }),
  );
}

/** The annotations that a patch sets, if it is one with which the plugin records or takes back a pod's addresses. */
export function annotationsIn(body: Buffer): Record<string, string> | undefined {
  try {
    const { metadata, ...rest } = body.length <= MAX_PATCH_BYTES && JSON.parse(body.toString());
    const { annotations, uid: _uid, resourceVersion: _version, ...other } = metadata;
    const isOwn = ([key, value]: [string, unknown]): boolean =>
      [POD_IP, POD_IPS, CONTAINER_ID].includes(key) && typeof value === 'string';
    const fits = Object.keys({ ...rest, ...other }).length === 0 && Object.entries(annotations).every(isOwn);
    return fits && POD_IPS in annotations ? annotations : undefined;
  } catch {
    return undefined;
  }
}

/** The resourceVersion is left out, since it will be out of date. The UID keeps the patch from a namesake. */
function draftPatch(write: Write, note: Note, nodeName: string): Draft | undefined {
  const annotations = annotationsIn(write.body);
  if (!annotations || !note.uid) return undefined;
  const { namespace, name } = write.target;
  const metadata = { uid: note.uid, annotations };
  const queued = { ...queuedWriteOf(write, Buffer.from(JSON.stringify({ metadata })), name), sets: 'addresses', note };
  // The plugin needs no more of the answer than this, from which it makes the name of its WorkloadEndpoint.
  const pod = { kind: 'Pod', apiVersion: 'v1', metadata: { namespace, name, ...metadata }, spec: { nodeName } };
  const headers = { 'content-type': 'application/json' };
  return { queued, receipt: { status: 200, headers, body: Buffer.from(JSON.stringify(pod)) } };
}
