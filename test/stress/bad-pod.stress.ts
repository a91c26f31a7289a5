// One pod goes past every limit, while kubelet renews its lease and keeps its views.

import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { readdirSync, writeFileSync } from 'node:fs';
import { type ClientHttp2Session, connect as connectHttp2 } from 'node:http2';
import { connect, type Socket } from 'node:net';
import { setPriority } from 'node:os';
import { finished } from 'node:stream/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { Worker } from 'node:worker_threads';
import { LIMITS } from '../../src/server/limits.ts';
import { accountOf, cutLink } from '../api/cache/outage.ts';
import { figure, measure, median, peakRssMb, table } from '../bench/measure.ts';
import {
  collectionOf,
  configMap,
  eventually,
  pathOf,
  protobuf,
  startCluster,
  streamingResources,
  times,
  unique,
} from '../support/index.ts';
import { auditRenewals } from './audit.ts';
import { assertSound, atMost, Outcomes, repeat, report, short, size } from './scenario.ts';
import { openScene } from './scene.ts';

// With a thread for each request, the kernel lets a renewal pass the pod's large lists. In Go's own queues it would wait
// for up to a second, by chance, which says nothing about the hub.
process.env.GOMAXPROCS = '64';
const audit = short ? undefined : auditRenewals();
const own = audit && (await startCluster({ streaming: streamingResources, apiServerFlags: audit.apiServerFlags }));
const scene = await openScene('bad-pod', { cluster: own, flags: { 'cache-agents': '*', 'cache-max-size': '4Mi' } });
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

// These compress to almost nothing, so they arrive at once and take little of the disk.
const plain = 'labelSelector=plain';
const roomy = await cluster.namespace();
await cluster.grant(accountOf(home), [{ resources: ['configmaps'] }], roomy);
const mebibytes = `/api/v1/namespaces/${roomy}/configmaps`;
const mebibyte = (name: string, data: string) =>
  configMap({ namespace: roomy, name, labels: { plain: name } }, { data });
await cluster.admin.createAll(times(size(8, 2), (i) => mebibyte(`plain-${i}`, 'x'.repeat(1_040_000))));
await cluster.admin.create(
  configMap({ namespace: roomy, name: 'noise' }, { data: randomBytes(780_000).toString('base64') }),
);

// The relay runs in this thread, where a renewal would wait behind the making of the pod's requests.
await hub.restart({ 'server-addr': cluster.url });
await scene.settle();

async function direct() {
  const name = unique('node');
  const client = cluster.client(await cluster.nodeCertificate(name));
  return renewing(client, { ...scene.lease, metadata: { ...scene.lease.metadata, name } });
}

async function renewing(client: typeof pod, given: object) {
  const lease = await client.create(given);
  return { client: client.options, path: pathOf(lease), body: JSON.stringify(lease) };
}

// A busy server takes requests that come together in any order, so a direct one goes on each side of the hub's.
// The last is answered by the hub alone, and shows how long its event loop was taken.
const alone = { client: { url: `http://127.0.0.1:${hub.flags['serve-port']}` }, path: '/v1/healthz' };
const renewals = new Worker(new URL('renewals.js', import.meta.url), {
  workerData: [await direct(), await renewing(hub.client(), scene.lease), await direct(), alone],
  execArgv: [],
});
type Timed = { id: string; ms: number };
async function renewalTimes(): Promise<[before: Timed, throughHub: Timed, after: Timed, alone: Timed][]> {
  renewals.postMessage('');
  return (await once(renewals, 'message'))[0];
}
await eventually(async () => (await renewalTimes()).length > 0);
// From here on this thread is the pod, which gets a processor only after the node's own services.
if (!short) setPriority(19);
// On a real node the API server is elsewhere, and does not take the hub's processor.
if (!short) for (const thread of readdirSync(`/proc/${hub.pid}/task`)) setPriority(Number(thread), -10);

const rows = [
  ['the pod tries', 'and gets', 'renewals', 'median ms', 'slowest direct', 'most added', 'hub alone', 'peak RSS MB'],
];
/** ROWS is a pattern for the online rows to run. */
const chosen = process.env.ROWS && new RegExp(process.env.ROWS);
const held: { destroy(): unknown }[] = [];
let mostAdded = 0;
let highestRss = 0;

/** The peak since the last call. */
function takePeakRss() {
  const peak = peakRssMb(hub.pid);
  writeFileSync(`/proc/${hub.pid}/clear_refs`, '5');
  highestRss = Math.max(highestRss, peak);
  return peak;
}

async function letGo() {
  for (const open of held.splice(0)) open.destroy();
  await eventually(async () => (await hub.metric('outpost_open_requests')) <= scene.informers.length + 1);
}

/** What the pod has left in `held` stays open for a while and is then closed all at once. The node must work meanwhile. */
async function tries(
  what: string,
  count: number,
  one: (index: number) => Promise<string | number>,
  must: unknown[],
  atOnce = 16,
) {
  const outcomes = new Outcomes();
  if (chosen && !chosen.test(what)) return outcomes;
  await renewalTimes();
  await repeat(count, atOnce, async (index) => outcomes.add(await one(index).catch(() => 'closed')));
  await sleep(size(2000, 100));
  await scene.change();
  await scene.settle();
  await letGo();
  const rounds = await renewalTimes();
  // The round that is under way counts too.
  rounds.push(...(await eventually(() => renewalTimes().then((times) => times.length > 0 && times))));
  const most = (of: (round: Timed[]) => number) => Math.max(...rounds.map(of));
  // A busy server takes 5 ms over one renewal and 200 ms over the next, so its own time is taken off each.
  const inServer = audit?.serverTimes();
  const onTheWay = ({ id, ms }: Timed) => ms - (inServer?.get(id) ?? 0);
  const added = most(
    ([before, throughHub, after]) => onTheWay(throughHub) - Math.max(onTheWay(before), onTheWay(after)),
  );
  const slowestDirect = most(([before, , after]) => Math.max(before.ms, after.ms));
  const figures = [
    rounds.length,
    median(rounds.map((it) => it[1].ms)),
    slowestDirect,
    added,
    most((it) => it[3].ms),
    takePeakRss(),
  ];
  rows.push([what, `${outcomes}`, ...figures.map(figure)]);
  mostAdded = Math.max(mostAdded, added);
  for (const outcome of must) assert(outcomes.has(outcome as string), `${what}: no ${outcome} in ${outcomes}`);
  return outcomes;
}

const status = async (path: string, options = {}) => (await pod.request(path, options)).status;

/** The server makes further lists wait for those that are stalled. */
function leaveUnread(path: string, patienceMs = size(3000, 60_000)) {
  const leaving = new AbortController();
  held.push({ destroy: () => leaving.abort() });
  const answer = pod
    .open(path, { signal: leaving.signal })
    .then((response) => response.on('error', () => {}).statusCode!);
  return Promise.race([answer, sleep(patienceMs, 'no answer yet')]);
}

let session: ClientHttp2Session | undefined;
let streams = 0;

/** Resolves at the headers. The hub may send `window` bytes of the body. */
function overHttp2(path: string, window: number, headers = {}) {
  if (!session || session.destroyed || streams++ % 200 === 199) {
    const options = { ca: hub.ca, settings: { initialWindowSize: window }, maxSessionMemory: 1000 };
    session = connectHttp2(pod.options.url, options).on('error', () => {});
    held.push(session);
    streams = 0;
  }
  const stream = session.request({ ':path': path, authorization: `Bearer ${token}`, 'user-agent': 'bad', ...headers });
  const status = new Promise<number | string>((resolve) => {
    stream.on('response', (head) => resolve(head[':status']!)).on('error', () => resolve('closed'));
    stream.on('close', () => resolve('closed'));
  });
  return { stream, status };
}

const unreadOverHttp2 = (path: string, headers = {}) => overHttp2(path, 0, headers).status;

/** Reads a watch's first mebibyte, and stays. */
async function readAndStay(path: string) {
  const { stream, status } = overHttp2(path, 4 << 20);
  let bytes = 0;
  await new Promise((resolve) => {
    stream.on('close', resolve).on('data', (chunk) => {
      bytes += chunk.length;
      if (bytes > 1_040_000) resolve(undefined);
    });
  });
  return status;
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
const gzip = { 'accept-encoding': 'gzip' };
const gets = size(200, 4);
await tries('gets of 1 MiB left unread, HTTP/2', gets, () => unreadOverHttp2(`${mebibytes}/plain-0`), [200], gets);
await tries('the same, gzipped', gets, () => unreadOverHttp2(`${mebibytes}/plain-0`, gzip), [200], gets);
await tries('the same, of noise', gets, () => unreadOverHttp2(`${mebibytes}/noise`), [200]);
await tries('the same, HTTP/1.1', gets, () => leaveUnread(`${mebibytes}/plain-0`, 60_000), [200], gets);
await tries('documents left unread', size(100, 2), (i) => unreadOverHttp2(`/openapi/v2?n=${i}`), [200]);
// A filter rewrites ConfigMaps for kubelet's User-Agent, which a pod can claim.
const rewritten = { accept: protobuf, 'user-agent': 'kubelet' };
await tries(
  'protobuf lists to rewrite, left unread',
  size(64, 2),
  () => unreadOverHttp2(`${mebibytes}?${plain}`, rewritten),
  [200],
);
const first = `${mebibytes}?watch=true&${plain}%3Dplain-0`;
await tries('watches that go quiet after 1 MiB', size(200, 4), () => readAndStay(first), [200]);
await tries('watches stopped inside an event', size(200, 4), () => unreadOverHttp2(first), [200]);
const watches = size(LIMITS.streams + 100, 20);
const sharedWatch = `${services}?watch=true&resourceVersion=0`;
await tries('too many watches', watches, () => overHttp2(sharedWatch, 1 << 16).status, [size(429, 200)]);
await tries('the same, a connection each', watches, () => leaveUnread(sharedWatch), [200]);
const almost = Buffer.alloc(size(2 << 20, 100), ' ');
const uploads = LIMITS.requests + 50;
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
const unfinished = `GET /api HTTP/1.1\r\nHost: 127.0.0.1\r\nBig: ${'x'.repeat(LIMITS.headerBytes - 1000)}`;
async function leaveHeadUnfinished() {
  (await dial('proxy-port')).write(unfinished);
  return 'connected';
}
await tries('large heads that never end', size(1500, 4), leaveHeadUnfinished, []);
await renewals.terminate();
// The next hub would inherit the pod's priority.
if (!short) setPriority(0);
table(rows);
atMost('the most that the hub added to a lease renewal', mostAdded, 50, ' ms');
report('requests and connections cut at the budget', await hub.metric('outpost_pod_memory_cuts_total'));

const { cache } = (await hub.admin('/v1/status')).json();
report('views evicted', cache.evicted);
report('views left', cache.views);
report('lines in the log', hub.logs().split('\n').length);
assert(chosen || (cache.evicted > 0 && (await hub.metric('outpost_evicted_connections_total')) > 0));
assert(cache.bytes <= cache.maxBytes && cache.views < 1100);

await hub.restart({ 'server-addr': hub.link.url, 'cache-max-size': '512Mi' });
await scene.settle();
await pod.create(scene.event('online'));
const views = times(size(70, 2), (i) => `${mebibytes}?${plain},n!%3D${i}`);
const documents = times(size(190, 2), (i) => `/openapi/v2?n=${i + 1}`);
const nobody = hub.podClient({ token: await cluster.token(await cluster.namespace()), agent: 'bad' });
await repeat(views.length, 2, (i) => status(views[i]));
await repeat(documents.length, 2, (i) => nobody.request(documents[i]));
takePeakRss();
await cutLink(hub);

const offlineRows = [
  ['offline, the pod tries', 'and gets', "kubelet's slowest pod list, ms", 'slowest Event', 'peak RSS MB'],
];
let slowestOffline = 0;

/** The hub starts afresh, so that the node's pod list has to come from the disk too. */
async function triesOffline(what: string, paths: string[], one: (path: string) => Promise<string | number>) {
  takePeakRss();
  await hub.restart();
  await cutLink(hub);
  const outcomes = new Outcomes();
  const answers = paths.map(async (path) => outcomes.add(await one(path).catch(() => 'closed')));
  await Promise.race(answers);
  let over = false;
  void Promise.all(answers).then(() => (over = true));
  const { client, path } = scene.informers[0].question;
  const [lists, events]: number[][] = [[], []];
  do {
    lists.push((await measure(async () => assert.equal((await client.request(path)).status, 200))).wall);
    events.push((await measure(() => hub.client().create(scene.event(unique('beside'))))).wall);
    await sleep(50);
  } while (!over);
  for (const open of held.splice(0)) open.destroy();
  slowestOffline = Math.max(slowestOffline, ...lists, ...events);
  offlineRows.push([what, `${outcomes}`, ...[Math.max(...lists), Math.max(...events), takePeakRss()].map(figure)]);
  return outcomes;
}

async function drain(client: typeof pod, path: string) {
  const response = await client.open(path);
  await finished(response.resume());
  return response.statusCode!;
}

assert((await triesOffline('views of 8 MB, all at once', views, (path) => drain(pod, path))).has(200));
await triesOffline('the same, left unread', views, unreadOverHttp2);
await triesOffline('the same, as watches', views, (path) => unreadOverHttp2(`${path}&watch=true`));
await triesOffline('OpenAPI under many names, with no rights', documents, (path) => drain(nobody, path));
table(offlineRows);
atMost("kubelet's slowest pod list or Event meanwhile", slowestOffline, 1000, ' ms');

const posts = new Outcomes();
await repeat(size(1000, 60), 4, async (index) => {
  const event = scene.event(`offline-${index}`, 'x'.repeat(size(1000, 8000)));
  posts.add(await status(collectionOf(event), { method: 'POST', body: event }));
});
report("the pod's Events offline", `${posts}`);
assert.deepEqual([...posts.keys()].sort(), [201, 429]);
await hub.client().create(scene.event('from-kubelet'));
await scene.assertCovered(scene.informers.slice(0, 2));
takePeakRss();
atMost('peak RSS', highestRss, 200, ' MB');
assertSound(hub);
