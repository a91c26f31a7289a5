import type { Command } from 'commander';
import { SYSTEM_CLOCK } from '../../base/clock.ts';
import { runInstaller, seesNodeFromPod } from '../../install/installer.ts';
import { runOnNode } from '../../install/node-job.ts';

export function define(command: Command): void {
  command
    .option('--uninstall', 'Remove the hub, its settings and its keys. This restarts the pods that use it.')
    .option('--restart-pods', 'As for install.')
    .option('--timeout <duration>', 'As for install.')
    .option('--state-dir <path>', 'A volume that lasts as long as the pod.', '/state')
    .addHelpText('after', "\nOUTPOST_SETTINGS holds the text of the hub's settings file.");
  command.action(async ({ uninstall, restartPods, timeout, stateDir }) => {
    if (!seesNodeFromPod()) {
      throw new Error('installer runs only in a privileged pod with hostPID. On a node, run `outpost install`');
    }
    // Offline, nothing would show that a setting cuts the node off for good.
    const args = uninstall ? ['uninstall', '--purge'] : ['install', '--require-link', '--link-command'];
    if (uninstall || restartPods) args.push('--restart-pods');
    if (timeout) args.push(`--timeout=${timeout}`);
    const settings = uninstall ? undefined : (process.env.OUTPOST_SETTINGS ?? '');
    await runInstaller({
      stateDir,
      clock: SYSTEM_CLOCK,
      job: () => runOnNode(args, settings, SYSTEM_CLOCK),
      print: (line) => console.log(line),
    });
  });
}
