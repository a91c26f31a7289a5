// Many watches, readers that never read, and connections that come and go. Nothing may be left behind.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { connect } from 'node:net';
import { connect as connectTls } from 'node:tls';
import { peakRssMb } from '../bench/measure.ts';
import { configMap, eventually, service, times, type Watch } from '../support/index.ts';
import { assertSound, atMost, dice, footprint, repeat, report, short, size, staysFlat } from './scenario.ts';
import { openScene } from './scene.ts';

const scene = await openScene('load');
const { hub, namespace, token } = scene;
const { admin } = hub.cluster;
const [kubelet, pod] = [hub.client(), hub.podClient({ token, agent: 'coredns' })];
const subjects = [
  configMap({ namespace, name: 'watched' }),
  service({ namespace, name: 'watched' }, { clusterIP: 'None' }),
];
await admin.createAll(subjects);

/** Of the node and of a pod, shared and not, in turn. The pod has a connection for each, and 250 fit its budget. */
async function openWatches(count: number) {
  const { resourceVersion } = (await admin.json(scene.path('services'))).metadata;
  const watches: Watch[] = [];
  await repeat(count, 20, async (index) => {
    const path = scene.path(index & 2 ? 'services' : 'configmaps');
    const query = `fieldSelector=metadata.name%3Dwatched&resourceVersion=${resourceVersion}`;
    watches.push(await (index & 1 && index < 500 ? pod : kubelet).watch(`${path}?${query}`));
  });
  return watches;
}

let edits = 0;
async function editReaches(watches: Watch[], padding = '') {
  const annotations = { edit: `${++edits}`, padding };
  for (const subject of subjects) await admin.patch(subject, { metadata: { annotations } });
  for (const watch of watches) {
    assert.equal((await watch.next()).object.metadata.annotations.edit, annotations.edit);
  }
}

/** Only the scene's own readers remain, and they still work. */
async function quiet() {
  await eventually(async () => assert.equal(await hub.metric('outpost_open_requests'), scene.informers.length));
  await scene.change();
  await scene.settle();
  return footprint(hub);
}

/** What an earlier load has left in the heap would hide this one's growth. */
async function afresh() {
  atMost('peak RSS meanwhile', peakRssMb(hub.pid), 200, ' MB');
  if (!short) await hub.restart();
}

const watchCount = size(2000, 60);
const afterRounds = [];
for (let round = 0; round < size(5, 1); round++) {
  const watches = await openWatches(watchCount);
  await editReaches(watches);
  hub.link.dropConnections();
  await editReaches(watches);
  if (round === 0) report(`RSS with ${watchCount} open watches`, footprint(hub).rss, ' MB');
  for (const watch of watches) watch.close();
  afterRounds.push(await quiet());
}
staysFlat(`${afterRounds.length} rounds of them`, afterRounds[size(1, 0)], afterRounds.at(-1)!);

await afresh();
const random = dice('connections');
const [plain, secure] = ['proxy-port', 'proxy-secure-port'].map((flag) => Number(hub.flags[flag]));
const { ca } = hub;
const head = `GET ${scene.path('services')}?watch=true&resourceVersion=0 HTTP/1.1\r\nHost: 127.0.0.1\r\n`;
const visits = [
  ...times(6, () => ({ port: plain, sends: '' })),
  ...times(6, () => ({ port: secure, sends: '\x16\x03\x01\x02\x00\x01' })),
  ...times(5, () => ({ port: plain, sends: head })),
  { port: plain, sends: `${head}\r\n` },
  { port: plain, sends: `${head}Authorization: Bearer ${token}\r\n\r\n`, waits: true },
  { port: secure, sends: `${head}Authorization: Bearer ${token}\r\n\r\n`, waits: true, tls: true },
];

async function visit() {
  const { port, sends, waits, tls }: { port: number; sends: string; waits?: boolean; tls?: boolean } =
    random.pick(visits);
  const socket = connect(port, '127.0.0.1').on('error', () => {});
  await once(socket, 'connect');
  const stream = tls ? connectTls({ socket, ca, host: '127.0.0.1' }).on('error', () => {}) : socket;
  await new Promise((resolve) => stream.write(sends, 'latin1', resolve));
  if (waits) await once(stream, 'data');
  socket.resetAndDestroy();
}

const connections = size(100_000, 400);
await repeat(connections / 4, 32, visit);
const warm = await quiet();
await repeat((connections * 3) / 4, 32, visit);
staysFlat(`${connections} connections opened and dropped`, warm, await quiet());

await afresh();
const stalled = await openWatches(size(40, 4));
const lively = await openWatches(4);
for (const watch of stalled) watch.response.pause();
async function flood(count: number) {
  await repeat(count, 1, async () => {
    await editReaches(lively, 'x'.repeat(200_000));
    for (const watch of lively) watch.events.fill(watch.events[0]);
  });
  return footprint(hub);
}
const events = size(300, 8);
staysFlat(
  `${stalled.length} stalled readers, each owed ${events / 5} MB`,
  await flood(events / 2),
  await flood(events / 2),
);
atMost('peak RSS meanwhile', peakRssMb(hub.pid), 200, ' MB');
for (const watch of [...stalled, ...lively]) watch.close();
for (const subject of subjects) await admin.delete(subject);
await quiet();
assertSound(hub);
