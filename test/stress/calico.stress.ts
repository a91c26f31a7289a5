// Calico's requests through reboots and returns, with the link cut and the hub killed at random points.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { cutLink, restoreLink } from '../api/cache/outage.ts';
import { blockPath } from '../support/calico/ipam.ts';
import { CalicoNode } from '../support/calico/node.ts';
import { eventually, times } from '../support/index.ts';
import { assertSound, dice, Outcomes, report, size } from './scenario.ts';

const random = dice('calico');
const outcomes = new Outcomes();
const node = await CalicoNode.open();
const { hub, admin } = node;
const pods = times(4, (index) => `pod-${index}`);
/** Printed after a failure. */
const steps: string[] = [];

async function crash() {
  await hub.kill();
  await hub.start();
}

const faults = {
  cut: () => hub.link.refuse(),
  'cut within an answer': () => hub.link.cutAfter(1 + random.below(3000), 'refuse'),
  return: () => restoreLink(hub),
  kill: crash,
  // As Calico's collector, or another node, would.
  'another writer': () =>
    admin.patch(blockPath(random.pick(node.blocks)), { metadata: { annotations: { at: String(steps.length) } } }),
};

/** One in so many of the plugin's requests is preceded by a fault. */
function withFaults(oneIn: number) {
  node.plugin.before = async (request) => {
    const fault = oneIn > 0 && random.below(oneIn) === 0 && random.pick(Object.entries(faults));
    steps.push(fault ? `${fault[0]}, then ${request}` : request);
    if (!fault) return;
    outcomes.add(fault[0]);
    await fault[1]();
  };
}

/** The runtime's call may fail, but never so that an address is held twice. */
async function attempt(what: string, call: () => Promise<unknown>) {
  const outcome = await call().then(
    () => 'done',
    (error) => error.message,
  );
  steps.push(`== ${what}: ${outcome}`);
  await node.assertNoneHeldTwice();
}

const stopped = () => pods.filter((name) => !node.running.some(({ pod }) => pod === name));

/** What kubelet might do next. A pod that stays stopped stands for one that has finished or is being deleted. */
async function sync() {
  for (const name of stopped()) {
    if (random.below(8) === 0) await attempt(`stop ${name}`, () => node.stop(name));
    else await attempt(`start ${name}`, () => node.start(name));
  }
  const old = node.sandboxes.filter(({ deleted }) => deleted).slice(-8);
  for (const sandbox of old.filter(() => random.below(4) === 0))
    await attempt(`collect ${sandbox.id} of ${sandbox.pod}`, () => node.tearDown(sandbox));
}

/** The link returns, and something fails while the hub brings IPAM up to date. */
async function briefReturn() {
  const [bytes, kills] = [1 + random.below(20_000), random.below(2) === 0];
  steps.push(`== a return for ${bytes} bytes${kills ? ', and a kill' : ''}`);
  hub.link.shape({ delay: 3 });
  await hub.link.restore();
  hub.link.cutAfter(bytes, 'refuse');
  const start = hub.link.bytes.down;
  const isOver = async () => hub.link.bytes.down - start >= bytes || (await node.outbox()).waiting === 0;
  while (!(await isOver())) await sleep(2);
  if (kills) await hub.kill();
  hub.link.refuse();
  hub.link.shape();
  if (kills) await hub.start();
  outcomes.add((await node.outbox()).waiting > 0 ? `delivery ${kills ? 'killed' : 'cut'}` : 'delivery done');
  await node.assertNoneHeldTwice();
}

async function round() {
  // With no fault, an offline reboot gives each pod its addresses again.
  const before = pods.map((name) => node.running.find(({ pod }) => pod === name)?.addresses);
  await node.untilStored();
  await cutLink(hub);
  await node.reboot();
  await node.startCalico();
  withFaults(0);
  for (const [index, name] of pods.entries()) assert.deepEqual(await node.start(name), before[index]);

  for (let step = 0; step < 5; step++) {
    if (random.below(2) === 0) await briefReturn();
    steps.push('== a reboot');
    await node.reboot();
    withFaults(random.pick([6, 20, 60]));
    await sync();
  }

  withFaults(0);
  await restoreLink(hub);
  for (const name of stopped()) await eventually(() => node.stop(name));
  await eventually(async () => (await node.outbox()).waiting === 0);
  await node.assertAgreement();
  for (const sandbox of node.sandboxes.filter(({ deleted }) => deleted)) await node.tearDown(sandbox);
  node.sandboxes.splice(0, Number.POSITIVE_INFINITY, ...node.running);
  for (const name of stopped()) await node.start(name);
  await node.report();
  await node.assertAgreement();
  assert.deepEqual((await node.outbox()).refused, []);
}

// The pods are older than the hub's part in this.
await node.startCalico();
for (const name of pods) await node.createPod(name).then(() => node.start(name));
await node.report();
await node.switchOn();

const rounds = Number(process.env.ROUNDS ?? size(40, 2));
try {
  for (let done = 0; done < rounds; done++) await round();
} catch (error) {
  console.log(`SEED=${process.env.SEED ?? 1}\n${steps.slice(-Number(process.env.TRACE ?? 100)).join('\n')}`);
  throw error;
}
report(`faults in ${rounds} rounds`, String(outcomes));
assertSound(hub);
await node.close();
