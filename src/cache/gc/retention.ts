import { NODE } from '../../auth/principal.ts';
import { nameOfReference } from '../../pods/references.ts';
import type { View } from '../views/view.ts';
import { join } from '../views/view-index.ts';
import { isKubelet } from '../views/view-key.ts';

const UNUSED_SECONDS = 24 * 3600;
/** Long enough for a pod to be replaced by one that needs the same. */
const SECRET_UNUSED_SECONDS = 30;
export const MAX_VIEWS = 20_000;
export const MAX_VIEWS_PER_PRINCIPAL = 1000;
/** Of each resource, how many of kubelet's views may stay only because a pod of their time is still there. */
const MAX_OUTSTAYING = 512;
/** Evicting a little more than needed keeps it rare. */
const EVICT_TO = 0.9;

/** What the pods on the node rely on. */
export interface InUse {
  /** By `nameOfReference`. */
  readonly objects: ReadonlySet<string>;
  readonly users: ReadonlySet<string>;
  /** What the node's plugins read to start these pods. */
  readonly ofPlugins: ReadonlySet<View>;
  readonly hasVolumes: boolean;
  readonly namespaces: ReadonlySet<string>;
  /** The views' `sequence` from before the oldest of the pods came. Infinite where there is none. */
  readonly since: number;
}

export function isInUse(view: View, { objects, users, ofPlugins, hasVolumes }: InUse): boolean {
  const { user, scope } = view.head.subject;
  if (!isKubelet(view.head.subject)) return users.has(user) || ofPlugins.has(view);
  // kubelet gets it once, at its start, and registers no CSI driver without it.
  if (scope.resource === 'csinodes') return true;
  // kubelet gets one to mount a CSI volume. Its name is a hash, which does not say for which.
  return scope.resource === 'volumeattachments' ? hasVolumes : objects.has(nameOfReference(scope));
}

/**
 * kubelet reads some things only when it or a pod starts, and each version adds to them. So what it has read stays while
 * a pod that was then on the node remains. Secrets stay only for a pod that names them, and pods are in the list.
 */
export function keptForNextBoot(views: readonly View[], inUse: InUse): Set<View> {
  const byResource = new Map<string, Set<View>>();
  for (const view of views) {
    const { group, resource } = view.head.subject.scope;
    if (!isKubelet(view.head.subject) || view.head.sequence <= inUse.since || isInUse(view, inUse)) continue;
    if (group !== '' || (resource !== 'secrets' && resource !== 'pods')) join(byResource, `${group}/${resource}`, view);
  }
  // The limit matters where one pod stays for years while short-lived ones keep adding views.
  const mayMatter = ({ head: { subject } }: View): number =>
    Number(subject.scope.namespace === '' || inUse.namespaces.has(subject.scope.namespace));
  const mostUseful = (alike: Set<View>): View[] =>
    [...alike].sort((a, b) => mayMatter(b) - mayMatter(a) || b.head.usedAt - a.head.usedAt).slice(0, MAX_OUTSTAYING);
  return new Set([...byResource.values()].flatMap(mostUseful));
}

/** Without kubelet's pod list nobody knows what a pod needs, so all that one might need stays. */
export function hasExpired(view: View, inUse: InUse | undefined, onlineSeconds: number): boolean {
  const { subject, usedAt, ofPod } = view.head;
  const forPod = isKubelet(view.head.subject) ? subject.scope.name !== '' : ofPod;
  if (inUse ? isInUse(view, inUse) : isKubelet(view.head.subject) || ofPod) return false;
  const isSecret = forPod && subject.scope.resource === 'secrets' && subject.scope.group === '';
  return onlineSeconds - usedAt >= (isSecret ? SECRET_UNUSED_SECONDS : UNUSED_SECONDS);
}

/** The views to give up: those of no pod first, then pods', then the node's, and kubelet's last; the least used first. */
export function overLimit(views: readonly View[], inUse: InUse | undefined, maxBytes: number): View[] {
  const rank = (view: View): number => {
    const relied = inUse !== undefined && isInUse(view, inUse);
    if (isKubelet(view.head.subject)) return relied || view.head.subject.scope.name === '' ? 4 : 3;
    return view.head.subject.owner === NODE.owner ? 2 : Number(relied);
  };
  // One that can never fit must not push all others out first.
  const victims = views.filter(({ storedBytes }) => storedBytes > maxBytes);
  const rest = views.filter(({ storedBytes }) => storedBytes <= maxBytes).map((view) => ({ view, rank: rank(view) }));
  let bytes = rest.reduce((sum, { view }) => sum + view.storedBytes, 0);
  let count = rest.length;
  if (bytes <= maxBytes && count <= MAX_VIEWS) return victims;
  rest.sort(
    (a, b) => a.rank - b.rank || a.view.head.usedAt - b.view.head.usedAt || a.view.head.sequence - b.view.head.sequence,
  );
  for (const { view, rank } of rest) {
    // The node's views go only for what the limit itself demands.
    const share = rank < 2 ? EVICT_TO : 1;
    if (bytes <= maxBytes * share && count <= MAX_VIEWS * share) break;
    victims.push(view);
    bytes -= view.storedBytes;
    count--;
  }
  return victims;
}
