import { createHash } from 'node:crypto';
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { cp, mkdir, symlink, writeFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import { VERSION } from '../base/version.ts';
import { readIfPresent } from './changes.ts';
import { output } from './systemd.ts';

/** The package that this command runs from. */
export const PACKAGE_DIR = dirname(createRequire(import.meta.url).resolve('kube-outpost/package.json'));

const LAUNCHER = `#!/bin/sh
bin=$(dirname "$(readlink -f "$0")")
OUTPOST_NODE=$bin/node exec /bin/sh "$bin/../dist/outpost.js" "$@"
`;

/** Beside a Node.js of the package's own: the libraries that it needs, with a list of their versions and licences. */
const LIBRARIES = 'lib';
export const PARTS_FILE = `${LIBRARIES}/parts.txt`;

/** Differs between any two builds. */
export function releaseName(): string {
  const hash = createHash('sha256').update(process.version);
  const dist = join(PACKAGE_DIR, 'dist');
  const scripts = readdirSync(dist).filter((name) => name.endsWith('js'));
  for (const name of scripts.sort()) hash.update(readFileSync(join(dist, name)));
  hash.update(readIfPresent(join(PACKAGE_DIR, PARTS_FILE)) ?? '');
  return `${VERSION}-${hash.digest('hex').slice(0, 8)}`;
}

/** Makes `dir` a copy of this program that needs nothing outside it, but for a Node.js that is only linked to. */
export async function copyProgram(dir: string, node: 'copy' | 'link'): Promise<void> {
  await copyScripts(PACKAGE_DIR, dir);
  await (node === 'copy' ? copy : symlink)(process.execPath, join(dir, 'bin/node'));
  if (existsSync(join(PACKAGE_DIR, PARTS_FILE))) await copy(join(PACKAGE_DIR, LIBRARIES), join(dir, LIBRARIES));
  await precompile(dir);
}

/** All of the program but Node.js, and what that has compiled. */
export async function copyScripts(from: string, to: string): Promise<void> {
  const filter = (path: string): boolean => !path.endsWith('.code');
  for (const part of ['package.json', 'dist', 'config']) await copy(join(from, part), join(to, part), filter);
  await mkdir(join(to, 'bin'), { recursive: true });
  await writeFile(join(to, 'bin/outpost'), LAUNCHER, { mode: 0o755 });
}

export async function precompile(dir: string): Promise<void> {
  await output(join(dir, 'bin/node'), join(dir, 'dist/precompile.js'));
}

function copy(from: string, to: string, filter?: (path: string) => boolean): Promise<void> {
  return cp(from, to, { recursive: true, dereference: true, filter });
}
