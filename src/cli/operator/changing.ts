import { once } from 'node:events';
import { createServer } from 'node:net';
import type { Command } from 'commander';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { Changes } from '../../install/changes.ts';
import { resolveSettings } from '../settings/flags.ts';
import { duration } from '../settings/kinds.ts';

const DEFAULT_TIMEOUT = '2m';

/** Gives a command that changes the node its common flags. The command's action calls the returned function. */
export function addChanges(command: Command): () => Promise<Changes> {
  command
    .option('--dry-run', 'Show every change, and make none.')
    .option('--timeout <duration>', 'The longest wait for the hub, kubelet or a pod.', DEFAULT_TIMEOUT);
  return async () => {
    const { dryRun = false, timeout: given } = command.opts();
    const { timeout } = await resolveSettings({ timeout: duration('', DEFAULT_TIMEOUT) }, { timeout: [given] });
    if (process.getuid?.() !== 0) throw new Error(`${command.name()} needs root: run it with sudo`);
    await once(createServer().listen('\0outpost/install').unref(), 'listening').catch(() => {
      throw new Error('another install or uninstall is running');
    });
    const interruption = new AbortController();
    for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP'])
      process.on(signal, () => interruption.abort(new Error('interrupted')));
    // A rollback has to outlive the terminal that it reports to.
    for (const stream of [process.stdout, process.stderr]) stream.on('error', () => {});
    return new Changes({
      dryRun,
      timeout,
      clock: SYSTEM_CLOCK,
      signal: interruption.signal,
      print: (line) => console.log(line),
    });
  };
}
