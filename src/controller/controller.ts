import { counter, gauge, type Metric, type Observable } from '../base/telemetry.ts';
import { lacking, type Permission } from '../kube/permission.ts';
import { AUTONOMY_PERMISSIONS, AutonomyController } from './autonomy.ts';
import type { ControllerContext } from './context.ts';

export interface ControllerOptions {
  readonly hubAddresses: readonly string[];
  readonly approveServingCerts: boolean;
}

export interface ControllerReport {
  /** It has seen the whole cluster once. */
  readonly ready: boolean;
  /** By the state of their autonomy. */
  readonly nodes: Record<'on' | 'off' | 'malformed', number>;
  readonly pods: number;
  readonly waiting: number;
}

/** Checks the permissions, then runs until the context's signal aborts. */
export async function startController(
  context: ControllerContext,
  options: ControllerOptions,
): Promise<Observable<ControllerReport>> {
  const certificates = options.approveServingCerts ? await import('./approver.ts') : undefined;
  await requirePermissions(context, [...AUTONOMY_PERMISSIONS, ...(certificates?.APPROVER_PERMISSIONS ?? [])]);
  const autonomy = new AutonomyController(context);
  const approver = certificates && new certificates.Approver(context, options.hubAddresses);
  const queues = [autonomy.patches, autonomy.warnings, ...(approver ? [approver.reviews] : [])];

  function report(): ControllerReport {
    const nodes = { on: 0, off: 0, malformed: 0 };
    for (const node of autonomy.nodes.items.values()) nodes[node.autonomy.state]++;
    return {
      ready: autonomy.nodes.listed && autonomy.pods.listed && (approver?.pending.listed ?? true),
      nodes,
      pods: autonomy.pods.items.size,
      waiting: queues.reduce((sum, queue) => sum + queue.size, 0),
    };
  }

  function metrics(): Metric[] {
    const { nodes, pods, waiting } = report();
    const failures = queues.reduce((sum, queue) => sum + queue.failures, 0);
    const byAutonomy = Object.entries(nodes).map(([state, value]) => ({ labels: { autonomy: state }, value }));
    return [
      gauge('outpost_controller_nodes', 'Nodes, by their autonomy.', byAutonomy),
      gauge('outpost_controller_pods', 'Pods whose tolerations are followed.', pods),
      gauge('outpost_controller_waiting', 'Objects that wait for a write.', waiting),
      counter('outpost_controller_pod_writes_total', "Changes of a pod's tolerations.", autonomy.patched),
      counter('outpost_controller_failures_total', 'Writes that failed, and are tried again.', failures),
      counter('outpost_controller_csrs_approved_total', 'Serving CSRs approved.', approver?.approved ?? 0),
      counter(
        'outpost_controller_csrs_ignored_total',
        "Serving CSRs left alone, as not a hub's.",
        approver?.ignored ?? 0,
      ),
    ];
  }

  return { report, metrics };
}

/** Throws an error that names each missing rule: a controller that runs without one fails where nobody looks. */
async function requirePermissions({ handle }: ControllerContext, permissions: readonly Permission[]): Promise<void> {
  const missing = (await lacking(handle, permissions)).map(describe);
  if (missing.length > 0) throw new Error(`the controller's account lacks these RBAC rules: ${missing.join('; ')}`);
}

function describe({ group, resource, verbs, name, namespace }: Permission): string {
  const names = name ? `, resourceNames: [${name}]` : '';
  const where = namespace ? ` in namespace ${namespace}` : '';
  return `{apiGroups: ["${group}"], resources: [${resource}]${names}, verbs: [${verbs.join(', ')}]}${where}`;
}
