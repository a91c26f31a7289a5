import type { ObjectMeta } from 'kubernetes-types/meta/v1.d.ts';
import { type ApiRequest, type ApiResponse, type Headers, header } from '../kube/handler.ts';
import { contentTypeOf, type Encoding, parseAccept } from '../wire/encoding.ts';
import { fields } from '../wire/fields.ts';
import { objectIn } from '../wire/framing.ts';
import { isPlain } from '../wire/plain.ts';
import { RawObject } from '../wire/raw-object.ts';

export interface LeaseSpec {
  readonly holderIdentity?: string;
  readonly leaseDurationSeconds?: number;
  readonly acquireTime?: string;
  readonly renewTime?: string;
  readonly leaseTransitions?: number;
  readonly strategy?: string;
  readonly preferredHolder?: string;
}

/** A Lease in its JSON shape, whichever encoding it came in. */
export interface Lease {
  readonly metadata: ObjectMeta;
  readonly spec: LeaseSpec;
}

export const LEASE_TYPE = { kind: 'Lease', apiVersion: 'coordination.k8s.io/v1' };
/** The metadata that a client sets. The rest is the server's. */
export const CLIENT_METADATA = ['labels', 'annotations', 'ownerReferences', 'finalizers'] as const;
export const MAX_LEASE_BYTES = 32 << 10;

type Check = (value: unknown) => boolean;

const isText: Check = (value) => typeof value === 'string';
const isTextMap: Check = (value) => isPlain(value) && Object.values(value).every(isText);
const isMicroTime: Check = (value) =>
  typeof value === 'string' && /^[\d-]{10}T[\d:]{8}\.\d{6}(Z|[+-]\d\d:\d\d)$/.test(value) && !!Date.parse(value);
const isOwnerReference: Check = (value) => {
  if (!isPlain(value)) return false;
  const { apiVersion, kind, name, uid, controller = false, blockOwnerDeletion = false, ...rest } = value;
  const areFlags = [controller, blockOwnerDeletion].every((it) => typeof it === 'boolean');
  return [apiVersion, kind, name, uid].every(isText) && areFlags && Object.keys(rest).length === 0;
};
const isInt32From = (min: number): Check => {
  return (value) => typeof value === 'number' && Number.isInteger(value) && value >= min && value < 2 ** 31;
};

const SPEC: Readonly<Record<keyof LeaseSpec, Check>> = {
  holderIdentity: isText,
  leaseDurationSeconds: isInt32From(1),
  acquireTime: isMicroTime,
  renewTime: isMicroTime,
  leaseTransitions: isInt32From(0),
  strategy: isText,
  preferredHolder: isText,
};
const METADATA: Readonly<Record<string, Check>> = {
  resourceVersion: isText,
  uid: isText,
  labels: isTextMap,
  annotations: isTextMap,
  ownerReferences: (value) => Array.isArray(value) && value.every(isOwnerReference),
  finalizers: (value) => Array.isArray(value) && value.every(isText),
};

/** All but `managedFields`, which the server keeps when an update leaves them out. */
const known = fields<Partial<Lease>>([
  ...['name', 'namespace', 'uid', 'resourceVersion', 'creationTimestamp', ...CLIENT_METADATA].map(
    (name) => `metadata.${name}`,
  ),
  ...Object.keys(SPEC).map((name) => `spec.${name}`),
]);

/** The Lease in a request or an answer. Undefined for any other body. */
export function leaseIn({ headers, body }: { headers: Headers; body?: unknown }): Lease | undefined {
  if (!Buffer.isBuffer(body) || body.length > MAX_LEASE_BYTES) return undefined;
  return objectIn({ headers, body }, (object) => {
    const { metadata, spec } = known.read(object);
    const readable = ['Lease', ''].includes(object.type.kind) && isPlain(metadata) && isPlain(spec ?? {});
    return readable ? { metadata: withoutNulls(metadata), spec: withoutNulls(spec ?? {}) } : undefined;
  });
}

/** The path of the first field that has the wrong type or range. */
export function invalidField({ metadata, spec }: Lease): string | undefined {
  const find = (path: string, part: object, checks: Readonly<Record<string, Check>>): string | undefined => {
    const [name] = Object.entries(part).find(([key, value]) => checks[key]?.(value) === false) ?? [];
    return name && `${path}.${name}`;
  };
  return find('metadata', metadata, METADATA) ?? find('spec', spec, SPEC);
}

/** "" for a Lease that is free, or does not exist. */
export function holderOf(lease: Lease | null | undefined): string {
  return lease?.spec.holderIdentity ?? '';
}

/** Whether its holder had renewed it recently enough at `time`. A renewal is not older than `changedAt`. */
export function isLive(lease: Lease, time: number, changedAt = 0): boolean {
  const { renewTime, acquireTime, leaseDurationSeconds } = lease.spec;
  const renewed = Math.max(Date.parse(renewTime ?? acquireTime ?? '') || 0, changedAt);
  // A holder that states no duration holds the Lease until it lets go.
  return holderOf(lease) !== '' && time <= renewed + (leaseDurationSeconds ?? Number.POSITIVE_INFINITY) * 1000;
}

/** Undefined where the client takes only a Table, YAML or the like. */
export function acceptedEncoding({ headers }: ApiRequest): Encoding | undefined {
  return parseAccept(header(headers, 'accept')).find(({ encoding, as }) => encoding && as === '')?.encoding;
}

export function leaseResponse(status: number, lease: Lease, encoding: Encoding): ApiResponse {
  const object =
    encoding === 'json'
      ? new RawObject(encoding, Buffer.from(JSON.stringify(lease)), LEASE_TYPE)
      : new RawObject(encoding, Buffer.alloc(0), LEASE_TYPE).patched({}, { ...lease });
  const headers = { 'content-type': contentTypeOf(encoding), 'cache-status': 'outpost; detail=offline-lease' };
  return { status, headers, body: object.standalone() };
}

/** The same update, made of another resourceVersion. */
export function withVersion(update: ApiRequest, resourceVersion: string): ApiRequest {
  const { 'content-length': _length, ...headers } = update.headers;
  const body = objectIn({ headers, body: update.body as Buffer }, (object) =>
    object.withResourceVersion(resourceVersion).standalone(),
  );
  return body ? { ...update, headers, body } : update;
}

/** In JSON, null stands for a field that is not set. */
function withoutNulls<T extends object>(part: T): T {
  return Object.fromEntries(Object.entries(part).filter(([, value]) => value != null)) as T;
}
