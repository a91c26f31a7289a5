import { join } from 'node:path';
import type { Site } from '../control-plane.ts';
import { Daemon, run } from '../daemon.ts';
import { type Relay, startRelay } from '../relay.ts';
import { projectRoot, tempDir } from '../scratch.ts';

/**
 * The control plane's network namespace, which has no route out. Its address is on the bridge `wan`. Machines plug into
 * the bridge `lan`, and the veth `uplink` joins the two.
 */
export class Cloud implements Site {
  readonly address = '10.77.0.1';
  private readonly holder = new Daemon(['unshare', '--net', 'sh', '-c', 'echo ready; exec sleep infinity']);
  private readonly forwarders: Daemon[] = [];
  private readonly relays: Relay[] = [];

  get enter() {
    return ['nsenter', `--target=${this.holder.pid}`, '--net'];
  }

  async start() {
    await started(this.holder);
    await this.ip(
      'link set lo up',
      'link add wan address 02:00:00:00:00:01 type bridge',
      `address add ${this.address}/24 dev wan`,
      'link set wan up',
      // With ARP on, this namespace would answer for its address on the LAN, past a cut uplink.
      'link add lan up arp off type bridge',
      'link add uplink up master wan type veth peer name router',
      'link set router up master lan',
      'route add 10.244.0.0/16 via 10.77.0.2',
    );
  }

  ip(...commands: string[]) {
    return run([...this.enter, 'ip', '-batch', '-'], { input: `${commands.join('\n')}\n` });
  }

  async expose(port: number) {
    const socket = join(tempDir('cloud'), 'socket');
    await this.forward(socket, String(port));
    const relay = await startRelay(socket);
    this.relays.push(relay);
    return relay.port;
  }

  /** Listens in the cloud. Each end is a loopback port there, or the path of a Unix socket. */
  async forward(from: string, to: string) {
    const script = join(projectRoot, 'test/support/node/forward.js');
    const forwarder = new Daemon([...this.enter, process.execPath, script, from, to]);
    this.forwarders.push(forwarder);
    await started(forwarder);
  }

  async stop() {
    for (const relay of this.relays) relay.close();
    await Promise.all([...this.forwarders, this.holder].map((daemon) => daemon.stop()));
  }
}

export function started(daemon: Daemon) {
  return daemon.start().until(() => daemon.logs().endsWith('ready\n'), 50);
}
