import { hash } from 'node:crypto';
import type { UserInfo } from 'kubernetes-types/authentication/v1.d.ts';

export interface Principal {
  /** The id under which its views are kept. It is equal for all tokens with the same user, UID, groups and scopes. */
  readonly owner: string;
  readonly user: string;
  /** "" for a user that has none. Absent in a record of version 0.1.0, until its token is next seen. */
  readonly uid?: string;
  /** The uid of the pod that the token is bound to. */
  readonly pod?: string;
}

export const NODE: Principal = { owner: 'node', user: 'node', uid: '' };

/** These name one token or one pod. Any other extra, such as a scope, may narrow what a user can do. */
const PER_TOKEN_EXTRA = 'authentication.kubernetes.io/';

export function principalOf({ username = '', uid = '', groups = [], extra = {} }: UserInfo): Principal | undefined {
  if (username === '' || username === 'system:anonymous') return undefined;
  const scopes = Object.entries(extra).filter(([key]) => !key.startsWith(PER_TOKEN_EXTRA));
  const digest = hash('sha256', JSON.stringify([username, groups.toSorted(), scopes.toSorted()]), 'base64url');
  const owner = withUid(`${username}#${digest.slice(0, 22)}`, uid);
  return { owner, user: username, uid, pod: extra[`${PER_TOKEN_EXTRA}pod-uid`]?.[0] };
}

/** An account that is created again under an old name has another UID, and so another `owner`. */
export function withUid(owner: string, uid: string): string {
  return uid === '' ? owner : `${owner}#${uid}`;
}

export function userOf(owner: string): string {
  return owner.split('#')[0] as string;
}

export function accountUser(namespace: string, account: string): string {
  return `system:serviceaccount:${namespace}:${account}`;
}

export function isAccount(user: string): boolean {
  return user.startsWith('system:serviceaccount:');
}

/** What the server would say about a token of this account. */
export function accountPrincipal(namespace: string, account: string, pod: string | undefined, uid = ''): Principal {
  const username = accountUser(namespace, account);
  return { ...(principalOf({ username, uid, groups: groupsOf(username) }) as Principal), pod };
}

/** The groups that follow from a user's name: all of a service account's, and one of anybody else's. */
export function groupsOf(user: string): string[] {
  const namespace = /^system:serviceaccount:([^:]+):/.exec(user)?.[1];
  return [
    'system:authenticated',
    ...(namespace ? ['system:serviceaccounts', `system:serviceaccounts:${namespace}`] : []),
  ];
}

export interface Claims {
  /** In milliseconds. */
  readonly expires?: number;
  /** The service account's, or "". */
  readonly uid: string;
  readonly user?: string;
  /** The uid of the pod that it is bound to. */
  readonly pod?: string;
}

/** Only for a token that the server has issued or accepted: until then its claims prove nothing. */
export function claimsOf(authorization: string): Claims {
  try {
    const claims = JSON.parse(Buffer.from(authorization.split('.')[1] ?? '', 'base64url').toString());
    const uid =
      claims['kubernetes.io']?.serviceaccount?.uid ?? claims['kubernetes.io/serviceaccount/service-account.uid'];
    const expires = typeof claims.exp === 'number' ? claims.exp * 1000 : undefined;
    return { expires, uid: String(uid ?? ''), user: claims.sub, pod: claims['kubernetes.io']?.pod?.uid };
  } catch {
    return { uid: '' };
  }
}
