import { readdir, readFile, readlink } from 'node:fs/promises';
import { podUidIn, startTimeIn } from '../base/proc.ts';
import { variablesOf } from '../install/kubelet.ts';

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
    const name = /\((.*)\) /s.exec(stat)?.[1];
    if (name === undefined || !network) continue;
    processes.push({ pid, name, startedAt: startTimeIn(stat), network, podUid: podUidIn(cgroup) });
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
