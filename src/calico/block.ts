import { BlockList, isIPv4 } from 'node:net';
import { keyOf } from '../kube/objects.ts';
import type { PodName } from './pod-networks.ts';

/** Calico's IPAMBlock. Whatever is not named here goes back to the server as it came. */
export interface Block {
  readonly spec: {
    readonly cidr: string;
    /** For each address in turn, the index of its attribute, or null where it is free. */
    allocations: (number | null)[];
    /** The ordinals of the free addresses, in the order in which they will be given out. */
    unallocated: number[] | null;
    attributes: Attribute[] | null;
    /** It starts from the time in nanoseconds, which does not fit a double. */
    readonly sequenceNumber?: number | ReturnType<typeof JSON.rawJSON>;
  };
}

export interface Attribute {
  handle_id?: string;
  readonly secondary?: { readonly namespace?: string; readonly pod?: string };
}

export function podOf({ secondary }: Attribute): PodName {
  return { namespace: secondary?.namespace ?? '', name: secondary?.pod ?? '' };
}

/** Calico counts each update of a block. */
export function withNextSequenceNumber(block: Block): Block {
  const sequenceNumber = JSON.rawJSON(String(BigInt(JSON.stringify(block.spec.sequenceNumber ?? 0)) + 1n));
  return { ...block, spec: { ...block.spec, sequenceNumber } };
}

export function blockName(cidr: string): string {
  return cidr.replace(/[.:/]/g, '-');
}

export function covers({ spec }: Block, address: string): boolean {
  const [base = '', prefix] = spec.cidr.split('/');
  if (isIPv4(base) !== isIPv4(address)) return false;
  const family = isIPv4(address) ? 'ipv4' : 'ipv6';
  const subnet = new BlockList();
  subnet.addSubnet(base, Number(prefix), family);
  return subnet.check(address, family);
}

/** The attribute of an address, if this block has it allocated to this pod. */
export function allocationOf(block: Block, address: string, pod: PodName): Attribute | undefined {
  const { attributes, allocations } = block.spec;
  if (!covers(block, address)) return undefined;
  const attribute = attributes?.[allocations[lowBits(address) % allocations.length] ?? -1];
  return attribute && keyOf(podOf(attribute)) === keyOf(pod) ? attribute : undefined;
}

/** Frees the addresses that have these attributes. Like Calico, it has them given out last. */
export function release({ spec }: Block, freed: readonly Attribute[]): void {
  const before = spec.attributes ?? [];
  const kept = before.filter((attribute) => !freed.includes(attribute));
  const unallocated = [...(spec.unallocated ?? [])];
  spec.allocations = spec.allocations.map((index, ordinal) => {
    if (index === null) return null;
    const moved = kept.indexOf(before[index] as Attribute);
    if (moved < 0) unallocated.push(ordinal);
    return moved < 0 ? null : moved;
  });
  Object.assign(spec, { attributes: kept, unallocated });
}

/** The last 16. No block is larger than that. */
function lowBits(address: string): number {
  if (!isIPv4(address)) return Number.parseInt(address.split(':').at(-1) || '0', 16);
  return address.split('.').reduce((bits, octet) => ((bits << 8) | Number(octet)) & 0xffff, 0);
}
