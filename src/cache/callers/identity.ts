import { hash } from 'node:crypto';
import type { UserInfo } from 'kubernetes-types/authentication/v1.d.ts';

export interface Identity {
  /** Equal for two tokens that the server authorises alike, so it outlives a rotation. */
  readonly owner: string;
  readonly user: string;
  /** The uid of the pod that the token is bound to. */
  readonly pod?: string;
}

export const NODE: Identity = { owner: 'node', user: 'node' };

/** These name one token or one pod. Any other extra, such as a scope, may narrow what a user can do. */
const PER_TOKEN_EXTRA = 'authentication.kubernetes.io/';

export function identityOf({ username = '', groups = [], extra = {} }: UserInfo): Identity | undefined {
  if (username === '' || username === 'system:anonymous') return undefined;
  const scopes = Object.entries(extra).filter(([key]) => !key.startsWith(PER_TOKEN_EXTRA));
  const digest = hash('sha256', JSON.stringify([username, groups.toSorted(), scopes.toSorted()]), 'base64url');
  return { owner: `${username}#${digest.slice(0, 22)}`, user: username, pod: extra[`${PER_TOKEN_EXTRA}pod-uid`]?.[0] };
}

export function accountUser(namespace: string, account: string): string {
  return `system:serviceaccount:${namespace}:${account}`;
}

/** What the server would say about a token of this account. */
export function accountIdentity(namespace: string, account: string, pod: string): Identity {
  const username = accountUser(namespace, account);
  return { ...(identityOf({ username, groups: groupsOf(username) }) as Identity), pod };
}

/** The groups that follow from a user's name: all of a service account's, and one of anybody else's. */
export function groupsOf(user: string): string[] {
  const namespace = /^system:serviceaccount:([^:]+):/.exec(user)?.[1];
  return [
    'system:authenticated',
    ...(namespace ? ['system:serviceaccounts', `system:serviceaccounts:${namespace}`] : []),
  ];
}

/** In milliseconds. Only for a token that the server has accepted: until then its claims prove nothing. */
export function expiryOf(authorization: string): number | undefined {
  try {
    const { exp } = JSON.parse(Buffer.from(authorization.split('.')[1] ?? '', 'base64url').toString());
    return typeof exp === 'number' ? exp * 1000 : undefined;
  } catch {
    return undefined;
  }
}
