import type { ApiResponse } from '../../kube/handler.ts';
import { compareVersions } from '../../kube/resource-version.ts';
import { contentTypeOf } from '../../wire/encoding.ts';
import { ListBody } from '../../wire/list.ts';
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
export function listFrom(state: State, selection: Selection, moment: Moment, limit: number): ApiResponse | undefined {
  const { content } = state;
  const past = moment.at === 'exactly' ? moment : undefined;
  const before = past ? content.firstAfter(past.version) : content.nextChange;
  if (before === undefined || !reaches(state.version, moment)) return undefined;

  const { scope, encoding } = selection;
  const version = past?.version ?? state.version;
  const prefix = keyOf({ namespace: namespaceOf(scope), name: '' });
  const start = prefix + (past?.start ?? '');
  const rest = content.entries(before).filter(([key, object]) => key >= start && selection.includes(key, object));
  // The server's watch cache answers resourceVersion=0, and knows no pages.
  const page = limit > 0 && moment.at !== 'any' && version !== '' ? rest.slice(0, limit) : rest;
  const lastKey = page.length < rest.length ? page.at(-1)?.[0] : undefined;
  const counted = lastKey !== undefined && scope.labelSelector === '' && scope.fieldSelector === '';
  const head = {
    type: selection.listType,
    resourceVersion: version,
    continue: lastKey === undefined ? '' : continueToken(version, lastKey.slice(prefix.length)),
    remainingItemCount: counted ? rest.length - page.length : undefined,
  };
  const items = page.map(([, object]) => selection.shape(object));
  return {
    status: 200,
    headers: { 'content-type': contentTypeOf(encoding) },
    body: ListBody.of(encoding, head, items),
  };
}

/** The server narrows its range of keys to a namespace that a field selector names, and its tokens with it. */
function namespaceOf({ namespace, fieldSelector }: Scope): string {
  return namespace || (/(?:^|,)metadata\.namespace==?([a-z0-9-]+)(?:,|$)/.exec(fieldSelector)?.[1] ?? '');
}
