import type { SelfSubjectAccessReview } from 'kubernetes-types/authorization/v1.js';
import type { ApiRequest, Handler } from '../../kube/handler.ts';
import { callJson } from '../../kube/own-request.ts';
import type { Scope } from '../views/scope.ts';

const REVIEW_URL = '/apis/authorization.k8s.io/v1/selfsubjectaccessreviews';
const REMEMBERED_MS = 3000;
export const REVIEW_TIMEOUT_MS = 30_000;
const MAX_REMEMBERED = 1024;

/** Asks the server, with the reader's own credentials, whether it may make exactly this request. */
export class Permissions {
  readonly #handle: Handler;
  readonly #recent = new Map<string, Promise<boolean>>();

  constructor(handle: Handler) {
    this.#handle = handle;
  }

  /** False for any doubt: the request then goes to the server, which has the last word. */
  allow({ caller, verb }: ApiRequest, scope: Scope): Promise<boolean> | boolean {
    const resourceAttributes = attributesOf(verb, scope);
    const key = JSON.stringify([caller, resourceAttributes]);
    const known = this.#recent.get(key);
    if (known || this.#recent.size >= MAX_REMEMBERED) return known ?? false;
    const json = {
      apiVersion: 'authorization.k8s.io/v1',
      kind: 'SelfSubjectAccessReview',
      spec: { resourceAttributes },
    };
    const signal = AbortSignal.timeout(REVIEW_TIMEOUT_MS);
    const allowed = callJson<SelfSubjectAccessReview>(this.#handle, 'POST', REVIEW_URL, { caller, json, signal })
      .then(({ status }) => status?.allowed === true)
      .catch(() => false);
    this.#recent.set(key, allowed);
    void allowed.then((yes) =>
      yes ? setTimeout(() => this.#recent.delete(key), REMEMBERED_MS).unref() : this.#recent.delete(key),
    );
    return allowed;
  }
}

export function attributesOf(verb: string, { labelSelector, fieldSelector, ...place }: Scope): object {
  return {
    verb,
    ...place,
    labelSelector: labelSelector ? { rawSelector: labelSelector } : undefined,
    fieldSelector: fieldSelector ? { rawSelector: fieldSelector } : undefined,
  };
}
