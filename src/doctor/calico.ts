import { BlockList, isIPv4 } from 'node:net';
import { networkInterfaces } from 'node:os';
import type { Node } from 'kubernetes-types/core/v1.d.ts';
import { activeCniConfig, RESTART_CALICO } from '../install/cni.ts';
import { containersOf } from '../install/pods.ts';
import { type CniFindings, examineCniConfig, POD_IPS } from '../kube/calico.ts';
import type { Pod } from '../kube/objects.ts';
import { connectionsAround } from './connections.ts';
import { environmentOf, type Process } from './processes.ts';
import type { RehearsedClient } from './rehearsal.ts';

/** What the node shows of Calico. */
export interface CalicoSights {
  readonly cniConfig: string;
  /** Those of the running calico-node. */
  readonly variables: Readonly<Record<string, string>>;
  /** The node's own addresses, each with its prefix length. */
  readonly cidrs: readonly string[];
  /** The addresses of the Typha servers that the node is connected to. */
  readonly typhas: readonly string[];
}

export interface Cause {
  readonly why: string;
  readonly fix: string;
}

const TYPHA_PORT = 5473;
const NODE_ADDRESSES = ['projectcalico.org/IPv4Address', 'projectcalico.org/IPv6Address'];
/** Offline, the plugin asks for none of IPAM's objects. */
const IPAM_READ = /^\w+ (ipam\w+|blockaffinities|ippools|ipreservations)\.crd\.projectcalico\.org$/;

export function runsCalico(pods: readonly Pod[]): boolean {
  return hasContainer(pods, 'calico-node');
}

export async function lookAtCalico(processes: readonly Process[]): Promise<CalicoSights> {
  const agent = processes.find(({ name, podUid }) => name === 'calico-node' && podUid);
  const connections = agent ? await connectionsAround(agent) : [];
  return {
    cniConfig: activeCniConfig(),
    variables: agent ? await environmentOf(agent) : {},
    cidrs: Object.values(networkInterfaces()).flatMap((addresses = []) => addresses.flatMap(({ cidr }) => cidr ?? [])),
    typhas: connections
      .filter((it) => it.state === 'open' && it.remote.port === TYPHA_PORT)
      .map((it) => it.remote.host),
  };
}

/** Why Calico would give a pod no working network after an offline reboot. Without `sights`, only the pods are known. */
export function calicoObstacles(
  networkPlugin: string | undefined,
  { node, pods }: { node: Node | undefined; pods: readonly Pod[] },
  sights: CalicoSights | undefined,
): (pod: Pod) => Cause[] {
  if (networkPlugin !== 'calico') {
    const why = 'Calico must write to the API server before it gives a pod a network';
    return () => [{ why, fix: 'run `outpost install --network-plugin=calico`; see docs/network-plugins.md' }];
  }
  const config = sights && examineCniConfig(sights.cniConfig);
  const common = sights ? [...ofConfig(config), ...ofAgent(sights, node), ...ofTypha(sights, pods)] : [];
  const noAddress = { why: 'Calico has given it no address, and offline gives no new one', fix: 'let it start online' };
  return ({ metadata }) => (config?.calicoIpam && !metadata?.annotations?.[POD_IPS] ? [...common, noAddress] : common);
}

/** Leaves out what the CNI plugin asks only while the link is up. */
export function besidesIpam(client: RehearsedClient): RehearsedClient {
  if (!client.holder?.user.endsWith(':calico-cni-plugin')) return client;
  return { ...client, outcomes: client.outcomes.filter(({ kind }) => !IPAM_READ.test(kind)) };
}

function ofConfig(config: CniFindings | undefined): Cause[] {
  if (config?.unsuitable) {
    return [
      { why: `the hub cannot help Calico's CNI plugin: ${config.unsuitable}`, fix: 'see docs/network-plugins.md' },
    ];
  }
  const fix = `${RESTART_CALICO}; if this stays, its ConfigMap is not one that docs/network-plugins.md names`;
  return config?.needsAdapting ? [{ why: "Calico's CNI configuration does not take addresses from the hub", fix }] : [];
}

/** calico-node exits if it cannot update its Node. */
function ofAgent({ variables, cidrs }: CalicoSights, node: Node | undefined): Cause[] {
  const causes: Cause[] = [];
  if (variables.CALICO_K8S_NODE_REF) {
    const why = 'with CALICO_K8S_NODE_REF set, calico-node must update its Node at every start';
    causes.push({ why, fix: 'remove that variable from its DaemonSet' });
  }
  const own = cidrs.map(addressIn);
  for (const recorded of NODE_ADDRESSES.flatMap((key) => node?.metadata?.annotations?.[key] ?? [])) {
    if (own.includes(addressIn(recorded))) continue;
    const why = `Calico knows the node as ${recorded}, which is no longer its address, and must record the new one`;
    causes.push({ why, fix: `give the node a fixed address; then, ${RESTART_CALICO}` });
  }
  return causes;
}

/** With Typha, Felix gets routes and policy from there, and not from the hub. */
function ofTypha({ variables, cidrs, typhas }: CalicoSights, pods: readonly Pod[]): Cause[] {
  const { FELIX_TYPHAK8SSERVICENAME: service, FELIX_TYPHAADDR: address } = variables;
  if (![service, address].some((it) => it && it !== 'none') || hasContainer(pods, 'calico-typha')) return [];
  const lan = new BlockList();
  for (const cidr of cidrs) lan.addSubnet(addressIn(cidr), Number(cidr.split('/')[1]), familyOf(addressIn(cidr)));
  const remote = typhas.find((host) => !lan.check(host, familyOf(host)));
  if (typhas.length > 0 && !remote) return [];
  const where = remote ? `the one at ${remote} is on another site` : 'it is connected to none on this site';
  const fix = 'run a Typha on this site, behind a hub with --network-plugin=calico, or run Calico without Typha';
  return [{ why: `Felix gets its routes and policy from Typha, and ${where}`, fix }];
}

function hasContainer(pods: readonly Pod[], container: string): boolean {
  return pods.flatMap(containersOf).some(({ name }) => name === container);
}

function addressIn(cidr: string): string {
  return cidr.split('/')[0] as string;
}

function familyOf(address: string): 'ipv4' | 'ipv6' {
  return isIPv4(address) ? 'ipv4' : 'ipv6';
}
