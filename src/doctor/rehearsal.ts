import type { TokenRequest } from 'kubernetes-types/authentication/v1.d.ts';
import type { Caller, Handler } from '../kube/handler.ts';
import { isElection, isLeaseKey } from '../kube/lease.ts';
import { keyOf, type Pod } from '../kube/objects.ts';
import { callJson, ownRequest } from '../kube/own-request.ts';
import { parseRequestInfo, pathOf, splitUrl, withQuery } from '../kube/request.ts';
import { StatusError } from '../kube/status.ts';
import type { OfflineReadiness } from './offline-readiness.ts';
import type { RecordedRequest, RequestRecorder, TokenHolder } from './request-recorder.ts';

/** A request, and whether an outage would refuse it. It names objects, and holds none. */
export interface RehearsedRequest extends Pick<RecordedRequest, 'agent' | 'kind' | 'at'> {
  readonly write: boolean;
  readonly refused: boolean;
  /** `NAMESPACE/NAME`, where it gets or updates a Lease. */
  readonly lease?: string;
}

export interface RehearsedClient {
  /** Absent for kubelet. */
  readonly holder?: TokenHolder;
  readonly outcomes: readonly RehearsedRequest[];
  readonly overflowed: boolean;
}

export interface Rehearsal {
  readonly readiness: OfflineReadiness;
  readonly clients: readonly RehearsedClient[];
}

const ANSWER_MS = 30_000;

/** Sends each client's requests down the hub's chain, as that client would after a reboot with no uplink. */
export async function rehearse(
  recorder: RequestRecorder,
  chain: Handler,
  readiness: OfflineReadiness,
): Promise<Rehearsal> {
  const handle: Handler = (request) => chain({ ...request, rehearsal: true });
  const pods = readiness.pods?.map(({ pod }) => pod) ?? [];
  const clients: RehearsedClient[] = [];
  for (const { client, authorization: last } of recorder.all()) {
    const { holder, overflowed = false } = client;
    if (holder?.pod && !pods.some(({ metadata }) => metadata?.uid === holder.pod?.uid)) continue;
    const authorization = (holder?.pod && (await tokenAfterReboot(handle, holder.pod))) || last;
    const caller: Caller = authorization ? { kind: 'token', authorization } : { kind: holder ? 'anonymous' : 'node' };
    const outcomes: RehearsedRequest[] = [];
    for (const recorded of Object.values(client.questions)) {
      if (isAboutAnotherPod(recorded, pods)) continue;
      const { agent, kind, at } = recorded;
      const write = recorded.method !== 'GET';
      const lease = leaseOf(recorded);
      const refused = !(await isAnswered(handle, recorded, caller));
      outcomes.push({ agent, kind, at, write, refused, lease });
    }
    clients.push({ holder, outcomes, overflowed });
  }
  return { readiness, clients };
}

/** The one that kubelet would be given for the pod. */
async function tokenAfterReboot(handle: Handler, pod: NonNullable<TokenHolder['pod']>): Promise<string | undefined> {
  const { namespace, account: name, uid } = pod;
  const url = pathOf({ group: '', version: 'v1', resource: 'serviceaccounts', namespace, name, subresource: 'token' });
  const json = { spec: { boundObjectRef: { kind: 'Pod', uid } } };
  return callJson<TokenRequest>(handle, 'POST', url, { json, signal: AbortSignal.timeout(ANSWER_MS) }).then(
    ({ status }) => `Bearer ${status?.token}`,
    () => undefined,
  );
}

async function isAnswered(handle: Handler, recorded: RecordedRequest, caller: Caller): Promise<boolean> {
  const { agent, method, url, accept, creates } = recorded;
  const json = creates && { metadata: { name: creates } };
  const done = new AbortController();
  const headers = { accept: accept || undefined, 'user-agent': agent };
  const request = { ...ownRequest(method, url, { signal: done.signal, caller, headers, json }), agent };
  try {
    return (await handle(request.verb === 'list' ? withQuery(request, { limit: '1' }) : request)).status < 500;
  } catch (error) {
    if (error instanceof StatusError) return false;
    throw error;
  } finally {
    done.abort();
  }
}

/** `NAMESPACE/NAME`, where the request is one that a candidate for leader makes. The name is safe in a command. */
function leaseOf({ method, url, kind }: RecordedRequest): string | undefined {
  if (!kind.includes(' leases.') || (method !== 'GET' && method !== 'PUT')) return undefined;
  const { target } = parseRequestInfo(method, splitUrl(url)[0]);
  const key = isElection(target) ? `${target.namespace}/${target.name}` : '';
  return isLeaseKey(key) ? key : undefined;
}

/** A network plugin reads each pod that it sets up. It will not ask again about one that has left the node. */
function isAboutAnotherPod({ url, kind }: RecordedRequest, pods: readonly Pod[]): boolean {
  const target = kind === 'get pods' && parseRequestInfo('GET', splitUrl(url)[0]).target;
  return target ? !pods.some(({ metadata }) => keyOf(metadata) === keyOf(target)) : false;
}
