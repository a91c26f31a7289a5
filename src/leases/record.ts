import type { Caller } from '../kube/handler.ts';
import type { Lease } from './lease.ts';

export const VERBS = ['get', 'update', 'create'] as const;
export type LeaseVerb = (typeof VERBS)[number];

/** What the server has said about one principal and one Lease. */
export interface Rights {
  readonly allowed: readonly LeaseVerb[];
  /** Only a request that succeeds undoes a refusal. An access review does not, since it knows nothing of admission. */
  readonly refused: readonly LeaseVerb[];
}

/** The last write that the hub accepted offline. It waits for the link. */
export interface Pending {
  readonly lease: Lease;
  /** Who made it. It goes to the server with this credential. */
  readonly caller: Caller;
  /** The latest holders on this node. The cluster may name any of them, after a write whose answer was lost. */
  readonly holders: readonly string[];
}

/** All that is stored about one Lease. */
export interface LeaseRecord {
  /** As the server last showed it. Null where it did not exist, and absent while the hub does not know. */
  cluster?: Lease | null;
  /** Who held `cluster`: a caller of this hub, somebody else whose term had not run out, or nobody. */
  held?: 'here' | 'elsewhere' | 'free';
  pending?: Pending;
  /** The resourceVersion that the hub last gave out offline, and the one that the server gave to the same write. */
  alias?: { readonly offline: string; readonly cluster: string };
  /** By the principal's `owner`, the most recently changed last. */
  rights: Readonly<Record<string, Rights>>;
}
