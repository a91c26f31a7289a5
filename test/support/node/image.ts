import { createHash } from 'node:crypto';
import { copyFileSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { findIn } from '../binaries.ts';
import { run } from '../daemon.ts';
import { tempDir } from '../scratch.ts';

export const image = 'images.invalid/busybox:1';

/**
 * Builds the one image, for sandboxes and containers alike, and returns the archive's path. It holds a static busybox,
 * and the links that let the host's programs run where the host's /usr is mounted.
 */
export async function buildImage() {
  const dir = tempDir('image');
  const root = join(dir, 'root');
  for (const name of ['bin', 'etc', 'tmp', 'usr']) mkdirSync(join(root, name), { recursive: true });
  for (const name of ['lib', 'lib64']) symlinkSync(`usr/${name}`, join(root, name));
  const busybox = findIn(process.env.PATH, 'busybox')!;
  copyFileSync(busybox, join(root, 'bin/busybox'));
  for (const applet of (await run([busybox, '--list'])).trim().split('\n')) {
    if (applet !== 'busybox') symlinkSync('busybox', join(root, 'bin', applet));
  }
  await run(['tar', '-cf', 'layer.tar', '-C', root, '.'], { cwd: dir });

  const digest = createHash('sha256')
    .update(readFileSync(join(dir, 'layer.tar')))
    .digest('hex');
  const config = {
    os: 'linux',
    architecture: process.arch.replace('x64', 'amd64'),
    config: { Env: ['PATH=/bin:/kubernetes:/usr/sbin:/usr/bin'], Cmd: ['sleep', '2147483647'] },
    rootfs: { type: 'layers', diff_ids: [`sha256:${digest}`] },
  };
  const manifest = [{ Config: 'config.json', RepoTags: [image], Layers: ['layer.tar'] }];
  writeFileSync(join(dir, 'config.json'), JSON.stringify(config));
  writeFileSync(join(dir, 'manifest.json'), JSON.stringify(manifest));
  await run(['tar', '-cf', 'image.tar', 'manifest.json', 'config.json', 'layer.tar'], { cwd: dir });
  return join(dir, 'image.tar');
}
