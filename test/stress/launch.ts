import { join } from 'node:path';
import { Daemon, projectRoot } from '../support/index.ts';

const LONGEST_MS = 45 * 60_000;

/** Runs `NAME.stress.ts` in a process of its own, and those that mount disks in a mount namespace of its own. */
export async function runScenario(name: string, env: Record<string, string> = {}) {
  const script = JSON.stringify(join(projectRoot, `test/stress/${name}.stress.ts`));
  const node = [process.execPath, '--import=tsx', `--eval=import(${script}).then(() => process.exit())`];
  const enter = ['disks', 'power'].includes(name) ? ['unshare', '--mount'] : [];
  const daemon = new Daemon(node, { env, enter, cwd: projectRoot }).start();
  const timer = setTimeout(() => daemon.stop(), LONGEST_MS);
  const code = await daemon.exited;
  clearTimeout(timer);
  return { passed: code === 0, output: daemon.logs() };
}
