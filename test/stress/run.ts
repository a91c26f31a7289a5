import { availableParallelism } from 'node:os';
import { openRunDirectory, startCluster, streamingResources } from '../support/index.ts';
import { runScenario } from './launch.ts';

/** The lanes run side by side. The first two mostly wait; those in the last need the processors, and take turns. */
const lanes = [
  ['offline'],
  ['links'],
  [
    'bad-pod',
    'crashes',
    'power',
    'disks',
    'load',
    'servers',
    'access',
    'odd-input',
    'leases',
    'site',
    'calico',
    'model',
    'fuzz',
    'installed',
    'chart',
    'verdicts',
    'upgrades',
  ],
];

const all = lanes.flat();
const chosen = process.env.ONLY ? process.env.ONLY.split(',') : all;
const unknown = chosen.find((name) => !all.includes(name));
if (unknown !== undefined) {
  console.error(`There is no scenario "${unknown}". ONLY takes any of: ${all.join(', ')}.`);
  process.exit(2);
}

openRunDirectory();
console.log(`SEED=${process.env.SEED ?? 1}, ${availableParallelism()} cores, Node.js ${process.version}`);
// The scenarios ask the server for its past.
const apiServerFlags = { 'etcd-compaction-interval': '0' };
const cluster = await startCluster({ streaming: streamingResources, apiServerFlags });
const failed: string[] = [];

async function runLane(lane: string[]) {
  for (const name of lane.filter((one) => chosen.includes(one))) {
    console.log(`\n${name} starts`);
    const start = performance.now();
    const { passed, output } = await runScenario(name, { OUTPOST_TEST_CLUSTER: cluster.dir });
    const seconds = Math.round((performance.now() - start) / 1000);
    console.log(`\n== ${name} ${passed ? 'passed' : 'FAILED'} in ${seconds} s\n${output.trimEnd()}`);
    if (!passed) failed.push(name);
  }
}

await Promise.all(lanes.map(runLane));
await cluster.stop();
console.log(failed.length > 0 ? `\nFailed: ${failed.join(', ')}` : '\nAll passed.');
process.exitCode = Number(failed.length > 0);
