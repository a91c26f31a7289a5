import type { SelfSubjectAccessReview } from 'kubernetes-types/authorization/v1.d.ts';
import type { Handler } from './handler.ts';
import { callJson } from './own-request.ts';

const REVIEWS = '/apis/authorization.k8s.io/v1/selfsubjectaccessreviews';
const REVIEW_TIMEOUT_MS = 30_000;

export interface Permission {
  readonly verbs: readonly string[];
  readonly group: string;
  /** With its subresource, as RBAC spells it: `nodes/status`. */
  readonly resource: string;
  /** Everywhere, unless given. */
  readonly namespace?: string;
  readonly name?: string;
  readonly fieldSelector?: string;
}

/** Those that the server denies this process, each with only the verbs that it denies. */
export async function lacking<P extends Permission>(handle: Handler, permissions: readonly P[]): Promise<P[]> {
  const reviews = permissions.map(async (permission) => {
    const allowed = await Promise.all(permission.verbs.map((verb) => isAllowed(handle, verb, permission)));
    return { ...permission, verbs: permission.verbs.filter((_, i) => !allowed[i]) };
  });
  return (await Promise.all(reviews)).filter(({ verbs }) => verbs.length > 0);
}

async function isAllowed(handle: Handler, verb: string, permission: Permission): Promise<boolean> {
  const { group, namespace, name, fieldSelector: rawSelector } = permission;
  const [resource, subresource] = permission.resource.split('/');
  const fieldSelector = rawSelector && { rawSelector };
  const { status } = await callJson<SelfSubjectAccessReview>(handle, 'POST', REVIEWS, {
    json: { spec: { resourceAttributes: { verb, group, resource, subresource, namespace, name, fieldSelector } } },
    signal: AbortSignal.timeout(REVIEW_TIMEOUT_MS),
  });
  return status?.allowed === true;
}
