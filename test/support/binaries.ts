import { createHash } from 'node:crypto';
import { existsSync } from 'node:fs';
import { mkdir, mkdtemp, rename, rm } from 'node:fs/promises';
import { delimiter, dirname, join } from 'node:path';
import { load } from 'js-yaml';
import { run } from './daemon.ts';
import { projectRoot } from './scratch.ts';

const kubernetes = '1.34';
export const envtestVersion = 'v1.34.1';
export const envtestArchive = `envtest-${envtestVersion}-linux-${process.arch.replace('x64', 'amd64')}.tar.gz`;
const envtestIndex = 'https://raw.githubusercontent.com/kubernetes-sigs/controller-tools/HEAD/envtest-releases.yaml';
const envtestBinaries = ['etcd', 'kube-apiserver', 'kubectl'];

/** What is fetched from conda-forge together, into one directory of the cache. */
function condaEnvironment(program: string) {
  if (program === 'coredns') return { directory: 'conda-coredns', packages: ['coredns'] };
  if (program === 'helm') return { directory: 'conda-helm', packages: ['kubernetes-helm'] };
  const parts = ['server', 'node', 'client'].map((part) => `kubernetes-${part}=${kubernetes}`);
  return { directory: `conda-${kubernetes}`, packages: [...parts, 'etcd'] };
}

export interface Sources {
  env?: Record<string, string | undefined>;
  /** Where downloads are kept. */
  cache?: string;
  index?: string;
}

export function findIn(path: string | undefined, name: string) {
  const directories = path?.split(delimiter).filter(Boolean) ?? [];
  return directories.map((directory) => join(directory, name)).find(existsSync);
}

/** The path of etcd, CoreDNS, helm or a Kubernetes program: from KUBEBUILDER_ASSETS, PATH, conda-forge or envtest. */
export async function binary(name: string, sources: Sources = {}): Promise<string> {
  // Many machines have a kubectl of some other version on PATH.
  const beside = name === 'kubectl' && findIn(dirname(await binary('kube-apiserver', sources)), name);
  if (beside) return beside;
  const { env = process.env, cache = join(projectRoot, '.cache'), index = envtestIndex } = sources;
  const environment = condaEnvironment(name);
  const conda = join(cache, environment.directory);
  const envtest = join(cache, `envtest-${envtestVersion}`);
  const found = findIn([env.KUBEBUILDER_ASSETS, env.PATH, join(conda, 'bin'), envtest].join(delimiter), name);
  if (found) return found;

  const installer = findIn(env.PATH, 'micromamba') ?? findIn(env.PATH, 'conda');
  if (installer) {
    await install(cache, conda, (directory) => fromConda(installer, environment.packages, directory));
    return join(conda, 'bin', name);
  }
  if (!envtestBinaries.includes(name)) {
    throw new Error(`${name} is not in KUBEBUILDER_ASSETS or PATH. Put it there, or install micromamba to fetch it.`);
  }
  await install(cache, envtest, (directory) => fromEnvtest(index, directory));
  return join(envtest, name);
}

/** The target appears whole or not at all, so an interrupted download is simply repeated. */
export async function install(cache: string, target: string, fill: (directory: string) => Promise<void>) {
  await mkdir(cache, { recursive: true });
  const staging = await mkdtemp(join(cache, 'partial-'));
  try {
    await fill(join(staging, 'files'));
    await rename(join(staging, 'files'), target);
  } finally {
    await rm(staging, { recursive: true, force: true });
  }
}

async function fromConda(installer: string, packages: string[], directory: string) {
  console.error(`Fetching ${packages.join(', ')} from conda-forge, once.`);
  await run([installer, 'create', '-y', '-p', directory, '--override-channels', '-c', 'conda-forge', ...packages]);
}

async function fromEnvtest(index: string, directory: string) {
  console.error(`Fetching ${envtestArchive}, once.`);
  const { releases } = load((await download(index)).toString()) as any;
  const release = releases[envtestVersion]?.[envtestArchive];
  if (!release) throw new Error(`${index} lists no ${envtestArchive}. Set KUBEBUILDER_ASSETS, or install micromamba.`);
  const archive = await download(release.selfLink);
  const hash = createHash('sha512').update(archive).digest('hex');
  if (hash !== release.hash) throw new Error(`${release.selfLink} has the SHA-512 ${hash}, not ${release.hash}.`);
  await mkdir(directory);
  await run(['tar', '-xz', '--strip-components=2', '-C', directory], { input: archive });
}

async function download(url: string) {
  try {
    const response = await fetch(url);
    if (!response.ok) throw new Error(`status ${response.status}`);
    return Buffer.from(await response.arrayBuffer());
  } catch (error: any) {
    const reason = (error.cause ?? error).message;
    throw new Error(`Cannot fetch ${url} (${reason}). Set KUBEBUILDER_ASSETS, or install micromamba.`);
  }
}
