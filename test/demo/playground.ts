import { createInterface } from 'node:readline';
import { binary, outpostCommand, writeKubeconfig } from '../support/index.ts';
import { heading, nodeName, podsOnNode, setScene } from './scene.ts';

const { cluster, hub, clear } = await setScene({ 'cache-agents': 'kubectl' });
const kubectl = await binary('kubectl');

heading('In another terminal:');
console.log(`
alias direct='${kubectl} --kubeconfig ${cluster.kubeconfig()}'
alias via-hub='${kubectl} --kubeconfig ${writeKubeconfig({ url: hub.url })}'
alias outpost='${outpostCommand.join(' ')}'

# The pod as the cluster has it, and as kubelet gets it
direct get pod checkout -o yaml | grep -A1 KUBERNETES_SERVICE
curl -s -A kubelet '${hub.url}${podsOnNode}' | grep -o 'KUBERNETES_SERVICE[^}]*'

# Through the hub you are the node. Try this again with the link cut.
via-hub get pods --field-selector spec.nodeName=${nodeName}

# The filters, the hub's state, and its cache
outpost filters
direct get pods -o yaml | outpost filter - --agent kubelet --diff
outpost status --serve-port ${hub.flags['serve-port']}
outpost cache ls --root-dir ${hub.rootDir}
tail ${hub.daemon.logFile}`);

heading('Here, Enter cuts or restores the link, and Ctrl-C stops and removes everything.');
let cut = false;
createInterface({ input: process.stdin }).on('line', async () => {
  cut = !cut;
  await (cut ? hub.link.refuse() : hub.link.restore());
  console.log(cut ? 'The link is cut.' : 'The link is up.');
});
process.once('SIGINT', async () => {
  await clear();
  process.exit();
});
