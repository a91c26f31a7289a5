import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { isStale, type View } from '../../cache/views/view.ts';
import type { Views } from '../../cache/views/views.ts';
import { columns, formatAge, formatSize } from '../columns.ts';
import { resourceOf } from './choice.ts';

export interface ViewSummary {
  readonly resource: string;
  readonly version: string;
  readonly namespace: string;
  /** The name, the selectors, or a document's path. */
  readonly question: string;
  readonly agent: string;
  readonly caller: string;
  readonly form: string;
  readonly objects: number;
  readonly resourceVersion: string;
  readonly bytes: number;
  readonly confirmed: string;
  readonly state: 'ok' | 'shared' | 'behind' | 'damaged' | `HTTP ${number}`;
}

/** Reads the whole view, so its state says whether it would answer. */
export async function summarise(views: Views, view: View): Promise<ViewSummary> {
  const { storedBytes: bytes } = view;
  const { subject, behind, source, reply } = view.head;
  const { scope } = subject;
  const holder = source ? views.index.get(source) : view;
  const orphaned = holder === undefined || isStale(holder);
  const content = await views.content(view);
  const refusal = reply && reply.status !== 200 ? (`HTTP ${reply.status}` as const) : undefined;
  const selectors = [scope.name, scope.fieldSelector, scope.labelSelector].filter(Boolean).join(',');
  return {
    resource: resourceOf(view.head),
    version: scope.version,
    namespace: scope.namespace,
    question: scope.resource ? selectors : (subject.request?.split(' ')[0] ?? ''),
    agent: subject.agent,
    caller: subject.user,
    form: [subject.verb, subject.encoding, subject.form !== 'objects' && subject.form].filter(Boolean).join(','),
    objects: reply ? 0 : (content?.size ?? 0),
    resourceVersion: view.head.resourceVersion,
    bytes,
    confirmed: new Date(view.head.confirmedAt).toISOString(),
    state: behind || orphaned ? 'behind' : !content ? 'damaged' : source ? 'shared' : (refusal ?? 'ok'),
  };
}

export function viewTable(summaries: readonly ViewSummary[]): string {
  const rows = summaries.map((it) => [
    ...[it.resource, it.namespace || '-', it.question || '-', it.agent, it.caller, it.form],
    ...[it.state === 'shared' ? '-' : it.objects, formatSize(it.bytes)],
    ...[formatAge((SYSTEM_CLOCK.date() - Date.parse(it.confirmed)) / 1000), it.state],
  ]);
  return columns(['RESOURCE NAMESPACE QUESTION AGENT CALLER FORM OBJECTS SIZE AGE STATE'.split(' '), ...rows]);
}
