import { compareVersions } from '../../kube/resource-version.ts';
import { matcher } from '../../wire/matching.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import type { Observation } from '../observing/observation.ts';
import { Content } from '../views/content.ts';
import { keyOf } from '../views/scope.ts';
import { isKubelet, type Subject } from '../views/subject.ts';
import type { Views } from '../views/views.ts';

/** By key, an object's newer state, or undefined for one that is gone. */
export type Overlay = ReadonlyMap<string, RawObject | undefined>;

/**
 * kubelet starts no pod without these lists. It also gets and patches their objects, and the link may drop before its
 * watch has caught up with that. So what it has seen since is laid over the list, where any other would be refused.
 */
export function isBootList(subject: Subject): boolean {
  const { group, resource, namespace, name, labelSelector } = subject.scope;
  const whole = resource === 'nodes' || (resource === 'pods' && namespace + name + labelSelector === '');
  return isKubelet(subject) && subject.verb === 'list' && group === '' && whole;
}

/** The objects come from the copies that gets and writes have left. One that has none stays as the list has it. */
export async function overlayOf(views: Views, list: Subject, observations: readonly Observation[]): Promise<Overlay> {
  const overlay = new Map<string, RawObject | undefined>();
  for (const { state, namespace, name, version } of observations) {
    const key = keyOf({ namespace, name });
    // A DELETED event, which has a version, may mean only that the object has left some selector.
    if (state === 'gone' && version === '') overlay.set(key, undefined);
    if (state !== 'present') continue;
    const copy = views.catalog.near(list, { ...list.scope, namespace, name }).find(({ head }) => {
      const { verb, form, encoding } = head.subject;
      const alike = verb === 'get' && form === list.form && encoding === list.encoding && !head.reply;
      return alike && compareVersions(head.resourceVersion, version) >= 0;
    });
    const object = copy && (await views.content(copy))?.get(key);
    if (object && matcher(list.scope, list.scope)?.(object)) overlay.set(key, object);
  }
  return overlay;
}

export function overlaid(content: Content, overlay: Overlay): Content {
  const result = new Content(content.historyFrom);
  for (const [key, object] of [...content.entries(), ...overlay]) result.put(key, object);
  return result;
}
