import type { Client } from '../client.ts';

export const calicoApi = '/apis/crd.projectcalico.org/v1';

export const blockPath = (cidr: string) => `${calicoApi}/ipamblocks/${cidr.replace(/[.:/]/g, '-')}`;

/** The address at this place in a block, which has 256 at most. */
export function addressAt(cidr: string, ordinal: number) {
  const radix = cidr.includes(':') ? 16 : 10;
  return cidr.replace(/(\w+)\/\d+$/, (_, first) => (Number.parseInt(first, radix) + ordinal).toString(radix));
}

/** What Calico's blocks and handles say about the pods of one CNI network. */
export async function readIpam(admin: Client, network: string) {
  const ofNetwork = (handle = '') => handle.startsWith(`${network}.`);
  const allocations = (await admin.list(`${calicoApi}/ipamblocks`)).flatMap(({ spec }) =>
    spec.allocations.flatMap((index: number | null, ordinal: number) => {
      const { handle_id: handle, secondary } = spec.attributes?.[index ?? -1] ?? {};
      return ofNetwork(handle) ? [{ pod: secondary.pod, address: addressAt(spec.cidr, ordinal), handle }] : [];
    }),
  );
  const handles = (await admin.list(`${calicoApi}/ipamhandles`)).map(({ metadata }) => metadata.name).filter(ofNetwork);
  return { allocations: allocations as { pod: string; address: string; handle: string }[], handles };
}
