import { existsSync, readdirSync, readFileSync, realpathSync, statSync } from 'node:fs';
import { join, relative } from 'node:path';
import { CURRENT_RELEASE } from '../src/install/layout.ts';
import { output } from '../src/install/systemd.ts';

/** Each architecture by the name that images have for it, with the names that Node.js and conda-forge have. */
export const ARCHITECTURES = {
  amd64: { node: 'x64', conda: 'linux-64', sysroot: 'x86_64-conda-linux-gnu' },
  arm64: { node: 'arm64', conda: 'linux-aarch64', sysroot: 'aarch64-conda-linux-gnu' },
} as const;
export type Architecture = keyof typeof ARCHITECTURES;
export const OWN_ARCHITECTURE = process.arch.replace('x64', 'amd64') as Architecture;

/** The official build of Node.js needs this much too. */
const OLDEST_GLIBC = '2.28';

interface PackageRecord {
  name: string;
  version: string;
  build: string;
  license: string;
  files: string[];
  extracted_package_dir: string;
}

export function hasMicromamba(): Promise<boolean> {
  return output('micromamba', '--version').then(
    () => true,
    () => false,
  );
}

/** Unpacks packages of conda-forge into `dir`, in builds that run with this `glibc`. */
export async function fetchPackages(
  dir: string,
  architecture: Architecture,
  packages: string[],
  { glibc = OLDEST_GLIBC, dependencies = true } = {},
): Promise<void> {
  if (!(await hasMicromamba()))
    throw new Error(`${packages.join(', ')} would come from conda-forge: install micromamba`);
  const platform = ARCHITECTURES[architecture].conda;
  const flags = [
    ...['--yes', `--prefix=${dir}`, `--platform=${platform}`, '--override-channels', '--channel=conda-forge'],
    // OpenSSL loads its settings and modules from the prefix, so that must not be a directory that anybody could make.
    `--relocate-prefix=${CURRENT_RELEASE}`,
    ...(dependencies ? [] : ['--no-deps']),
  ];
  await output('env', `CONDA_OVERRIDE_GLIBC=${glibc}`, 'micromamba', 'create', ...flags, ...packages).catch((error) => {
    throw new Error(`micromamba could not get ${packages.join(', ')} for ${platform}:\n${error.stderr}`);
  });
}

/** The name, version and licence of each package in `dir` that one of these files comes from. */
export function noticesFor(dir: string, files: readonly string[]): string[] {
  const used = new Set(files.map((file) => relative(realpathSync(dir), realpathSync(file))));
  const records: PackageRecord[] = readdirSync(join(dir, 'conda-meta'))
    .filter((name) => name.endsWith('.json'))
    .sort()
    .map((name) => JSON.parse(readFileSync(join(dir, 'conda-meta', name), 'utf8')));
  return records
    .filter((record) => record.files.some((file) => used.has(file)))
    .map(({ name, version, build, license, files: own, extracted_package_dir: unpacked }) => {
      const installed = own.filter((file) => file.startsWith('share/licenses/')).map((file) => join(dir, file));
      const texts = [...filesIn(join(unpacked, 'info/licenses')), ...installed].map((it) => readFileSync(it, 'utf8'));
      return [`# ${name} ${version} ${build}, from conda-forge (${license})`, ...texts].join('\n\n');
    });
}

function filesIn(dir: string): string[] {
  const names = existsSync(dir) ? readdirSync(dir, { recursive: true, encoding: 'utf8' }) : [];
  return names
    .sort()
    .map((name) => join(dir, name))
    .filter((path) => statSync(path).isFile());
}
