import { lacking, type Permission } from '../kube/permission.ts';
import type { Context } from './mirror.ts';

/** Throws an error that names each missing rule: a controller that runs without one fails where nobody looks. */
export async function requirePermissions({ handle }: Context, permissions: readonly Permission[]): Promise<void> {
  const missing = (await lacking(handle, permissions)).map(describe);
  if (missing.length > 0) throw new Error(`the controller's account lacks these RBAC rules: ${missing.join('; ')}`);
}

function describe({ group, resource, verbs, name, namespace }: Permission): string {
  const names = name ? `, resourceNames: [${name}]` : '';
  const where = namespace ? ` in namespace ${namespace}` : '';
  return `{apiGroups: ["${group}"], resources: [${resource}]${names}, verbs: [${verbs.join(', ')}]}${where}`;
}
