// The disk fails under a running hub, and before a start. It needs root, for a file system of its own.
import assert from 'node:assert/strict';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { cutLink, restartOffline, restoreLink } from '../api/cache/outage.ts';
import { eventually, outpost, run } from '../support/index.ts';
import { assertSound, atMost, dice, Outcomes, report, size } from './scenario.ts';
import { openScene } from './scene.ts';
import { Volume } from './volume.ts';

const random = dice('disks');
const volume = await new Volume().create();
const scene = await openScene('disks', { flags: { 'root-dir': join(volume.dir, 'outpost') } });
const { hub, informers } = scene;
const cacheFile = (name: string) => join(hub.rootDir, 'cache', name);
const answers = new Outcomes();
let slowest = 0;

/** Changes reach the readers, and requests get the server's answer. */
async function assertLive() {
  for (const { question } of informers) {
    await scene.change();
    const start = performance.now();
    const { status, headers } = await question.client.request(question.path);
    slowest = Math.max(slowest, performance.now() - start);
    assert.deepEqual([status, headers['cache-status']], [200, undefined]);
  }
  await scene.settle();
}

async function assertTruthful() {
  for (const { question } of informers) answers.add((await scene.remembered(question)) ? 'true' : 503);
}

/** Goes on using the hub until it has logged an error, and has the status to match. */
async function assertTold(logged: number) {
  await eventually(async () => {
    await assertLive();
    const { problem, damaged } = (await hub.admin('/v1/status')).json().cache;
    const errors = hub
      .logs()
      .slice(logged)
      .match(/"level":"error".*/g);
    assert(errors && (problem || damaged), `the operator is not told:\n${hub.logs().slice(logged)}`);
  });
}

/** `fault` does the harm, checks the hub meanwhile, and ends with a disk that works. */
async function survives(what: string, fault: (told: () => Promise<void>) => Promise<unknown>) {
  const logged = hub.logs().length;
  await fault(() => assertTold(logged));
  const start = performance.now();
  await restoreLink(hub);
  await assertLive();
  await eventually(async () => {
    await scene.saved();
    const { code, stdout, stderr } = await outpost(['cache', 'verify', '--root-dir', hub.rootDir]);
    assert.equal(code, 0, stdout + stderr);
  });
  await scene.saved();
  report(`${what}, cover is back after`, (performance.now() - start) / 1000, ' s');
  assertSound(hub);
  await restartOffline(hub);
  await scene.assertCovered();
  await restoreLink(hub);
  await assertLive();
  await scene.saved();
}

async function offlineThenOnline() {
  await cutLink(hub);
  await assertTruthful();
  await restoreLink(hub);
}

/** Starts offline after the harm, with all the cover that there was if `intact`, and then goes online. */
async function startAfter(signal: NodeJS.Signals, harm: () => unknown, intact: boolean) {
  // With nothing left to save, so that a kill loses nothing.
  if (signal === 'SIGKILL') await restartOffline(hub);
  await hub.daemon.stop(signal);
  hub.link.refuse();
  await harm();
  await hub.start();
  await (intact ? scene.assertCovered() : assertTruthful());
  await restoreLink(hub);
}

await survives('full', async (told) => {
  const free = volume.fill();
  await told();
  await offlineThenOnline();
  free();
});

await survives('read-only after an error', async (told) => {
  await volume.abort();
  await told();
  await offlineThenOnline();
  await volume.repair();
});

await survives(`stalled for ${size(10, 4)} s`, async (told) => {
  const thaw = await volume.freeze();
  const end = performance.now() + size(10_000, 4000);
  while (performance.now() < end) await assertLive().then(() => sleep(200));
  await told();
  await thaw();
});

for (const signal of size<NodeJS.Signals[]>(['SIGTERM', 'SIGKILL'], ['SIGTERM'])) {
  await survives(`a start on a full disk after ${signal}`, async (told) => {
    let free = () => {};
    await startAfter(signal, () => (free = volume.fill()), true);
    await told();
    free();
  });

  await survives(`a start on a read-only disk after ${signal}`, async (told) => {
    await startAfter(signal, () => volume.remount('ro'), true);
    await told();
    await volume.remount('rw');
  });
}

const truncate = (name: string) =>
  run(['truncate', '--no-create', `--size=${1 + random.below(4096)}`, cacheFile(name)]);
const truncateAll = () => Promise.all(['cache.db', 'cache.db-wal'].map(truncate));
const loseKey = () => run(['rm', cacheFile('key')]);

function flipBits() {
  for (const file of ['cache.db', 'cache.db-wal'].map(cacheFile).filter(existsSync)) {
    const bytes = readFileSync(file);
    for (let at = random.below(2000); at < bytes.length; at += 1 + random.below(2000))
      bytes[at] ^= 1 << random.below(8);
    writeFileSync(file, bytes, { flag: 'r+' });
  }
}

const harms = Object.entries({ 'truncated files': truncateAll, 'flipped bits': flipBits, 'a lost key': loseKey });
for (const [what, harm] of size([...harms, ...harms, ...harms], harms.slice(1, 2))) {
  await survives(`${what} at a start`, async (told) => {
    await startAfter('SIGTERM', harm, false);
    await told();
  });
}
for (const [what, harm] of size([...harms, ...harms, ...harms], [])) {
  await survives(`${what} under the hub`, async (told) => {
    await harm();
    await offlineThenOnline();
    await told();
  });
}

report('offline lists from a failing disk', `${answers}`);
atMost('slowest online request', slowest, 1000, ' ms');
