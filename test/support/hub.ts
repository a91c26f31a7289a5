import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Client, type ClientOptions } from './client.ts';
import { type Cluster, sharedCluster } from './cluster.ts';
import { attempt, Daemon, type Flags, type RunOptions, toArguments } from './daemon.ts';
import { type Relay, startRelay } from './relay.ts';
import { freePort, projectRoot, tempDir, unique } from './scratch.ts';

export const outpostCommand = [join(projectRoot, 'dist/outpost.js')];

/** Runs the built command to its end. */
export function outpost(args: string[], options?: RunOptions) {
  return attempt([...outpostCommand, ...args], options);
}

export interface HubOptions {
  /** The shared one unless given. */
  cluster?: Cluster;
  nodeName?: string;
  /** By their names, without dashes in front. `undefined` takes away one of the defaults here. */
  flags?: Flags;
  env?: RunOptions['env'];
}

/** The built hub as a process of its own. It takes this process for the node. */
export class Hub {
  readonly daemon: Daemon;

  constructor(
    readonly cluster: Cluster,
    readonly nodeName: string,
    /** Its way to the API server. */
    readonly link: Relay,
    public flags: Flags,
    env?: RunOptions['env'],
  ) {
    this.daemon = new Daemon(outpostCommand, {
      env: { NODE_OPTIONS: undefined, ...env },
      logFile: join(tempDir('log'), 'hub.log'),
    });
  }

  get rootDir() {
    return String(this.flags['root-dir']);
  }

  get url() {
    return `http://127.0.0.1:${this.flags['proxy-port']}`;
  }

  get secureUrl() {
    return `https://127.0.0.1:${this.flags['proxy-secure-port']}`;
  }

  get adminUrl() {
    return `http://127.0.0.1:${this.flags['serve-port']}`;
  }

  /** PEM: the hub's own CA. */
  get ca() {
    return readFileSync(join(this.rootDir, 'pki/ca.crt'), 'utf8');
  }

  get pid() {
    return this.daemon.pid;
  }

  /** On the plain port: the node and the agent `kubelet`, unless given a token or another agent. */
  client(options: Partial<ClientOptions> = {}) {
    return new Client({ url: this.url, agent: 'kubelet/v1.34.3', ...options });
  }

  /** On the HTTPS port, as a pod. */
  podClient(options: Partial<ClientOptions> = {}) {
    return new Client({ url: this.secureUrl, ca: this.ca, ...options });
  }

  /** Asks the admin port. */
  admin(path: string) {
    return new Client({ url: this.adminUrl, headers: { connection: 'close' } }).request(path);
  }

  /** The sum of a metric's series that have the given labels. */
  async metric(name: string, labels: Record<string, string> = {}) {
    const wanted = Object.entries(labels).map(([label, value]) => `${label}="${value}"`);
    const { text } = await this.admin('/metrics');
    if (!text.includes(`# TYPE ${name} `)) throw new Error(`the hub has no metric ${name}`);
    return text
      .split('\n')
      .filter((line) => line.split(/[{ ]/)[0] === name && wanted.every((label) => line.includes(label)))
      .reduce((sum, line) => sum + Number(line.split(' ').at(-1)), 0);
  }

  /** Everything that it has printed, across restarts. */
  logs() {
    return this.daemon.logs();
  }

  /** Starts it with these changes to its flags, and does not wait. */
  launch(flags: Flags = {}) {
    this.flags = { ...this.flags, ...flags };
    this.daemon.command = [...outpostCommand, 'serve', ...toArguments(this.flags)];
    this.daemon.start();
  }

  async start(flags?: Flags) {
    this.launch(flags);
    await this.daemon.until(async () => (await this.admin('/v1/readyz')).status === 200, 50);
  }

  /** SIGTERM. Resolves to the exit code. */
  stop() {
    return this.daemon.stop('SIGTERM');
  }

  /** kill -9. */
  kill() {
    return this.daemon.stop();
  }

  async restart(flags?: Flags) {
    await this.stop();
    await this.start(flags);
  }

  /** Ends the hub and its link for good. */
  async close() {
    await this.kill();
    this.link.close();
  }
}

/** A hub with its ports, directory, credentials and link, not yet started. */
export async function prepareHub({
  cluster = sharedCluster(),
  nodeName = unique('node'),
  flags,
  env,
}: HubOptions = {}) {
  const link = await startRelay(cluster.url);
  const defaults = {
    kubeconfig: cluster.kubeconfig(await cluster.nodeCertificate(nodeName), link.url),
    'root-dir': tempDir('hub'),
    'proxy-port': await freePort(),
    'proxy-secure-port': await freePort(),
    'serve-port': await freePort(),
    'enable-dummy-if': false,
    'trusted-executables': `${process.execPath},kubectl,curl`,
  };
  return new Hub(cluster, nodeName, link, { ...defaults, ...flags }, env);
}

export async function startHub(options?: HubOptions) {
  const hub = await prepareHub(options);
  await hub.start().catch(async (error) => {
    await hub.close();
    throw error;
  });
  return hub;
}
