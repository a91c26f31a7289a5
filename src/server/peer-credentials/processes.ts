import { readdirSync, readFileSync, readlinkSync, realpathSync } from 'node:fs';
import { basename } from 'node:path';
import { ifThere, type Yielder } from '../../base/proc.ts';

/** From inside a cgroup namespace the path can lack `kubepods`, but never the pod's UID. */
const POD_CGROUP = /kubepods|[/-]pod[\da-f_-]{32,36}/;

let ownFacts: ProcessFacts | undefined;

export function isTrustedUser(uid: number): boolean {
  return uid === 0 || uid === process.getuid?.();
}

/** Finds which process holds a socket, among those that may act as the node. */
export class TrustedProcesses {
  readonly #executables: readonly string[];
  /** The descriptors that each process had when it was last found to hold a socket. */
  readonly #known = new Map<string, ReadonlySet<string>>();

  constructor(executables: readonly string[]) {
    this.#executables = executables;
  }

  /** Takes from `links` each socket that such a process holds, and tells `found` at once. */
  async claim(links: Set<string>, found: (link: string) => void, yieldIfDue: Yielder): Promise<void> {
    const names = this.#executables.map(
      (name) => (name.includes('/') && ifThere((path) => realpathSync(path), name)) || name,
    );
    for (const pid of this.#candidates()) {
      if (mayBeNode(pid, names)) await this.#search(pid, names, links, found, yieldIfDue);
      else this.#known.delete(pid);
      if (links.size === 0) return;
      await yieldIfDue();
    }
  }

  /** kubelet opens a connection for each watch, so it comes first. The next likeliest was started a moment ago. */
  *#candidates(): Generator<string> {
    const known = [...this.#known.keys()];
    yield* known;
    yield* readdirSync('/proc')
      .filter((name) => /^\d+$/.test(name) && !known.includes(name))
      .sort((a, b) => Number(b) - Number(a));
  }

  async #search(
    pid: string,
    names: string[],
    links: Set<string>,
    found: (link: string) => void,
    yieldIfDue: Yielder,
  ): Promise<void> {
    const fds = ifThere((dir) => readdirSync(dir), `/proc/${pid}/fd`) ?? [];
    const before = this.#known.get(pid);
    for (const fd of [...fds.filter((one) => !before?.has(one)), ...fds.filter((one) => before?.has(one))]) {
      const read = (): string => ifThere((path) => readlinkSync(path), `/proc/${pid}/fd/${fd}`) ?? '';
      const link = read();
      // Judged between two sights of the socket, so the pid cannot have passed to another process meanwhile.
      if (links.has(link) && mayBeNode(pid, names) && read() === link) {
        this.#known.set(pid, new Set(fds));
        links.delete(link);
        found(link);
        if (links.size === 0) return;
      }
      const pause = yieldIfDue();
      if (pause) await pause;
    }
  }
}

function mayBeNode(pid: string, names: readonly string[]): boolean {
  // A package upgrade replaces kubelet's file under it.
  const executable = ifThere((path) => readlinkSync(path), `/proc/${pid}/exe`)?.replace(/ \(deleted\)$/, '');
  if (!executable || !(names.includes(executable) || names.includes(basename(executable)))) return false;
  const peer = describe(pid);
  ownFacts ??= describe('self');
  return peer !== undefined && ownFacts !== undefined && isOnHost(peer, ownFacts);
}

/** The text of /proc/PID/status and /proc/PID/cgroup. */
export interface ProcessFacts {
  readonly status: string;
  readonly cgroup: string;
}

/** Whether it is run by a trusted user, and in no pod or other container that the hub itself is not in. */
export function isOnHost(peer: ProcessFacts, hub: ProcessFacts): boolean {
  const numbers = ({ status }: ProcessFacts, field: string): number[] =>
    new RegExp(`^${field}:\t(.*)$`, 'm').exec(status)?.[1]?.split('\t').map(Number) ?? [Number.NaN];
  return (
    numbers(peer, 'Uid').every(isTrustedUser) &&
    numbers(peer, 'NSpid').length <= numbers(hub, 'NSpid').length &&
    (peer.cgroup === hub.cgroup || !POD_CGROUP.test(peer.cgroup))
  );
}

function describe(pid: string): ProcessFacts | undefined {
  return ifThere(
    (dir) => ({ status: readFileSync(`${dir}/status`, 'utf8'), cgroup: readFileSync(`${dir}/cgroup`, 'utf8') }),
    `/proc/${pid}`,
  );
}
