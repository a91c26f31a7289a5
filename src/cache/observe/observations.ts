import { isDeepStrictEqual } from 'node:util';
import { compareVersions, overlaps, storageKey } from '../../kube/query.ts';
import type { Query } from '../../kube/request.ts';
import type { Store, Table } from '../../store/store.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import { isConflict, isMissingResource, type View, type ViewHead } from '../views/view.ts';
import { resourceKey } from '../views/view-index.ts';
import { isVital } from '../views/view-key.ts';
import type { Views } from '../views/views.ts';
import { contradicts, type Fact, type Observation, predates } from './observation.ts';

/** One principal's observations of one resource. Its fields are part of the store's format. */
interface Record {
  readonly owner: string;
  readonly scope: Query;
  readonly observations: Observation[];
}

/** In the units of `weightOf`. Past a limit, a record's observations are merged into two coarse ones. */
const MAX_WEIGHT = { node: 2048, other: 128, allOthers: 8192 };

/**
 * What principals have been told that one of their views may lack. Nothing is noted for a principal whose views are
 * in step with it, which is the usual case, and a note goes once they have caught up.
 */
export class Observations {
  readonly #views: Views;
  readonly #records: Table<Record>;
  /** The weight of all records but the node's. */
  #weight = 0;

  constructor(views: Views, store: Store) {
    this.#views = views;
    this.#records = store.table('observations');
    const restored = (): void => {
      for (const { observations } of this.#records.values()) {
        for (const { sequence, settled = 0 } of observations)
          views.sequence = Math.max(views.sequence, sequence, settled);
      }
    };
    restored();
    this.#records.onRestore(restored);
  }

  /** Whether an answer to this query could outdate a view, other than the one that it comes `from`. */
  matters(owner: string, query: Query, from?: View): boolean {
    return (
      this.#rivals(owner, query).some((head) => head !== from?.head) || this.#views.feeds.isFilling({ owner }, query)
    );
  }

  /** The lowest resourceVersion among the views that an answer to this query could outdate. */
  oldestVersion(owner: string, query: Query): string {
    const versions = this.#rivals(owner, query).map(({ resourceVersion }) => resourceVersion);
    return versions.sort(compareVersions)[0] ?? '';
  }

  /** `object` is read for its labels, but only where the fact is kept. */
  note(owner: string, resource: Query, fact: Fact, object?: RawObject): void {
    const key = resourceKey({ owner }, resource);
    const known = this.#records.get(key)?.observations ?? [];
    const earlier = known.find((other) => isAboutTheSame(other, fact));
    if (earlier && fact.version && compareVersions(earlier.version, fact.version) >= 0) return;
    const observation = { ...fact, sequence: this.#views.sequence + 1 };
    const needed = this.#isNeeded(owner, resource, observation);
    // A fact with no version is weaker than one that has it, so it replaces none.
    const replaced = earlier && (fact.version !== '' || earlier.version === '') ? earlier : undefined;
    if (!needed && !replaced) return;
    if (observation.state === 'present' && object) observation.labels = object.labels;
    if (needed && this.#isOutdatedAlready(owner, resource, observation, known)) return;
    this.#views.sequence++;
    const others = known.filter(
      (other) => other !== replaced && !(isAboutTheSame(other, fact) && other.version === ''),
    );
    this.#save(key, owner, resource, needed ? [...others, observation] : others);
  }

  /** The observations that an answer from this view would contradict. `objects` gives its objects, if they are readable. */
  contradicting(
    owner: string,
    head: ViewHead,
    asked: Query,
    objects: () => readonly RawObject[] | undefined,
  ): Observation[] {
    const known = this.#records.get(resourceKey({ owner }, asked))?.observations ?? [];
    const newer = known.filter((observation) => overlaps(observation, asked) && predates(head, observation));
    if (newer.length === 0) return newer;
    const given = objects();
    const answered = given && new Map(given.map((object) => [storageKey(object.meta), object]));
    return newer.filter((observation) => contradicts(observation, asked, answered));
  }

  /** Called every few seconds, and after a restart or an outage. Drops what no view lacks any more. */
  settle(): void {
    this.#weight = 0;
    for (const [key, { owner, scope, observations }] of this.#records) {
      const kept = observations.filter((observation) => this.#isNeeded(owner, scope, observation));
      const fresh = kept.filter(({ settled }) => settled === undefined);
      for (const observation of fresh) observation.settled = ++this.#views.sequence;
      if (fresh.length > 0 || kept.length < observations.length) this.#put(key, { owner, scope, observations: kept });
      if (!isVital({ owner })) this.#weight += weightOf(kept);
    }
  }

  /** A view that no watch feeds, such as one in an encoding that is out of use, must not cost a write for each event. */
  #isOutdatedAlready(owner: string, resource: Query, observation: Observation, known: readonly Observation[]): boolean {
    const views = this.#views;
    const query = { ...resource, namespace: observation.namespace, name: observation.name };
    const asStrong = known.filter((other) => implies(other, observation));
    const isOutdated = (view: View): boolean => {
      const holder = views.index.holderOf(view);
      if (!holder || !predates(holder.head, observation)) return true;
      return views.feeds.watchers(holder.id) === 0 && asStrong.some((other) => predates(holder.head, other));
    };
    const versioned = observation.version !== '' && asStrong.length > 0;
    return (
      versioned &&
      !views.feeds.isFilling({ owner }, query) &&
      views.index.overlapping({ owner }, query).every(isOutdated)
    );
  }

  #isNeeded(owner: string, resource: Query, observation: Observation): boolean {
    const query = { ...resource, namespace: observation.namespace, name: observation.name };
    const agrees = (head: ViewHead): boolean =>
      observation.state === 'gone' ? head.reply?.status === 404 : observation.state === 'present' && isConflict(head);
    const lacks = (head: ViewHead): boolean => !agrees(head) && predates(head, observation);
    return this.#rivals(owner, query).some(lacks) || this.#views.feeds.isFilling({ owner }, query);
  }

  /** A remembered 403 says nothing about objects. The 404 for a list goes as soon as the resource is seen to exist. */
  #rivals(owner: string, query: Query): ViewHead[] {
    return this.#views.index.overlapping({ owner }, query).flatMap((view) => {
      const head = this.#views.index.holderOf(view)?.head;
      return head && head.reply?.status !== 403 && !isMissingResource(head) ? head : [];
    });
  }

  #save(key: string, owner: string, resource: Query, observations: Observation[]): void {
    const node = isVital({ owner });
    const weight = weightOf(observations);
    const others = this.#weight - weightOf(this.#records.get(key)?.observations ?? []);
    const fits = node
      ? weight <= MAX_WEIGHT.node
      : weight <= MAX_WEIGHT.other && others + weight <= MAX_WEIGHT.allOthers;
    const kept = fits ? observations : merged(observations);
    if (!node) this.#weight = others + weightOf(kept);
    const query = { ...resource, namespace: '', name: '', labelSelector: '', fieldSelector: '' };
    this.#put(key, { owner, scope: query, observations: kept });
  }

  #put(key: string, record: Record): void {
    if (record.observations.length > 0) this.#records.set(key, record);
    else this.#records.delete(key);
  }
}

function isAboutTheSame(a: Fact, b: Fact): boolean {
  if (a.namespace !== b.namespace || a.name !== b.name) return false;
  if (a.state !== 'listed' || b.state !== 'listed') return a.state !== 'listed' && b.state !== 'listed';
  return a.labelSelector === b.labelSelector && a.fieldSelector === b.fieldSelector && a.upTo === b.upTo;
}

/** Whether `a` alone outdates every answer that `b` would. */
function implies(a: Fact, b: Fact): boolean {
  if (a.version === '') return false;
  if (a.state === 'unknown') return a.namespace + a.name === '';
  return (
    a.state === 'present' && b.state === 'present' && isAboutTheSame(a, b) && isDeepStrictEqual(a.labels, b.labels)
  );
}

/** In units of about 256 bytes. */
function weightOf(observations: readonly Observation[]): number {
  let bytes = 0;
  for (const it of observations) {
    bytes += 256 + it.name.length + it.namespace.length;
    if (it.state === 'listed') bytes += 8 * it.keys.length + it.labelSelector.length + it.fieldSelector.length;
    if (it.state === 'present') for (const label in it.labels) bytes += 64 + label.length;
  }
  return bytes >> 8;
}

/** Replaces observations by two that outdate every older view: one by version, and one by time. */
function merged(observations: readonly Observation[]): Observation[] {
  return [true, false].flatMap((versioned) => {
    const some = observations.filter(({ version }) => (version !== '') === versioned);
    const version = some
      .map((it) => it.version)
      .sort(compareVersions)
      .at(-1);
    const sequence = Math.max(...some.map((it) => it.sequence));
    return version === undefined ? [] : { state: 'unknown', namespace: '', name: '', version, sequence };
  });
}
