export interface Status {
  readonly kind: 'Status';
  readonly apiVersion: 'v1';
  readonly metadata: object;
  readonly status: 'Failure' | 'Success';
  readonly message: string;
  readonly reason: string;
  readonly details?: { readonly name?: string; readonly group?: string; readonly kind?: string };
  readonly code: number;
}

export function failure(code: number, reason: string, message: string, details?: Status['details']): Status {
  return { kind: 'Status', apiVersion: 'v1', metadata: {}, status: 'Failure', message, reason, details, code };
}

/** An error that the client gets as a `Status`. */
export class StatusError extends Error {
  override readonly name: string = 'StatusError';
  readonly status: Status;

  constructor(code: number, reason: string, message: string, options?: ErrorOptions) {
    super(message, options);
    this.status = failure(code, reason, message);
  }
}

export function isForbidden(error: unknown): boolean {
  return error instanceof StatusError && error.status.code === 403;
}

/** One request's connection or stream failed. That is no outage: the caller may have brought it about. */
export class ConnectionError extends StatusError {
  override readonly name = 'ConnectionError';
  /** The request had left, so a write may have happened all the same. */
  readonly sent: boolean;

  constructor(why: string, options: ErrorOptions & { sent: boolean }) {
    super(502, 'BadGateway', `outpost's request to the API server failed: ${why}`, options);
    this.sent = options.sent;
  }
}

/**
 * The hub's own probes find no API server, or the node has no credentials that can work. No caller can bring this
 * about, so the cache may answer. It has no `Retry-After`, on which client-go would stall through ten retries.
 */
export class UnreachableError extends StatusError {
  override readonly name = 'UnreachableError';
  readonly why: string;
  /** The request had left, so a write may have happened all the same. */
  readonly sent: boolean;

  constructor(why: string, options?: ErrorOptions & { sent?: boolean }) {
    super(503, 'ServiceUnavailable', `outpost cannot reach the API server: ${why}`, options);
    this.why = why;
    this.sent = options?.sent ?? false;
  }
}
