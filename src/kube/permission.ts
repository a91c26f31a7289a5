import type { SubjectAccessReview } from 'kubernetes-types/authorization/v1.d.ts';
import type { Caller, Handler } from './handler.ts';
import { callJson } from './own-request.ts';

const REVIEW_TIMEOUT_MS = 30_000;

type AccessSpec = Omit<SubjectAccessReview['spec'], 'resourceAttributes'> & { resourceAttributes?: object };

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

function isAllowed(handle: Handler, verb: string, permission: Permission): Promise<boolean> {
  const { group, namespace, name, fieldSelector: rawSelector } = permission;
  const [resource, subresource] = permission.resource.split('/');
  const fieldSelector = rawSelector && { rawSelector };
  return reviewAccess(handle, {
    resourceAttributes: { verb, group, resource, subresource, namespace, name, fieldSelector },
  });
}

/** Asks the server whether `spec.user` may do something or, without one, whether the caller itself may. */
export async function reviewAccess(handle: Handler, spec: AccessSpec, caller?: Caller): Promise<boolean> {
  const url = `/apis/authorization.k8s.io/v1/${spec.user ? '' : 'self'}subjectaccessreviews`;
  const signal = AbortSignal.timeout(REVIEW_TIMEOUT_MS);
  const { status } = await callJson<SubjectAccessReview>(handle, 'POST', url, { json: { spec }, caller, signal });
  return status?.allowed === true;
}
