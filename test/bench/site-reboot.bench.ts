// From the start of the last pod until Services and DNS work across two real nodes, after a reboot with no uplink.
import { openTwoNodes } from '../support/node/two-nodes.ts';
import { spread, table, target } from './measure.ts';

if (process.getuid!() !== 0) {
  console.log('Left out: a real node needs root.');
  process.exit();
}

const rounds = 3;
const site = await openTwoNodes();
const [leader, follower] = site.nodes;
const reboots = [
  { what: 'the follower', nodes: [follower], seconds: [] as number[] },
  { what: 'the leader', nodes: [leader], seconds: [] as number[] },
  { what: 'both', nodes: site.nodes, seconds: [] as number[] },
];

await site.cutLink();
await site.untilWorking();
for (let round = 1; round <= rounds; round++) {
  for (const { what, nodes, seconds } of reboots) {
    seconds.push(await site.reboot(nodes));
    console.log(`round ${round} of ${rounds}, ${what}: ${seconds.at(-1)!.toFixed(1)} s`);
  }
}
await site.stop();

table([
  ['offline reboot of', 'until Services and DNS work'],
  ...reboots.map(({ what, seconds }) => [what, spread(seconds, 's')]),
]);
for (const { what, seconds } of reboots) target(`slowest reboot of ${what}`, Math.max(...seconds), { atMost: 5 }, ' s');
