// kill -9 at random moments under churn. Each next start is offline, and its lists are held against the server's past.
import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { restartOffline, restoreLink } from '../api/cache/outage.ts';
import { assertSound, atMost, dice, Outcomes, repeat, report, size } from './scenario.ts';
import { openScene } from './scene.ts';

const kills = size(500, 4);
const hubs = size(4, 1);
const lists = new Outcomes();
let oldestMissing = 0;
let writes = 0;

await repeat(hubs, hubs, async (lane) => {
  const scene = await openScene(`crashes-${lane}`);
  const { hub, informers } = scene;
  const random = dice(`crashes ${lane}`);
  const saved = informers.map(() => 0);
  await Promise.all(informers.map((informer) => informer.stop()));
  scene.churn(100);
  for (let left = kills / hubs; left > 0; left--) {
    const before = informers.map(({ seen }) => seen.length);
    await restoreLink(hub);
    for (const informer of informers) {
      if (random.below(3) === 0) informer.forget();
      informer.start();
    }
    await sleep(random.below(2500));
    const killedAt = performance.now();
    await hub.kill();
    // A reader that is ahead of the disk would rightly make the hub give its view up, and leave nothing to check.
    await Promise.all(informers.map((informer) => informer.stop()));
    hub.link.refuse();
    if (left > 1 && random.below(10) === 0) {
      hub.launch();
      await sleep(random.below(500));
      await hub.kill();
      left--;
    }
    await hub.start();

    for (const [index, { question, seen }] of informers.entries()) {
      const version = (await scene.remembered(question))?.version;
      lists.add(version ? "the server's list at its version" : 503);
      if (version) assert(version >= saved[index], `${question.path} went back from ${saved[index]} to ${version}`);
      saved[index] = version ?? saved[index];
      const missing = seen.slice(before[index]).find((state) => state.version > (version ?? 0));
      oldestMissing = Math.max(oldestMissing, missing ? killedAt - missing.at : 0);
    }
    assert.equal(await hub.metric('outpost_cache_damage_total'), 0);
  }

  await restoreLink(hub);
  for (const informer of informers) informer.start();
  await scene.settle();
  await scene.saved();
  await restartOffline(hub);
  await scene.assertCovered();
  assertSound(hub);
  writes += scene.writes;
  await Promise.all(informers.map((informer) => informer.stop()));
  await hub.close();
});

report('kills', kills);
report('writes meanwhile', writes);
report('offline lists', `${lists}`);
atMost('oldest change that a reader had seen and the disk lacked, at the kill', oldestMissing, 1000, ' ms');
