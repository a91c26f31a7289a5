import { lookup } from 'node:dns/promises';
import type { HostPort } from '../base/net.ts';
import { activeCniConfig } from '../install/cni.ts';
import { namesEndpoint } from '../install/installation.ts';
import { canonical, connectionsAround, type EndedFlow, endedFlows, isSame, type TcpConnection } from './connections.ts';
import { environmentOf, listProcesses, type Process, readProc, socketsOf } from './processes.ts';

/** The ways that lead to the API from this node. */
export interface Routes {
  /** The hub's address for pods. */
  readonly hub: HostPort;
  /** By name or address. */
  readonly servers: readonly HostPort[];
  /** The ClusterIP of the Service `kubernetes`. */
  readonly service: HostPort | undefined;
  /** The proxy that a client with these variables asks for this address. */
  proxyFor(address: HostPort, environment: Record<string, string>): HostPort | undefined;
}

/** A connection that does not end at the hub. */
export interface Detour {
  /** The one that holds it, or any process of its pod. */
  readonly process: Process;
  /** `blocked` is an attempt to reach the hub that gets no answer. */
  readonly kind: 'direct' | 'proxy' | 'blocked';
  readonly to: HostPort;
}

export interface Sights {
  readonly processes: readonly Process[];
  readonly detours: readonly Detour[];
  /** The last one from each address that ended at the API server. */
  readonly flows: readonly EndedFlow[];
  /** The kubeconfigs of the network plugin in use that name the API server. Its programs end too soon to be seen. */
  readonly pluginFiles: readonly string[];
}

/** Goes through the sockets of every network namespace. It only reads /proc, and connects to nothing. */
export async function look(routes: Routes): Promise<Sights> {
  const processes = await listProcesses();
  const self = processes.find(({ pid }) => pid === process.pid) as Process;
  const servers = (await Promise.all(routes.servers.map(resolve))).flat();
  const detours: Detour[] = [];
  for (const network of new Set(processes.map((it) => it.network))) {
    const members = processes.filter((it) => it.network === network);
    if (!members[0]) continue;
    const connections = await connectionsAround(members[0]);
    const suspect = await pastTheHub(connections, routes, servers, self);
    for (const member of members) detours.push(...(await detoursOf(member, suspect, connections, routes)));
    // In a pod's own network a connection is that pod's, even if its process has ended.
    const any = suspect.find(({ remote }) => servers.some((server) => isSame(remote, server)));
    if (any && network !== self.network) detours.push({ process: members[0], kind: 'direct', to: any.remote });
  }
  const named = [...routes.servers, ...servers, ...(routes.service ? [routes.service] : [])];
  const flows = new Map<string, EndedFlow>();
  for await (const flow of endedFlows()) {
    if (flow.answeredBy !== routes.hub.host && named.some((it) => isSame(flow.to, it))) flows.set(flow.from, flow);
  }
  const pluginFiles = pluginKubeconfigs().filter((file) => named.some((server) => namesEndpoint(file, server)));
  return { processes, detours, flows: [...flows.values()], pluginFiles };
}

async function pastTheHub(
  all: TcpConnection[],
  routes: Routes,
  servers: HostPort[],
  host: Process,
): Promise<TcpConnection[]> {
  const { hub, service } = routes;
  // A client's own socket does not show where kube-proxy has sent it, but the hub's end of it has the client's port.
  // A closed connection has lost that end.
  const toService = all.filter(({ remote, state }) => state !== 'closed' && isSame(remote, service));
  const onHost = toService.length > 0 ? await connectionsAround(host) : [];
  const atHub = onHost.filter(({ local }) => local.host === hub.host);
  const unseen = toService.filter(({ local }) => !atHub.some(({ remote }) => remote.port === local.port));
  return [
    ...unseen,
    ...all.filter(({ remote }) => servers.some((server) => isSame(remote, server))),
    ...all.filter(({ remote, state }) => state === 'dialling' && isSame(remote, hub)),
  ];
}

async function detoursOf(
  member: Process,
  suspect: TcpConnection[],
  all: TcpConnection[],
  routes: Routes,
): Promise<Detour[]> {
  const environment = member.podUid ? await environmentOf(member) : {};
  const { KUBERNETES_SERVICE_HOST: host, KUBERNETES_SERVICE_PORT: port } = environment;
  const proxy = host && routes.proxyFor({ host, port: Number(port) }, environment);
  // The proxy's name may mean something only inside the pod, so its port has to do.
  const toProxy = proxy ? all.filter(({ remote }) => remote.port === proxy.port) : [];
  if (suspect.length + toProxy.length === 0) return [];
  // The hub, and commands such as this one.
  if (!member.podUid && /\/outpost(\.js)?\0/.test(await readProc(member.pid, 'cmdline'))) return [];
  const held = await socketsOf(member);
  return [...suspect, ...toProxy]
    .filter(({ inode }) => held.has(inode))
    .map((connection) => {
      const { remote: to } = connection;
      const kind = toProxy.includes(connection) ? 'proxy' : isSame(to, routes.hub) ? 'blocked' : 'direct';
      return { process: member, kind, to };
    });
}

/** With the uplink down, a name may have no address. */
async function resolve({ host, port }: HostPort): Promise<HostPort[]> {
  const found = await lookup(host, { all: true }).catch(() => []);
  return found.map(({ address }) => ({ host: canonical(address), port }));
}

function pluginKubeconfigs(): string[] {
  return Array.from(activeCniConfig().matchAll(/"kubeconfig"\s*:\s*"([^"]+)"/g), ([, path]) => path as string);
}
