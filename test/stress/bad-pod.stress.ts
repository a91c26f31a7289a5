// One pod goes past every limit, while kubelet renews its lease and keeps its views.
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { connect, type Socket } from 'node:net';
import { setPriority } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { Worker } from 'node:worker_threads';
import { LIMITS } from '../../src/server/limits.ts';
import { accountOf, cutLink } from '../api/cache/outage.ts';
import { figure, median, peakRssMb, rssMb, table } from '../bench/measure.ts';
import { collectionOf, configMap, eventually, pathOf, times } from '../support/index.ts';
import { assertSound, atMost, Outcomes, repeat, report, size } from './scenario.ts';
import { openScene } from './scene.ts';

const scene = await openScene('bad-pod', { flags: { 'cache-agents': '*', 'cache-max-size': '4Mi' } });
const { hub } = scene;
const { cluster } = hub;
const home = await cluster.namespace();
await cluster.grant(accountOf(home), [{ resources: ['configmaps', 'services'] }], home);
await cluster.grant(accountOf(home), [{ resources: ['events'], verbs: ['create'] }], scene.namespace);
const token = await cluster.token(home);
const pod = hub.podClient({ token, agent: 'bad' });
const [maps, services] = ['configmaps', 'services'].map((resource) => `/api/v1/namespaces/${home}/${resource}`);
const noise = () => ({ noise: randomBytes(100_000).toString('base64') });
await cluster.admin.createAll(times(size(60, 8), (i) => configMap({ namespace: home, name: `big-${i}` }, noise())));

// The relay runs in this thread, where a renewal would wait behind the making of the pod's requests.
await hub.restart({ 'server-addr': cluster.url });
await scene.settle();

const lease = await hub.client().create(scene.lease);
const clients = [hub.client(), cluster.client(await cluster.nodeCertificate(hub.nodeName))].map((it) => it.options);
const renewals = new Worker(new URL('renewals.js', import.meta.url), {
  workerData: { clients, lease, path: pathOf(lease) },
  execArgv: [],
});
async function renewalTimes(): Promise<[throughHub: number, direct: number][]> {
  renewals.postMessage('');
  return (await once(renewals, 'message'))[0];
}
await eventually(async () => (await renewalTimes()).length > 0);
// From here on this thread is the pod, which gets a processor only after the node's own services.
setPriority(19);

const rows = [['the pod tries', 'and gets', 'renewals', 'median ms', 'slowest', 'slowest direct', 'RSS MB']];
const held: { destroy(): unknown }[] = [];
let slowest = 0;

/** What the pod has left in `held` stays open for a while, and the node must work meanwhile. */
async function tries(what: string, count: number, one: (index: number) => Promise<string | number>, must: unknown[]) {
  const outcomes = new Outcomes();
  await renewalTimes();
  await repeat(count, 16, async (index) => outcomes.add(await one(index).catch(() => 'closed')));
  await sleep(size(2000, 100));
  const rounds = await eventually(() => renewalTimes().then((times) => times.length > 0 && times));
  const [ms, direct] = [0, 1].map((at) => rounds.map((times) => times[at]));
  const figures = [ms.length, median(ms), Math.max(...ms), Math.max(...direct), rssMb(hub.pid)];
  rows.push([what, `${outcomes}`, ...figures.map(figure)]);
  slowest = Math.max(slowest, ...ms);
  for (const outcome of must) assert(outcomes.has(outcome as string), `${what}: no ${outcome} in ${outcomes}`);
  await scene.change();
  await scene.settle();
  for (const open of held.splice(0)) open.destroy();
  await eventually(async () => (await hub.metric('outpost_open_requests')) <= scene.informers.length + 1);
  return outcomes;
}

const status = async (path: string, options = {}) => (await pod.request(path, options)).status;

/** The server makes further lists wait for those that are stalled. */
function leaveUnread(path: string) {
  const leaving = new AbortController();
  held.push({ destroy: () => leaving.abort() });
  const answer = pod
    .open(path, { signal: leaving.signal })
    .then((response) => response.on('error', () => {}).statusCode!);
  return Promise.race([answer, sleep(size(3000, 60_000), 'no answer yet')]);
}

async function dial(flag: string): Promise<Socket> {
  const socket = connect(Number(hub.flags[flag]), '127.0.0.1').on('error', () => {});
  held.push(socket);
  await once(socket, 'connect');
  return socket;
}

/** Sends all of a body but its last byte. */
async function upload(length: number, bytes: Buffer, patienceMs: number) {
  const socket = await dial('proxy-port');
  const head = [`POST ${scene.path('events')} HTTP/1.1`, 'Host: 127.0.0.1', `Authorization: Bearer ${token}`];
  socket.write(`${head.join('\r\n')}\r\nContent-Type: application/json\r\nContent-Length: ${length}\r\n\r\n`);
  socket.write(bytes);
  const answer = once(socket, 'data').then(([chunk]) => Number(String(chunk).split(' ')[1]));
  return Promise.race([answer, sleep(patienceMs, 'no answer yet')]);
}

const many = size(3000, 60);
const small = `${maps}?fieldSelector=metadata.name%3Dabsent`;
const selector = (index: number) => `labelSelector=${encodeURIComponent(`n!=${index}`)}`;
await tries('endless User-Agents', many, (i) => status(small, { headers: { 'user-agent': `agent-${i}` } }), [200]);
await tries(
  'endless selectors',
  many,
  (i) => status(`${i % 2 ? small : `${services}?resourceVersion=0`}&${selector(i)}`),
  [200],
);
await tries(
  'endless bad tokens',
  many,
  (i) => status(i % 2 ? maps : services, { headers: { authorization: `Bearer ${i}` } }),
  [401],
);
await tries('large lists to cache', size(32, 6), (i) => status(`${maps}?${selector(i)}`), [200]);
await tries('paged lists left unfinished', size(100, 4), (i) => status(`${maps}?limit=6&${selector(i)}`), [200]);
await tries('large lists left unread', size(64, 2), (i) => leaveUnread(`${maps}?${selector(i)}`), [200]);
await tries('large watches left unread', size(100, 4), (i) => leaveUnread(`${maps}?watch=true&${selector(i)}`), [200]);
const watches = size(LIMITS.streams.token + 100, 20);
await tries('too many watches', watches, () => leaveUnread(`${services}?watch=true&resourceVersion=0`), [
  size(429, 200),
]);
const almost = Buffer.alloc(size(2 << 20, 100), ' ');
const uploads = LIMITS.requests.token + 50;
const patience = (index: number) => (index === uploads - 1 ? 60_000 : 20);
await tries('uploads that never end', uploads, (i) => upload(almost.length + 1, almost, patience(i)), [429]);
await tries('bodies too large', size(200, 4), () => upload(LIMITS.bodyBytes + 1, Buffer.alloc(0), 60_000), [413]);
// The reset for the unread rest can overtake the 431.
const big = { headers: { big: 'x'.repeat(LIMITS.headerBytes) } };
const refused = await tries('headers too large', size(200, 4), () => status(maps, big), []);
assert([...refused.keys()].every((outcome) => outcome === 431 || outcome === 'closed'));
const idle = size(5000, LIMITS.idleConnections.address + 20);
async function leaveIdle(index: number) {
  await dial('proxy-secure-port');
  if (index === idle - 1) await eventually(async () => (await hub.metric('outpost_evicted_connections_total')) > 0);
  return 'connected';
}
await tries('idle connections', idle, leaveIdle, []);
await renewals.terminate();
table(rows);
atMost('slowest lease renewal', slowest, 100, ' ms');
report('peak RSS', peakRssMb(hub.pid), ' MB');

const { cache } = (await hub.admin('/v1/status')).json();
report('views evicted', cache.evicted);
report('views left', cache.views);
report('lines in the log', hub.logs().split('\n').length);
assert(cache.evicted > 0 && (await hub.metric('outpost_evicted_connections_total')) > 0);
assert(cache.bytes <= cache.maxBytes && cache.views < 1100);

await hub.restart({ 'server-addr': hub.link.url });
await scene.settle();
await pod.create(scene.event('online'));
await cutLink(hub);
const posts = new Outcomes();
await repeat(size(1000, 60), 4, async (index) => {
  const event = scene.event(`offline-${index}`, 'x'.repeat(size(1000, 8000)));
  posts.add(await status(collectionOf(event), { method: 'POST', body: event }));
});
report("the pod's Events offline", `${posts}`);
assert.deepEqual([...posts.keys()].sort(), [201, 429]);
await hub.client().create(scene.event('from-kubelet'));
await scene.assertCovered(scene.informers.slice(0, 2));
assertSound(hub);
