// The requests of the CNI plugin that the hub takes part in.
import { readBody } from '../kube/body.ts';
import { CONTAINER_ID, IP_ADDRS, IP_ADDRS_NO_IPAM, POD_IPS } from '../kube/calico.ts';
import type { ApiRequest, ApiResponse, Handler, Link } from '../kube/handler.ts';
import type { Target } from '../kube/request.ts';
import { StatusError, UnreachableError } from '../kube/status.ts';
import { bufferResponse } from '../wire/framing.ts';
import { allocationOf, type Block, covers } from './block.ts';
import { isPodGet, withAnnotations } from './pod-answer.ts';
import { addressesIn, areSame, isSandbox, type PodNetworks, sandboxOf } from './pod-networks.ts';
import { annotationsIn, isCalicoCall, isHandleGet, isStatusPatch, noSuchHandle } from './writes.ts';

/** The API server's own limit. */
const MAX_BODY_BYTES = 3 << 20;

export interface Call {
  readonly request: ApiRequest;
  readonly target: Target;
  /** The plugin's configuration lets it take addresses from the hub. */
  readonly adapted: boolean;
  readonly networks: PodNetworks;
  readonly nodeName: string;
  readonly link: Link;
  readonly next: Handler;
  /** Puts a request in the journal whether or not the link is up. */
  readonly queue: Handler;
}

/** What the hub does if this request is the plugin's. Undefined where it only passes it on. */
export function answererOf(request: ApiRequest): ((call: Call) => Promise<ApiResponse>) | undefined {
  if (isHandleGet(request)) return getHandle;
  if (request.rehearsal) return undefined;
  if (isPodGet(request)) return getPod;
  if (isStatusPatch(request)) return patchStatus;
  if (isCalicoCall(request, 'create', 'ipamhandles')) return createHandle;
  return isCalicoCall(request, 'update', 'ipamblocks') ? updateBlock : undefined;
}

export function isHubsAnswer({ headers }: ApiResponse): boolean {
  return headers['cache-status'] !== undefined;
}

/** Both ADD and DEL begin with this. Offline, it tells the plugin which addresses to use. */
async function getPod({ request, target, adapted, networks, nodeName, next }: Call): Promise<ApiResponse> {
  const response = await next(request);
  if (response.status !== 200) return response;
  const answer = await withAnnotations(response, (pod) => {
    if (pod.spec?.nodeName !== nodeName || pod.spec.hostNetwork) return {};
    const fresh = !isHubsAnswer(response);
    const { sandbox, addresses } = networks.seen(target, pod, fresh);
    if (fresh) return {};
    // By this the DEL of an older sandbox knows that it must leave the pod's annotations alone.
    const current = { [CONTAINER_ID]: sandbox || undefined };
    // Where the annotation is still there, the cluster allows it.
    if (!adapted || pod.metadata?.annotations?.[IP_ADDRS_NO_IPAM]) return current;
    if (addresses.length > 0) networks.update(target, { offered: addresses });
    // An empty list fails the ADD at once. With none, the plugin would try IPAM for long, and hold up the other pods.
    return { ...current, [IP_ADDRS_NO_IPAM]: JSON.stringify(addresses), [IP_ADDRS]: undefined };
  });
  await networks.save();
  return answer;
}

/** An ADD ends with a patch that names the sandbox and its addresses. A DEL's empties them, and only needs delivering. */
async function patchStatus({ request, target, networks, next }: Call): Promise<ApiResponse> {
  const { [CONTAINER_ID]: sandbox, [POD_IPS]: podIPs } =
    (Buffer.isBuffer(request.body) && annotationsIn(request.body)) || {};
  const [known, addresses] = [networks.get(target), addressesIn(podIPs)];
  if (!known || !isSandbox(sandbox) || addresses.length === 0) return next(request);
  const unfinished = networks.unfinished(sandbox);
  const offered = !unfinished && areSame(addresses, known.offered ?? []);
  if (unfinished === 'abandoned' || (offered && !areSame(addresses, known.addresses)))
    throw new StatusError(409, 'Conflict', "the link failed or returned during this pod's set-up, so try it again");
  if (offered) networks.update(target, { sandbox, up: true });
  else networks.allocated(target, sandbox, addresses);
  await networks.save();
  return next(request);
}

/** A DEL reads its sandbox's handle, and frees what that holds. Told that there is none, it is done. */
async function getHandle({ request, target, networks, next, queue }: Call): Promise<ApiResponse> {
  if (request.rehearsal) return noSuchHandle(target);
  const sandbox = sandboxOf(target.name);
  networks.tornDown(sandbox);
  await networks.save();
  const response = await next(request)
    .then(bufferResponse)
    .catch((error) => {
      if (!(error instanceof UnreachableError)) throw error;
    });

  const held = networks.heldBy(sandbox);
  // Where the rename has been given up, the pod's present sandbox still has this handle's addresses.
  const inUse = response?.status === 200 && held.some(([, { up }]) => up);
  if (response && !isHubsAnswer(response) && !inUse) return response;
  const unfinished = networks.unfinished(sandbox);
  if (unfinished) networks.setUnfinished(sandbox, 'abandoned');
  // No other sandbox has a handle. An ADD that keeps failing offline makes new ones, which must not fill the journal.
  return unfinished || held.length > 0 ? queue({ ...request, body: Buffer.alloc(0) }) : noSuchHandle(target);
}

/** With this an ADD begins to allocate. The sandbox is noted, since an outage may keep the ADD from ending. */
async function createHandle(call: Call): Promise<ApiResponse> {
  const { request, object } = await ipamWrite<{ metadata?: { name?: unknown } }>(call);
  const sandbox = sandboxOf(String(object?.metadata?.name));
  if (isSandbox(sandbox) && !call.networks.unfinished(sandbox)) call.networks.setUnfinished(sandbox, 'allocating');
  await call.networks.save();
  return call.next(request);
}

/** With this a DEL frees addresses. They must never be offered again, even if the answer is lost. */
async function updateBlock(call: Call): Promise<ApiResponse> {
  const { networks, next } = call;
  const { request, object: block } = await ipamWrite<Block>(call);
  if (typeof block?.spec?.cidr !== 'string' || !Array.isArray(block.spec.allocations)) return next(request);
  const losing = networks
    .all()
    .filter(([pod, { addresses }]) => addresses.some((it) => covers(block, it) && !allocationOf(block, it, pod)));
  for (const [pod, { up }] of losing) if (!up) networks.update(pod, { addresses: [] });
  await networks.save();
  const response = await next(request);
  // A block that lacks a running pod's address is as a rule out of date, and the server refuses it.
  for (const [pod, { sandbox }] of response.status === 200 ? losing : [])
    if (networks.get(pod)?.sandbox === sandbox) networks.update(pod, { addresses: [] });
  await networks.save();
  return response;
}

/** Reads the body. Offline it throws instead, so that no record changes for a write that cannot happen. */
async function ipamWrite<T>({ request, link }: Call): Promise<{ request: ApiRequest; object?: T }> {
  if (!link.online) throw new UnreachableError("Calico's IPAM cannot be changed offline");
  const body = await readBody(request.body, MAX_BODY_BYTES);
  try {
    return { request: { ...request, body }, object: JSON.parse(body.toString()) };
  } catch {
    return { request: { ...request, body } };
  }
}
