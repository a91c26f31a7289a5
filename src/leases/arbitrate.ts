import { LEASES } from '../kube/lease.ts';
import { compareVersions } from '../kube/query.ts';
import { qualifiedName } from '../kube/request.ts';
import { failure, type Status } from '../kube/status.ts';
import { CLIENT_METADATA, holderOf, invalidField, type Lease } from './lease.ts';
import type { LeaseRecord } from './record.ts';

/**
 * Offline resourceVersions start here, where etcd's never get. If one reaches the server as it is, it conflicts. One that
 * counted on from the server's last could equal a rival's, and overwrite it.
 */
const FIRST_OFFLINE_VERSION = 9_000_000_000_000_000_000n;

export interface Place {
  readonly namespace: string;
  readonly name: string;
}

/** The Lease as this node's callers see it offline. */
export function currentLease({ pending, cluster }: LeaseRecord): Lease | null | undefined {
  return pending?.lease ?? cluster;
}

export function notFound({ name }: Place): Status {
  return refusal(404, 'NotFound', name, 'not found');
}

/** Decides a create or an update as the server would. Returns the new Lease, or the refusal. */
export function arbitrate(
  record: LeaseRecord,
  verb: 'create' | 'update',
  given: Lease,
  { namespace, name }: Place,
  date: number,
): Lease | Status {
  const current = currentLease(record);
  const { metadata } = given;
  if (metadata.name !== name || (metadata.namespace || namespace) !== namespace) {
    return refusal(400, 'BadRequest', name, 'is not the object in the body of the request');
  }
  const invalid = invalidField(given);
  if (invalid) return refusal(422, 'Invalid', name, `is invalid: ${invalid} has the wrong type or range`);
  if (verb === 'create' && current) return refusal(409, 'AlreadyExists', name, 'already exists');
  if (Boolean(metadata.resourceVersion) !== (verb === 'update')) {
    return refusal(422, 'Invalid', name, 'is invalid: metadata.resourceVersion is for an update, which must have it');
  }
  if (verb === 'update' && !isUpToDate(given, record)) {
    return refusal(409, 'Conflict', name, 'has been modified; read it again, and apply the change to that version');
  }
  if (record.held === 'elsewhere') {
    // It stands still only because the link is down. Its holder most likely goes on leading.
    return refusal(503, 'ServiceUnavailable', name, 'had a live holder outside this node when outpost lost the link');
  }
  const fromClient = Object.fromEntries(CLIENT_METADATA.map((field) => [field, metadata[field]]));
  const resourceVersion = nextVersion(record, date);
  return { metadata: { ...current?.metadata, ...fromClient, name, namespace, resourceVersion }, spec: given.spec };
}

function isUpToDate(given: Lease, record: LeaseRecord): boolean {
  const current = currentLease(record);
  const { resourceVersion: version = '', uid } = given.metadata;
  if (!current || (uid && uid !== current.metadata.uid)) return false;
  const latest = current.metadata.resourceVersion ?? '';
  if (version === latest) return true;
  // Renewals are not saved while the link is up. So after a crash, the holder has a later version than the hub.
  const isHolder = !record.pending && record.held === 'here' && holderOf(given) === holderOf(current);
  return isHolder && /^\d{1,18}$/.test(version) && compareVersions(version, latest) > 0;
}

/** The date keeps it apart from those of earlier outages. */
function nextVersion({ pending, alias }: LeaseRecord, date: number): string {
  const last = BigInt(pending?.lease.metadata.resourceVersion ?? alias?.offline ?? 0);
  const byDate = FIRST_OFFLINE_VERSION + BigInt(Math.max(0, Math.floor(date)));
  return String(byDate > last ? byDate : last + 1n);
}

function refusal(code: number, reason: string, name: string, what: string): Status {
  const details = { name, group: LEASES.group, kind: LEASES.resource };
  return failure(code, reason, `${qualifiedName(LEASES)} "${name}" ${what}`, details);
}
