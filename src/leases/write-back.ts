import { type Handler, header } from '../kube/handler.ts';
import { LEASES } from '../kube/lease.ts';
import { ownRequest } from '../kube/own-request.ts';
import { pathOf } from '../kube/request.ts';
import { bufferResponse } from '../wire/framing.ts';
import { same } from '../wire/plain.ts';
import { CLIENT_METADATA, holderOf, isLive, LEASE_TYPE, type Lease, leaseIn } from './lease.ts';
import type { Pending } from './record.ts';

const MAX_CONFLICTS = 3;

export type WriteBack =
  /** `unchanged`: the cluster now has just what the caller has, so the caller's next update loses nothing. */
  | { readonly outcome: 'written'; readonly cluster: Lease; readonly unchanged: boolean }
  | { readonly outcome: 'lost'; readonly cluster: Lease }
  | { readonly outcome: 'refused'; readonly status: number };

/**
 * Writes the last offline holder to the cluster, as the caller that wrote it, unless the cluster has another live one.
 * `base` is the cluster's Lease from before the outage. It throws where a later attempt may do better, and may be repeated.
 */
export async function writeBack(
  server: Handler,
  { lease, caller, holders }: Pending,
  base: Lease | null,
  signal: AbortSignal,
): Promise<WriteBack> {
  const { namespace, name } = lease.metadata;
  const call = async (method: string, json?: Lease): Promise<{ status: number; found?: Lease; date: number }> => {
    const url = pathOf({ ...LEASES, namespace, name: method === 'POST' ? '' : name });
    const request = ownRequest(method, url, { caller, signal, json: json && { ...LEASE_TYPE, ...json } });
    const response = await bufferResponse(await server(request));
    const { status, headers } = response;
    if (status >= 500 || status === 408 || status === 429) throw new Error(`the server answers ${status}`);
    return { status, found: status < 300 ? leaseIn(response) : undefined, date: Date.parse(header(headers, 'date')) };
  };

  let cluster = base;
  for (let conflicts = 0; conflicts < MAX_CONFLICTS; conflicts++) {
    const { status, found } = await call(cluster ? 'PUT' : 'POST', rebased(lease, base, cluster));
    if (found) return { outcome: 'written', cluster: found, unchanged: hasSameMetadata(found, lease) };
    if (status !== 409) return { outcome: 'refused', status };
    const read = await call('GET');
    if (!read.found && read.status !== 404) return { outcome: 'refused', status: read.status };
    cluster = read.found ?? null;
    // With no Date, the rival counts as live.
    if (cluster && !holders.includes(holderOf(cluster)) && isLive(cluster, read.date || 0)) {
      return { outcome: 'lost', cluster };
    }
  }
  throw new Error('the Lease keeps changing');
}

/** The offline write, on top of the cluster's Lease. Metadata that the caller left alone stays as the cluster has it. */
function rebased({ metadata, spec }: Lease, base: Lease | null, cluster: Lease | null): Lease {
  const own = CLIENT_METADATA.filter((field) => !cluster || !same(metadata[field], base?.metadata[field]));
  const { namespace, name } = metadata;
  const changes = Object.fromEntries(own.map((field) => [field, metadata[field]]));
  return { metadata: { ...cluster?.metadata, ...changes, namespace, name }, spec };
}

/** A Lease that was created offline has no UID yet. */
function hasSameMetadata({ metadata: written }: Lease, { metadata: own }: Lease): boolean {
  // Spread, so that an empty field equals an absent one.
  const agree = CLIENT_METADATA.every((field) => same({ ...written[field] }, { ...own[field] }));
  return agree && (own.uid ?? written.uid) === written.uid;
}
