// What leaders save, in bytes on the wire with TLS included, and what 300 followers cost their leader.
import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { pathOf } from '../../src/kube/request.ts';
import { repeat } from '../stress/scenario.ts';
import {
  endpoint,
  endpointSlice,
  eventually,
  type Flags,
  type Hub,
  node,
  type Relay,
  service,
  startCluster,
  startRelay,
  times,
} from '../support/index.ts';
import { BareFollower, memberOf, prepareSiteHub, SERVICES, SLICES, siteOf } from '../support/site.ts';
import { cpuMs, figure, peakRssMb, rssMb, table, target } from './measure.ts';
import { startReader } from './reader.ts';

const PATIENCE = { timeout: 240_000, interval: 500 };
const cluster = await startCluster();
const { admin } = cluster;
await cluster.applyShippedRbac();
const namespace = await cluster.namespace();
const token = await cluster.token(namespace, 'kube-proxy');
await cluster.grant(`system:serviceaccount:${namespace}:kube-proxy`, [
  { apiGroups: ['', SLICES.group], resources: ['services', 'endpointslices'] },
]);

function sliceOf(app: number, size: number) {
  const endpoints = times(size, (index) => {
    const uid = randomUUID();
    const pod = { namespace, name: `app-${app}-7d9c5b6f48-${uid.slice(0, 5)}`, uid };
    return endpoint(`10.${app >> 8}.${app & 255}.${index + 1}`, `shop-${index}-a`, pod);
  });
  const labels = { 'kubernetes.io/service-name': `app-${app}` };
  return endpointSlice({ namespace, name: `app-${app}-x7k2p`, labels }, endpoints);
}

console.log('creating 1,000 Services and their EndpointSlices');
const services = await admin.createAll(times(1000, (app) => service({ namespace, name: `app-${app}` })));
const small = await admin.createAll(times(980, (app) => sliceOf(app, 3)));
const large = await admin.createAll(times(20, (app) => sliceOf(980 + app, 100)));

let changes = 0;

async function annotate() {
  const at = (++changes * 37) % services.length;
  services[at] = await admin.patch(services[at], { metadata: { annotations: { change: `${changes}` } } });
}

/** As the EndpointSlice controller does when a pod's readiness changes. */
async function flip(slices: any[]) {
  const at = (++changes * 37) % slices.length;
  const { endpoints, metadata } = slices[at];
  const { conditions } = endpoints[(changes * 7) % endpoints.length];
  conditions.ready = conditions.serving = !conditions.ready;
  metadata.annotations = {
    'endpoints.kubernetes.io/last-change-trigger-time': `${new Date().toISOString().slice(0, 19)}Z`,
  };
  slices[at] = await admin.update(slices[at]);
}

/** Of ten changes, two are to Services, seven to small slices and one to a large slice. */
const mixed = (index: number) => (index % 5 === 0 ? annotate() : flip(index % 10 === 1 ? large : small));

async function churn(count: number, perSecond: number, change: (index: number) => Promise<void>) {
  const start = performance.now();
  for (let index = 0; index < count; index++) {
    await sleep(Math.max(0, start + (1000 * index) / perSecond - performance.now()));
    await change(index);
  }
}

const hubs: Hub[] = [];

async function newHub(flags?: Flags) {
  const hub = await prepareSiteHub({ cluster, flags });
  hubs.push(hub);
  await admin.create(node({ name: hub.nodeName }));
  return hub;
}

const kubeProxy = (url: string, ca: string) =>
  startReader({ url, ca, token, agent: 'kube-proxy/v1.34.3', paths: [SERVICES, SLICES].map((it) => pathOf(it)) });
const bytesOn = (links: Relay[]) => links.reduce((sum, { bytes }) => sum + bytes.up + bytes.down, 0);

async function measureUplinks() {
  const [alone, cloud, remote] = [await newHub(), await newHub({ 'working-mode': 'cloud' }), await newHub()];
  const site = await Promise.all(times(5, () => newHub()));
  const directLink = await startRelay(cluster.url);
  const toCloud = await startRelay(`https://127.0.0.1:${cloud.flags['multiplexer-port']}`);
  for (const link of [toCloud, remote.link]) link.shape({ delay: 20 });
  const siteFlags = { 'site-peers': site.map((hub) => memberOf(hub)).join(), 'site-leaders': memberOf(site[0]) };
  await cloud.start({ 'serve-followers': true });
  await remote.start({ 'site-leaders': memberOf(cloud, toCloud.port) });
  await alone.start();
  for (const hub of site) await hub.start(siteFlags);

  const readers = [alone, remote, ...site].map((hub) => kubeProxy(hub.secureUrl, hub.ca));
  readers.push(kubeProxy(directLink.url, cluster.ca));
  const uplinks = {
    direct: [directLink],
    one: [alone.link],
    five: site.map(({ link }) => link),
    remote: [remote.link, toCloud],
  };
  /** What has crossed each uplink since the last call, once every reader has the server's state. */
  const spent = async () => {
    await eventually(
      () => readers.every(({ has }) => [services, small, large].every((all) => all.every(has))),
      PATIENCE,
    );
    await sleep(3000);
    const bytes = Object.entries(uplinks).map(([name, links]) => [name, bytesOn(links)]);
    for (const link of Object.values(uplinks).flat()) link.resetCounts();
    return Object.fromEntries(bytes) as Record<keyof typeof uplinks, number>;
  };

  const sync = await spent();
  // Long enough for each follower to ask the server whether its leader has fallen behind.
  await churn(1000, 10, mixed);
  const churned = await spent();
  await churn(300, 5, () => flip(large));
  const flips = await spent();
  // With the wait in `spent`, this is the time between two such questions.
  await sleep(89_000);
  const idle = await spent();
  for (const { stop } of readers) stop();
  for (const link of [directLink, toCloud]) link.close();

  const row = (what: string, bytes: object) => [what, ...Object.values(bytes).map((it) => `${figure(it / 1000)} kB`)];
  table([
    ['', 'a direct reader', 'one node', 'five nodes with a leader', 'a follower of a leader in the cloud'],
    row('start and first sync', sync),
    row('1,000 mixed changes, 10 a second', churned),
    row('300 flips in slices of 100 endpoints, 5 a second', flips),
    row('92 s with no change', idle),
  ]);
  target('five nodes against one, under churn', churned.five / churned.one, { atMost: 1.3 }, 'x');
  console.log(`        with the first sync: ${figure((sync.five + churned.five) / (sync.one + churned.one))}x`);
  target('a follower of the cloud against a direct reader', (100 * flips.remote) / flips.direct, { atMost: 5 }, '%');
}

async function measureLeader(count: number) {
  const leader = await newHub({ 'working-mode': 'cloud', 'serve-followers': true });
  const pairs = await Promise.all(times(count, (index) => cluster.nodeCertificate(`shop-${index}-a`)));
  const followers = pairs.map((pair) => new BareFollower(cluster, pair, memberOf(leader)));
  // Its uplink passes through this process, which making the certificates would block.
  await leader.start();
  const views: { follower: { leader: unknown }; current: () => boolean }[] = [];
  const rows = [['', 'time', "the leader's CPU", 'its RSS', 'its peak']];
  let peak = 0;
  let nudging: Promise<unknown> | undefined;
  const nudge = () =>
    (nudging ??= Promise.all([annotate(), flip(small), sleep(2000)]).finally(() => (nudging = undefined)));

  /** It ends when the leader serves every view, and each has the server's state. */
  async function phase(what: string, work: () => Promise<unknown>) {
    const [start, { pid }, cpu] = [performance.now(), leader, cpuMs(leader.pid)];
    console.log(what);
    await work();
    await eventually(
      () => views.every(({ follower }) => follower.leader) && views.every((it) => it.current()),
      PATIENCE,
    );
    assert.equal((await siteOf(leader)).followers, count);
    peak = Math.max(peak, peakRssMb(leader.pid));
    const spans = [performance.now() - start, cpuMs(leader.pid) - (leader.pid === pid ? cpu : 0)];
    const memory = [rssMb(leader.pid), peakRssMb(leader.pid)];
    rows.push([what, ...spans.map((ms) => `${figure(ms / 1000)} s`), ...memory.map((mb) => `${figure(mb)} MB`)]);
  }

  try {
    await phase(`${count} followers arrive and list, ten at a time`, async () => {
      await repeat(count, 10, async (index) => {
        const bare = followers[index];
        const [ofServices, ofSlices] = [SERVICES, SLICES].map((resource) => bare.follow(resource, 'protobuf'));
        views.push(
          { follower: ofServices.follower, current: () => services.every(ofServices.has) },
          { follower: ofSlices.follower, current: () => small.every(ofSlices.has) && large.every(ofSlices.has) },
        );
        // One that has had to list from the server may be older than the leader's history, until the next change.
        const overdue = performance.now() + 5000;
        await eventually(async () => {
          if (ofServices.follower.leader && ofSlices.follower.leader) return;
          if (performance.now() > overdue) await nudge();
          throw new Error(`a follower is not served: ${bare.leaders.all[0].problem}`);
        }, PATIENCE);
      });
    });
    await phase('500 mixed changes, 10 a second', () => churn(500, 10, mixed));
    const serverReads = followers.reduce((sum, bare) => sum + bare.serverReads, 0);
    await phase('the leader is killed, and all return', async () => {
      await leader.kill();
      await leader.start();
      await churn(50, 10, mixed);
    });
    table(rows);
    console.log(`        lists and watches that went to the server before the kill: ${serverReads}`);
    target(`the peak RSS of a leader of ${count}`, peak, { atMost: 300 }, ' MB');
  } finally {
    for (const bare of followers) bare.close();
  }
}

try {
  for (const measure of [measureUplinks, () => measureLeader(300)]) {
    await measure().finally(() => Promise.all(hubs.splice(0).map((hub) => hub.close())));
  }
} finally {
  await cluster.stop();
}
