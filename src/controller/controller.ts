import type { Metric, Observable } from '../base/telemetry.ts';
import { AUTONOMY_PERMISSIONS, AutonomyController } from './autonomy.ts';
import type { Context } from './mirror.ts';
import { requirePermissions } from './permissions.ts';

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
  context: Context,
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
      { name: 'outpost_controller_nodes', help: 'Nodes, by their autonomy.', type: 'gauge', samples: byAutonomy },
      metric('pods', 'Pods whose tolerations are followed.', pods),
      metric('waiting', 'Objects that wait for a write.', waiting),
      metric('pod_writes_total', "Changes of a pod's tolerations.", autonomy.patched),
      metric('failures_total', 'Writes that failed, and are tried again.', failures),
      metric('csrs_approved_total', 'Serving CSRs approved.', approver?.approved ?? 0),
      metric('csrs_ignored_total', "Serving CSRs left alone, as not a hub's.", approver?.ignored ?? 0),
    ];
  }

  return { report, metrics };
}

function metric(name: string, help: string, value: number): Metric {
  const type = name.endsWith('_total') ? 'counter' : 'gauge';
  return { name: `outpost_controller_${name}`, help, type, samples: [{ value }] };
}
