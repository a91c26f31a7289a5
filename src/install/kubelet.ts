import { readdirSync, readFileSync, readlinkSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { load } from 'js-yaml';
import { HUB_KUBECONFIG } from './layout.ts';

/** What the running kubelet was started with. */
export interface Kubelet {
  readonly pid: number;
  readonly unit: string;
  /** The one that it uses. */
  readonly kubeconfig: string | undefined;
  /** The one that it would use without the hub. */
  readonly ownKubeconfig: string | undefined;
  /** The one that it would join a cluster with, without the hub. */
  readonly ownBootstrapKubeconfig: string | undefined;
  readonly bootstraps: boolean;
  readonly hostnameOverride: string | undefined;
  readonly runtimeEndpoint: string;
  readonly rootDir: string | undefined;
  /** The variables that reaching the API server or running a credential plugin may depend on. */
  readonly environment: Readonly<Record<string, string>>;
}

interface KubeletConfiguration {
  containerRuntimeEndpoint?: string;
}

const INHERITED = /^(https?_proxy|no_proxy|PATH|HOME|(AWS|AZURE|GOOGLE|CLOUDSDK|XDG)_\w+)$/i;
const DISTRIBUTIONS = [
  { name: 'k3s', command: /^k3s(-server|-agent)?$/ },
  { name: 'RKE2', command: /^rke2$/ },
];

export function runningKubelet(): Kubelet | undefined {
  try {
    return findKubelet();
  } catch {
    return undefined;
  }
}

/** Throws where no kubelet runs, or where it is part of a distribution that starts it by itself. */
export function findKubelet(proc = '/proc'): Kubelet {
  const processes = hostProcesses(proc);
  const distribution = DISTRIBUTIONS.find(({ command }) => processes.some(({ name }) => command.test(name)));
  if (distribution) {
    throw new Error(
      `this node runs ${distribution.name}, which starts kubelet itself, so it cannot be put behind the hub`,
    );
  }
  const [found, another] = processes.filter(({ name }) => name === 'kubelet');
  if (!found) throw new Error('kubelet is not running: join this node to its cluster, or start kubelet, first');
  if (another) throw new Error(`two kubelets are running, as processes ${found.pid} and ${another.pid}`);

  const read = (file: string): string => readFileSync(`${proc}/${found.pid}/${file}`, 'utf8');
  const args = read('cmdline').split('\0');
  const paths = (flag: string): string[] =>
    valuesOf(args, flag).map((path) => path && resolve(readlinkSync(`${proc}/${found.pid}/cwd`), path));
  const config = readConfiguration(paths('config').at(-1), paths('config-dir').at(-1));
  return {
    pid: found.pid,
    unit: /\/([^/\n]+\.service)$/m.exec(read('cgroup'))?.[1] ?? 'kubelet.service',
    kubeconfig: paths('kubeconfig').at(-1),
    ownKubeconfig: paths('kubeconfig').findLast((path) => path !== HUB_KUBECONFIG),
    ownBootstrapKubeconfig: paths('bootstrap-kubeconfig').findLast(Boolean),
    bootstraps: Boolean(paths('bootstrap-kubeconfig').at(-1)),
    hostnameOverride: valuesOf(args, 'hostname-override').at(-1)?.trim().toLowerCase() || undefined,
    runtimeEndpoint:
      valuesOf(args, 'container-runtime-endpoint').at(-1) ||
      config.containerRuntimeEndpoint ||
      'unix:///run/containerd/containerd.sock',
    rootDir: paths('root-dir').at(-1),
    environment: Object.fromEntries(
      Object.entries(variablesOf(read('environ').split('\0'))).filter(([name]) => INHERITED.test(name)),
    ),
  };
}

export function variablesOf(assignments: readonly string[]): Record<string, string> {
  return Object.fromEntries(assignments.map((assignment) => assignment.split(/=(.*)/s, 2)));
}

/** Root's processes outside containers. A pod or a user may call a program of their own `kubelet`. */
function hostProcesses(proc: string): { pid: number; name: string }[] {
  const namespace = readlinkSync(`${proc}/self/ns/pid`);
  return readdirSync(proc)
    .filter((pid) => /^\d+$/.test(pid))
    .flatMap((pid) => {
      try {
        const status = readFileSync(`${proc}/${pid}/status`, 'utf8');
        const ours =
          /^Uid:\t0\t/m.test(status) &&
          !/^State:\tZ/m.test(status) &&
          readlinkSync(`${proc}/${pid}/ns/pid`) === namespace &&
          !readFileSync(`${proc}/${pid}/cgroup`, 'utf8').includes('kubepods');
        return ours ? [{ pid: Number(pid), name: /^Name:\t(.*)/.exec(status)?.[1] ?? '' }] : [];
      } catch {
        // It has exited since the directory was listed.
        return [];
      }
    });
}

/** kubelet takes `--a-b=c`, `--a-b c` and `--a_b=c`. */
function valuesOf(args: readonly string[], flag: string): string[] {
  return args.flatMap((arg, i) => {
    const [name = '', value = args[i + 1] ?? ''] = arg.split(/=(.*)/s);
    return name.replaceAll('_', '-') === `--${flag}` ? [value] : [];
  });
}

function readConfiguration(file?: string, dropInDir?: string): KubeletConfiguration {
  const dropIns = dropInDir
    ? readdirSync(dropInDir, { recursive: true, encoding: 'utf8' })
        .filter((name) => name.endsWith('.conf'))
        .map((name) => join(dropInDir, name))
    : [];
  const files = [...(file ? [file] : []), ...dropIns.sort()];
  return Object.assign({}, ...files.map((path) => load(readFileSync(path, 'utf8'), { json: true })));
}
