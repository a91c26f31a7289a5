import type { ApiRequest, Caller, Handler } from '../kube/handler.ts';
import { reviewAccess } from '../kube/permission.ts';
import { type Query, splitUrl } from '../kube/request.ts';
import { StatusError } from '../kube/status.ts';

const REMEMBERED_MS = 3000;
const MAX_REMEMBERED = 1024;

/** Asks the server, with the reader's own credentials, whether it may make exactly this request. */
export class Permissions {
  readonly #handle: Handler;
  /** By the caller and the resource attributes. */
  readonly #recent = new Map<string, Promise<boolean>>();

  constructor(handle: Handler) {
    this.#handle = handle;
  }

  /** False for any doubt: the request then goes to the server, which has the last word. */
  allow({ caller, verb }: ApiRequest, scope: Query): Promise<boolean> | boolean {
    const resourceAttributes = attributesOf(verb, scope);
    const key = JSON.stringify(caller) + JSON.stringify(resourceAttributes);
    const known = this.#recent.get(key);
    if (known || this.#recent.size >= MAX_REMEMBERED) return known ?? false;
    const allowed = reviewAccess(this.#handle, { resourceAttributes }, caller).catch(() => false);
    const expire = (): unknown => this.#recent.get(key) === allowed && this.#recent.delete(key);
    this.#recent.set(key, allowed);
    void allowed.then((yes) => (yes ? setTimeout(expire, REMEMBERED_MS).unref() : expire()));
    return allowed;
  }

  /** The server has refused this caller something, so what it allowed a moment ago is asked again. */
  forget(caller: Caller): void {
    const prefix = JSON.stringify(caller);
    for (const key of this.#recent.keys()) if (key.startsWith(prefix)) this.#recent.delete(key);
  }

  /** The server has failed this read. True if it allows the read, or fails at the hub's own access review too. */
  async survivesFailure(request: ApiRequest): Promise<boolean> {
    const { caller, verb, target, url } = request;
    if (caller.kind === 'node') return true;
    const spec = target
      ? { resourceAttributes: { ...attributesOf(verb, request.query), subresource: target.subresource } }
      : { nonResourceAttributes: { verb, path: splitUrl(url)[0] } };
    return reviewAccess(this.#handle, spec, caller).catch(
      (error) => error instanceof StatusError && error.status.code >= 500,
    );
  }
}

export function attributesOf(verb: string, { labelSelector, fieldSelector, ...place }: Query): object {
  return {
    verb,
    ...place,
    labelSelector: labelSelector ? { rawSelector: labelSelector } : undefined,
    fieldSelector: fieldSelector ? { rawSelector: fieldSelector } : undefined,
  };
}
