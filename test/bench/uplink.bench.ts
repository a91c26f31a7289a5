// Bytes on the uplink, TLS included, for readers of 5,000 Services through the hub and connected directly.
import { setTimeout as sleep } from 'node:timers/promises';
import { eventually, type Relay, service, startCluster, startHub, startRelay, times } from '../support/index.ts';
import { figure, table, target } from './measure.ts';
import { startReader } from './reader.ts';

const count = 5000;
const cluster = await startCluster();
const namespace = await cluster.namespace();
console.log(`creating ${count} Services`);
const services = await cluster.admin.createAll(times(count, (i) => service({ namespace, name: `app-${i}` })));
const tokens: string[] = [];
for (let i = 0; i < 10; i++) {
  tokens.push(await cluster.token(namespace, `reader-${i}`));
  await cluster.grant(`system:serviceaccount:${namespace}:reader-${i}`, [{ resources: ['services'] }]);
}

const reader = (url: string, ca: string, token: string) =>
  startReader({ url, ca, token, agent: 'coredns/1.12', paths: ['/api/v1/services'] });

let round = 0;
async function change(changes: number) {
  for (let i = 0; i < changes; i++) {
    const index = (++round * 37) % count;
    services[index] = await cluster.admin.patch(services[index], { metadata: { annotations: { round: `${round}` } } });
  }
}

const allCurrent = (readers: ReturnType<typeof reader>[]) =>
  eventually(() => readers.every(({ has }) => services.every(has)));

/** What has crossed the link since the last call, once it has gone quiet. */
async function spent(link: Relay) {
  await sleep(3000);
  const bytes = link.bytes.up + link.bytes.down;
  link.resetCounts();
  return bytes;
}

const [oneLink, tenLink] = [await startRelay(cluster.url), await startRelay(cluster.url)];
const hub = await startHub({ cluster });
try {
  const throughHub = () => tokens.map((token) => reader(hub.secureUrl, hub.ca, token));
  const direct = [
    reader(oneLink.url, cluster.ca, tokens[0]),
    ...tokens.map((token) => reader(tenLink.url, cluster.ca, token)),
  ];
  let readers = throughHub();
  const costs = async () => {
    await allCurrent([...direct, ...readers]);
    const [one, ten, shared] = await Promise.all([oneLink, tenLink, hub.link].map(spent));
    return { one, ten, shared };
  };
  const sync = await costs();
  await change(count / 5);
  const churn = await costs();

  console.log('an outage of 30 s');
  hub.link.reset();
  await Promise.all([change(count / 100), sleep(30_000)]);
  await hub.link.restore();
  const outage = await costs();

  for (const { stop } of readers) stop();
  await hub.stop();
  await change(count / 100);
  await hub.start();
  readers = throughHub();
  const restart = await costs();
  for (const { stop } of [...direct, ...readers]) stop();

  const kilobytes = (bytes: number) => `${figure(bytes / 1000)} kB`;
  table([
    ['', 'one direct reader', 'ten direct readers', 'ten through the hub'],
    ['fresh sync', ...Object.values(sync).map(kilobytes)],
    ['1,000 changes', ...Object.values(churn).map(kilobytes)],
    ['30 s outage, 50 changes', '', '', kilobytes(outage.shared)],
    ['restart of hub and readers, 50 changes', '', '', kilobytes(restart.shared)],
  ]);
  target(
    'ten readers under churn against one direct reader',
    (sync.shared + churn.shared) / (sync.one + churn.one),
    { atMost: 1.2 },
    'x',
  );
  for (const [what, { shared }] of Object.entries({ outage, restart })) {
    target(`${what} against a fresh sync of the same readers, direct`, (100 * shared) / sync.ten, { atMost: 5 }, '%');
    console.log(`        and against the hub's own fresh sync: ${figure((100 * shared) / sync.shared)}%`);
  }
} finally {
  for (const link of [oneLink, tenLink]) link.close();
  await hub.close();
  await cluster.stop();
}
