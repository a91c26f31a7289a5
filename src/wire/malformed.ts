import { StatusError } from '../kube/status.ts';

/** For one object or watch event. client-go stops at the same size; etcd stores a tenth of it. */
export const MAX_OBJECT_BYTES = 16 << 20;

/** For a body that has to be in memory at once: a rewritten protobuf list, or an OpenAPI document. */
export const MAX_HELD_BYTES = 256 << 20;

/** `why` never quotes the body, which may be a Secret. */
export function malformed(why: string): StatusError {
  return new StatusError(502, 'InternalError', `outpost cannot read the API server's answer: ${why}`);
}

export function checkSize(what: string, size: number, limit = MAX_OBJECT_BYTES): void {
  if (size > limit) throw malformed(`${what} is larger than ${limit >> 20} MiB`);
}
