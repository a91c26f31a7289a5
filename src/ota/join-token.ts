import type { Credentials } from '../host/credentials/credentials.ts';
import { isBootstrapToken } from '../kube/credentials.ts';
import type { Handler } from '../kube/handler.ts';
import { reviewAccess } from '../kube/permission.ts';
import { StatusError } from '../kube/status.ts';

const MAY_ASK = { verb: 'create', group: 'certificates.k8s.io', resource: 'certificatesigningrequests' };

/** Takes the body of `/v1/token`, and returns what to tell the caller. No message ever quotes the token. */
export async function takeJoinToken(body: string, credentials: Credentials, send: Handler): Promise<string> {
  const token = tokenIn(body);
  // With no CA known yet this fails as offline. So a token never chooses which cluster the hub trusts.
  const caller = { kind: 'token', authorization: `Bearer ${token}` } as const;
  const allowed = await reviewAccess(send, { resourceAttributes: MAY_ASK }, caller).catch((error) => {
    if (!(error instanceof StatusError && error.status.code === 401)) throw error;
    throw new StatusError(400, 'BadRequest', 'the API server refuses this bootstrap token, which may have expired');
  });
  if (!allowed) throw new StatusError(400, 'BadRequest', 'this bootstrap token may not ask for a certificate');
  return credentials.recoverWith(token)
    ? 'Asking for a certificate with this token'
    : 'The node needs no new certificate, so the token was not used';
}

function tokenIn(body: string): string {
  try {
    const { jointoken } = JSON.parse(body);
    if (typeof jointoken === 'string' && isBootstrapToken(jointoken)) return jointoken;
  } catch {
    // The parser's own message would quote the body.
  }
  const expected = '{"jointoken":"TOKEN"}, with 6 letters or digits, a dot, and 16 more';
  throw new StatusError(400, 'BadRequest', `the body must be ${expected}`);
}
