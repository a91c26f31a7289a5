import { mkdir, symlink } from 'node:fs/promises';
import { join } from 'node:path';
import { copyScripts, precompile } from '../src/install/program.ts';
import { OWN_ARCHITECTURE } from './conda.ts';
import { type NodeOptions, placeNode } from './node.ts';
import { writeTar } from './tar.ts';

const HOME = 'lib/kube-outpost';

/** Packs the built package in `source`, laid out like /usr/local. */
export async function writeTarball(file: string, source: string, options: NodeOptions): Promise<void> {
  const root = join(options.work, 'tarball');
  await copyScripts(source, join(root, HOME));
  await placeNode(join(root, HOME), options);
  if (options.architecture === OWN_ARCHITECTURE) await precompile(join(root, HOME));
  await mkdir(join(root, 'bin'));
  await symlink(`../${HOME}/bin/outpost`, join(root, 'bin/outpost'));
  await writeTar(file, root, ['bin/outpost', HOME]);
}
