export const LB_MODES = ['round-robin', 'rr', 'priority', 'consistent-hashing'] as const;

export interface LinkOptions {
  readonly lbMode: (typeof LB_MODES)[number];
  readonly heartbeatFailedRetry: number;
  readonly heartbeatHealthyThreshold: number;
  readonly heartbeatTimeoutSeconds: number;
  readonly heartbeatIntervalSeconds: number;
}

/** With these an outage, and its end, are noticed within 5 s. */
export const LINK_DEFAULTS: LinkOptions = {
  lbMode: 'round-robin',
  heartbeatFailedRetry: 1,
  heartbeatHealthyThreshold: 1,
  heartbeatTimeoutSeconds: 3,
  heartbeatIntervalSeconds: 3,
};

/** The silence that starts a probe: above the round trip of a slow link. With a probe's timeout it stays under 5 s. */
export const SUSPECT_MS = 1400;

/** How long after a request a link that drops every packet counts as down. */
export function noticeSeconds({ heartbeatFailedRetry, heartbeatTimeoutSeconds }: LinkOptions): number {
  return (SUSPECT_MS + heartbeatFailedRetry * heartbeatTimeoutSeconds * 1000) / 1000;
}
