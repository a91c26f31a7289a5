// Loss of power: the hub dies, and its file system drops all that was not synced. It needs root, for one of its own.
import assert from 'node:assert/strict';
import { existsSync, mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { cutLink, restoreLink } from '../api/cache/outage.ts';
import { eventually, type Hub, pod, prepareHub, tempDir } from '../support/index.ts';
import { assertSound, dice, Outcomes, report, size } from './scenario.ts';
import { openScene } from './scene.ts';
import { Volume } from './volume.ts';

const random = dice('power');
const volume = await new Volume().create();

async function cutPower(hub: Hub) {
  await hub.kill();
  await volume.losePower();
  hub.link.refuse();
}

async function bootOffline(hub: Hub) {
  await hub.start();
  assert.equal(await hub.metric('outpost_cache_damage_total'), 0, hub.logs().slice(-3000));
  assert.equal(await hub.metric('outpost_cache_saving'), 1, hub.logs().slice(-3000));
}

// Without this, all that follows could pass on a kernel that keeps what was not synced.
writeFileSync(join(volume.dir, 'unsynced'), 'lost');
await volume.losePower();
assert(!existsSync(join(volume.dir, 'unsynced')), 'the power cut has lost nothing');

// Kubelet's directories are on another disk, so each of them survives: the worst case for the pod list.
const kubeletRoot = tempDir();
const scene = await openScene('power', {
  flags: { 'root-dir': join(volume.dir, 'outpost'), 'kubelet-root-dir': kubeletRoot },
});
const { hub } = scene;
const [kubeletsInformer, ...informers] = scene.informers;
await Promise.all(scene.informers.map((informer) => informer.stop()));
const ownPods = { client: hub.client(), path: kubeletsInformer.question.path };
await scene.saved();
await hub.stop();

const firstStarts = size(10, 1);
for (let round = 0; round < firstStarts; round++) {
  const rootDir = join(volume.dir, `first-${round}`, 'lib/outpost');
  const fresh = await prepareHub({ flags: { 'root-dir': rootDir, 'kubelet-root-dir': tempDir() } });
  const { nodeName } = fresh;
  await scene.writer.create(pod({ namespace: scene.namespace, name: `first-${round}` }, { nodeName }));
  if (round % 2 === 1) {
    // While the key, the CA and the database are being made.
    fresh.launch();
    await eventually(() => existsSync(rootDir), { interval: 1 });
    await sleep(random.below(150));
    await cutPower(fresh);
    await fresh.link.restore();
  }
  await bootOffline(fresh);
  const made = () => ['pki/ca.crt', 'cache/key'].map((name) => readFileSync(join(rootDir, name), 'utf8'));
  const before = made();
  const path = `/api/v1/pods?fieldSelector=spec.nodeName%3D${nodeName}`;
  const pods = await fresh.client().list(path);
  // An Event is answered only once it is on disk, and so is all that the node read before it.
  await cutLink(fresh);
  await fresh.client().create(scene.event(`first-${round}`));
  await cutPower(fresh);
  await bootOffline(fresh);
  assert.deepEqual(made(), before);
  assert.deepEqual(await fresh.client().list(path), pods);
  assert.equal(await fresh.metric('outpost_outbox_events'), 1);
  assert.equal((await fresh.podClient().request('/healthz')).status, 503, 'the certificate is not of the first CA');
  await fresh.close();
}
report('first starts that kept their key, CA, pods and Event', firstStarts);

/** Lists and watches as kubelet does, and makes each pod's directory the moment that it hears of the pod. */
async function playKubelet() {
  const takeOn = ({ metadata }: any) => mkdirSync(join(kubeletRoot, 'pods', metadata.uid), { recursive: true });
  const { metadata, items } = (await ownPods.client.request(ownPods.path)).json();
  items.forEach(takeOn);
  const watch = await ownPods.client.watch(`${ownPods.path}&resourceVersion=${metadata.resourceVersion}`);
  watch.next(({ type, object }) => type === 'ADDED' && void takeOn(object)).catch(() => {});
  return watch;
}

const accepted: string[] = [];
let sent = 0;
async function postEvents() {
  for (;;) {
    const event = scene.event(`event-${sent++}`);
    await hub.client().create(event);
    accepted.push(event.metadata.name);
    await sleep(20);
  }
}

const cuts = size(45, 3);
const lists = new Outcomes();
await hub.start();
scene.churn(20);
for (let cut = 0; cut < cuts; cut++) {
  await restoreLink(hub);
  const watch = await playKubelet();
  for (const informer of informers) informer.start();
  await sleep(random.below(1500));
  let posting: Promise<void> | undefined;
  if (cut % 3 === 1) {
    await cutLink(hub);
    const count = accepted.length;
    posting = postEvents().catch(() => {});
    await eventually(() => accepted.length > count, { interval: 5 });
    await sleep(random.below(300));
  } else if (cut % 3 === 2) {
    const { length } = watch.events;
    await scene.writer.create(pod({ namespace: scene.namespace, name: `late-${cut}` }, { nodeName: hub.nodeName }));
    await eventually(() => watch.events.slice(length).some(({ type }) => type === 'ADDED'), { interval: 1 });
  }
  await cutPower(hub);
  await Promise.all([posting, ...informers.map((informer) => informer.stop())]);
  await bootOffline(hub);
  assert(await scene.remembered(ownPods), `kubelet gets no pod list:\n${hub.logs().slice(-3000)}`);
  for (const { question } of informers) lists.add((await scene.remembered(question)) ? 'true' : 503);
}
await scene.stopChurn();

await restoreLink(hub);
await eventually(async () => (await hub.metric('outpost_outbox_events')) === 0, { timeout: 300_000 });
const delivered = new Set((await scene.writer.list(scene.path('events'))).map(({ metadata }) => metadata.name));
assert.deepEqual(
  accepted.filter((name) => !delivered.has(name)),
  [],
);
assertSound(hub);
await hub.close();
report('cuts, after each of which kubelet got its pod list', cuts);
report('other offline lists', `${lists}`);
report('Events accepted before a cut, and delivered', accepted.length);
