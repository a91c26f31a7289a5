// Bytes on the uplink of two real nodes with 110 idle pods each, one behind the hub, as their interfaces count them.
import { setTimeout as sleep } from 'node:timers/promises';
import { configMap, type Rig, secret, startRig, times } from '../support/node/index.ts';
import { figure, table, target } from './measure.ts';

if (process.getuid!() !== 0) {
  console.log('Left out: a real node needs root.');
  process.exit();
}

/** Every watch is renewed at least once in ten minutes. */
const minutes = 10;

async function fullNode(withHub: boolean) {
  const rig = await startRig();
  const { admin } = rig.cluster;
  if (withHub) await rig.startHub();
  await (withHub ? rig.startKubelet() : rig.spawn(await rig.kubeletCommand()));
  // Ten pods to an application, each with a ConfigMap and a Secret.
  const names = times(11, (i) => ({ namespace: 'default', name: `app-${i}` }));
  await admin.createAll(names.flatMap((metadata) => [configMap(metadata), secret(metadata)]));
  const volumes = (name: string) => ({ config: { configMap: { name } }, secret: { secret: { secretName: name } } });
  const pods = await admin.createAll(
    times(110, (i) => rig.pod({ name: `pod-${i}` }, { volumes: volumes(`app-${i % 11}`) })),
  );
  for (const pod of pods) await rig.podReady(pod);
  return rig;
}

async function bytesOn(rig: Rig) {
  const [received, ...rest] = (await rig.read('/proc/net/dev'))
    .match(/eth0:(.*)/)![1]
    .trim()
    .split(/\s+/)
    .map(Number);
  return received + rest[7];
}

console.log('starting 220 pods');
const rigs = [await fullNode(false), await fullNode(true)];
await sleep(60_000);
console.log(`counting for ${minutes} minutes`);
const before = await Promise.all(rigs.map(bytesOn));
await sleep(minutes * 60_000);
const [direct, behindHub] = (await Promise.all(rigs.map(bytesOn))).map(
  (bytes, i) => (bytes - before[i]) / minutes / 1000,
);
await Promise.all(rigs.map((rig) => rig.stop()));

table([
  ['idle node', 'uplink'],
  ['direct', `${figure(direct)} kB a minute`],
  ['behind the hub', `${figure(behindHub)} kB a minute`],
]);
target('idle node with the hub against without', behindHub / direct, { atMost: 1.1 }, 'x');
