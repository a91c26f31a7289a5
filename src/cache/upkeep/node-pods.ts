import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import type { Log } from '../../telemetry.ts';
import { NODE } from '../callers/identity.ts';
import type { Table } from '../store/store.ts';
import type { Content } from '../views/content.ts';
import type { Owner } from '../views/subject.ts';
import type { View } from '../views/view.ts';
import type { Views } from '../views/views.ts';

export const KUBELET: Owner = { ...NODE, agent: 'kubelet' };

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

export function isKubelets({ head: { subject } }: View): boolean {
  return subject.owner === KUBELET.owner && subject.agent === KUBELET.agent;
}

/** kubelet's list of its pods, and the check that it is not older than what kubelet has on disk. */
export class NodePods {
  readonly #views: Views;
  readonly #directory: string;
  /** The directories that kubelet had while the list was current. One that the list lacks is of a pod that has left. */
  readonly #seen: Table<string[]>;
  readonly #log: Log;
  #refusing = false;

  constructor(views: Views, kubeletRootDir: string, seen: Table<string[]>, log: Log) {
    this.#views = views;
    this.#directory = join(kubeletRootDir, 'pods');
    this.#seen = seen;
    this.#log = log;
  }

  get view(): View | undefined {
    const lists = this.#views.catalog.near(KUBELET, PODS).filter(isPodList);
    return lists.sort((a, b) => b.head.sequence - a.head.sequence)[0];
  }

  /** Again at each bookmark, since kubelet may make a directory after its pod has left, and never remove it. */
  async noteDirectories(view: View): Promise<void> {
    if (!isPodList(view)) return;
    const uids = await this.#onDisk();
    if (!view.head.behind && String(uids) !== String(this.#seen.get('uids') ?? '')) this.#seen.set('uids', uids);
  }

  /** kubelet kills each pod that its list lacks, and deletes the pod's volumes. */
  async isSafe(view: View, content: Content): Promise<boolean> {
    if (!isPodList(view)) return true;
    const onDisk = await this.#onDisk();
    const known = new Set([...(this.#seen.get('uids') ?? []), ...content.entries().map(([, pod]) => pod.meta.uid)]);
    const newer = onDisk.filter((uid) => !known.has(uid));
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
}

function isPodList(view: View): boolean {
  const { scope, verb, form } = view.head.subject;
  const whole = verb === 'list' && form === 'objects' && scope.namespace + scope.name + scope.labelSelector === '';
  return isKubelets(view) && whole && scope.resource === 'pods' && /^spec\.nodeName==?[^,]+$/.test(scope.fieldSelector);
}
