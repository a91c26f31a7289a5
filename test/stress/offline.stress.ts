// A long outage under clients that never stop trying, while the cluster moves on.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { cutLink, restoreLink } from '../api/cache/outage.ts';
import { collectionOf, eventually, pathOf } from '../support/index.ts';
import { assertSound, dice, footprint, Outcomes, report, size, staysFlat } from './scenario.ts';
import { openScene } from './scene.ts';

const random = dice('offline');
const scene = await openScene('offline', { objects: size(110, 6) });
const { hub, informers, lease } = scene;
const kubelet = hub.client();
const created = await kubelet.create(lease);
const answers = new Outcomes();
const queued: string[] = [];

async function retry(turn: number) {
  const informer = random.pick(informers);
  const { client, path } = informer.question;
  const event = scene.event(`event-${turn}`);
  const [list, miss, stranger, renewal, posted] = await Promise.all([
    client.request(path),
    client.request(scene.path(`secrets/absent-${turn}`)),
    kubelet.request(path, { headers: { authorization: `Bearer made-up-${turn}` } }),
    kubelet.request(pathOf(lease), { method: 'PUT', body: created }),
    kubelet.request(collectionOf(event), { method: 'POST', body: event }),
  ]);
  assert.deepEqual([list.status, miss.status, stranger.status, renewal.status], [200, 503, 503, 503]);
  assert([201, 429].includes(posted.status), posted.text);
  for (const { status } of [list, miss, stranger, renewal, posted]) answers.add(status);
  if (posted.status === 201) queued.push(event.metadata.name);
  if (random.below(10) > 0) return;
  await informer.stop();
  informer.forget();
  informer.question.timeoutSeconds = 1 + random.below(5);
  informer.start();
}

let turns = 0;
async function outage(seconds: number) {
  for (const end = performance.now() + 1000 * seconds; performance.now() < end; await sleep(200)) await retry(turns++);
  return footprint(hub);
}

const seconds = size(20 * 60, 2);
await scene.saved();
await cutLink(hub);
scene.churn(size(2000, 200));
const warm = await outage(seconds / 4);
staysFlat(`${seconds} s offline`, warm, await outage((seconds * 3) / 4));
report('answers', `${answers}`);

await restoreLink(hub);
await scene.settle();
await eventually(async () => (await hub.metric('outpost_outbox_events')) === 0, { timeout: 600_000 });
const delivered = (await hub.cluster.admin.list(scene.path('events'))).map(({ metadata }) => metadata);
delivered.sort((a, b) => a.resourceVersion - b.resourceVersion);
assert.deepEqual(
  delivered.map(({ name }) => name),
  queued,
);
report('Events accepted offline, and delivered in order', queued.length);
assert.deepEqual(await hub.cluster.admin.get(lease), created, 'the lease was renewed on behalf of kubelet');
assertSound(hub);
