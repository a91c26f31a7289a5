import type { Command } from 'commander';
import type { PodList } from 'kubernetes-types/core/v1.d.ts';
import { callJson } from '../../kube/own-request.ts';
import { UnreachableError } from '../../kube/status.ts';
import { type ActionContext, releaseUpgrade, requestImages } from '../../ota/actions.ts';
import { addLocalNode, type LocalNode, podName, requireOneNamespace } from '../onsite/node.ts';
import { withInstallation } from '../operator/installation.ts';

const TIMEOUT_MS = 60_000;

export function define(command: Command): void {
  command
    .argument('<pod>', "A DaemonSet's pod that waits for an upgrade, as `outpost pods` shows.")
    .option('--pull', 'Only pull the new images, and leave the pod running.');
  // It reads nothing of the node's but its credentials.
  const open = addLocalNode(command, { needsRoot: false });
  command.action(async (given: string, { pull }: { pull?: boolean }) => {
    const node = await open();
    const name = podName(given);
    const done = await withInstallation(node.settings, async (installation) => {
      const { options, send } = await installation.connect();
      const { nodeName, clock } = options;
      const signal = AbortSignal.timeout(TIMEOUT_MS);
      const context: ActionContext = { send, nodeName, caller: { kind: 'node' }, clock, signal };
      const namespace = await namespaceOf(name, node, context);
      return (pull ? requestImages : releaseUpgrade)(context, { namespace, name });
    }).catch((error) => {
      if (!(error instanceof UnreachableError)) throw error;
      throw new Error(`only the cluster can make the new pod, so try again when the link is back: ${error.why}`);
    });
    process.stdout.write(`${done}\n`);
  });
}

async function namespaceOf(name: string, node: LocalNode, { send, nodeName, signal }: ActionContext): Promise<string> {
  if (node.namespace) return node.namespace;
  const query = new URLSearchParams({ fieldSelector: `spec.nodeName=${nodeName},metadata.name=${name}` });
  const { items } = await callJson<PodList>(send, 'GET', `/api/v1/pods?${query}`, { signal });
  requireOneNamespace(items);
  const namespace = items[0]?.metadata?.namespace;
  if (!namespace) throw node.noSuchPod(name);
  return namespace;
}
