import { compareVersions, storageKey } from '../../kube/query.ts';
import { matcher } from '../../wire/matching.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import type { Observation } from '../observe/observation.ts';
import { isKubelet, type ViewKey } from '../views/view-key.ts';
import type { Views } from '../views/views.ts';
import { WatchCache } from '../views/watch-cache.ts';

/** By key, an object's newer state, or undefined for one that is gone. */
export type Overlay = ReadonlyMap<string, RawObject | undefined>;

/**
 * kubelet starts no pod without these lists. It also gets and patches their objects, and the link may drop before its
 * watch has caught up with that. So what it has seen since is laid over the list, where any other would be refused.
 */
export function isBootList(viewKey: ViewKey): boolean {
  const { group, resource, namespace, name, labelSelector } = viewKey.scope;
  const whole = resource === 'nodes' || (resource === 'pods' && namespace + name + labelSelector === '');
  return isKubelet(viewKey) && viewKey.verb === 'list' && group === '' && whole;
}

/** The objects come from the copies that gets and writes have left. One that has none stays as the list has it. */
export async function overlayOf(views: Views, list: ViewKey, observations: readonly Observation[]): Promise<Overlay> {
  const overlay = new Map<string, RawObject | undefined>();
  for (const { state, namespace, name, version } of observations) {
    const key = storageKey({ namespace, name });
    // A DELETED event, which has a version, may mean only that the object has left some selector.
    if (state === 'gone' && version === '') overlay.set(key, undefined);
    if (state !== 'present') continue;
    const copy = views.index.near(list, { ...list.scope, namespace, name }).find(({ head }) => {
      const { verb, form, encoding } = head.subject;
      const alike = verb === 'get' && form === list.form && encoding === list.encoding && !head.reply;
      return alike && compareVersions(head.resourceVersion, version) >= 0;
    });
    const object = copy && (await views.content(copy))?.get(key);
    if (object && matcher(list.scope, list.scope)?.(object)) overlay.set(key, object);
  }
  return overlay;
}

export function overlaid(content: WatchCache, overlay: Overlay): WatchCache {
  const result = new WatchCache(content.historyFrom);
  for (const [key, object] of [...content.entries(), ...overlay]) result.put(key, object);
  return result;
}
