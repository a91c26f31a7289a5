import { writeFileSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { createAuthority, issue, type KeyPair } from './authority.ts';
import { binary } from './binaries.ts';
import { Cluster, writeKubeconfig } from './cluster.ts';
import { Daemon, type Flags, toArguments } from './daemon.ts';
import { freePort, tempDir } from './scratch.ts';

/** A network other than this process's own, for the control plane to run in. */
export interface Site {
  /** Put before a command, runs it there. */
  enter: string[];
  address: string;
  /** Returns a loopback port here that leads to the given one there. */
  expose(port: number): Promise<number>;
}

export interface ClusterOptions {
  apiServers?: number;
  apiServerFlags?: Flags;
  /** Resources that bypass the watch cache, which makes streaming lists work for them on etcd 3.4. */
  streaming?: string[];
  /** Starts kube-controller-manager with these, e.g. `node-lifecycle-controller`. */
  controllers?: string[];
  controllerFlags?: Flags;
  /** Another cluster's, for a cluster rebuilt with the same CA. */
  authority?: KeyPair;
  /** More names for the API server's certificate. */
  hosts?: string[];
  site?: Site;
}

/** A cluster whose processes are this one's to stop and start. */
export class ControlPlane extends Cluster {
  controllerManager?: Daemon;

  constructor(
    dir: string,
    readonly etcd: Daemon,
    readonly etcdUrl: string,
    readonly apiServers: Daemon[],
    /** The API servers' ports on their own network. */
    readonly ports: number[],
  ) {
    super(dir);
  }

  /** Also after `apiServers[index].stop()`. Resolves once it is ready. */
  async startApiServer(index = 0) {
    this.apiServers[index].start();
    await this.ready(index);
  }

  /** Also after `etcd.stop()`. Its data is in `etcd` in the cluster's directory. */
  async startEtcd() {
    this.etcd.start();
    await Promise.all(this.apiServers.map((server, index) => server.running && this.ready(index)));
  }

  private async ready(index: number) {
    const client = this.admin.with({ url: this.urls[index] });
    await this.apiServers[index].until(async () => (await client.request('/readyz')).status === 200);
    await this.apiServers[index].until(() => client.get('/api/v1/namespaces/default/services/kubernetes'));
    client.close();
  }

  async stop() {
    await Promise.all([this.controllerManager, ...this.apiServers, this.etcd].map((daemon) => daemon?.stop()));
    await rm(this.dir, { recursive: true, force: true });
  }
}

/** A real etcd and kube-apiserver on loopback, with Node and RBAC authorisation. It needs no root. */
export async function startCluster(options: ClusterOptions = {}) {
  const { site } = options;
  const dir = tempDir('cluster');
  const file = (name: string) => join(dir, name);
  const daemon = async (name: string, flags: Flags, log = name) =>
    new Daemon([...(site?.enter ?? []), await binary(name), ...toArguments(flags)], { logFile: file(`${log}.log`) });

  const ports = await Promise.all(Array.from({ length: options.apiServers ?? 1 }, freePort));
  // Only written into the `kubernetes` Service's endpoints, where a loopback address is not allowed.
  const address = site?.address ?? '192.0.2.1';
  await writeIdentities(dir, options, address, ports);

  const [etcdUrl, peerUrl] = [await freePort(), await freePort()].map((port) => `http://127.0.0.1:${port}`);
  const etcd = await daemon('etcd', {
    'data-dir': file('etcd'),
    'unsafe-no-fsync': true,
    'listen-client-urls': etcdUrl,
    'advertise-client-urls': etcdUrl,
    'listen-peer-urls': peerUrl,
  });
  const apiServers: Daemon[] = [];
  for (const port of ports) {
    const flags = {
      'etcd-servers': etcdUrl,
      'bind-address': site ? '0.0.0.0' : '127.0.0.1',
      'secure-port': port,
      'advertise-address': address,
      'tls-cert-file': file('server.crt'),
      'tls-private-key-file': file('server.key'),
      'client-ca-file': file('ca.crt'),
      'authorization-mode': 'Node,RBAC',
      'enable-admission-plugins': 'NodeRestriction',
      'enable-bootstrap-token-auth': true,
      'allow-privileged': true,
      'service-cluster-ip-range': '10.96.0.0/16',
      'service-account-issuer': 'https://kubernetes.default.svc',
      'service-account-key-file': file('server.key'),
      'service-account-signing-key-file': file('server.key'),
      'kubelet-preferred-address-types': 'InternalIP',
      'kubelet-client-certificate': file('admin.crt'),
      'kubelet-client-key': file('admin.key'),
      'watch-cache-sizes': options.streaming?.map((resource) => `${resource}#0`),
      ...options.apiServerFlags,
    };
    apiServers.push(await daemon('kube-apiserver', flags, `kube-apiserver-${apiServers.length}`));
  }

  const cluster = new ControlPlane(dir, etcd, etcdUrl, apiServers, ports);
  try {
    etcd.start();
    // One after the other: API servers that bootstrap an empty etcd together can fail each other.
    for (const index of ports.keys()) await cluster.startApiServer(index);
    await cluster.serviceAccount('default', 'default');
    if (options.controllers) {
      cluster.controllerManager = await daemon('kube-controller-manager', {
        kubeconfig: cluster.kubeconfig(undefined, `https://127.0.0.1:${ports[0]}`),
        controllers: options.controllers.join(),
        'leader-elect': false,
        'secure-port': 0,
        'root-ca-file': file('ca.crt'),
        'cluster-signing-cert-file': file('ca.crt'),
        'cluster-signing-key-file': file('ca.key'),
        'flex-volume-plugin-dir': file('volume-plugins'),
        ...options.controllerFlags,
      });
      cluster.controllerManager.start();
    }
    return cluster;
  } catch (error) {
    await cluster.stop();
    throw error;
  }
}

async function writeIdentities(dir: string, options: ClusterOptions, address: string, ports: number[]) {
  const authority = options.authority ?? (await createAuthority('test-cluster'));
  const names = ['localhost', 'kubernetes', 'kubernetes.default', 'kubernetes.default.svc'];
  const hosts = ['127.0.0.1', '::1', '10.96.0.1', address, ...names, ...(options.hosts ?? [])];
  const server = await issue(authority, 'kube-apiserver', { hosts });
  const admin = await issue(authority, 'admin', { groups: ['system:masters'] });
  for (const [name, { cert, key }] of Object.entries({ ca: authority, server, admin })) {
    writeFileSync(join(dir, `${name}.crt`), cert);
    writeFileSync(join(dir, `${name}.key`), key);
  }
  const reachable = await Promise.all(ports.map((port) => options.site?.expose(port) ?? port));
  const urls = reachable.map((port) => `https://127.0.0.1:${port}`);
  writeFileSync(join(dir, 'cluster.json'), JSON.stringify({ authority, urls, admin }));
  writeKubeconfig({ url: urls[0], ca: authority.cert, ...admin }, join(dir, 'admin.conf'));
}
