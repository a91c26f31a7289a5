import { isDeepStrictEqual } from 'node:util';
import type { ConfigMap } from 'kubernetes-types/core/v1.d.ts';
import type { Informer } from '../client/informer.ts';
import { callJson } from '../kube/own-request.ts';
import { fields } from '../wire/fields.ts';
import type { RawObject } from '../wire/raw-object.ts';
import { type ControllerContext, inform } from './context.ts';
import { listNodes } from './node-state.ts';
import { isCurrent, type Pools } from './pools.ts';
import { type Data, namesFor, parseName } from './site-plans.ts';
import { WorkQueue } from './work-queue.ts';

const MANAGED_BY = 'app.kubernetes.io/managed-by';
const MANAGER = 'outpost-controller';
const RECHECK_MS = 5000;

interface KeptConfigMap {
  readonly resourceVersion: string;
  readonly labels: Data;
  readonly annotations: Data;
  readonly data: Data;
}

const configMapFields = fields<ConfigMap>(['metadata.labels', 'metadata.annotations', 'data']);

/** Keeps each pool's roster and list of leaders. */
export class SiteConfigMaps {
  readonly queue: WorkQueue;
  readonly #context: ControllerContext;
  readonly #namespace: string;
  readonly #url: string;
  readonly #pools: Pools;
  readonly #onWrite: () => void;
  readonly #configMaps: Informer<KeptConfigMap>;
  /** Those that have changed since this replica last found them right. */
  readonly #changed = new Set<string>();

  constructor(context: ControllerContext, namespace: string, pools: Pools, onWrite: () => void) {
    this.#context = context;
    this.#namespace = namespace;
    this.#url = `/api/v1/namespaces/${namespace}/configmaps`;
    this.#pools = pools;
    this.#onWrite = onWrite;
    this.queue = new WorkQueue(context, "write a site's ConfigMap", (name, signal) => this.#reconcile(name, signal));
    let first = true;
    this.#configMaps = inform(context, {
      url: this.#url,
      read: readConfigMap,
      changed: (_, before): void => {
        for (const key of before.keys()) {
          const name = key.slice(namespace.length + 1);
          if (!first) this.#changed.add(name);
          this.queue.add(name);
        }
        if (first) this.poolsChanged(pools.names());
        first = false;
      },
    });
  }

  poolsChanged(pools: Iterable<string>): void {
    if (this.#configMaps.listed) for (const name of namesFor(pools)) this.queue.add(name);
  }

  async #reconcile(name: string, signal: AbortSignal): Promise<void> {
    const parsed = parseName(name);
    if (!parsed) return;
    const { kind, pool } = parsed;
    const current = this.#configMaps.items.get(`${this.#namespace}/${name}`);
    if (current && current.labels[MANAGED_BY] !== MANAGER) return void this.#changed.delete(name);

    const now = this.#context.clock.now();
    const nodes = kind.nodes(this.#pools.get(pool));
    const { data, validUntil = Infinity } = kind.plan(nodes, current?.data, now);
    const labels = { ...current?.labels, ...kind.labels(name), [MANAGED_BY]: MANAGER };
    if (isDeepStrictEqual(data, current?.data) && (!current || isDeepStrictEqual(labels, current.labels))) {
      this.#changed.delete(name);
      if (validUntil < Infinity) this.queue.addAfter(name, validUntil - now);
      return;
    }
    if (this.#changed.has(name)) {
      // Another replica may have written it, knowing of nodes that this one has not seen yet.
      const planned = new Map(nodes);
      const listed = await listNodes(this.#context, kind.selector(pool), signal);
      if (!isCurrent(planned, listed)) return this.queue.addAfter(name, RECHECK_MS);
    }
    await this.#write(name, current, data && { labels, data }, signal);
    this.#onWrite();
  }

  /** The server refuses each of these if the ConfigMap is no longer `current`. */
  async #write(
    name: string,
    current: KeptConfigMap | undefined,
    wanted: { labels: Data; data: Data } | undefined,
    signal: AbortSignal,
  ): Promise<void> {
    const { handle } = this.#context;
    const { resourceVersion, annotations } = current ?? {};
    const json = wanted
      ? { metadata: { name, resourceVersion, annotations, labels: wanted.labels }, data: wanted.data }
      : { preconditions: { resourceVersion } };
    if (current) await callJson(handle, wanted ? 'PUT' : 'DELETE', `${this.#url}/${name}`, { signal, json });
    else await callJson(handle, 'POST', this.#url, { signal, json });
  }
}

function readConfigMap(object: RawObject): KeptConfigMap | undefined {
  const { name, resourceVersion } = object.meta;
  if (!parseName(name)) return undefined;
  const { metadata, data } = configMapFields.read(object);
  return {
    resourceVersion,
    labels: { ...metadata?.labels },
    annotations: { ...metadata?.annotations },
    data: { ...data },
  };
}
