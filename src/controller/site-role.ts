import { isDeepStrictEqual } from 'node:util';
import type { PolicyRule, Role } from 'kubernetes-types/rbac/v1.d.ts';
import type { Informer } from '../client/informer.ts';
import { callJson } from '../kube/own-request.ts';
import { POOL_LABEL } from '../kube/site.ts';
import { type ControllerContext, inform } from './context.ts';
import { listNodes } from './node-state.ts';
import type { Pools } from './pools.ts';
import { namesFor } from './site-plans.ts';
import { WorkQueue } from './work-queue.ts';

export const SITE_ROLE = 'outpost-sites';
/** The Role names every pool, so a wave of new pools shares its writes. */
const WRITE_INTERVAL_MS = 1000;
const RECHECK_MS = 15_000;

interface KeptRole {
  readonly resourceVersion: string;
  readonly rules: readonly PolicyRule[];
}

/** Keeps the Role that lets nodes read the ConfigMaps of every pool, and no others. */
export class SiteRole {
  readonly queue: WorkQueue;
  readonly #context: ControllerContext;
  readonly #key: string;
  readonly #url: string;
  readonly #pools: Pools;
  readonly #onWrite: () => void;
  readonly #roles: Informer<KeptRole>;
  readonly #known: Set<string>;
  /** The Role's last version that this replica wrote or found right. */
  #accepted: string | undefined;
  #nextWriteAt = -Infinity;

  constructor(context: ControllerContext, namespace: string, pools: Pools, onWrite: () => void) {
    this.#context = context;
    this.#key = `${namespace}/${SITE_ROLE}`;
    this.#url = `/apis/rbac.authorization.k8s.io/v1/namespaces/${namespace}/roles`;
    this.#pools = pools;
    this.#onWrite = onWrite;
    this.#known = new Set(pools.names());
    this.queue = new WorkQueue(context, "let nodes read their sites' ConfigMaps", (_, signal) =>
      this.#reconcile(signal),
    );
    this.#roles = inform(context, {
      url: `${this.#url}?fieldSelector=metadata.name%3D${SITE_ROLE}`,
      encoding: 'json',
      read: ({ bytes, meta }): KeptRole => {
        const role: Role = JSON.parse(bytes.toString());
        return { resourceVersion: meta.resourceVersion, rules: role.rules ?? [] };
      },
      changed: (): void => this.queue.add(SITE_ROLE),
    });
  }

  /** Only a pool that appears or vanishes causes work. */
  poolsChanged(pools: Iterable<string>): void {
    for (const pool of pools) {
      const exists = this.#pools.get(pool).members.size > 0;
      if (exists === this.#known.has(pool)) continue;
      if (exists) this.#known.add(pool);
      else this.#known.delete(pool);
      if (this.#roles.listed) this.queue.add(SITE_ROLE);
    }
  }

  async #reconcile(signal: AbortSignal): Promise<void> {
    const { handle, clock, log } = this.#context;
    const early = this.#nextWriteAt - clock.now();
    if (early > 0) return this.queue.addAfter(SITE_ROLE, early);
    const role = this.#roles.items.get(this.#key);
    if (!role)
      return log.warn({ role: this.#key }, 'the Role for nodes is missing; apply config/controller-sites.yaml');

    const { resourceVersion } = role;
    const rules = rulesFor(this.#known);
    this.#accepted ??= resourceVersion;
    if (isDeepStrictEqual(rules, role.rules)) {
      this.#accepted = resourceVersion;
      return;
    }
    this.#nextWriteAt = clock.now() + WRITE_INTERVAL_MS;
    if (resourceVersion !== this.#accepted) {
      // Another replica may have written it, knowing of pools that this one has not seen yet.
      const listed = await listNodes(this.#context, POOL_LABEL, signal);
      const right = rulesFor([...listed.values()].flatMap(({ pool }) => pool ?? []));
      if (!isDeepStrictEqual(rules, right)) return this.queue.addAfter(SITE_ROLE, RECHECK_MS);
    }
    const written = await callJson<Role>(handle, 'PATCH', `${this.#url}/${SITE_ROLE}`, {
      signal,
      headers: { 'content-type': 'application/merge-patch+json' },
      json: { metadata: { resourceVersion }, rules },
    });
    this.#accepted = written.metadata?.resourceVersion;
    this.#onWrite();
  }
}

function rulesFor(pools: Iterable<string>): PolicyRule[] {
  const resourceNames = namesFor(pools);
  // A rule without names would cover every ConfigMap.
  if (resourceNames.length === 0) return [];
  return [{ apiGroups: [''], resources: ['configmaps'], resourceNames, verbs: ['list', 'watch'] }];
}
