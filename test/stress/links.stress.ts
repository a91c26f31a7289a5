// The link flaps and is cut at chosen bytes. Readers must get the events that they would get directly, each once.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { cutLink, restoreLink } from '../api/cache/outage.ts';
import { eventually } from '../support/index.ts';
import { decodeList } from './decode.ts';
import { Informer } from './informer.ts';
import { assertSound, dice, footprint, Outcomes, report, size, staysFlat } from './scenario.ts';
import { openScene } from './scene.ts';

const random = dice('links');
const scene = await openScene('links', { objects: size(90, 30) });
const { hub, informers } = scene;
const { link } = hub;
const direct = informers.map(({ question: { client, path } }) =>
  new Informer({ client: hub.cluster.admin.with({ accept: client.options.accept }), path }).start(),
);
await eventually(() => direct.every(({ seen }) => seen.length > 0));
const isUp = async () => (await hub.metric('outpost_link_up')) === 1;

async function flap() {
  const how = random.pick(['refuse', 'reset', 'blackHole'] as const);
  link[how]();
  // The hub learns of an outage from a request, and probes a black hole only after seconds.
  if (how !== 'blackHole') await hub.client().request('/healthz');
  await sleep(random.below(150));
  if (how === 'blackHole' && random.below(2) === 0) link.dropConnections();
  await link.restore();
  await eventually(isUp, { interval: 40 });
  await sleep(random.below(8) === 0 ? 1000 : random.below(300));
}

const flaps = size(1000, 8);
let warm = footprint(hub);
scene.churn(100);
for (let count = 1; count <= flaps; count++) {
  await flap();
  if (count === flaps / 4) warm = footprint(hub);
}
await scene.settle();
report('flaps', flaps);
report('outages that the hub counted', await hub.metric('outpost_link_outages_total'));
staysFlat('flaps', warm, footprint(hub));

/** Fails the link after so many bytes of what `work` makes it carry. Returns what the work came to. */
async function cut<T>(bytes: number, how: 'reset' | 'blackHole', work: () => Promise<T>) {
  link.cutAfter(1 + random.below(bytes), how);
  const result = await work();
  await restoreLink(hub);
  return result;
}

async function bytesOf(work: () => Promise<unknown>) {
  link.resetCounts();
  await work();
  return link.bytes.down;
}

const answers = new Outcomes();
const maps = informers[1].question;
const whole = decodeList(await scene.truth(maps)).items;
async function list(limit: number) {
  const items: typeof whole = [];
  let [next, remembered] = ['', false];
  do {
    const answer = await maps.client.request(`${maps.path}&limit=${limit}&continue=${next}`).catch(() => undefined);
    if (answer?.status !== 200) return answer?.status ?? 'broken off';
    const page = decodeList(answer.body);
    items.push(...page.items);
    next = page.next;
    remembered ||= 'cache-status' in answer.headers;
  } while (next);
  assert.deepEqual(items, whole);
  return remembered ? 'whole, from the cache' : 'whole';
}

const cuts = size([...Array(30).fill('reset'), ...Array(5).fill('blackHole')], ['reset', 'reset']);
for (const limit of [0, maps.limit!]) {
  const bytes = await bytesOf(() => list(limit));
  for (const how of cuts) answers.add(await cut(bytes, how, () => list(limit)));
}
report('lists and paged lists cut in the middle', `${answers}`);

for (const how of size(cuts, ['reset', 'blackHole'])) {
  await scene.settle();
  await cut(1000, how, async () => {
    for (const kind of ['services', 'configmaps', 'pods'] as const) await scene.change(kind);
    await sleep(100);
    await eventually(async () => (await hub.client().request('/healthz')).status === 503);
  });
}
await scene.settle();
report('events cut in the middle', cuts.length);

const told = new Outcomes();
for (const [index, { seen, question }] of informers.entries()) {
  const truth = direct[index].seen;
  await eventually(() => seen.every(({ type, version }) => type === 'LIST' || version <= truth.at(-1)!.version));
  for (const [at, { type, version }] of seen.entries()) {
    if (at === 0 || seen[at - 1].version < truth[0].version) continue;
    told.add(type === 'LIST' ? 'listed again' : 'the very next event');
    // A shared watch can end in an outage, and one that is opened offline may get a 410.
    if (type === 'LIST' && question.path.includes('/services')) continue;
    const next = truth.find((event) => event.version > seen[at - 1].version);
    assert.deepEqual([type, version], [next?.type, next?.version], question.path);
  }
}
report('what the readers were told, against direct readers', `${told}`);
await scene.saved();
await cutLink(hub);
await scene.assertCovered();
assertSound(hub);
