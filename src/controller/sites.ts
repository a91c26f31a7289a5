import { setTimeout as sleep } from 'node:timers/promises';
import { type BackOff, backOff } from '../base/back-off.ts';
import { lacking, type Permission } from '../kube/permission.ts';
import type { ControllerContext } from './context.ts';
import type { Pools } from './pools.ts';
import { describeRule } from './rules.ts';
import { SiteConfigMaps } from './site-config-maps.ts';
import { objectionToPool } from './site-plans.ts';
import { SITE_ROLE, SiteRole } from './site-role.ts';
import type { WorkQueue } from './work-queue.ts';

/** Soon after the start, when an operator is likely to be applying manifests, and then at leisure. */
const PERMISSION_CHECKS: BackOff = { firstMs: 1000, longestMs: 30_000, factor: 1.5 };

function sitePermissions(namespace: string): Permission[] {
  const group = 'rbac.authorization.k8s.io';
  return [
    { group: '', resource: 'configmaps', verbs: ['list', 'watch', 'create', 'update', 'delete'], namespace },
    { group, resource: 'roles', verbs: ['list', 'watch', 'patch'], name: SITE_ROLE, namespace },
  ];
}

interface Running {
  readonly configMaps: SiteConfigMaps;
  readonly role: SiteRole;
  readonly stop: AbortController;
}

/** Keeps what the hubs of each site read, for as long as the controller has the optional permissions for that. */
export class SiteController {
  writes = 0;
  readonly #context: ControllerContext;
  readonly #namespace: string;
  readonly #pools: Pools;
  readonly #loggedPools = new Set<string>();
  #running: Running | undefined;
  #started = false;
  #pastFailures = 0;

  constructor(context: ControllerContext, namespace: string, pools: Pools) {
    this.#context = context;
    this.#namespace = namespace;
    this.#pools = pools;
  }

  get enabled(): boolean {
    return this.#running !== undefined;
  }

  get waiting(): number {
    return this.#queues.reduce((sum, queue) => sum + queue.size, 0);
  }

  get failures(): number {
    return this.#queues.reduce((sum, queue) => sum + queue.failures, this.#pastFailures);
  }

  get #queues(): WorkQueue[] {
    return this.#running ? [this.#running.configMaps.queue, this.#running.role.queue] : [];
  }

  /** The first call says that the nodes have been listed. Until then, every pool would seem to be empty. */
  poolsChanged(pools: ReadonlySet<string>): void {
    if (!this.#started) void this.#followPermissions();
    this.#started = true;
    if (!this.#running) return;
    this.#logObjections(pools);
    this.#running.configMaps.poolsChanged(pools);
    this.#running.role.poolsChanged(pools);
  }

  async #followPermissions(): Promise<void> {
    const { handle, log, signal } = this.#context;
    let permitted: boolean | undefined;
    for (let checks = 1; !signal.aborted; checks++) {
      // If the server cannot be asked, things stay as they are. The informers log that it is out of reach.
      const missing = await lacking(handle, sitePermissions(this.#namespace)).catch(() => undefined);
      if (missing && permitted !== (missing.length === 0)) {
        permitted = missing.length === 0;
        if (permitted) {
          this.#start();
          log.info({ namespace: this.#namespace }, "keeping the sites' rosters and leaders");
        } else {
          this.#stop();
          const lacks = missing.map(describeRule).join('; ');
          log.info({ lacks }, 'keeping no rosters or leaders; for those, apply config/controller-sites.yaml');
        }
      }
      await sleep(backOff(PERMISSION_CHECKS, checks), undefined, { signal }).catch(() => {});
    }
  }

  #start(): void {
    const stop = new AbortController();
    const context = { ...this.#context, signal: AbortSignal.any([this.#context.signal, stop.signal]) };
    const onWrite = (): void => void this.writes++;
    this.#running = {
      configMaps: new SiteConfigMaps(context, this.#namespace, this.#pools, onWrite),
      role: new SiteRole(context, this.#namespace, this.#pools, onWrite),
      stop,
    };
    this.#logObjections(this.#pools.names());
  }

  #stop(): void {
    this.#pastFailures = this.failures;
    this.#running?.stop.abort();
    this.#running = undefined;
    this.#loggedPools.clear();
  }

  #logObjections(pools: Iterable<string>): void {
    for (const pool of pools) {
      const objection = objectionToPool(pool, this.#pools.get(pool));
      if (objection === undefined) this.#loggedPools.delete(pool);
      else if (!this.#loggedPools.has(pool)) {
        this.#loggedPools.add(pool);
        this.#context.log.warn({ pool, objection }, 'a pool gets no roster');
      }
    }
  }
}
