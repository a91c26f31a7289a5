import { type Command, Option } from 'commander';
import { addLocalNode, podName } from '../onsite/node.ts';
import { podTable, printJson } from '../onsite/print.ts';

export function define(command: Command): void {
  command
    .argument('[pod]', 'Only the pod of this name.')
    .addOption(new Option('-o, --output <format>', 'How to print.').choices(['wide', 'json']).default('wide'));
  const open = addLocalNode(command);
  command.action(async (given: string | undefined, { output }: { output: 'wide' | 'json' }) => {
    const node = await open();
    const name = given && podName(given);
    const { pods, online } = await node.survey(name);
    if (name && !pods[0]) throw node.noSuchPod(name);
    if (output === 'json') return printJson(name && pods[0] && !pods[1] ? pods[0].pod : pods.map(({ pod }) => pod));
    if (online === false) node.note('The link is down. This is what runs here now, which the cluster cannot see.');
    if (pods[0]) process.stdout.write(podTable(pods, node.namespace));
    else node.note(`No pods found${node.where}.`);
  });
}
