import type { TokenRequest } from 'kubernetes-types/authentication/v1.d.ts';
import type { Caller, Handler, Stage } from '../kube/handler.ts';
import { keyOf, type Pod } from '../kube/objects.ts';
import { callJson, ownRequest } from '../kube/own-request.ts';
import { parseRequestInfo, pathOf, splitUrl, withQuery } from '../kube/request.ts';
import { StatusError, UnreachableError } from '../kube/status.ts';
import type { OfflineReadiness } from './offline-readiness.ts';
import type { Holder, KeptQuestion, Questions } from './questions.ts';

/** A question, and whether an outage would refuse it. It names objects, and holds none. */
export interface Outcome extends Pick<KeptQuestion, 'agent' | 'kind' | 'at'> {
  readonly write: boolean;
  readonly refused: boolean;
}

export interface RehearsedClient {
  /** Absent for kubelet. */
  readonly holder?: Holder;
  readonly outcomes: readonly Outcome[];
  readonly overflowed: boolean;
}

export interface Rehearsal {
  readonly survey: OfflineReadiness;
  readonly clients: readonly RehearsedClient[];
}

const ANSWER_MS = 30_000;

/** Goes just above the upstream, and stands for the outage. */
export const cutOffRehearsals: Stage = (next) => (request) =>
  request.rehearsal ? Promise.reject(new UnreachableError('this is a rehearsal')) : next(request);

/** Sends each client's questions down the hub's chain, as that client would after a reboot with no uplink. */
export async function rehearse(questions: Questions, chain: Handler, survey: OfflineReadiness): Promise<Rehearsal> {
  const handle: Handler = (request) => chain({ ...request, rehearsal: true });
  const pods = survey.pods?.map(({ pod }) => pod) ?? [];
  const clients: RehearsedClient[] = [];
  for (const { client, authorization: last } of questions.all()) {
    const { holder, overflowed = false } = client;
    if (holder?.pod && !pods.some(({ metadata }) => metadata?.uid === holder.pod?.uid)) continue;
    const authorization = (holder?.pod && (await tokenAfterReboot(handle, holder.pod))) || last;
    const caller: Caller = authorization ? { kind: 'token', authorization } : { kind: holder ? 'anonymous' : 'node' };
    const outcomes: Outcome[] = [];
    for (const question of Object.values(client.questions)) {
      if (isAboutAnotherPod(question, pods)) continue;
      const { agent, kind, at } = question;
      const write = question.method !== 'GET';
      outcomes.push({ agent, kind, at, write, refused: write || !(await isAnswered(handle, question, caller)) });
    }
    clients.push({ holder, outcomes, overflowed });
  }
  return { survey, clients };
}

/** The one that kubelet would be given for the pod. */
async function tokenAfterReboot(handle: Handler, pod: NonNullable<Holder['pod']>): Promise<string | undefined> {
  const { namespace, account: name, uid } = pod;
  const url = pathOf({ group: '', version: 'v1', resource: 'serviceaccounts', namespace, name, subresource: 'token' });
  const json = { spec: { boundObjectRef: { kind: 'Pod', uid } } };
  return callJson<TokenRequest>(handle, 'POST', url, { json, signal: AbortSignal.timeout(ANSWER_MS) }).then(
    ({ status }) => `Bearer ${status?.token}`,
    () => undefined,
  );
}

async function isAnswered(handle: Handler, { agent, url, accept }: KeptQuestion, caller: Caller): Promise<boolean> {
  const done = new AbortController();
  const headers = { accept: accept || undefined, 'user-agent': agent };
  const request = { ...ownRequest('GET', url, { signal: done.signal, caller, headers }), agent };
  try {
    return (await handle(request.verb === 'list' ? withQuery(request, { limit: '1' }) : request)).status < 500;
  } catch (error) {
    if (error instanceof StatusError) return false;
    throw error;
  } finally {
    done.abort();
  }
}

/** A network plugin reads each pod that it sets up. It will not ask again about one that has left the node. */
function isAboutAnotherPod({ url, kind }: KeptQuestion, pods: readonly Pod[]): boolean {
  const target = kind === 'get pods' && parseRequestInfo('GET', splitUrl(url)[0]).target;
  return target ? !pods.some(({ metadata }) => keyOf(metadata) === keyOf(target)) : false;
}
