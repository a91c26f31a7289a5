/** A wait that grows with each failure in a row. */
export interface BackOff {
  readonly firstMs: number;
  readonly longestMs: number;
  /** 2 unless given. */
  readonly factor?: number;
  /** Up to this share of the wait is cut off at random, so that nodes do not retry in step. None unless given. */
  readonly jitter?: number;
}

/** How long to wait after this many failures in a row. After none there is no wait. */
export function backOff({ firstMs, longestMs, factor = 2, jitter = 0 }: BackOff, failures: number): number {
  if (failures === 0) return 0;
  return Math.min(longestMs, firstMs * factor ** (failures - 1)) * (1 - jitter * Math.random());
}
