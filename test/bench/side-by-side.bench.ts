// The same workloads directly, through the hub and, with PEER=path/to/yurthub, through Yurthub.
//   ROWS=pods,events      only these workloads
//   VARIANTS=json/plain   only these of {json,protobuf}/{plain,https}
//   ROUNDS=5              samples of each, after one to warm up
//   QUICK=1               one round, at a fifth of the large sizes
//   PROFILE=dir           CPU profiles of the hub
//   OUT=dir               for results.json and chart.svg
import { accessSync, constants, mkdirSync, writeFileSync } from 'node:fs';
import { cpus, totalmem } from 'node:os';
import { join, resolve } from 'node:path';
import { projectRoot, startCluster } from '../support/index.ts';
import { chart } from './side-by-side/chart.ts';
import type { Contender, Variant } from './side-by-side/contenders.ts';
import { meetsTarget, printRows, type Row } from './side-by-side/report.ts';
import { Scene } from './side-by-side/scene.ts';
import { type Sample, type Workload, workloads } from './side-by-side/workloads.ts';

function chosen(variable: string, known: string[]) {
  const names = process.env[variable] ? process.env[variable].split(',') : known;
  const unknown = names.find((name) => !known.includes(name));
  if (unknown !== undefined) throw new Error(`${variable} has "${unknown}". It takes any of: ${known.join(', ')}.`);
  return known.filter((name) => names.includes(name));
}

const peer = process.env.PEER ? resolve(process.env.PEER) : undefined;
if (peer) accessSync(peer, constants.X_OK);
const names = chosen('ROWS', Object.keys(workloads));
const variants = chosen('VARIANTS', ['json/plain', 'json/https', 'protobuf/plain', 'protobuf/https']).map((text) => {
  const [encoding, port] = text.split('/');
  return { encoding, port } as Variant;
});
const rounds = Number(process.env.ROUNDS ?? (process.env.QUICK ? 1 : 5));
const began = performance.now();

async function run(scene: Scene, name: string, workload: Workload) {
  const progress = (what: string) =>
    console.error(`[${Math.round((performance.now() - began) / 1000)} s] ${name}: ${what}`);
  progress('setting up');
  await scene.setOnline(true);
  const take = await workload.prepare(scene, variants);
  const contenders: Contender[] = workload.hubsOnly ? scene.hubs : [scene.direct, ...scene.hubs];
  const rows: Row[] = [];
  for (const variant of workload.once ? variants.slice(0, 1) : variants) {
    const label = workload.once ? '' : `${variant.encoding}/${variant.port}`;
    progress(label || 'measuring');
    const taken: Record<string, Sample>[] = [];
    for (let round = 0; round <= (workload.once ? 0 : rounds); round++) {
      taken.push({});
      // Each round has another order, so that nobody always runs in the same one's wake.
      for (const turn of contenders.keys()) {
        const contender = contenders[(turn + round) % contenders.length];
        taken[round][contender.name] = await take(contender, variant);
      }
    }
    const counted = workload.once ? taken : taken.slice(1);
    for (const [key, metric] of Object.entries(workload.metrics)) {
      const samples = contenders.map(({ name }) => {
        const base = (round: (typeof taken)[0]) => (metric.overDirect && name !== 'direct' ? round.direct[key] : 0);
        return [name, counted.map((round) => round[name][key] - base(round))];
      });
      rows.push({ ...metric, variant: label, samples: Object.fromEntries(samples) });
    }
  }
  return Object.values(workload.metrics).flatMap(({ title }) => rows.filter((row) => row.title === title));
}

const cluster = await startCluster();
const rows: Row[] = [];
let scene: Scene | undefined;
try {
  scene = await Scene.open(cluster, peer);
  for (const name of names) rows.push(...(await run(scene, name, workloads[name])));
} finally {
  await Promise.all(scene?.hubs.map((hub) => hub.stop()) ?? []);
  await cluster.stop();
  printRows(rows);
}
console.log(
  "Medians, with the least and the greatest. Direct: the API server's CPU, and the whole time to the last byte.",
);

const out = resolve(process.env.OUT ?? join(projectRoot, '.cache/bench'));
const machine = { cpu: cpus()[0]?.model, cores: cpus().length, memory: totalmem(), node: process.version };
mkdirSync(out, { recursive: true });
writeFileSync(join(out, 'results.json'), `${JSON.stringify({ machine, rounds, rows }, null, 2)}\n`);
if (peer) writeFileSync(join(out, 'chart.svg'), chart(rows));
console.log(`Wrote results.json${peer ? ' and chart.svg' : ''} in ${out}`);
if (rows.some((row) => meetsTarget(row) === false)) process.exitCode = 1;
