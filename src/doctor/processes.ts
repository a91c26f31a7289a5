import { readdir, readFile, readlink } from 'node:fs/promises';
import { variablesOf } from '../install/kubelet.ts';

/** Linux reports times in hundredths of a second, whatever its own tick. */
const TICKS_PER_SECOND = 100;

export interface Process {
  readonly pid: number;
  /** Its first 15 bytes. */
  readonly name: string;
  /** In seconds since the boot. */
  readonly startedAt: number;
  /** Equal for processes in one network namespace. */
  readonly network: string;
  /** Absent for a program on the host. */
  readonly podUid: string | undefined;
}

/** Those of the host and of every container. */
export async function listProcesses(): Promise<Process[]> {
  const processes: Process[] = [];
  for (const pid of (await readdir('/proc')).filter((name) => /^\d+$/.test(name)).map(Number)) {
    const [stat, cgroup, network] = await Promise.all([
      readProc(pid, 'stat'),
      readProc(pid, 'cgroup'),
      readlink(`/proc/${pid}/ns/net`).catch(gone),
    ]);
    // The name is in parentheses, and may hold anything. The start is the 22nd field of the line.
    const [, name, rest] = /\((.*)\) (.*)/s.exec(stat) ?? [];
    if (name === undefined || rest === undefined || !network) continue;
    const podUid = /[/-]pod([\da-f_-]{32,36})/.exec(cgroup)?.[1]?.replaceAll('_', '-');
    processes.push({ pid, name, startedAt: Number(rest.split(' ')[19]) / TICKS_PER_SECOND, network, podUid });
  }
  return processes;
}

export async function environmentOf({ pid }: Process): Promise<Record<string, string>> {
  return variablesOf((await readProc(pid, 'environ')).split('\0'));
}

/** The inodes of its sockets. */
export async function socketsOf({ pid }: Process): Promise<Set<string>> {
  const descriptors = (await readdir(`/proc/${pid}/fd`).catch(gone)) || [];
  const links = await Promise.all(descriptors.map((fd) => readlink(`/proc/${pid}/fd/${fd}`).catch(gone)));
  return new Set(links.flatMap((link) => /^socket:\[(\d+)\]$/.exec(link)?.[1] ?? []));
}

/** Empty where the process has ended. */
export function readProc(pid: number, file: string): Promise<string> {
  return readFile(`/proc/${pid}/${file}`, 'utf8').catch(gone);
}

/** The kernel says each of these of a process that is ending. Any other failure must not pass for an empty answer. */
function gone(error: NodeJS.ErrnoException): '' {
  if (['ENOENT', 'ESRCH', 'EACCES', 'EINVAL'].includes(error.code ?? '')) return '';
  throw error;
}
