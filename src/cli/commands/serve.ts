import { setTimeout as sleep } from 'node:timers/promises';
import type { Command } from 'commander';
import type { Log } from '../../base/telemetry.ts';
import { type RunningHub, startHub } from '../../hub.ts';
import { noteStart } from '../../install/started.ts';
import { createLog } from '../log.ts';
import { checkSettings, ignoredSettings } from '../settings/check.ts';
import { addSettings } from '../settings/flags.ts';
import { sections, settingsTable } from '../settings/index.ts';

const STOP_WITHIN_MS = 4500;

export function define(command: Command): void {
  const read = addSettings(command, settingsTable, { sections });
  command.action(async () => {
    const settings = await read();
    const log = createLog(settings.v);
    const options = await checkSettings(settings, log);
    noteStart(options);
    for (const { flag, why } of ignoredSettings(settings)) log.info({ why }, `${flag} has no effect`);

    let hub: RunningHub | undefined;
    const signalled = new Promise<string>((resolve) => process.on('SIGTERM', resolve).on('SIGINT', resolve));
    void signalled.then((signal) => stop(hub, signal, log));
    // One forgotten promise must not cut the node off from its cluster.
    process.on('unhandledRejection', (error) => log.error({ error: (error as Error)?.stack }, 'a task failed unseen'));
    // Node.js would open its debugger on loopback, where a hostNetwork pod could take the node's key.
    process.on('SIGUSR1', () => {});
    hub = await startHub(options).catch((error: Error) => {
      // What has been opened by now would keep the process alive.
      setImmediate(() => process.exit());
      throw error;
    });
  });
}

async function stop(hub: RunningHub | undefined, signal: string, log: Log): Promise<void> {
  log.info({ signal }, 'stopping');
  const late = sleep(STOP_WITHIN_MS).then(() => log.warn({}, 'the disk did not take the last changes in time'));
  await Promise.race([hub?.close(), late]).catch((error) => log.error({ error }, 'could not stop cleanly'));
  process.exit(0);
}
