import { output } from '../src/install/systemd.ts';

/** Nothing of the machine or the moment, so the same files make the same archive. */
const PLAIN = ['--sort=name', '--mtime=2000-01-01 00:00Z', '--owner=0', '--group=0', '--numeric-owner', '--format=gnu'];

/** Compresses where the name of `file` asks for it. */
export async function writeTar(file: string, dir: string, entries: readonly string[]): Promise<void> {
  await output('tar', '-caf', file, ...PLAIN, '--mode=u=rwX,go=rX', `--directory=${dir}`, ...entries);
}
