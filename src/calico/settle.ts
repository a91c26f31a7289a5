import type { Delivery } from '../journal/kind.ts';
import { pathOf } from '../kube/request.ts';
import { StatusError } from '../kube/status.ts';
import {
  type Attribute,
  allocationOf,
  type Block,
  blockName,
  podOf,
  release,
  withNextSequenceNumber,
} from './block.ts';
import { awaitsRename, isSandbox, type PodName, type PodNetworks, sandboxOf } from './pod-networks.ts';

export const CALICO_API = { group: 'crd.projectcalico.org', version: 'v1' };

/** Calico's IPAMHandle. */
interface Handle {
  /** `block` counts its addresses by the CIDR of their block. */
  readonly spec: { readonly handleID: string; readonly block?: Record<string, number> };
}

/**
 * Does away with the handle of a sandbox that was torn down offline. An address that the pod's next sandbox has goes to
 * that sandbox's handle; otherwise the old sandbox's next DEL would free it while it is in use. Any other is freed.
 *
 * It can be cut anywhere and run again. An allocation changes hands in one update of its block, the new handle exists
 * before that and the old one until after it, and each decision is made afresh from the block and the pod's record.
 */
export async function settle(name: string, networks: PodNetworks, delivery: Delivery, cidr?: string): Promise<void> {
  const handle = await unlessAbsent(delivery.call<Handle>('GET', handlePath(name)));
  const heirs: string[] = [];
  for (const each of new Set([...Object.keys(handle?.spec.block ?? {}), ...(cidr ? [cidr] : [])]))
    heirs.push(...(await leaveBlock(name, each, networks, delivery)));
  const sandbox = sandboxOf(name);
  if (heirs.includes(sandbox)) return;
  if (handle) await unlessAbsent(delivery.call('DELETE', handlePath(name)));
  for (const [pod, known] of networks.heldBy(sandbox)) {
    // Unless a running pod's addresses were all found here, `claim` has to look for them.
    const found = heirs.filter((it) => it === known.sandbox).length === known.addresses.length;
    if (found || !known.up) networks.update(pod, { holders: known.holders.filter((it) => it !== sandbox) });
  }
}

/**
 * Makes sure that a running pod's addresses are under its sandbox's handle. As a rule `settle` has seen to that. If the
 * hub did not know the old sandbox, they are looked up in the blocks. False where one is no longer the pod's.
 */
export async function claim(pod: PodName, networks: PodNetworks, delivery: Delivery): Promise<boolean> {
  const known = networks.get(pod);
  if (!known || !awaitsRename(known)) return true;
  const { items } = await delivery.call<{ items: Block[] }>('GET', pathOf({ ...CALICO_API, resource: 'ipamblocks' }));
  let whole = known.addresses.length > 0;
  for (const address of known.addresses) {
    const block = items.find((it) => allocationOf(it, address, pod));
    const handle = (block && allocationOf(block, address, pod)?.handle_id) ?? '';
    const holder = sandboxOf(handle);
    if (!block) whole = false;
    else if (isSandbox(holder) && holder !== known.sandbox)
      await settle(handle.toLowerCase(), networks, delivery, block.spec.cidr);
  }
  if (networks.get(pod)?.sandbox === known.sandbox)
    networks.update(pod, { holders: [known.sandbox], ...(!whole && { addresses: [] }) });
  return whole;
}

export function unlessAbsent<T>(answer: Promise<T>): Promise<T | undefined> {
  return answer.catch((error) => {
    if (error instanceof StatusError && error.status.code === 404) return undefined;
    throw error;
  });
}

/** Resolves to the sandbox that has each of the addresses that were not freed. */
async function leaveBlock(name: string, cidr: string, networks: PodNetworks, delivery: Delivery): Promise<string[]> {
  const path = pathOf({ ...CALICO_API, resource: 'ipamblocks', name: blockName(cidr) });
  const block = await unlessAbsent(delivery.call<Block>('GET', path));
  const held = block?.spec.attributes?.filter(({ handle_id }) => handle_id?.toLowerCase() === name) ?? [];
  if (!block || held.length === 0) return [];

  const freed = held.filter((attribute) => !passOn(block, attribute, networks));
  const handles = held.filter((it) => !freed.includes(it)).map(({ handle_id }) => handle_id as string);
  release(block, freed);
  await networks.save();
  for (const handle of handles) await countIn(handle, cidr, delivery);
  await delivery.call('PUT', path, withNextSequenceNumber(block));
  return handles.map(sandboxOf);
}

/** Gives an allocation to the running sandbox that has its address, if one does. The pod's record is told first. */
function passOn(block: Block, attribute: Attribute, networks: PodNetworks): boolean {
  const pod = podOf(attribute);
  const known = networks.get(pod);
  if (!known?.addresses.some((address) => allocationOf(block, address, pod) === attribute)) return false;
  if (!known.up) {
    networks.update(pod, { addresses: [] });
    return false;
  }
  const handle = attribute.handle_id as string;
  networks.update(pod, { holders: [...new Set([...known.holders, sandboxOf(handle), known.sandbox])] });
  attribute.handle_id = handle.slice(0, handle.lastIndexOf('.') + 1) + known.sandbox;
  return true;
}

/** Makes sure that a handle exists, and has the pod's one address in this block. */
async function countIn(handleID: string, cidr: string, delivery: Delivery): Promise<void> {
  const name = handleID.toLowerCase();
  const found = await unlessAbsent(delivery.call<Handle>('GET', handlePath(name)));
  const spec = { ...found?.spec, handleID, block: { ...found?.spec.block, [cidr]: 1 } };
  const type = { apiVersion: `${CALICO_API.group}/${CALICO_API.version}`, kind: 'IPAMHandle' };
  if (!found) await delivery.call('POST', handlePath(''), { ...type, metadata: { name }, spec });
  else if (!found.spec.block?.[cidr]) await delivery.call('PUT', handlePath(name), { ...found, spec });
}

function handlePath(name: string): string {
  return pathOf({ ...CALICO_API, resource: 'ipamhandles', name });
}
