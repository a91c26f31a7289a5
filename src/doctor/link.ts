import { validityOf } from '../host/pki/key-pair.ts';
import { readBody } from '../kube/body.ts';
import type { CredentialSource } from '../kube/credentials.ts';
import { type Handler, header } from '../kube/handler.ts';
import { callJson, ownRequest } from '../kube/own-request.ts';
import { type Finding, fail, ok, warn } from './finding.ts';

const DAY_MS = 86_400_000;
/** kubelet renews a certificate with a tenth of its life left at the latest. */
const OVERDUE_SHARE = 0.1;
/** An issued certificate is dated five minutes back, so a clock that is further behind takes it for premature. */
const MAX_SKEW_SECONDS = 60;
const SET_CLOCK = 'set the time, and keep it with NTP or a battery-backed clock';

/** Whether the API server answers, and how far its clock is from ours. */
export async function checkLink(
  send: Handler,
  signal: AbortSignal,
  now: () => number,
): Promise<{ online: boolean; findings: Finding[] }> {
  try {
    const started = now();
    // Anonymous, so that bad credentials are not taken for a bad link. A 401 is an answer too.
    const response = await send(ownRequest('GET', '/version', { signal, caller: { kind: 'anonymous' } }));
    const ahead = Math.round((now() - Date.parse(header(response.headers, 'date'))) / 1000);
    await readBody(response.body, 1 << 20);
    const clock =
      Math.abs(ahead) > MAX_SKEW_SECONDS
        ? warn('clock', `it is ${Math.abs(ahead)} s ${ahead > 0 ? 'ahead of' : 'behind'} the API server's`, SET_CLOCK)
        : ok('clock', "it agrees with the API server's");
    return { online: true, findings: [ok('link', `the API server answered in ${now() - started} ms`), clock] };
  } catch (error) {
    const fix = 'check the uplink, server-addr and HTTPS_PROXY; permissions and the clock are not checked until then';
    return { online: false, findings: [warn('link', (error as Error).message, fix)] };
  }
}

export async function checkCredentials(credentials: CredentialSource, now: number): Promise<Finding> {
  const { cert } = await credentials.current();
  if (!cert) return ok('credentials', 'the node has a token');
  const { from, to } = validityOf(cert);
  const days = Math.floor((to - now) / DAY_MS);
  if (now < from)
    return fail('clock', `it says ${new Date(now).toISOString()}, before the node's certificate`, SET_CLOCK);
  if (to - now < (to - from) * OVERDUE_SHARE) {
    const fix = "turn on kubelet's rotateCertificates, and look for its request in `kubectl get csr`";
    return warn('credentials', `the node's certificate ends in ${days} days, and has not been renewed`, fix);
  }
  return ok('credentials', `the node's certificate has ${days} days left; a longer outage needs a new one`);
}

/** Whether the server takes the credentials for this node's. */
export async function checkIdentity(send: Handler, nodeName: string, signal: AbortSignal): Promise<Finding> {
  const { status } = await callJson<{ status: { userInfo: { username: string } } }>(
    send,
    'POST',
    '/apis/authentication.k8s.io/v1/selfsubjectreviews',
    { signal, json: {} },
  );
  const user = status.userInfo.username;
  if (user === `system:node:${nodeName}`) return ok('identity', `the API server knows the hub as ${user}`);
  const message = `the API server knows the hub as ${user}, not as system:node:${nodeName}`;
  return warn('identity', message, "set kubeconfig to kubelet's own, and node-name to the Node's name");
}
