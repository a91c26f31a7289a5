/** The reasons that this version gives. A newer hub may give others. */
export const REASONS: readonly string[] = [
  'uncached',
  'pull-always',
  'image-missing',
  'pod-certificate',
  'network-plugin',
  'bypass',
  'refused',
  'applications',
  'no-dns',
];

const DISK_STATES = ['ok', 'damaged', 'failing'] as const;

export interface PastOutage {
  readonly from: string;
  readonly to: string;
}

/** The JSON in a Node's `outpost/verdict`. Older hubs write only the first three fields, or four. */
export interface HubReport {
  readonly version: string;
  readonly offlineReboot: 'ready' | 'blocked';
  readonly reasons: readonly string[];
  /** When `offlineReboot` or `reasons` last changed. */
  readonly since?: string;
  /** Of the node's client certificate. */
  readonly certificateExpires?: string;
  /** `failing`: the cache is not being saved. `damaged`: the hub has found damage in it since it started. */
  readonly disk?: (typeof DISK_STATES)[number];
  readonly lastOutage?: PastOutage;
}

const MAX_LENGTH = 4096;
const MAX_REASONS = 16;
const VERSION = /^\w[\w.+-]{0,63}$/;
const REASON = /^[a-z][a-z0-9-]{0,31}$/;
const TIME = /^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$/;

/**
 * A node can write anything there. What this returns is short and plain, fit for a terminal or a label. A report with
 * no usable verdict gives undefined, and an optional field that makes no sense is left out.
 */
export function parseHubReport(text: string): HubReport | undefined {
  const { version, offlineReboot, reasons, since, certificateExpires, disk, lastOutage } = fieldsOf(parseJson(text));
  if (!matches(version, VERSION) || !Array.isArray(reasons)) return undefined;
  if (offlineReboot !== 'ready' && offlineReboot !== 'blocked') return undefined;
  const [from, to] = [timeIn(fieldsOf(lastOutage).from), timeIn(fieldsOf(lastOutage).to)];
  return {
    version,
    offlineReboot,
    reasons: [...new Set(reasons.slice(0, MAX_REASONS).map((it) => (matches(it, REASON) ? it : 'other')))],
    since: timeIn(since),
    certificateExpires: timeIn(certificateExpires),
    disk: DISK_STATES.find((state) => state === disk),
    lastOutage: from && to && from <= to ? { from, to } : undefined,
  };
}

function parseJson(text: string): unknown {
  try {
    return text.length <= MAX_LENGTH ? JSON.parse(text) : undefined;
  } catch {
    return undefined;
  }
}

function fieldsOf(value: unknown): Record<string, unknown> {
  return Object(value);
}

function matches(value: unknown, pattern: RegExp): value is string {
  return typeof value === 'string' && pattern.test(value);
}

function timeIn(value: unknown): string | undefined {
  return matches(value, TIME) && !Number.isNaN(Date.parse(value)) ? value : undefined;
}
