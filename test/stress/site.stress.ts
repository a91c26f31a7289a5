// Four peers, two of which lead, are killed, frozen and cut off at random under churn. Every reader ends in the server's state.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  endpoint,
  endpointSlice,
  eventually,
  type Hub,
  node,
  pathOf,
  pod,
  protobuf,
  type Relay,
  service,
  sharedCluster,
  startRelay,
  times,
} from '../support/index.ts';
import { leadersOf, memberOf, prepareSiteHub, SLICES, siteOf } from '../support/site.ts';
import { decodeList } from './decode.ts';
import { Informer } from './informer.ts';
import { assertSound, dice, Outcomes, report } from './scenario.ts';

const FAULTS_MS = 40_000;
/** How long a hub goes on correcting EndpointSlices after its link is back. */
const OUTAGE_HANDLING_MS = 60_000;
const APPS = 8;
const ELSEWHERE = '10.9.0.1';

const cluster = sharedCluster();
const { admin } = cluster;
const namespace = await cluster.namespace('site');
const services = `/api/v1/namespaces/${namespace}/services?`;
const slices = `/apis/discovery.k8s.io/v1/namespaces/${namespace}/endpointslices?`;

const hubs = await Promise.all(times(4, () => prepareSiteHub({ flags: { 'cache-agents': '*' } })));
const leaders = hubs.slice(0, 2);
/** Each hub reaches each other one through a relay of its own. */
const lan: { from: Hub; to: Hub; relay: Relay }[] = [];
for (const from of hubs) {
  for (const to of hubs.filter((hub) => hub !== from))
    lan.push({ from, to, relay: await startRelay(`https://127.0.0.1:${to.flags['multiplexer-port']}`) });
}

const pods: any[] = [];
for (const [index, hub] of hubs.entries()) {
  const { nodeName } = hub;
  await admin.create(node({ name: nodeName }));
  await cluster.grant(`system:node:${nodeName}`, [{ apiGroups: [SLICES.group], resources: [SLICES.resource] }]);
  pods.push(await admin.create(pod({ namespace, name: `till-${index}` }, { nodeName })));
  const named = (others: Hub[]) =>
    others.map((other) => memberOf(other, lan.find(({ from, to }) => from === hub && to === other)?.relay.port)).join();
  await hub.start({ 'site-peers': named(hubs), 'site-leaders': named(leaders) });
}

/** What each node's kubelet knows of its pod, and what the server has accepted of that. */
const running = hubs.map((_, index) => ({ ip: `10.${index + 1}.0.1`, ready: true }));
const accepted = running.map((state) => ({ ...state }));

/** As kubelet's status manager does it: a get, then a patch. Resolves to whether the server has it. */
async function reportPod(index: number) {
  const { ip, ready } = running[index];
  const [client, path] = [hubs[index].client({ accept: protobuf }), pathOf(pods[index])];
  const conditions = [{ type: 'Ready', status: ready ? 'True' : 'False' }];
  const status = { podIP: ip, podIPs: [{ ip }, { $patch: 'replace' }], conditions };
  const body = { metadata: { uid: pods[index].metadata.uid }, status };
  const headers = { 'content-type': 'application/strategic-merge-patch+json' };
  const signal = AbortSignal.timeout(5000);
  const answer = await client
    .request(path, { signal })
    .then(() => client.request(`${path}/status`, { method: 'PATCH', headers, body, signal }))
    .catch(() => undefined);
  if (answer?.status === 200) accepted[index] = { ip, ready };
  return answer?.status === 200;
}

/** It has an endpoint on each node and one in another shop. The cluster has lost sight of the node `unseen`. */
function sliceOf(app: number, unseen = -1) {
  const onSite = accepted.map(({ ip, ready }, index) => ({
    ...endpoint(ip, hubs[index].nodeName, pods[index].metadata),
    conditions: { ready: ready && index !== unseen, serving: ready && index !== unseen, terminating: false },
  }));
  return endpointSlice({ namespace, name: `app-${app}` }, [...onSite, endpoint(ELSEWHERE, 'another-shop')]);
}

const changing = dice('site changes');
let changes = 0;

async function change() {
  const app = changing.below(APPS);
  const object =
    changing.below(2) === 0
      ? service({ namespace, name: `app-${app}` }, { clusterIP: 'None' })
      : sliceOf(app, changing.below(8));
  object.metadata.annotations = { change: `${++changes}` };
  if (changing.below(8) > 0) await admin.apply(object);
  else await admin.delete(object).catch((error) => assert.equal(error.status, 404));
}

const writeSlices = () => Promise.all(times(APPS, (app) => admin.apply(sliceOf(app))));
const reportPods = () => Promise.all(hubs.map((_, index) => eventually(() => reportPod(index))));

const read = (hub: Hub, path: string, agent: string, accept?: string) =>
  new Informer({ client: hub.client({ agent, accept }), path });
/** No filter changes what these read. */
const plain = hubs.flatMap((hub) => [read(hub, services, 'kube-proxy', protobuf), read(hub, slices, 'reader')]);
const proxies = hubs.map((hub) => read(hub, slices, 'kube-proxy', protobuf));
const direct = new Map([services, slices].map((path) => [path, new Informer({ client: admin, path }).start()]));

async function haveServersState(readers: Informer[]) {
  for (const { question, objects } of readers) {
    const { client, path } = question;
    const { items } = decodeList((await admin.request(path, { accept: client.options.accept })).body);
    const who = `${client.options.agent} on hub ${hubs.findIndex(({ url }) => url === client.options.url)}, ${path}`;
    const truth = new Map(items.map(({ name, content }) => [name, content]));
    const wrong = [...new Set([...truth.keys(), ...objects.keys()])].filter((it) => truth.get(it) !== objects.get(it));
    assert.deepEqual(wrong, [], `${who}: ${wrong} differ from the server's`);
  }
}

async function isWhole() {
  for (const hub of hubs) {
    assert.equal(await hub.metric('outpost_link_up'), 1);
    assert.equal(await hub.metric('outpost_site_peer_live'), hubs.length - 1);
    assert.deepEqual(await leadersOf(hub), hub === leaders[0] ? [] : [leaders[0].nodeName]);
  }
}

await eventually(() => direct.values().every(({ seen }) => seen.length > 0));
await reportPods();
await writeSlices();
for (const reader of [...plain, ...proxies]) reader.start();
await eventually(() => haveServersState([...plain, ...proxies]));
await eventually(isWhole);

type Dice = ReturnType<typeof dice>;
const faults = new Outcomes();

/** Some outlast the 5 s for which a leader may be silent, and a few the 15 s for a peer. */
const duration = (random: Dice) => random.pick([200, 1000, 3000, 7000, 7000, 17_000]);

async function cut(links: Relay[], random: Dice) {
  const how = random.pick(['reset', 'blackHole'] as const);
  for (const link of links) link[how]();
  await sleep(duration(random));
  for (const link of links) await link.restore();
}

const between = (hub: Hub, others: Hub[]) =>
  lan.flatMap(({ from, to, relay }) =>
    others.includes(from === hub ? to : from) && [from, to].includes(hub) ? relay : [],
  );

const FAULTS: Record<string, (hub: Hub, random: Dice) => Promise<unknown>> = {
  async killed(hub, random) {
    await hub.kill();
    await sleep(duration(random));
    await hub.start();
  },
  async 'killed and started offline'(hub, random) {
    await hub.kill();
    hub.link.reset();
    await hub.start();
    await cut([hub.link], random);
  },
  async frozen(hub, random) {
    hub.daemon.signal('SIGSTOP');
    await sleep(duration(random));
    hub.daemon.signal('SIGCONT');
  },
  'no uplink': (hub, random) => cut([hub.link], random),
  'no LAN': (hub, random) => cut(between(hub, hubs), random),
  'cut from one peer': (hub, random) => cut(between(hub, [random.pick(hubs.filter((it) => it !== hub))]), random),
};

let churning = true;
const churn = (async () => {
  while (churning) await change().then(() => sleep(50));
})();
const kubelets = hubs.map(async (_, index) => {
  const random = dice(`site pod ${index}`);
  while (churning) {
    running[index] = { ip: `10.${index + 1}.0.${1 + random.below(200)}`, ready: random.below(4) > 0 };
    await reportPod(index);
    await sleep(random.below(3000));
  }
});
const until = performance.now() + FAULTS_MS;
await Promise.all(
  hubs.map(async (hub, index) => {
    const random = dice(`site faults ${index}`);
    while (performance.now() < until) {
      const fault = random.pick(Object.keys(FAULTS));
      faults.add(fault);
      await FAULTS[fault](hub, random);
      await sleep(random.below(3000));
    }
  }),
);

// Whatever the dice gave, every hub ends with an outage that is long enough to hide the other shop from kube-proxy.
for (const { link } of hubs) link.reset();
const hidesElsewhere = ({ objects }: Informer) => objects.values().some((slice) => !slice.includes(ELSEWHERE));
await eventually(() => proxies.every(hidesElsewhere));
for (const { link } of hubs) await link.restore();
const healedAt = performance.now();
const sinceHealed = () => (performance.now() - healedAt) / 1000;
churning = false;
await Promise.all([churn, ...kubelets]);
await reportPods();
await writeSlices();
report('faults', `${faults}`);
report('changes', changes);

await eventually(() => haveServersState(plain));
report("from the link's return until the unfiltered readers have the server's state", sinceHealed(), ' s');
await eventually(isWhole);
report('until all peers are live, and all follow the first leader', sinceHealed(), ' s');
await eventually(() => haveServersState(proxies), { timeout: 2 * OUTAGE_HANDLING_MS, interval: 1000 });
report("until kube-proxy's EndpointSlices are the server's", sinceHealed(), ' s');

// A hub that still held endpoints, or still went by its peers' reports, would not show these as unready.
for (const state of accepted) state.ready = false;
await writeSlices();
await eventually(() => haveServersState([...plain, ...proxies]));

const told = new Outcomes();
for (const { seen, question } of plain) {
  const truth = direct.get(question.path)!.seen;
  await eventually(() => seen.every(({ type, version }) => type === 'LIST' || version <= truth.at(-1)!.version));
  for (const [at, { type, version }] of seen.entries()) {
    if (at === 0) continue;
    told.add(type === 'LIST' ? 'listed again' : 'the very next event');
    if (type === 'LIST') continue;
    const next = truth.find((event) => event.type !== 'LIST' && event.version > seen[at - 1].version);
    assert.deepEqual([type, version], [next?.type, next?.version], question.path);
  }
}
report('what the unfiltered readers were told, against direct readers', `${told}`);
for (const hub of hubs.slice(1)) assert((await siteOf(hub)).receivedBytes > 0, 'no event came from a leader');
for (const hub of hubs) assertSound(hub);
