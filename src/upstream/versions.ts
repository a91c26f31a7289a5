import { latestVersion } from '../client/relist.ts';
import type { ApiRequest, Handler, Link } from '../kube/handler.ts';
import { qualifiedName, type Target } from '../kube/request.ts';
import { compareVersions } from '../kube/resource-version.ts';

/** Watches that were lost together come back within this time of each other. */
const SHARED_MS = 3000;

/** Asks the server how far a resource's history goes. */
export class Versions {
  readonly #next: Handler;
  readonly #recent = new Map<string, { askedAt: number; version: Promise<string> }>();

  constructor(next: Handler, link: Link) {
    this.#next = next;
    link.onChange(() => this.#recent.clear());
  }

  /**
   * Whether the server has yet to reach this version, as after an etcd restore. It would accept a watch from there, and
   * send nothing. One answer, if asked for after `lostAt`, clears all the watches of a resource.
   */
  async isAhead(watch: ApiRequest, version: string, lostAt: number): Promise<boolean> {
    const key = qualifiedName(watch.target as Target);
    const now = performance.now();
    for (const [old, { askedAt }] of this.#recent) if (now - askedAt > SHARED_MS) this.#recent.delete(old);
    const shared = this.#recent.get(key);
    if (shared && shared.askedAt >= lostAt && compareVersions(version, await shared.version) <= 0) return false;
    const asking = latestVersion(this.#next, watch);
    this.#recent.set(key, { askedAt: now, version: asking.catch(() => '') });
    const latest = await asking;
    return latest !== '' && compareVersions(version, latest) > 0;
  }
}
