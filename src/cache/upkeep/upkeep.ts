import type { Handler } from '../../kube/handler.ts';
import type { Log } from '../../telemetry.ts';
import type { Callers } from '../callers/callers.ts';
import { accountUser, NODE } from '../callers/identity.ts';
import type { RelistPace } from '../recording/relist-pace.ts';
import type { Store } from '../store/store.ts';
import type { View } from '../views/view.ts';
import type { Views } from '../views/views.ts';
import { Arrivals } from './arrivals.ts';
import { type Need, nameOfNeed, needsOf, type PodNeeds } from './needs.ts';
import type { NodePods } from './node-pods.ts';
import { type Cached, withNeedsBehind } from './pod-needs.ts';
import { Refresher } from './refresher.ts';
import {
  hasExpired,
  isReliedOn,
  keptForNextBoot,
  MAX_VIEWS,
  MAX_VIEWS_PER_CALLER,
  overLimit,
  type Reliance,
} from './retention.ts';

/** Each view's copy on disk is checked this often. */
const VERIFY_SECONDS = 3600;

export interface UpkeepContext {
  readonly store: Store;
  readonly views: Views;
  readonly pods: NodePods;
  readonly callers: Callers;
  readonly pace: RelistPace;
  readonly recorded: Handler;
  readonly cached: Cached;
  readonly maxBytes: number;
  readonly log: Log;
}

/** Keeps what the node needs, and lets the rest go. */
export class Upkeep {
  evicted = 0;

  readonly #context: UpkeepContext;
  readonly #refresher: Refresher;
  readonly #arrivals: Arrivals;
  #reliance: Reliance | undefined;
  /** By uid and resourceVersion, as of one `edition` of the pod list. */
  #pods: { readonly edition?: number; readonly needs: Map<string, PodNeeds> } = { edition: -1, needs: new Map() };
  #unverified: View[] = [];
  #evictionLogged = Number.NEGATIVE_INFINITY;

  constructor(context: UpkeepContext) {
    this.#context = context;
    this.#refresher = new Refresher(context.views, context.recorded);
    this.#arrivals = new Arrivals(context.store.table('pod-arrivals'), context.views.sequence);
  }

  /** The link has been up for this much longer. */
  async run(seconds: number): Promise<void> {
    const { views } = this.#context;
    views.onlineSeconds += seconds;
    this.saveShared();
    const needs = await this.#survey(seconds);
    const all = views.catalog.all();
    const sources = new Set(all.map(({ head }) => head.source));
    const kept = this.#reliance && keptForNextBoot(all, this.#reliance);
    for (const view of all) {
      const pinned = views.memory.pinned.has(view.id);
      if (pinned || views.watchers(view.id) > 0 || sources.has(view.id)) views.use(view);
      if (this.#reliance && isReliedOn(view, this.#reliance)) {
        views.use(view);
        if (view.head.ofPod || view.head.subject.owner === NODE.owner) continue;
        view.head.ofPod = true;
        views.save(view);
      } else if (!kept?.has(view) && hasExpired(view, this.#reliance, views.onlineSeconds)) views.remove(view);
    }
    if (needs) await this.#refresher.tend(needs);
    if (this.#unverified.length === 0 && views.onlineSeconds % VERIFY_SECONDS < seconds) this.#unverified = all;
    await this.verify(this.#unverified.splice(0, Math.ceil((2 * all.length * seconds) / VERIFY_SECONDS)));
  }

  async verify(some: View[] = this.#context.views.catalog.all()): Promise<void> {
    for (const view of some) if (view.storedBytes > 0) await this.#context.views.copies.verify(view);
  }

  /** Shared views that the disk has lost are still in memory, and so is who may read them. */
  saveShared(): void {
    const { views, pace } = this.#context;
    for (const view of views.saving ? views.catalog.all() : []) {
      if (view.unsaved && views.isInMemory(view) && pace.start(view.id)) views.saveAgain(view);
    }
  }

  /** Called whenever a view is added or grows. */
  enforceLimits(grown?: View): void {
    const { views, maxBytes } = this.#context;
    const owner = grown?.head.subject.owner ?? NODE.owner;
    const owned = views.catalog.ownedBy(owner);
    if (owner !== NODE.owner && owned.size > MAX_VIEWS_PER_CALLER) {
      const all = [...owned];
      this.#evict([all.find(({ id }) => views.watchers(id) === 0) ?? (all[0] as View)]);
    }
    if (views.copies.bytes > maxBytes || views.catalog.size > MAX_VIEWS) {
      this.#evict(overLimit(views.catalog.all(), this.#reliance, maxBytes));
    }
  }

  close(): void {
    this.#refresher.close();
  }

  #evict(victims: View[]): void {
    const { views, pace, log, maxBytes } = this.#context;
    for (const view of victims) {
      pace.postpone(view.id);
      views.evict(view);
    }
    this.evicted += victims.length;
    if (victims.length === 0 || performance.now() - this.#evictionLogged < 3_600_000) return;
    this.#evictionLogged = performance.now();
    log.warn(
      { maxBytes, agent: victims[0]?.head.subject.agent },
      'the cache is at a limit and evicts views; see --cache-max-size',
    );
  }

  /** What the pods on the node need, by `nameOfNeed`. Undefined while kubelet's pod list is unknown. */
  async #survey(seconds: number): Promise<Map<string, Need> | undefined> {
    const { views, pods, callers, cached } = this.#context;
    const { view } = pods;
    const { sequence } = views;
    if (view && !view.head.behind && view.edition !== this.#pods.edition) {
      const content = await views.content(view);
      if (!content) return undefined;
      const needs = new Map<string, PodNeeds>();
      for (const [, pod] of content.entries()) {
        const key = `${pod.meta.uid} ${pod.meta.resourceVersion}`;
        needs.set(key, this.#pods.needs.get(key) ?? needsOf(pod));
      }
      this.#pods = { edition: view.edition, needs };
    }
    if (!view || view.head.behind) {
      this.#reliance = undefined;
      return undefined;
    }
    const here = [...this.#pods.needs.values()];
    const needs = await withNeedsBehind(
      here.flatMap((pod) => pod.needs),
      cached,
    );
    const named = new Map(needs.map((need) => [nameOfNeed(need), need]));
    const uids = new Set(here.map(({ uid }) => uid));
    this.#reliance = {
      since: this.#arrivals.earliest(uids, sequence),
      namespaces: new Set(here.map((pod) => pod.namespace)),
      objects: new Set([...named.keys(), ...here.flatMap((pod) => pod.devices)]),
      hasVolumes: needs.some(({ resource }) => resource === 'persistentvolumes'),
      users: new Set(here.map((pod) => accountUser(pod.namespace, pod.account))),
    };
    callers.pods.keep(uids, seconds);
    return named;
  }
}
