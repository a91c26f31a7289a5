// A real pod whose token expires during an outage: how long after the link's return its requests succeed again.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { eventually, startRig } from '../support/node/index.ts';
import { target } from './measure.ts';

if (process.getuid!() !== 0) {
  console.log('Left out: a real node needs root.');
  process.exit();
}

/** The shortest that the server issues, and the leeway that it gives an expired one. */
const expirationSeconds = 600;
const leewaySeconds = 60;

const rig = await startRig();
await rig.startHub({ 'cache-agents': 'curl' });
await rig.startKubelet();
const sources = [
  { serviceAccountToken: { path: 'token', expirationSeconds } },
  { configMap: { name: 'kube-root-ca.crt' } },
];
// Offline, the pod's usual token would be given in place of the short one: both are for the same audiences.
const spec = { volumes: { short: { projected: { sources } } }, automountServiceAccountToken: false };
const pod = await rig.podReady(await rig.cluster.admin.create(rig.pod({ name: 'till' }, spec)));
const ask = () =>
  rig.inPod(
    pod,
    `curl -s -o /dev/null -w '%{http_code} %header{cache-status}' -H "Authorization: Bearer $(cat /short/token)" \\
       --cacert /short/ca.crt https://169.254.2.1:10268/api/v1`,
  );
const tokenNow = () => rig.inPod(pod, 'cat /short/token');

await eventually(async () => (await ask()).startsWith('200'));
const token = await tokenNow();
await rig.cutLink();
console.log('offline until the token has expired, 11 minutes');
await sleep((expirationSeconds + leewaySeconds + 5) * 1000);
assert((await tokenNow()) === token, 'the pod got another token while it was offline');
const direct = await rig.cluster.client({ token }).request('/api/v1');
console.log(`with that token the server answers ${direct.status}, and the offline hub ${await ask()}`);

await rig.restoreLink();
const start = performance.now();
let last = '';
async function recovered() {
  const renewed = (await tokenNow()) !== token;
  const state = `${(await ask()).trim()}, ${renewed ? 'new' : 'old'} token`;
  if (state !== last) console.log(`after ${Math.round((performance.now() - start) / 1000)} s: ${state}`);
  last = state;
  return state === '200, new token';
}
await eventually(recovered, { timeout: 300_000, interval: 1000 });
const wall = performance.now() - start;
await rig.stop();
target(
  "from the link's return to the server's answer, reading the token anew for each request",
  wall / 1000,
  { atMost: 120 },
  ' s',
);
