import { isIP } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import { CONTAINER_ID, POD_IPS } from '../kube/calico.ts';
import { keyOf, type Pod } from '../kube/objects.ts';
import type { NodePods } from '../pods/node-pods.ts';
import { dropOldest, type Tables } from '../store/table.ts';

/** What the CNI plugin has done for one pod. Its fields are part of the store's format. */
export interface PodNetwork {
  readonly uid: string;
  /** The last one that the plugin has set up, or "". */
  readonly sandbox: string;
  /** That sandbox has not been torn down. */
  readonly up: boolean;
  /** What the cluster has allocated to the pod. Emptied before anything is sent that frees them. */
  readonly addresses: readonly string[];
  /** The sandboxes under whose handles the cluster may have the addresses. */
  readonly holders: readonly string[];
  /** The addresses that the plugin was last told to use. */
  readonly offered?: readonly string[] | undefined;
}

export interface PodName {
  readonly namespace: string;
  readonly name: string;
}

/**
 * A sandbox whose ADD has gone to IPAM, and has not reached its closing patch. It is `abandoned` once its handle has
 * been queued for removal.
 */
export type Unfinished = 'allocating' | 'abandoned';

/** The store keeps a second copy of tables so named. Without them, a delivery would free addresses that are in use. */
const PODS_TABLE = 'outbox-calico-pods';
const UNFINISHED_TABLE = 'outbox-calico-sandboxes';
const MAX_PODS = 1024;
const MAX_UNFINISHED = 256;
const SAVE_TIMEOUT_MS = 10_000;
const SANDBOX_ID = /^[\da-f]{64}$/;

/**
 * The hub's own record of each pod's address, from the plugin's requests. A pod's annotations will not do: its author
 * can write them, and the cached copy may be from before the address was freed.
 */
export class PodNetworks {
  readonly #tables: Tables;
  readonly #pods: NodePods;
  readonly #table: Map<string, PodNetwork>;
  readonly #unfinished: Map<string, Unfinished>;
  /** In front of each key. Each account has its own records, so none can mislead the hub about another's. */
  readonly #prefix: string;

  constructor(user: string, tables: Tables, pods: NodePods) {
    this.#tables = tables;
    this.#pods = pods;
    this.#table = tables.table(PODS_TABLE);
    this.#unfinished = tables.table(UNFINISHED_TABLE);
    this.#prefix = `${user} `;
    pods.onChange(() => {
      for (const [pod, { uid }] of this.all()) if (!pods.has(uid)) this.#table.delete(this.#keyOf(pod));
    });
  }

  get(pod: PodName): PodNetwork | undefined {
    return this.#table.get(this.#keyOf(pod));
  }

  all(): [PodName, PodNetwork][] {
    return [...this.#table].flatMap(([key, known]): [PodName, PodNetwork][] => {
      const [namespace = '', name = ''] = key.slice(this.#prefix.length).split('/');
      return key.startsWith(this.#prefix) ? [[{ namespace, name }, known]] : [];
    });
  }

  update(pod: PodName, changes: Partial<PodNetwork>): void {
    const known = this.get(pod);
    if (known && !isDeepStrictEqual(known, { ...known, ...changes })) this.#set(pod, { ...known, ...changes });
  }

  /**
   * The plugin has read this pod. What it has done without the hub is taken from the annotations, where kubelet's status
   * has the same addresses. Only a `fresh` pod, from the server, can show that a record has been overtaken.
   */
  seen(pod: PodName, { metadata: { uid = '', annotations = {} } = {}, status }: Pod, fresh: boolean): PodNetwork {
    const known = this.get(pod);
    const sandbox = isSandbox(annotations[CONTAINER_ID]) ? annotations[CONTAINER_ID] : '';
    const claimed = addressesIn(annotations[POD_IPS]);
    // A pod that has ended keeps its last addresses in its status, and another may have them by now.
    const runs = sandbox !== '' && status?.phase !== 'Succeeded' && status?.phase !== 'Failed';
    const agreed = runs && areSame(claimed, status?.podIPs?.map(({ ip }) => ip as string) ?? []);
    const unknown = { uid, sandbox: '', up: false, addresses: [], holders: [] };
    // After a power cut, the cache may still have the pod that this record's has replaced.
    if (known && known.uid !== uid && !fresh) return unknown;
    if (known?.uid === uid) {
      const moved = known.sandbox === '' || (known.up && known.sandbox !== sandbox);
      if (!fresh || !agreed || !moved || areSame(claimed, known.addresses)) return known;
    }
    const up = agreed && this.#othersWith(pod, claimed).length === 0;
    return this.#set(pod, up ? { uid, sandbox, up, addresses: claimed, holders: [sandbox] } : unknown);
  }

  /** The plugin has given the pod a new sandbox, with addresses from its IPAM. */
  allocated(pod: PodName, sandbox: string, addresses: readonly string[]): void {
    for (const other of this.#othersWith(pod, addresses)) this.update(other, { addresses: [] });
    this.update(pod, { sandbox, up: true, addresses, holders: [sandbox], offered: undefined });
    this.#unfinished.delete(this.#prefix + sandbox);
  }

  /** The plugin is tearing this sandbox down. */
  tornDown(sandbox: string): void {
    for (const [pod, known] of this.all()) if (known.sandbox === sandbox) this.update(pod, { up: false });
  }

  /** The records in which this sandbox's handle may have addresses. */
  heldBy(sandbox: string): [PodName, PodNetwork][] {
    return this.all().filter(([, { holders }]) => holders.includes(sandbox));
  }

  unfinished(sandbox: string): Unfinished | undefined {
    return this.#unfinished.get(this.#prefix + sandbox);
  }

  setUnfinished(sandbox: string, state: Unfinished): void {
    dropOldest(this.#unfinished.set(this.#prefix + sandbox, state), MAX_UNFINISHED);
  }

  /** Resolves once the records are on disk, or the disk has failed, which must not keep a pod from starting. */
  async save(): Promise<void> {
    await Promise.race([this.#tables.flushVital?.().catch(() => {}), sleep(SAVE_TIMEOUT_MS, null, { ref: false })]);
  }

  #set(pod: PodName, network: PodNetwork): PodNetwork {
    this.#pods.grace(network.uid);
    dropOldest(this.#table.set(this.#keyOf(pod), network), MAX_PODS);
    return network;
  }

  #othersWith(pod: PodName, addresses: readonly string[]): PodName[] {
    return this.all()
      .filter(([other, known]) => keyOf(other) !== keyOf(pod) && known.addresses.some((it) => addresses.includes(it)))
      .map(([other]) => other);
  }

  #keyOf(pod: PodName): string {
    return this.#prefix + keyOf(pod);
  }
}

/** The pod runs on addresses that the cluster may have under an older sandbox's handle. */
export function awaitsRename(known: PodNetwork | undefined): boolean {
  return known?.up === true && !isDeepStrictEqual(known.holders, [known.sandbox]);
}

export function isSandbox(id: unknown): id is string {
  return typeof id === 'string' && SANDBOX_ID.test(id);
}

/** A handle is named `NETWORK.SANDBOX`. */
export function sandboxOf(handle: string): string {
  return handle.slice(handle.lastIndexOf('.') + 1);
}

/** From the annotation `podIPs`, such as `10.0.0.7/32,fd00::7/128`. None unless it is one address of each family at most. */
export function addressesIn(annotation: unknown): string[] {
  const addresses =
    typeof annotation === 'string' ? annotation.split(',', 3).map((it) => it.replace(/\/\d+$/, '')) : [];
  const families = new Set(addresses.map(isIP));
  return families.has(0) || families.size < addresses.length ? [] : addresses;
}

/** False where there are none. */
export function areSame(addresses: readonly string[], others: readonly string[]): boolean {
  return addresses.length > 0 && isDeepStrictEqual(addresses.toSorted(), others.toSorted());
}
