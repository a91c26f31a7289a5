import type { Command } from 'commander';
import { UnreachableError } from '../../kube/status.ts';
import { releaseUpgrade, requestImages } from '../../ota/actions.ts';
import { withInstallation } from '../operator/installation.ts';
import { addSettings } from '../settings/flags.ts';
import { settingsTable } from '../settings/index.ts';

const TIMEOUT_MS = 60_000;

export function define(command: Command): void {
  command
    .argument('<pod>', "A DaemonSet's pod on this node that waits for an upgrade.")
    .option('-n <namespace>', "The pod's namespace. --namespace does the same.")
    .option('--pull', 'Only pull the new images, and leave the pod running.');
  const read = addSettings(command, settingsTable, { shown: ['kubeconfig'], installed: true });
  command.action(async (name: string, flags: { n?: string; namespace?: string[]; pull?: boolean }) => {
    const target = { namespace: flags.n ?? flags.namespace?.at(-1) ?? 'default', name };
    const done = await withInstallation(await read(), async (installation) => {
      const { options, send } = await installation.connect();
      const { nodeName, clock } = options;
      const signal = AbortSignal.timeout(TIMEOUT_MS);
      const act = flags.pull ? requestImages : releaseUpgrade;
      return act({ send, nodeName, caller: { kind: 'node' }, clock, signal }, target).catch((error) => {
        if (!(error instanceof UnreachableError)) throw error;
        throw new Error(`only the cluster can make the new pod, so try again when the link is back: ${error.why}`);
      });
    });
    process.stdout.write(`${done}\n`);
  });
}
