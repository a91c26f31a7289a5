import type { ApiRequest, ApiResponse } from '../../kube/handler.ts';
import { compareVersions } from '../../kube/resource-version.ts';
import { contentTypeOf } from '../../wire/encoding.ts';
import { ListBody } from '../../wire/list.ts';
import type { RawObject } from '../../wire/raw-object.ts';
import type { Content } from '../views/content.ts';
import { keyOf, type Scope } from '../views/scope.ts';
import { continueToken, type Moment } from './moment.ts';
import type { Selection } from './selection.ts';

/** A view's objects, and the resourceVersion up to which they are complete. */
export interface State {
  readonly content: Content;
  readonly version: string;
}

export function reaches(version: string, moment: Moment): boolean {
  return !('version' in moment) || compareVersions(version, moment.version) >= 0;
}

/** One page, or all. Undefined where the view does not know the moment that is asked for. */
export function listFrom(
  state: State,
  selection: Selection,
  moment: Moment,
  request: ApiRequest,
): ApiResponse | undefined {
  const { limit } = request.options;
  const { content } = state;
  const past = moment.at === 'exactly' ? moment : undefined;
  const before = past ? content.firstAfter(past.version) : content.nextChange;
  if (before === undefined || !reaches(state.version, moment)) return undefined;

  const { scope, encoding } = selection;
  const version = past?.version ?? state.version;
  const prefix = keyOf({ namespace: namespaceOf(scope), name: '' });
  const tokenBase = keyOf({ namespace: scope.namespace, name: '' });
  const start = past?.start ?? '';
  const entries = content.entries(before);
  // The server's watch cache answers resourceVersion=0, and knows no pages.
  const most = limit > 0 && moment.at !== 'any' && version !== '' ? limit : Number.POSITIVE_INFINITY;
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

/** One at a time, since a new shape is a copy. */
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
function namespaceOf({ namespace, fieldSelector }: Scope): string {
  return namespace || (/(?:^|,)metadata\.namespace==?([a-z0-9-]+)(?:,|$)/.exec(fieldSelector)?.[1] ?? '');
}
