import type { Permission } from '../kube/permission.ts';

/** As an operator would write it into a Role. */
export function describeRule({ group, resource, verbs, name, namespace }: Permission): string {
  const names = name ? `, resourceNames: [${name}]` : '';
  const where = namespace ? ` in namespace ${namespace}` : '';
  return `{apiGroups: ["${group}"], resources: [${resource}]${names}, verbs: [${verbs.join(', ')}]}${where}`;
}
