import { createHash } from 'node:crypto';
import type { ApiRequest } from '../kube/handler.ts';

/** The same for equal values, also in another process. The order within a Map or Set does not count. */
export function fingerprintOf(value: unknown): string {
  const text = JSON.stringify([value], (_key, part: unknown) =>
    part instanceof Map || part instanceof Set ? [...part].map((entry) => JSON.stringify(entry)).sort() : part,
  );
  return createHash('sha256').update(text).digest('base64url').slice(0, 16);
}

/** Which objects a list or watch is about. */
export function queryOf({ target, options }: ApiRequest): unknown {
  return [target, options.labelSelector, options.fieldSelector];
}
