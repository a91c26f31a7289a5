import { crc32 } from 'node:zlib';
import { compareVersions, type ObjectRange, overlaps, storageKey } from '../../kube/query.ts';
import type { Query } from '../../kube/request.ts';
import { matchesLabels, parseLabelSelector, type Selectors } from '../../kube/selectors.ts';
import { matcher } from '../../wire/matching.ts';
import { METADATA_ONLY, type RawObject } from '../../wire/raw-object.ts';
import type { ViewHead } from '../views/view.ts';

/** What an answer told a principal about an object or, where `name` is "", about all of a namespace or resource. */
export type Fact = ObjectRange & {
  /** The resourceVersion at which it was so. "" where the answer did not say, as in a 404. */
  readonly version: string;
} & (
    | { readonly state: 'present'; labels?: Readonly<Record<string, string>> }
    | { readonly state: 'gone' }
    /** The selectors matched only the objects with these fingerprints. A first page says so up to the key `upTo`. */
    | ({ readonly state: 'listed'; readonly keys: readonly number[]; readonly upTo?: string } & Selectors)
    /** The principal has learnt something that the hub cannot read. */
    | { readonly state: 'unknown' }
  );

/** A fact, as it is stored. */
export type Observation = Fact & {
  /** The views' `sequence` when it was made. */
  readonly sequence: number;
  /** Their `sequence` some seconds later. By then watches and the server's own cache have caught up with it. */
  settled?: number;
};

/** The objects that an answer would give, by key. Undefined where the hub cannot read the answer. */
export type Answered = ReadonlyMap<string, RawObject> | undefined;

export function fingerprint(key: string): number {
  return crc32(key);
}

/** Whether the view may lack what was observed. */
export function predates(head: ViewHead, { version, sequence, settled = Infinity }: Observation): boolean {
  const { askedAt = 0, resourceVersion } = head;
  // The version of a get is its object's, which may be far older than the moment of the get.
  if ((head.reply || head.subject.verb === 'get') && askedAt >= sequence) return false;
  // A much later list wins even with a lower version: etcd may have been restored.
  if (version && resourceVersion) return compareVersions(resourceVersion, version) < 0 && askedAt < settled;
  return askedAt < sequence && head.sequence <= settled;
}

/** Whether an answer from a view that predates the fact would take the principal back in time. Doubt counts as yes. */
export function contradicts(fact: Fact, asked: Query, answered: Answered): boolean {
  if (fact.state === 'unknown') return true;
  if (!answered)
    return fact.state !== 'listed' || asked.name === '' || !fact.keys.includes(fingerprint(storageKey(asked)));
  if (fact.state === 'listed') {
    const keys = new Set(fact.keys);
    const matches = matcher(asked, fact);
    for (const [key, object] of answered) {
      if (keys.has(fingerprint(key)) || !overlaps(fact, object.meta) || key > (fact.upTo ?? key)) continue;
      const lacksFields = fact.fieldSelector !== '' && object.type.kind === METADATA_ONLY.kind;
      if (!matches || lacksFields || matches(object)) return true;
    }
    return false;
  }
  const held = answered.has(storageKey(fact));
  if (fact.state === 'gone') return held;
  // All that an AlreadyExists tells is that there is such an object.
  if (fact.version === '') return !held && asked.labelSelector + asked.fieldSelector === '';
  return held || !fact.labels || matchesLabels(parseLabelSelector(asked.labelSelector), fact.labels);
}
