import { createHash } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { cp, mkdir, symlink, writeFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import { VERSION } from '../base/version.ts';
import { output } from './systemd.ts';

/** The package that this command runs from. */
export const PACKAGE_DIR = dirname(createRequire(import.meta.url).resolve('kube-outpost/package.json'));

const LAUNCHER = `#!/bin/sh
bin=$(dirname "$(readlink -f "$0")")
OUTPOST_NODE=$bin/node exec /bin/sh "$bin/../dist/outpost.js" "$@"
`;

/** Differs between any two builds. */
export function releaseName(): string {
  const hash = createHash('sha256').update(process.version);
  const dist = join(PACKAGE_DIR, 'dist');
  const scripts = readdirSync(dist).filter((name) => name.endsWith('js'));
  for (const name of scripts.sort()) hash.update(readFileSync(join(dist, name)));
  return `${VERSION}-${hash.digest('hex').slice(0, 8)}`;
}

/** Makes `dir` a copy of this program that needs nothing outside it, but for a Node.js that is only linked to. */
export async function copyProgram(dir: string, node: 'copy' | 'link'): Promise<void> {
  for (const part of ['package.json', 'dist', 'config']) await copy(join(PACKAGE_DIR, part), join(dir, part));
  await mkdir(join(dir, 'bin'));
  await (node === 'copy' ? copy : symlink)(process.execPath, join(dir, 'bin/node'));
  await writeFile(join(dir, 'bin/outpost'), LAUNCHER, { mode: 0o755 });
  await output(join(dir, 'bin/node'), join(dir, 'dist/precompile.js'));
}

function copy(from: string, to: string): Promise<void> {
  return cp(from, to, { recursive: true, dereference: true });
}
