import { readdirSync, writeFileSync } from 'node:fs';
import { mkdir } from 'node:fs/promises';
import { join } from 'node:path';
import { findIn, install } from './binaries.ts';
import { attempt, run } from './daemon.ts';
import { projectRoot, tempDir } from './scratch.ts';

/** From PATH, or else from Debian's package, which is unpacked and not installed: that would start Prometheus. */
async function find() {
  const cache = join(projectRoot, '.cache');
  const target = join(cache, 'promtool');
  const found = findIn(process.env.PATH, 'promtool') ?? findIn(join(target, 'usr/bin'), 'promtool');
  if (found) return found;
  await install(cache, target, async (directory) => {
    await mkdir(directory);
    const cwd = tempDir();
    // It has had a package of its own since Debian 13.
    const download = async (name: string) => (await attempt(['apt-get', 'download', name], { cwd })).code === 0;
    if (!(await download('promtool')) && !(await download('prometheus'))) {
      throw new Error('promtool is not in PATH, and apt cannot fetch it. Put it there, or run `apt-get update`.');
    }
    const unpack = 'dpkg-deb --fsys-tarfile "$0" | tar -x ./usr/bin/promtool';
    await run(['sh', '-c', unpack, join(cwd, readdirSync(cwd)[0])], { cwd: directory });
  });
  return join(target, 'usr/bin/promtool');
}

let path: Promise<string> | undefined;

/** Throws with promtool's complaint unless it succeeds. */
export async function promtool(args: string[], input?: string) {
  path ??= find();
  return run([await path, ...args], { input });
}

/** Runs `promtool test rules` over these of its test groups, with rule files from config/. */
export function testRules(files: string[], tests: object[]) {
  const file = join(tempDir(), 'tests.json');
  writeFileSync(file, JSON.stringify({ rule_files: files.map((it) => join(projectRoot, 'config', it)), tests }));
  return promtool(['test', 'rules', file]);
}
