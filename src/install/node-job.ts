import { execFile } from 'node:child_process';
import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Clock } from '../base/clock.ts';
import { PROGRAM_DIR } from './layout.ts';
import { PACKAGE_DIR } from './program.ts';

export interface JobResult {
  readonly succeeded: boolean;
  readonly output: string;
}

const NAME = 'outpost-installer';
/** Holds the image's program on the node, while a job runs. */
const JOB_DIR = `${PROGRAM_DIR}-installer`;
const NODE_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
const POLL_MS = 1000;

/**
 * From a pod, runs this program's `args` on the node, with `settings` as its `--config`. It runs as a unit of the node's
 * systemd, so it comes to its end, or to the end of its rollback, whatever happens to the pod.
 */
export async function runOnNode(args: string[], settings: string | undefined, clock: Clock): Promise<JobResult> {
  if (!existsSync('/proc/1/root/run/systemd/system')) throw new Error('this node does not run systemd');
  // The job of the pod that this one replaces.
  while (await isJobRunning()) await sleep(POLL_MS);

  const since = `--since=@${(clock.date() / 1000).toFixed(3)}`;
  const command = [`${JOB_DIR}/bin/outpost`, ...args];
  const unit = ['Type=oneshot', `SyslogIdentifier=${NAME}`, `ExecStopPost=/bin/rm -rf ${JOB_DIR}`];
  try {
    await onNode(['rm', '-rf', JOB_DIR]);
    await onNode(['cp', '-R', '--preserve=mode', `/proc/${process.pid}/root${PACKAGE_DIR}`, JOB_DIR]);
    if (settings !== undefined) {
      await onNode(['sh', '-c', 'umask 077; cat >"$0"', `${JOB_DIR}/settings.yaml`], settings);
      command.push(`--config=${JOB_DIR}/settings.yaml`);
    }
  } catch (error) {
    await onNode(['rm', '-rf', JOB_DIR]);
    throw error;
  }
  const properties = unit.map((property) => `--property=${property}`);
  const failure = await onNode([
    'systemd-run',
    `--unit=${NAME}`,
    '--collect',
    '--quiet',
    ...properties,
    ...command,
  ]).then(
    () => undefined,
    (error: Error) => error.message,
  );
  const output = await onNode(['journalctl', '--sync'])
    .then(() => onNode(['journalctl', `--identifier=${NAME}`, since, '--output=cat', '--quiet', '--no-pager']))
    .catch(() => '');
  return { succeeded: failure === undefined, output: output || (failure ?? '') };
}

async function isJobRunning(): Promise<boolean> {
  const state = await onNode(['systemctl', 'show', '--property=ActiveState', '--value', `${NAME}.service`]);
  return !['inactive', 'failed'].includes(state.trim());
}

/** Runs one of the node's own programs among the node's files. */
function onNode(command: string[], input = ''): Promise<string> {
  const { promise, resolve, reject } = Promise.withResolvers<string>();
  const args = ['--target=1', '--mount', '--', ...command];
  const child = execFile('nsenter', args, { env: { PATH: NODE_PATH } }, (error, stdout, stderr) =>
    error ? reject(new Error(`${command[0]} failed on the node: ${stderr.trim() || error.message}`)) : resolve(stdout),
  );
  // Its exit code tells why it did not read.
  child.stdin?.on('error', () => {}).end(input);
  return promise;
}
