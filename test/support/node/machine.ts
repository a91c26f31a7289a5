import { readFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { attempt, Daemon, type RunOptions, run } from '../daemon.ts';
import { projectRoot, tempDir, unique } from '../scratch.ts';
import { type Cgroups, createCgroups } from './cgroups.ts';
import { type Cloud, started } from './cloud.ts';

const hostOnlyVariables = ['NODE_OPTIONS', 'KUBECONFIG', 'HTTP_PROXY', 'HTTPS_PROXY', 'http_proxy', 'https_proxy'];

/** Put before a command, moves it into these cgroups. */
function joining(cgroups: string[]) {
  const script = 'while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@"';
  return ['sh', '-c', script, 'sh', ...cgroups, '--'];
}

/**
 * A machine made of namespaces, with a port on the LAN and a power switch. It sees this host's files, except that
 * /var/lib, /var/log and changes to /etc, /opt and /usr/local are on a disk of its own, and /run is empty at boot.
 */
export class Machine {
  readonly address: string;
  readonly hostname = 'machine';
  readonly disk = tempDir('disk');
  private power?: { supply: Daemon; cgroups: Cgroups };
  private initPid = '';
  /** Arguments of `ip route add`, applied at every boot. */
  private readonly routes: string[] = [];

  constructor(
    readonly cloud: Cloud,
    /** Its place on the LAN, from 0. */
    readonly index = 0,
  ) {
    this.address = `10.77.0.${index + 2}`;
  }

  /** Starts nothing but process 1. A link that was cut stays cut. */
  async powerOn() {
    const cgroups = createCgroups(unique('outpost'));
    const supply = new Daemon([
      ...['unshare', '--net', '--mount', '--uts', '--ipc', '--pid', '--kill-child', '--mount-proc'],
      ...joining(cgroups.tops),
      ...['unshare', '--cgroup', 'bash', join(projectRoot, 'test/support/node/init.sh'), this.disk, this.hostname],
    ]);
    this.power = { supply, cgroups };
    await started(supply);
    this.initPid = readFileSync(`/proc/${supply.pid}/task/${supply.pid}/children`, 'utf8').trim();

    const card = `name eth0 address 02:00:00:00:00:0${this.index + 2} netns ${this.initPid}`;
    await this.cloud.ip(`link add port${this.index} up master lan type veth peer ${card}`);
    await this.sh(`ip link set lo up; ip link set eth0 up
      ip address add ${this.address}/24 dev eth0; ip route add default via ${this.cloud.address}
      ${this.routes.map((route) => `ip route add ${route}`).join('\n')}`);
  }

  /** The route outlasts a reboot. */
  async addRoute(route: string) {
    this.routes.push(route);
    await this.sh(`ip route add ${route}`);
  }

  /** Makes the real systemd process 1, until the power goes off. It starts the units that are enabled on the machine. */
  async startSystemd() {
    await this.sh('kill -USR1 1');
    await this.power!.supply.until(() => this.run(['systemctl', 'is-active', 'multi-user.target']), 100);
  }

  /** Every process dies at once, as by kill -9. The disk stays. */
  async powerOff() {
    if (!this.power) return;
    const { supply, cgroups } = this.power;
    this.power = undefined;
    if (this.initPid && supply.running) await this.cloud.ip(`link delete port${this.index}`);
    this.initPid = '';
    await supply.stop();
    await cgroups.remove();
  }

  /** Packets between the LAN and the cloud vanish, in both directions, and neither side is told. The LAN stays up. */
  async cutLink() {
    await this.cloud.ip('link set uplink nomaster');
  }

  async restoreLink() {
    await this.cloud.ip('link set uplink master wan');
  }

  /** Put before a command, runs it on the machine as root. */
  get enter() {
    if (!this.power) throw new Error('The machine is off.');
    return [
      ...joining(this.power.cgroups.homes),
      ...['nsenter', `--target=${this.initPid}`, '--net', '--mount', '--uts', '--ipc', '--pid', '--cgroup'],
      // nsenter forks, and passes no signal on.
      ...['setpriv', '--pdeathsig', 'KILL'],
      ...['env', ...hostOnlyVariables.map((name) => `--unset=${name}`)],
    ];
  }

  run(command: string[], options?: RunOptions) {
    return run(command, { ...options, enter: this.enter });
  }

  attempt(command: string[], options?: RunOptions) {
    return attempt(command, { ...options, enter: this.enter });
  }

  sh(script: string) {
    return this.run(['sh', '-ec', script]);
  }

  /** Starts a background process. Its log is /var/log/NAME.log there. Stopping it is always a kill -9. */
  spawn(command: string[], name = basename(command[0])) {
    return new Daemon(command, { enter: this.enter, logFile: this.logFile(name) }).start();
  }

  logs(name: string) {
    return readFileSync(this.logFile(name), 'utf8');
  }

  private logFile(name: string) {
    return join(this.disk, 'var/log', `${name}.log`);
  }

  read(path: string) {
    return this.run(['cat', path]);
  }

  /** Makes the directories too. Anything but text is written as JSON. */
  async write(path: string, content: string | object, mode = '644') {
    const input = typeof content === 'string' ? content : JSON.stringify(content, undefined, 2);
    await this.run(['sh', '-ec', 'mkdir -p "$(dirname "$1")"; cat >"$1"; chmod "$2" "$1"', 'sh', path, mode], {
      input,
    });
  }
}
