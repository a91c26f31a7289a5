import { spawn } from 'node:child_process';
import { chmodSync, mkdtempSync } from 'node:fs';
import type { Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

/** Runs a shell script once this process has died, however it dies, or when the returned function is called. */
export function atExit(script: string, ...args: string[]) {
  const child = spawn('sh', ['-c', `read -r _; ${script}`, 'sh', ...args], {
    detached: true,
    stdio: ['pipe', 'ignore', 'ignore'],
  });
  const done = new Promise((resolve) => child.once('exit', resolve));
  child.unref();
  (child.stdin as Socket).unref();
  return () => {
    child.ref();
    child.stdin.end();
    return done;
  };
}

/** Makes the directory that `tempDir` uses, in this process and its children. KEEP=1 keeps it, with every log. */
export function openRunDirectory() {
  if (process.env.OUTPOST_TEST_RUN) return;
  const dir = mkdtempSync(join(tmpdir(), 'outpost-'));
  chmodSync(dir, 0o711);
  process.env.OUTPOST_TEST_RUN = dir;
  if (process.env.KEEP) process.stderr.write(`Keeping ${dir}\n`);
  else atExit('rm -rf "$1" || { sleep 2; rm -rf "$1"; }', dir);
}
