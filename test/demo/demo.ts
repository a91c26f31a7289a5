import { equal } from 'node:assert';
import { styleText } from 'node:util';
import { type Client, publicName } from '../support/index.ts';
import { heading, podsOnNode, setScene } from './scene.ts';

const { cluster, hub, clear } = await setScene();
const hubHost = new URL(hub.secureUrl).hostname;

/** Prints where the pod would look for the API, and fails unless that is `host`. */
async function showPod(client: Client, host: string) {
  const answer = await client.request(podsOnNode);
  equal(answer.status, 200, answer.text);
  const [{ metadata, spec }] = answer.json().items;
  const env = spec.containers[0].env.filter(({ name }: any) => name.startsWith('KUBERNETES_SERVICE_'));
  const colour = host === publicName ? 'yellow' : 'green';
  console.log(`   pod ${metadata.namespace}/${metadata.name}`);
  for (const { name, value } of env) console.log(`     ${name}=${styleText(colour, value)}`);
  const { 'cache-status': cacheStatus, age } = answer.headers;
  if (cacheStatus) console.log(`   Cache-Status: ${cacheStatus}, Age: ${age}`);
  equal(env.find(({ name }: any) => name.endsWith('_HOST')).value, host);
}

heading("1. The webhook has written the API server's public name into a pod. It would die with the uplink.");
await showPod(cluster.admin, publicName);

heading('2. kubelet reads the same pod through the hub, and starts it pointed at the hub.');
await showPod(hub.client(), hubHost);

heading('3. With --disabled-resource-filters=serviceenv the hub passes it on as it is.');
await hub.restart({ 'disabled-resource-filters': 'serviceenv' });
await showPod(hub.client(), publicName);

heading('4. The link is cut, and the hub restarts with its filters back on. It answers from disk.');
hub.link.refuse();
await hub.restart({ 'disabled-resource-filters': undefined });
await showPod(hub.client(), hubHost);

heading('5. What nobody has read, it does not make up.');
const unread = '/api/v1/namespaces/default/configmaps/never-read';
const refusal = await hub.client().request(unread);
console.log(`   GET ${unread}\n     ${refusal.status} ${refusal.json().message}`);
equal(refusal.status, 503);

await clear();
heading('All stopped and removed. `make playground` leaves the same set-up running.');
