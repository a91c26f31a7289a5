import { accountUser, NODE } from '../../auth/principal.ts';
import type { Clock } from '../../base/clock.ts';
import type { Log } from '../../base/telemetry.ts';
import type { NodePods } from '../../pods/node-pods.ts';
import { nameOfReference, type PodReference, withReferencesBehind } from '../../pods/references.ts';
import type { Offline } from '../read/offline.ts';
import type { RelistBackOff } from '../views/feeds.ts';
import type { PodList } from '../views/pod-list.ts';
import { isStale, type View } from '../views/view.ts';
import type { Views } from '../views/views.ts';
import type { Plugins } from './plugins.ts';
import {
  hasExpired,
  type InUse,
  isInUse,
  keptForNextBoot,
  MAX_VIEWS,
  MAX_VIEWS_PER_PRINCIPAL,
  overLimit,
} from './retention.ts';

/** Each view's copy on disk is checked this often. */
const VERIFY_SECONDS = 3600;

export interface GcParts {
  readonly views: Views;
  readonly pods: NodePods;
  readonly podList: PodList;
  readonly offline: Offline;
  readonly plugins: Plugins;
  readonly relists: RelistBackOff;
  readonly maxBytes: number;
  readonly log: Log;
  readonly clock: Clock;
}

/** Keeps the views that the node needs, and lets the rest go. */
export class GarbageCollector {
  evicted = 0;

  readonly #parts: GcParts;
  #inUse: InUse | undefined;
  /** The pod list's `edition` when it was last read. */
  #edition: number | undefined = -1;
  #unverified: View[] = [];
  #evictionLogged = Number.NEGATIVE_INFINITY;

  constructor(parts: GcParts) {
    const { views } = parts;
    this.#parts = parts;
    views.grown.onChange((view) => this.#enforceLimits(view));
    views.disk.onChange((what) => (what === 'recovered' ? this.#saveAgain() : void this.#verify(views.index.all())));
  }

  /**
   * The link has been up for this much longer. Resolves to what the node's pods refer to, by `nameOfReference`, or to
   * undefined while kubelet's pod list is unknown.
   */
  async collect(seconds: number): Promise<Map<string, PodReference> | undefined> {
    const { views } = this.#parts;
    views.onlineSeconds += seconds;
    this.#saveAgain();
    const references = await this.#readPods(seconds);
    const all = views.index.all();
    const sources = new Set(all.map(({ head }) => head.source));
    const kept = this.#inUse && keptForNextBoot(all, this.#inUse);
    for (const view of all) {
      if (views.isPinned(view) || views.feeds.watchers(view.id) > 0 || sources.has(view.id)) views.use(view);
      if (this.#inUse && isInUse(view, this.#inUse)) {
        views.use(view);
        if (view.head.ofPod || view.head.subject.owner === NODE.owner) continue;
        view.head.ofPod = true;
        views.save(view);
      } else if (!kept?.has(view) && hasExpired(view, this.#inUse, views.onlineSeconds)) views.remove(view);
    }
    return references;
  }

  /** Checks the share of the views on disk that is due in this much time. */
  verifySome(seconds: number): Promise<void> {
    const { index, onlineSeconds } = this.#parts.views;
    if (this.#unverified.length === 0 && onlineSeconds % VERIFY_SECONDS < seconds) this.#unverified = index.all();
    return this.#verify(this.#unverified.splice(0, Math.ceil((2 * index.size * seconds) / VERIFY_SECONDS)));
  }

  async #verify(some: View[]): Promise<void> {
    for (const view of some) if (view.storedBytes > 0) await this.#parts.views.verify(view);
  }

  #saveAgain(): void {
    const { views, relists } = this.#parts;
    for (const view of views.saving ? views.index.all() : []) {
      if (view.state.name === 'unsaved' && relists.start(view.id)) views.saveAgain(view);
    }
  }

  #enforceLimits(grown: View): void {
    const { views, maxBytes } = this.#parts;
    const { owner } = grown.head.subject;
    const owned = views.index.ownedBy(owner);
    if (owner !== NODE.owner && owned.size > MAX_VIEWS_PER_PRINCIPAL) {
      const all = [...owned];
      this.#evict([all.find(({ id }) => views.feeds.watchers(id) === 0) ?? (all[0] as View)]);
    }
    if (views.bytes > maxBytes || views.index.size > MAX_VIEWS) {
      this.#evict(overLimit(views.index.all(), this.#inUse, maxBytes));
    }
  }

  #evict(victims: View[]): void {
    const { views, relists, log, maxBytes, clock } = this.#parts;
    for (const view of victims) {
      relists.postpone(view.id);
      views.evict(view);
    }
    this.evicted += victims.length;
    if (victims.length === 0 || clock.now() - this.#evictionLogged < 3_600_000) return;
    this.#evictionLogged = clock.now();
    log.warn(
      { maxBytes, agent: victims[0]?.head.subject.agent },
      'the cache is at a limit and evicts views; see --cache-max-size',
    );
  }

  async #readPods(seconds: number): Promise<Map<string, PodReference> | undefined> {
    const { views, pods, podList, offline, plugins } = this.#parts;
    const { view } = podList;
    const { sequence } = views;
    if (view && !isStale(view) && view.edition !== this.#edition) {
      const content = await views.content(view);
      if (!content) return undefined;
      pods.read(content.entries().map(([, pod]) => pod));
      this.#edition = view.edition;
    }
    if (!view || isStale(view)) {
      this.#inUse = undefined;
      return undefined;
    }
    const here = pods.references;
    const references = await withReferencesBehind(
      here.flatMap((pod) => pod.references),
      offline.cached,
    );
    const named = new Map(references.map((reference) => [nameOfReference(reference), reference]));
    pods.keep(new Set(here.map(({ uid }) => uid)), seconds);
    const users = new Set(here.map((pod) => accountUser(pod.namespace, pod.account)));
    this.#inUse = {
      since: pods.earliestArrival(sequence),
      namespaces: new Set(here.map((pod) => pod.namespace)),
      objects: new Set([...named.keys(), ...here.flatMap((pod) => pod.devices)]),
      hasVolumes: references.some(({ resource }) => resource === 'persistentvolumes'),
      users,
      ofPlugins: plugins.keptFor(here, users),
    };
    return named;
  }
}
