import { accountUser, NODE } from '../../auth/principal.ts';
import type { Principals } from '../../auth/principals.ts';
import type { Log } from '../../base/telemetry.ts';
import type { Handler } from '../../kube/handler.ts';
import { Arrivals } from '../../pods/node-pods.ts';
import {
  type Cached,
  nameOfReference,
  type PodReference,
  type PodReferences,
  referencesOf,
  withReferencesBehind,
} from '../../pods/references.ts';
import type { Store } from '../../store/store.ts';
import type { RelistBackOff } from '../views/feeds.ts';
import type { PodList } from '../views/pod-list.ts';
import type { View } from '../views/view.ts';
import type { Views } from '../views/views.ts';
import { Prefetcher } from './prefetch.ts';
import {
  hasExpired,
  type InUse,
  isInUse,
  keptForNextBoot,
  MAX_VIEWS,
  MAX_VIEWS_PER_CALLER,
  overLimit,
} from './retention.ts';

/** Each view's copy on disk is checked this often. */
const VERIFY_SECONDS = 3600;

export interface GcParts {
  readonly store: Store;
  readonly views: Views;
  readonly pods: PodList;
  readonly principals: Principals;
  readonly relists: RelistBackOff;
  readonly recorded: Handler;
  readonly cached: Cached;
  readonly maxBytes: number;
  readonly log: Log;
}

/** Keeps what the node needs, and lets the rest go. */
export class GarbageCollector {
  evicted = 0;

  readonly #context: GcParts;
  readonly #refresher: Prefetcher;
  readonly #arrivals: Arrivals;
  #inUse: InUse | undefined;
  /** By uid and resourceVersion, as of one `edition` of the pod list. */
  #pods: { readonly edition?: number; readonly needs: Map<string, PodReferences> } = { edition: -1, needs: new Map() };
  #unverified: View[] = [];
  #evictionLogged = Number.NEGATIVE_INFINITY;

  constructor(context: GcParts) {
    this.#context = context;
    this.#refresher = new Prefetcher(context.views, context.recorded);
    this.#arrivals = new Arrivals(context.store.table('pod-arrivals'), context.views.sequence);
  }

  /** The link has been up for this much longer. */
  async run(seconds: number): Promise<void> {
    const { views } = this.#context;
    views.onlineSeconds += seconds;
    this.saveShared();
    const references = await this.#survey(seconds);
    const all = views.index.all();
    const sources = new Set(all.map(({ head }) => head.source));
    const kept = this.#inUse && keptForNextBoot(all, this.#inUse);
    for (const view of all) {
      const pinned = views.memory.pinned.has(view.id);
      if (pinned || views.watchers(view.id) > 0 || sources.has(view.id)) views.use(view);
      if (this.#inUse && isInUse(view, this.#inUse)) {
        views.use(view);
        if (view.head.ofPod || view.head.subject.owner === NODE.owner) continue;
        view.head.ofPod = true;
        views.save(view);
      } else if (!kept?.has(view) && hasExpired(view, this.#inUse, views.onlineSeconds)) views.remove(view);
    }
    if (references) await this.#refresher.reconcile(references);
    if (this.#unverified.length === 0 && views.onlineSeconds % VERIFY_SECONDS < seconds) this.#unverified = all;
    await this.verify(this.#unverified.splice(0, Math.ceil((2 * all.length * seconds) / VERIFY_SECONDS)));
  }

  async verify(some: View[] = this.#context.views.index.all()): Promise<void> {
    for (const view of some) if (view.storedBytes > 0) await this.#context.views.copies.verify(view);
  }

  /** Shared views that the disk has lost are still in memory, and so is who may read them. */
  saveShared(): void {
    const { views, relists } = this.#context;
    for (const view of views.saving ? views.index.all() : []) {
      if (view.unsaved && views.isInMemory(view) && relists.start(view.id)) views.saveAgain(view);
    }
  }

  /** Called whenever a view is added or grows. */
  enforceLimits(grown?: View): void {
    const { views, maxBytes } = this.#context;
    const owner = grown?.head.subject.owner ?? NODE.owner;
    const owned = views.index.ownedBy(owner);
    if (owner !== NODE.owner && owned.size > MAX_VIEWS_PER_CALLER) {
      const all = [...owned];
      this.#evict([all.find(({ id }) => views.watchers(id) === 0) ?? (all[0] as View)]);
    }
    if (views.copies.bytes > maxBytes || views.index.size > MAX_VIEWS) {
      this.#evict(overLimit(views.index.all(), this.#inUse, maxBytes));
    }
  }

  close(): void {
    this.#refresher.close();
  }

  #evict(victims: View[]): void {
    const { views, relists, log, maxBytes } = this.#context;
    for (const view of victims) {
      relists.postpone(view.id);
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
  async #survey(seconds: number): Promise<Map<string, PodReference> | undefined> {
    const { views, pods, principals, cached } = this.#context;
    const { view } = pods;
    const { sequence } = views;
    if (view && !view.head.behind && view.edition !== this.#pods.edition) {
      const content = await views.content(view);
      if (!content) return undefined;
      const references = new Map<string, PodReferences>();
      for (const [, pod] of content.entries()) {
        const key = `${pod.meta.uid} ${pod.meta.resourceVersion}`;
        references.set(key, this.#pods.needs.get(key) ?? referencesOf(pod));
      }
      this.#pods = { edition: view.edition, needs: references };
    }
    if (!view || view.head.behind) {
      this.#inUse = undefined;
      return undefined;
    }
    const here = [...this.#pods.needs.values()];
    const references = await withReferencesBehind(
      here.flatMap((pod) => pod.references),
      cached,
    );
    const named = new Map(references.map((reference) => [nameOfReference(reference), reference]));
    const uids = new Set(here.map(({ uid }) => uid));
    this.#inUse = {
      since: this.#arrivals.earliest(uids, sequence),
      namespaces: new Set(here.map((pod) => pod.namespace)),
      objects: new Set([...named.keys(), ...here.flatMap((pod) => pod.devices)]),
      hasVolumes: references.some(({ resource }) => resource === 'persistentvolumes'),
      users: new Set(here.map((pod) => accountUser(pod.namespace, pod.account))),
    };
    principals.pods.keep(uids, seconds);
    return named;
  }
}
