import type { ApiRequest, ApiResponse } from '../../kube/handler.ts';
import { compareVersions, storageKey } from '../../kube/query.ts';
import type { Query } from '../../kube/request.ts';
import { contentTypeOf, type Encoding, type TypeMeta } from '../../wire/encoding.ts';
import { ListBody } from '../../wire/list.ts';
import { matcher } from '../../wire/matching.ts';
import { METADATA_ONLY, type RawObject } from '../../wire/raw-object.ts';
import type { ViewHead } from '../views/view.ts';
import type { Form } from '../views/view-key.ts';
import type { WatchCache } from '../views/watch-cache.ts';
import { continueToken, type VersionMatch } from './version-match.ts';

/** A view's objects, and the resourceVersion up to which they are complete. */
export interface ViewContent {
  readonly content: WatchCache;
  readonly version: string;
}

export function reaches(version: string, versionMatch: VersionMatch): boolean {
  return !('version' in versionMatch) || compareVersions(version, versionMatch.version) >= 0;
}

/** One page, or all. Undefined where the view does not have the version that is asked for. */
export function listFrom(
  state: ViewContent,
  selection: Selection,
  versionMatch: VersionMatch,
  request: ApiRequest,
): ApiResponse | undefined {
  const { limit } = request.options;
  const { content } = state;
  const past = versionMatch.at === 'exactly' ? versionMatch : undefined;
  const before = past ? content.firstAfter(past.version) : content.nextChange;
  if (before === undefined || !reaches(state.version, versionMatch)) return undefined;

  const { scope, encoding } = selection;
  const version = past?.version ?? state.version;
  const prefix = storageKey({ namespace: namespaceOf(scope), name: '' });
  const tokenBase = storageKey({ namespace: scope.namespace, name: '' });
  const start = past?.start ?? '';
  const entries = content.entries(before);
  // The server's watch cache answers resourceVersion=0, and knows no pages.
  const most = limit > 0 && versionMatch.at !== 'any' && version !== '' ? limit : Number.POSITIVE_INFINITY;
  const end = firstFrom(entries, `${prefix}\uffff`);
  const items: RawObject[] = [];
  let lastKey = '';
  let at = firstFrom(entries, (start.includes('/') ? tokenBase : prefix) + start);
  for (; at < end; at++) {
    const [key, object] = entries[at] as [string, RawObject];
    if (!selection.includes(key, object)) continue;
    if (items.length === most) break;
    items.push(object);
    lastKey = key;
  }
  const counted = at < end && scope.labelSelector === '' && scope.fieldSelector === '';
  const head = {
    type: selection.listType,
    resourceVersion: version,
    continue: at < end ? continueToken(version, lastKey.slice(tokenBase.length)) : '',
    remainingItemCount: counted ? end - at : undefined,
  };
  return {
    status: 200,
    headers: { 'content-type': contentTypeOf(encoding) },
    body: ListBody.of(encoding, head, shaped(items, selection), request.meter, content),
  };
}

/** Lazily, since reducing an object to its metadata copies it. */
function* shaped(items: RawObject[], { shape }: Selection): Generator<RawObject> {
  for (const item of items) yield shape(item);
}

/** The index of the first entry whose key is not below this one. */
function firstFrom(entries: readonly [string, RawObject][], key: string): number {
  let [low, high] = [0, entries.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((entries[middle] as [string, RawObject])[0] < key) low = middle + 1;
    else high = middle;
  }
  return low;
}

/**
 * The server narrows its range of keys to a namespace that a field selector names, but for the first page only. That
 * page's token lacks the namespace, and the server misreads it. The hub reads both forms, and gives the one that works.
 */
function namespaceOf({ namespace, fieldSelector }: Query): string {
  return namespace || (/(?:^|,)metadata\.namespace==?([a-z0-9-]+)(?:,|$)/.exec(fieldSelector)?.[1] ?? '');
}

/** How a view's objects become the answer to a query that is the view's own or narrower. */
export interface Selection {
  readonly scope: Query;
  readonly encoding: Encoding;
  readonly type: TypeMeta;
  readonly listType: TypeMeta;
  includes(key: string, object: RawObject): boolean;
  shape(object: RawObject): RawObject;
}

const METADATA_FIELDS = /^(metadata\.[^,]*,?)*$/;

/** Undefined where the hub cannot evaluate the query's selectors. The view must cover the query. */
export function select(head: ViewHead, query: Query, form: Form): Selection | undefined {
  const { subject, type } = head;
  const reshaped = form !== subject.form;
  if (!type || !subject.encoding || (reshaped && (form !== 'metadata' || subject.form !== 'objects'))) return undefined;
  // What the server has applied already needs no evaluating, so it may be anything.
  const labelSelector = query.labelSelector === subject.scope.labelSelector ? '' : query.labelSelector;
  const fieldSelector = query.fieldSelector === subject.scope.fieldSelector ? '' : query.fieldSelector;
  if (subject.form === 'metadata' && !METADATA_FIELDS.test(fieldSelector)) return undefined;
  const matches =
    labelSelector || fieldSelector ? matcher(query, { labelSelector, fieldSelector }) : (): boolean => true;
  if (!matches) return undefined;
  const prefix = storageKey({ namespace: query.namespace, name: '' });
  const shapedType = reshaped ? METADATA_ONLY : type;
  return {
    scope: query,
    encoding: subject.encoding,
    type: shapedType,
    listType: { apiVersion: shapedType.apiVersion, kind: (!reshaped && head.listKind) || `${shapedType.kind}List` },
    includes: (key, object) =>
      key.startsWith(prefix) && (query.name === '' || object.meta.name === query.name) && matches(object),
    shape: (object) => (reshaped ? object.metadataOnly() : object),
  };
}

/** The objects that a list would have. */
export function selected(content: WatchCache, selection: Selection | undefined): RawObject[] {
  return content.entries().flatMap(([key, object]) => (selection?.includes(key, object) ? object : []));
}
