import { hash } from 'node:crypto';
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { PARTS_FILE } from '../src/install/program.ts';
import { output } from '../src/install/systemd.ts';
import { ARCHITECTURES, type Architecture, fetchPackages, hasMicromamba, noticesFor } from './conda.ts';
import { copyPrograms, librariesOf, openPatchelf } from './elf.ts';

export interface NodeOptions {
  readonly major: number;
  readonly architecture: Architecture;
  /** Without it, the official build where that can be reached. */
  readonly from?: 'official' | 'conda-forge';
  /** Laid out like https://nodejs.org/dist. */
  readonly mirror: string;
  /** An empty directory. */
  readonly work: string;
  say(line: string): void;
}

const LIST_MS = 20_000;

/** Gives `home` a `bin/node` that needs nothing of a machine but glibc, and in `lib` all else that it needs. */
export async function placeNode(home: string, options: NodeOptions): Promise<void> {
  const { major, architecture, work, say } = options;
  const official = options.from === 'conda-forge' ? undefined : await fetchOfficial(options);
  const packages = join(work, 'node-packages');
  const node = official?.node ?? join(packages, 'bin/node');
  const notices = official ? [official.notice] : [];
  if (official && !(await hasMicromamba())) {
    say('Without micromamba, libatomic and libstdc++ are left out. Each node must then have its own.');
  } else {
    await fetchPackages(packages, architecture, official ? ['libgcc', 'libstdcxx'] : [`nodejs=${major}`]);
    const patchelf = await openPatchelf(work);
    // Unlike LD_LIBRARY_PATH, this does not reach the programs that the hub starts. conda-forge's build has it already.
    if (official) await patchelf('--force-rpath', '--set-rpath', '$ORIGIN/../lib', node);
    const libraries = await librariesOf([node], join(packages, 'lib'), patchelf);
    await copyPrograms(libraries, join(home, 'lib'));
    notices.push(...noticesFor(packages, [node, ...libraries]));
  }
  await copyPrograms([node], join(home, 'bin'));
  await mkdir(dirname(join(home, PARTS_FILE)), { recursive: true });
  await writeFile(join(home, PARTS_FILE), notices.join('\n\n'));
  say(`It carries ${/^# (node.*)/m.exec(notices.join('\n'))?.[1]}.`);
}

/** Undefined where the site cannot be reached. A download that fails its check is an error. */
async function fetchOfficial(options: NodeOptions): Promise<{ node: string; notice: string } | undefined> {
  const { major, architecture, mirror, work, say } = options;
  const list = `${mirror}/latest-v${major}.x/SHASUMS256.txt`;
  const sums = await download(list, AbortSignal.timeout(LIST_MS)).catch((error: Error) => {
    if (options.from === 'official') throw error;
    say(`Taking Node.js from conda-forge, since the official build is out of reach: ${error.message}`);
  });
  if (!sums) return undefined;

  const platform = `linux-${ARCHITECTURES[architecture].node}`;
  const line = new RegExp(`^(\\w{64}) +(node-(v${major}\\.[\\d.]+)-${platform})\\.tar\\.gz$`, 'm');
  const [, expected, name, version] = line.exec(sums.toString()) ?? [];
  if (!name) throw new Error(`${list} has no Node.js ${major} for ${platform}`);
  const archive = await download(`${mirror}/${version}/${name}.tar.gz`);
  const actual = hash('sha256', archive);
  if (actual !== expected) throw new Error(`${name}.tar.gz has the SHA-256 ${actual}, not ${expected}`);
  await writeFile(join(work, 'node.tar.gz'), archive);
  await output('tar', '-xzf', join(work, 'node.tar.gz'), '-C', work, `${name}/bin/node`, `${name}/LICENSE`);
  const licence = await readFile(join(work, name, 'LICENSE'), 'utf8');
  return { node: join(work, name, 'bin/node'), notice: `# ${name}, the official build (MIT)\n\n${licence}` };
}

async function download(url: string, signal?: AbortSignal): Promise<Buffer> {
  try {
    const response = await fetch(url, { signal });
    if (!response.ok) throw new Error(`status ${response.status}`);
    return Buffer.from(await response.arrayBuffer());
  } catch (error) {
    const { cause = error } = error as Error;
    throw new Error(`cannot fetch ${url} (${(cause as Error).message})`);
  }
}
