import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import type { Log } from '../../base/telemetry.ts';
import { compareVersions } from '../../kube/query.ts';
import type { Store, Table } from '../../store/store.ts';
import { isStale, type View } from './view.ts';
import { isKubeletsPodList, KUBELET } from './view-key.ts';
import type { Views } from './views.ts';
import type { WatchCache } from './watch-cache.ts';

const PODS = {
  group: '',
  version: 'v1',
  resource: 'pods',
  namespace: '',
  name: '',
  labelSelector: '',
  fieldSelector: '',
};
/** A static pod's directory is named by a hash, without dashes. */
const API_UID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;
/** Earlier pods have their directories by then, or never will. */
const MAX_GIVEN_BEFORE = 256;

/** kubelet's list of its pods, and the check that serving it would not make kubelet destroy a newer pod. */
export class PodList {
  readonly #views: Views;
  readonly #directory: string;
  /**
   * Pods that the stored list has heard of, so that one which it lacks has left. `uids`: the directories that kubelet had
   * while the list was current. `given`: the pods that kubelet was last told of, which may have no directory yet.
   */
  readonly #seen: Table<string[]>;
  readonly #log: Log;
  #refusing = false;

  constructor(views: Views, store: Store, kubeletRootDir: string, log: Log) {
    this.#views = views;
    this.#directory = join(kubeletRootDir, 'pods');
    this.#seen = store.table('pod-directories');
    this.#log = log;
    views.shrunk.onChange((view) => void this.#noteDirectories(view));
  }

  get view(): View | undefined {
    const lists = this.#views.index.near(KUBELET, PODS).filter(({ head }) => isKubeletsPodList(head.subject));
    return lists.sort((a, b) => b.head.sequence - a.head.sequence)[0];
  }

  /** Whether the list that goes to the disk has come as far as this resourceVersion. */
  hasReached(resourceVersion: string): boolean {
    const { view } = this;
    return view !== undefined && isCurrent(view) && compareVersions(view.head.resourceVersion, resourceVersion) >= 0;
  }

  /** Notes pods that the list has or had. False where all of them were noted already. */
  noteGiven(uids: readonly string[]): boolean {
    const given = new Set(this.#seen.get('given'));
    if (uids.every((uid) => given.has(uid))) return false;
    for (const uid of uids) given.delete(uid);
    this.#seen.set('given', [...[...given].slice(-MAX_GIVEN_BEFORE), ...new Set(uids)]);
    return true;
  }

  /** Again at each bookmark, since kubelet may make a directory after its pod has left, and never remove it. */
  async #noteDirectories(view: View): Promise<void> {
    if (!isKubeletsPodList(view.head.subject)) return;
    const uids = await this.#onDisk();
    if (isCurrent(view) && String(uids) !== String(this.#seen.get('uids') ?? '')) this.#seen.set('uids', uids);
  }

  /** kubelet kills each pod that its list lacks, and deletes the pod's volumes. */
  async isSafe(view: View, content: WatchCache): Promise<boolean> {
    if (!isKubeletsPodList(view.head.subject)) return true;
    const onDisk = await this.#onDisk();
    // What was noted for the latest list says nothing about an older one, in another encoding.
    const own = this.view;
    const noted = own && compareVersions(view.head.resourceVersion, own.head.resourceVersion) >= 0;
    const heardOf = noted ? ['uids', 'given'].flatMap((key) => this.#seen.get(key) ?? []) : [];
    const known = new Set([...heardOf, ...content.entries().map(([, pod]) => pod.meta.uid)]);
    const newer: string[] = [];
    for (const uid of onDisk) if (!known.has(uid) && !(await this.#neverStarted(uid))) newer.push(uid);
    if (newer.length > 0 && !this.#refusing) {
      this.#log.error(
        { pods: newer.slice(0, 10) },
        'the cached pod list lacks pods that kubelet has on disk, so it is not served',
      );
    }
    this.#refusing = newer.length > 0;
    return !this.#refusing;
  }

  async #onDisk(): Promise<string[]> {
    const names = await readdir(this.#directory).catch(() => []);
    return names.filter((name) => API_UID.test(name)).sort();
  }

  /**
   * Such a pod has no process to kill and no data to lose. kubelet makes `plugins` when it takes a pod on, and
   * `containers` with its first container. A directory of any other shape is assumed to matter.
   */
  async #neverStarted(uid: string): Promise<boolean> {
    const names = await readdir(join(this.#directory, uid)).catch((): string[] => []);
    return names.includes('plugins') && !names.includes('containers');
  }
}

function isCurrent(view: View): boolean {
  return !isStale(view) && view.state.name !== 'unsaved';
}
