import { counter, gauge, type Metric, type Observable } from '../base/telemetry.ts';
import type { Informer } from '../client/informer.ts';
import { type Assessment, assess } from '../fleet/assessment.ts';
import { fleetMetrics } from '../fleet/metrics.ts';
import { lacking, type Permission } from '../kube/permission.ts';
import { AUTONOMY_PERMISSIONS, AutonomyController } from './autonomy.ts';
import { type ControllerContext, inform } from './context.ts';
import { DaemonSetStrategies, STRATEGY_PERMISSIONS } from './daemonsets/strategies.ts';
import { NodeEvents } from './node-events.ts';
import { NODES, type NodeState, readNode } from './node-state.ts';
import { Pools } from './pools.ts';
import { Releaser } from './releaser.ts';
import { describeRule } from './rules.ts';
import { SiteController } from './sites.ts';

export interface ControllerOptions {
  /** Of the sites' ConfigMaps. */
  readonly namespace: string;
  readonly hubAddresses: readonly string[];
  readonly approveServingCerts: boolean;
  readonly daemonsetStrategies?: boolean;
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
  await requirePermissions(context, [
    ...AUTONOMY_PERMISSIONS,
    ...(certificates?.APPROVER_PERMISSIONS ?? []),
    ...(options.daemonsetStrategies ? STRATEGY_PERMISSIONS : []),
  ]);
  const pools = new Pools();
  const events = new NodeEvents(context);
  const nodes: Informer<NodeState> = inform(context, { url: NODES, read: readNode, changed: nodesChanged });
  const releaser: Releaser = new Releaser(context, pools, events, (name) => autonomy.checkPodsOn(name));
  const autonomy = new AutonomyController(
    context,
    {
      get: (name): NodeState | undefined => nodes.items.get(name),
      isReleased: (name): boolean => releaser.isReleased(name),
    },
    events,
  );
  const sites = new SiteController(context, options.namespace, pools);
  const approver = certificates && new certificates.Approver(context, options.hubAddresses);
  const strategies = options.daemonsetStrategies ? new DaemonSetStrategies(context, nodes) : undefined;
  const queues = [
    autonomy.patches,
    events.posts,
    ...(approver ? [approver.reviews] : []),
    ...(strategies?.queues ?? []),
  ];

  function nodesChanged(
    items: ReadonlyMap<string, NodeState>,
    before: ReadonlyMap<string, NodeState | undefined>,
  ): void {
    const touched = pools.update(items, before, context.clock.now());
    for (const [name, was] of before) {
      releaser.nodeChanged(name, was, items.get(name));
      autonomy.nodeChanged(name, was, items.get(name));
    }
    for (const pool of touched) releaser.poolChanged(pool);
    sites.poolsChanged(touched);
    strategies?.nodesChanged();
  }

  function report(): ControllerReport {
    const byAutonomy = { on: 0, off: 0, malformed: 0 };
    for (const node of nodes.items.values()) byAutonomy[node.autonomy.state]++;
    return {
      ready: nodes.listed && autonomy.pods.listed && (approver?.pending.listed ?? true) && (strategies?.listed ?? true),
      nodes: byAutonomy,
      pods: autonomy.pods.items.size,
      waiting: queues.reduce((sum, queue) => sum + queue.size, sites.waiting),
    };
  }

  function fleet(): Assessment[] {
    const date = context.clock.date();
    return Array.from(nodes.items, ([name, { facts, tainted }]) =>
      assess(name, facts, tainted ? autonomy.tolerationsOn(name) : undefined, date),
    );
  }

  function metrics(): Metric[] {
    const { ready, nodes, pods, waiting } = report();
    const failures = [...queues, releaser.decisions].reduce((sum, queue) => sum + queue.failures, sites.failures);
    const byAutonomy = Object.entries(nodes).map(([state, value]) => ({ labels: { autonomy: state }, value }));
    return [
      gauge('outpost_controller_nodes', 'Nodes, by their autonomy.', byAutonomy),
      gauge('outpost_controller_pods', 'Pods whose tolerations are followed.', pods),
      gauge('outpost_controller_waiting', 'Objects that wait for a write.', waiting),
      counter('outpost_controller_pod_writes_total', "Changes of a pod's tolerations.", autonomy.patched),
      counter('outpost_controller_failures_total', 'Writes that failed, and are tried again.', failures),
      counter('outpost_controller_releases_total', 'Nodes taken for dead, whose autonomy ended.', releaser.releases),
      ...(strategies?.metrics() ?? []),
      gauge('outpost_controller_sites_enabled', 'Whether it keeps rosters and leaders.', Number(sites.enabled)),
      counter('outpost_controller_site_writes_total', "Writes of the sites' ConfigMaps and Role.", sites.writes),
      counter('outpost_controller_csrs_approved_total', 'Serving CSRs approved.', approver?.approved ?? 0),
      counter(
        'outpost_controller_csrs_ignored_total',
        "Serving CSRs left alone, as not a hub's.",
        approver?.ignored ?? 0,
      ),
      // Half a fleet would look like good news.
      ...(ready ? fleetMetrics(fleet()) : []),
    ];
  }

  return { report, metrics };
}

/** Throws an error that names each missing rule: a controller that runs without one fails where nobody looks. */
async function requirePermissions({ handle }: ControllerContext, permissions: readonly Permission[]): Promise<void> {
  const missing = (await lacking(handle, permissions)).map(describeRule);
  if (missing.length > 0) throw new Error(`the controller's account lacks these RBAC rules: ${missing.join('; ')}`);
}
