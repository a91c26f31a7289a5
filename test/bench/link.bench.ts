// How long the built hub takes to notice a silent outage and its end, with one API server's address and with three.
import { setTimeout as sleep } from 'node:timers/promises';
import { eventually, startCluster, startHub, startRelay, times } from '../support/index.ts';
import { spread, table, target } from './measure.ts';

const cluster = await startCluster();

async function seconds(work: () => Promise<unknown>) {
  const start = performance.now();
  await work();
  return (performance.now() - start) / 1000;
}

async function outages(servers: number) {
  const relays = await Promise.all(times(servers, () => startRelay(cluster.url)));
  const hub = await startHub({ cluster, flags: { 'server-addr': relays.map(({ url }) => url).join() } });
  const status = async () => (await hub.client({ agent: 'bench' }).request('/livez')).status;
  const [lost, back]: number[][] = [[], []];
  for (const length of [8000, 9000, 10_000]) {
    await eventually(async () => (await status()) === 200);
    for (const relay of relays) relay.blackHole();
    lost.push(await seconds(status));
    // Long enough for the probes to slow down, and with none under way that the return would answer at once.
    for (const relay of relays) relay.refuse();
    await sleep(length);
    await Promise.all(relays.map((relay) => relay.restore()));
    back.push(await seconds(() => eventually(async () => (await status()) === 200, { interval: 50 })));
  }
  await hub.close();
  for (const relay of relays) relay.close();
  return { servers, lost, back };
}

const results = await Promise.all([1, 3].map(outages));
await cluster.stop();

table([
  ['servers', 'black hole noticed', 'return noticed'],
  ...results.map(({ servers, lost, back }) => [String(servers), spread(lost, 's'), spread(back, 's')]),
]);
target('slowest notice of a black hole', Math.max(...results.flatMap(({ lost }) => lost)), { atMost: 5 }, 's');
target('slowest notice of the return', Math.max(...results.flatMap(({ back }) => back)), { atMost: 5 }, 's');
