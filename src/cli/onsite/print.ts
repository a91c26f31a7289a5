import type { Event } from 'kubernetes-types/core/v1.d.ts';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { lastSeen, QUEUED_ANNOTATION } from '../../onsite/events.ts';
import { type LivePod, lasting, statusWord } from '../../onsite/live-pods.ts';
import { waitingUpgrade } from '../../ota/conditions.ts';
import { columns, formatAge } from '../columns.ts';

/** As kubectl prints one object, or several. */
export function printJson(value: object | readonly object[]): void {
  const whole = Array.isArray(value) ? { apiVersion: 'v1', kind: 'List', items: value } : value;
  process.stdout.write(`${JSON.stringify(whole, null, 4)}\n`);
}

/** Of a time in milliseconds since 1970. */
function ageOf(time: number): string {
  return Number.isNaN(time) ? '<unknown>' : formatAge((SYSTEM_CLOCK.date() - time) / 1000);
}

const UPGRADE_WORDS = { pulling: 'Pulling', pulled: 'Pulled', failed: 'PullFailed', outdated: 'PullOutdated' };

const POD_COLUMNS: Readonly<Record<string, (live: LivePod) => string | undefined>> = {
  NAMESPACE: ({ pod }) => pod.metadata?.namespace,
  NAME: ({ pod }) => pod.metadata?.name,
  READY({ pod, reported }): string {
    const statuses = lasting(pod);
    const unknown = !reported && statuses.some(({ state }) => state?.running);
    return `${unknown ? '?' : statuses.filter(({ ready }) => ready).length}/${statuses.length}`;
  },
  STATUS: ({ pod }) => statusWord(pod),
  RESTARTS({ pod }): string {
    const statuses = statusWord(pod).startsWith('Init:') ? (pod.status?.initContainerStatuses ?? []) : lasting(pod);
    const count = statuses.reduce((sum, { restartCount }) => sum + restartCount, 0);
    const last = statuses.flatMap(({ lastState }) => lastState?.terminated?.finishedAt ?? []).sort();
    return count > 0 && last[0] ? `${count} (${ageOf(Date.parse(last.at(-1) as string))} ago)` : `${count}`;
  },
  AGE: ({ pod }) => ageOf(Date.parse(pod.metadata?.creationTimestamp ?? '')),
  IP: ({ pod }) => pod.status?.podIP,
  UPGRADE({ pod }): string | undefined {
    const upgrade = waitingUpgrade(pod);
    return upgrade && (upgrade.images ? UPGRADE_WORDS[upgrade.images] : 'Waiting');
  },
};

/** Like kubectl, it leaves out the namespace where one was asked for. UPGRADE is there only while one waits. */
export function podTable(pods: readonly LivePod[], namespace: string | undefined): string {
  const waits = pods.some(({ pod }) => waitingUpgrade(pod));
  const shown = Object.entries(POD_COLUMNS).filter(
    ([title]) => (title !== 'NAMESPACE' || !namespace) && (title !== 'UPGRADE' || waits),
  );
  return columns([shown.map(([title]) => title), ...pods.map((it) => shown.map(([, cell]) => cell(it) ?? '<none>'))]);
}

const EVENT_TITLES = ['NAMESPACE', 'LAST SEEN', 'TYPE', 'REASON', 'OBJECT', 'DELIVERY', 'MESSAGE'];
/** Every row is padded to the longest cell, and a pod chooses these. */
const MAX_CELL_LENGTH = 128;

export function eventTable(events: readonly Event[], namespace: string | undefined): string {
  return columns([EVENT_TITLES, ...events.map(eventRow)].map((row) => row.slice(namespace ? 1 : 0)));
}

function eventRow(event: Event): string[] {
  const { metadata, type, reason, involvedObject, message, series } = event;
  const count = series?.count ?? event.count ?? 1;
  const object = [involvedObject.kind, involvedObject.name].filter(Boolean).join('/');
  return [
    metadata.namespace ?? '',
    `${ageOf(lastSeen(event))}${count > 1 ? ` (x${count})` : ''}`,
    ...[type ?? '-', reason ?? '-', object].map((cell) => cell.slice(0, MAX_CELL_LENGTH)),
    metadata.annotations?.[QUEUED_ANNOTATION] ? 'queued' : 'sent',
    (message ?? '').replace(/\s+/g, ' '),
  ];
}
