// From power-on until one pod has another's answer through a Service, on a real node, with and without its uplink.
import { openShop } from '../support/node/index.ts';
import { measure, median, spread, table, target } from './measure.ts';

if (process.getuid!() !== 0) {
  console.log('Left out: a real node needs root.');
  process.exit();
}

const rounds = 5;
const shop = await openShop();
const { rig } = shop;
const seconds = { online: [] as number[], offline: [] as number[] };

let boots = 0;
for (let round = 1; round <= rounds; round++) {
  for (const mode of ['online', 'offline'] as const) {
    await rig.restoreLink();
    await shop.untilClusterAgrees();
    await shop.untilOnDisk();
    // The link goes while the power is off, so the hub has had no warning.
    await rig.powerOff();
    if (mode === 'offline') await rig.cutLink();
    const { wall } = await measure(() => shop.boot(`10.244.${++boots}.0/24`));
    seconds[mode].push(wall / 1000);
    console.log(`round ${round} of ${rounds}, ${mode}: ${(wall / 1000).toFixed(1)} s`);
  }
}
await rig.stop();

table([
  ['reboot', 'until the Service answers'],
  ...Object.entries(seconds).map(([mode, all]) => [mode, spread(all, 's')]),
]);
target('offline against online reboot', median(seconds.offline) / median(seconds.online), { atMost: 1.5 }, 'x');
