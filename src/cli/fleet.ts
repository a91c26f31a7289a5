import type { Assessment, Problem } from '../fleet/assessment.ts';
import { columns, formatAge } from './columns.ts';

/** Those that a column of their own shows. */
const SHOWN: readonly Problem[] = ['evicting', 'offline', 'reboot-blocked', 'reboot-degraded', 'no-autonomy'];
const EVICTIONS = { 'not-started': undefined, never: 'never', 'no-pods': 'no pods left', unknown: 'unknown' };

const STATES = { fail: 'FAIL', warn: 'WARN', ok: 'ok', none: 'no hub' };

export function fleetTable(nodes: readonly Assessment[], date: number, wide: boolean): string {
  const rows = nodes.map((node) => cellsOf(node, date, wide));
  return columns([Object.keys(rows[0] ?? {}), ...rows.map((row) => Object.values(row).map((cell) => cell || '-'))]);
}

/** By their headings. */
function cellsOf(node: Assessment, date: number, wide: boolean): Record<string, string | undefined> {
  const { name, level, pool, hub, link, downSince, autonomy, problems } = node;
  return {
    NODE: name,
    STATE: STATES[level],
    POOL: pool,
    VERSION: hub?.version,
    LINK: downSince ? `${link} ${between(downSince, date)}` : link,
    AUTONOMY: typeof autonomy === 'number' ? formatAge(autonomy) : autonomy,
    EVICTION: evictionCell(node),
    'OFFLINE REBOOT': rebootCell(node),
    ...(wide && { CERTIFICATE: certificateCell(node, date), DISK: hub?.disk, 'LAST OUTAGE': outageCell(node, date) }),
    ALSO: problems.filter((problem) => !SHOWN.includes(problem)).join(', '),
  };
}

function evictionCell({ eviction }: Assessment): string | undefined {
  if (eviction.state !== 'counting') return EVICTIONS[eviction.state];
  return eviction.secondsLeft > 0 ? `in ${formatAge(eviction.secondsLeft)}` : 'due';
}

/** One node's long list would widen the column for all. */
function rebootCell({ hub }: Assessment): string | undefined {
  if (!hub?.reasons.length) return hub?.offlineReboot;
  const more = hub.reasons.length > 3 ? ` +${hub.reasons.length - 3}` : '';
  return `${hub.offlineReboot} (${hub.reasons.slice(0, 3).join(', ')}${more})`;
}

function certificateCell({ hub }: Assessment, date: number): string | undefined {
  if (!hub?.certificateExpires) return undefined;
  const seconds = (Date.parse(hub.certificateExpires) - date) / 1000;
  return seconds > 0 ? `${formatAge(seconds)} left` : 'expired';
}

function outageCell({ hub }: Assessment, date: number): string | undefined {
  if (!hub?.lastOutage) return undefined;
  const { from, to } = hub.lastOutage;
  return `${between(from, Date.parse(to))}, ${between(to, date)} ago`;
}

function between(start: string, end: number): string {
  return formatAge((end - Date.parse(start)) / 1000);
}
