import type { Handler } from '../kube/handler.ts';
import type { Pod } from '../kube/objects.ts';
import { lacking, type Permission } from '../kube/permission.ts';
import { qualifiedName, type Resource } from '../kube/request.ts';
import { type Finding, fail, orOk, shipped, warn } from './finding.ts';

export interface Need extends Permission {
  /** What is lost without it. */
  readonly feature: string;
  /** The role in config/rbac.yaml that grants it. Absent for what every node may do. */
  readonly role?: string;
}

export interface PermissionSettings {
  readonly nodeName: string;
  readonly namespace: string;
  readonly poolScopeResources: readonly Resource[];
  readonly enablePoolServiceTopology: boolean;
}

const READ = ['list', 'watch'];

/** Everything that the hub asks of the API server as the node, for itself or for kubelet. */
export function permissionsFor(settings: PermissionSettings, pods: readonly Pod[]): Need[] {
  const { nodeName: name, namespace } = settings;
  // A node gets tokens only for the accounts of its own pods.
  const pod = pods.find(({ spec }) => spec?.serviceAccountName);
  const account = pod && { namespace: pod.metadata?.namespace, name: pod.spec?.serviceAccountName };
  const group = '';
  const lease = { group: 'coordination.k8s.io', resource: 'leases', namespace: 'kube-node-lease', name };
  const rows: (Need | false | undefined)[] = [
    { verbs: ['get', ...READ], group, resource: 'nodes', name, feature: "kubelet, and the node's pool" },
    { verbs: ['patch'], group, resource: 'nodes', name, feature: 'annotate-node' },
    { verbs: ['patch'], group, resource: 'nodes/status', name, feature: "the node's status" },
    { verbs: ['get', 'update'], ...lease, feature: "the node's heartbeat" },
    { verbs: READ, group, resource: 'pods', fieldSelector: `spec.nodeName=${name}`, feature: 'kubelet' },
    { verbs: ['patch'], group, resource: 'pods/status', feature: "pods' status, and localendpoints" },
    { verbs: ['get', ...READ], group, resource: 'services', feature: 'kubelet, and the filters for Services' },
    { verbs: ['create', 'patch'], group, resource: 'events', feature: 'the delivery of Events after an outage' },
    account && { verbs: ['create'], group, resource: 'serviceaccounts/token', ...account, feature: "pods' tokens" },
    {
      verbs: ['create', 'get'],
      group: 'certificates.k8s.io',
      resource: 'certificatesigningrequests',
      feature: 'the renewal of certificates',
    },
    { verbs: ['create'], group: 'authentication.k8s.io', resource: 'selfsubjectreviews', feature: 'caching for pods' },
    {
      verbs: READ,
      group,
      resource: 'configmaps',
      namespace,
      name: 'yurt-hub-cfg',
      feature: 'the settings in yurt-hub-cfg',
      role: 'outpost-settings',
    },
    ...settings.poolScopeResources
      .filter((shared) => qualifiedName(shared) !== 'services')
      .map(({ group, resource }) => ({ verbs: READ, group, resource, feature: 'one shared watch', role: 'outpost' })),
    settings.enablePoolServiceTopology && {
      verbs: READ,
      group,
      resource: 'nodes',
      feature: 'Service topology by pool',
      role: 'outpost-pools',
    },
  ];
  return rows.filter((row) => typeof row === 'object');
}

/** The shipped file binds every role but the one for pools. */
export function grant(role?: string): string {
  const apply = `run \`kubectl apply -f ${shipped('rbac.yaml')}\``;
  if (role !== 'outpost-pools') return apply;
  return `${apply} and \`kubectl create clusterrolebinding ${role} --clusterrole=${role} --group=system:nodes\``;
}

export async function checkPermissions(send: Handler, needs: readonly Need[]): Promise<Finding[]> {
  const problems = (await lacking(send, needs)).map((need) => {
    const { verbs, name, feature, role } = need;
    const message = `the node may not ${verbs.join(' or ')} ${qualifiedName(need)}${name ? ` ${name}` : ''}; that is needed for ${feature}`;
    return role
      ? warn('permissions', message, grant(role))
      : fail('permissions', message, "give the hub the node's own credentials, and the API server the Node authorizer");
  });
  return orOk(problems, 'permissions', 'the node has all that the hub uses');
}
