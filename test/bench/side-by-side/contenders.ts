import { mkdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  Client,
  type ControlPlane,
  Daemon,
  eventually,
  type Flags,
  freePort,
  type KeyPair,
  outpostCommand,
  tempDir,
  toArguments,
  writeKubeconfig,
} from '../../support/index.ts';
import { diskBytesWritten, measure, peakRssMb } from '../measure.ts';

export const nodeName = 'bench-node';

/** The plain port is asked as the node, and the HTTPS one with a token, in HTTP/1.1: Yurthub has nothing else. */
export interface Variant {
  encoding: 'json' | 'protobuf';
  port: 'plain' | 'https';
}

export type Name = 'direct' | 'outpost' | 'yurthub';

export interface Contender {
  readonly name: Name;
  /** The process whose CPU time counts. */
  readonly pid: number;
  client(port: Variant['port']): Client;
  /** Waits for what it does after it has answered. */
  settle(): Promise<void>;
  diskBytes(): number;
}

export function direct(cluster: ControlPlane, node: KeyPair, token: string): Contender {
  const clients = { plain: cluster.client(node), https: cluster.client({ token }) };
  return {
    name: 'direct',
    get pid() {
      return cluster.apiServers[0].pid;
    },
    client: (port) => clients[port],
    settle: async () => {},
    diskBytes: () => 0,
  };
}

export class Hub implements Contender {
  private peak = 0;
  private readonly clients: Partial<Record<Variant['port'], Client>> = {};

  constructor(
    readonly name: Name,
    readonly daemon: Daemon,
    readonly flags: Flags,
    private readonly pod: () => { ca: string; token: string },
  ) {}

  get pid() {
    return this.daemon.pid;
  }

  /** Over all of its starts. */
  get peakRssMb() {
    return Math.max(this.peak, this.daemon.running ? peakRssMb(this.pid) : 0);
  }

  client(port: Variant['port']) {
    this.clients[port] ??= new Client(
      port === 'plain'
        ? { url: `http://127.0.0.1:${this.flags['proxy-port']}` }
        : { url: `https://127.0.0.1:${this.flags['proxy-secure-port']}`, ...this.pod() },
    );
    return this.clients[port];
  }

  /** Both write their caches behind the answer: outpost within a second, Yurthub for as long as it takes. */
  async settle() {
    await sleep(1000);
    // The profiler never rests.
    const quietMs = process.env.PROFILE ? 40 : 3;
    await eventually(async () => (await measure(() => sleep(200), this.pid)).cpu < quietMs, { interval: 0 });
  }

  /** Without its log. */
  diskBytes() {
    return diskBytesWritten(this.pid) - statSync(this.daemon.logFile).size;
  }

  async stop() {
    this.peak = this.peakRssMb;
    await this.daemon.stop('SIGTERM');
  }
}

/** The same for both, and everything on loopback. */
async function sharedFlags(cluster: ControlPlane, root: string): Promise<Flags> {
  return {
    'server-addr': cluster.url,
    'node-name': nodeName,
    'root-dir': root,
    'proxy-port': await freePort(),
    'proxy-secure-port': await freePort(),
    'serve-port': await freePort(),
    'enable-dummy-if': false,
  };
}

/** With its defaults. PROFILE names a directory for V8's CPU profiles of it. */
export async function outpost(cluster: ControlPlane, node: KeyPair, token: string) {
  const root = tempDir('outpost');
  const flags = {
    ...(await sharedFlags(cluster, root)),
    kubeconfig: cluster.kubeconfig(node),
    'trusted-executables': process.execPath,
  };
  const profile = process.env.PROFILE ? [process.execPath, '--cpu-prof', `--cpu-prof-dir=${process.env.PROFILE}`] : [];
  const command = [...profile, ...outpostCommand, 'serve', ...toArguments(flags)];
  const daemon = new Daemon(command, { env: { NODE_OPTIONS: undefined } });
  return new Hub('outpost', daemon, flags, () => ({ ca: readFileSync(join(root, 'pki/ca.crt'), 'utf8'), token }));
}

/** With its defaults, and the certificates that it would have got by CSR. */
export async function yurthub(binary: string, cluster: ControlPlane, token: string) {
  const root = tempDir('yurthub');
  const user = `system:node:${nodeName}`;
  const client = await cluster.certificate(user, { groups: ['system:nodes', 'openyurt:yurthub'] });
  const names = ['', '.default', '.default.svc', '.default.svc.cluster.local'].map((rest) => `kubernetes${rest}`);
  const hosts = ['127.0.0.1', '::1', '10.96.0.1', ...names];
  const server = await cluster.certificate(user, { groups: ['system:nodes'], hosts });
  mkdirSync(join(root, 'pki'));
  writeFileSync(join(root, 'pki/yurthub-current.pem'), client.cert + client.key);
  writeFileSync(join(root, 'pki/yurthub-server-current.pem'), server.cert + server.key);
  const flags = {
    ...(await sharedFlags(cluster, root)),
    'bootstrap-file': writeKubeconfig({ url: cluster.url, ca: cluster.ca, ...client }, join(root, 'yurthub.conf')),
    'discovery-token-unsafe-skip-ca-verification': true,
    'disk-cache-path': join(root, 'cache'),
    'node-ip': '127.0.0.1',
    'dummy-if-ip': '::1',
    'multiplexer-port': await freePort(),
    'nodepool-name': 'bench',
    // It would wait for OpenYurt's NodePool CRD.
    'enable-node-pool': false,
    // Off in outpost's defaults, which have no serving certificate from the cluster.
    'disabled-resource-filters': 'forwardkubesvctraffic',
  };
  // Whatever its flags say it writes under /var/lib, where root would let it.
  const confine = ['unshare', '--mount', 'sh', '-c', 'mount --bind "$0" /var/lib && exec "$@"', root];
  const daemon = new Daemon([binary, ...toArguments(flags)], { enter: process.getuid!() === 0 ? confine : [] });
  return new Hub('yurthub', daemon, flags, () => ({ ca: cluster.ca, token }));
}
