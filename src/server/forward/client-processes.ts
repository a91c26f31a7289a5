import { readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { isIPv6 } from 'node:net';
import { uptime } from 'node:os';
import type { Clock } from '../../base/clock.ts';
import type { HostPort } from '../../base/net.ts';
import { ifThere, podUidIn, startTimeIn, type Yielder, yielder } from '../../base/proc.ts';
import { bytesOf, establishedIn, spell } from '../peer-credentials/sockets.ts';
import type { ClientOrigin } from '../unserved.ts';

/** The process at the other end of a connection. */
export interface ClientProcess extends ClientOrigin {
  readonly pid: number;
  /** By today's clock, whatever the clock said then. */
  readonly startedAt: number;
}

/** Finds the process behind a connection that kube-proxy has sent to the hub, from a pod or from the host. */
export class ClientProcesses {
  /** The host's sockets to the Service at the last look, and those that were new when some last were. */
  #seen = new Set<string>();
  #latest: string[] = [];
  readonly #clock: Clock;

  constructor(clock: Clock) {
    this.#clock = clock;
  }

  /** `targets` are what it may have dialled. There are several results where the hub cannot tell which it is. */
  async find(address: string, port: number, targets: readonly HostPort[]): Promise<ClientProcess[]> {
    const yieldIfDue = yielder();
    const networks = await networksWithProcesses(yieldIfDue);
    const host = readlinkSync('/proc/self/ns/net');
    for (const [network, pids] of networks) {
      await yieldIfDue();
      // The oldest is the least likely to end meanwhile.
      const dir = `/proc/${network === host ? 'self' : pids.at(-1)}/net`;
      if (!hasAddress(dir, address)) continue;
      const spelled = targets.map((target) => spell(bytesOf(target.host), target.port));
      const sockets = (await establishedIn(dir, yieldIfDue)).filter(({ peer }) =>
        spelled.some((it) => peer.endsWith(it)),
      );
      const exact = sockets.filter((socket) => socket.port === port).map(({ link }) => link);
      const newest = network === host ? this.#newest(sockets.map(({ link }) => link)) : [];
      const holders = await holdersOf(new Set(exact.length > 0 ? exact : newest), pids, yieldIfDue);
      // Several namespaces may have the same address.
      if (holders.length === 0) continue;
      return holders.flatMap((pid) => ifThere(() => describe(pid, address, this.#clock.date()), pid) ?? []);
    }
    return [];
  }

  /** kube-proxy masquerades the host's connections to a random port, so only their age tells them apart. */
  #newest(links: string[]): string[] {
    const fresh = links.filter((link) => !this.#seen.has(link));
    this.#seen = new Set(links);
    if (fresh.length > 0) this.#latest = fresh;
    return this.#latest.filter((link) => this.#seen.has(link));
  }
}

/** The pids in each network namespace, highest first. */
async function networksWithProcesses(yieldIfDue: Yielder): Promise<Map<string, string[]>> {
  const networks = new Map<string, string[]>();
  const pids = readdirSync('/proc').filter((name) => /^\d+$/.test(name));
  for (const pid of pids.sort((a, b) => Number(b) - Number(a))) {
    const network = ifThere((path) => readlinkSync(path), `/proc/${pid}/ns/net`);
    if (network && !networks.get(network)?.push(pid)) networks.set(network, [pid]);
    const pause = yieldIfDue();
    if (pause) await pause;
  }
  return networks;
}

function hasAddress(dir: string, address: string): boolean {
  const read = (name: string): string => ifThere((path) => readFileSync(path, 'latin1'), `${dir}/${name}`) ?? '';
  if (isIPv6(address)) return read('if_inet6').includes(`${Buffer.from(bytesOf(address)).toString('hex')} `);
  return new RegExp(`-- ${address.replaceAll('.', '\\.')}\n( +/.*\n)*? +/32 host LOCAL`).test(read('fib_trie'));
}

async function holdersOf(links: Set<string>, pids: readonly string[], yieldIfDue: Yielder): Promise<string[]> {
  const holders = new Set<string>();
  for (const pid of pids) {
    if (links.size === 0) break;
    for (const fd of ifThere((dir) => readdirSync(dir), `/proc/${pid}/fd`) ?? []) {
      if (links.delete(ifThere((path) => readlinkSync(path), `/proc/${pid}/fd/${fd}`) ?? '')) holders.add(pid);
      const pause = yieldIfDue();
      if (pause) await pause;
    }
  }
  return [...holders];
}

function describe(pid: string, address: string, date: number): ClientProcess {
  const age = uptime() - startTimeIn(readFileSync(`/proc/${pid}/stat`, 'latin1'));
  return {
    address,
    pid: Number(pid),
    executable: readlinkSync(`/proc/${pid}/exe`).slice(0, 256),
    podUid: podUidIn(readFileSync(`/proc/${pid}/cgroup`, 'latin1')),
    startedAt: date - age * 1000,
  };
}
