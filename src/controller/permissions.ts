import type { SelfSubjectAccessReview } from 'kubernetes-types/authorization/v1.d.ts';
import { callJson } from '../kube/own-request.ts';
import type { Context } from './mirror.ts';

export interface Permission {
  readonly group?: string;
  /** As RBAC spells it: `pods`, or `nodes/status`. */
  readonly resource: string;
  readonly verbs: readonly string[];
  readonly name?: string;
  /** Everywhere, unless given. */
  readonly namespace?: string;
}

const REVIEWS = '/apis/authorization.k8s.io/v1/selfsubjectaccessreviews';
const REVIEW_TIMEOUT_MS = 30_000;

/** Throws an error that names each missing rule: a controller that runs without one fails where nobody looks. */
export async function requirePermissions({ handle }: Context, permissions: readonly Permission[]): Promise<void> {
  const missing: string[] = [];
  for (const permission of permissions) {
    const { group = '', name, namespace } = permission;
    const [resource, subresource] = permission.resource.split('/');
    const verbs: string[] = [];
    for (const verb of permission.verbs) {
      const { status } = await callJson<SelfSubjectAccessReview>(handle, 'POST', REVIEWS, {
        json: { spec: { resourceAttributes: { group, resource, subresource, name, namespace, verb } } },
        signal: AbortSignal.timeout(REVIEW_TIMEOUT_MS),
      });
      if (!status?.allowed) verbs.push(verb);
    }
    if (verbs.length > 0) missing.push(describe({ ...permission, verbs }));
  }
  if (missing.length > 0) throw new Error(`the controller's account lacks these RBAC rules: ${missing.join('; ')}`);
}

function describe({ group = '', resource, verbs, name, namespace }: Permission): string {
  const names = name ? `, resourceNames: [${name}]` : '';
  const where = namespace ? ` in namespace ${namespace}` : '';
  return `{apiGroups: ["${group}"], resources: [${resource}]${names}, verbs: [${verbs.join(', ')}]}${where}`;
}
