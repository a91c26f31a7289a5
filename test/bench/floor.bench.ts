// What Node.js and the kernel alone charge for the side-by-side benchmark's smallest requests: a server with no logic.
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { Client, Daemon, freePort, projectRoot, startCluster, tempDir, times } from '../support/index.ts';
import { measure, spread, table } from './measure.ts';
import { repeat } from './side-by-side/traffic.ts';

const cluster = await startCluster();
const port = await freePort();
const script = join(tempDir(), 'bare.cjs');
const { ca, cert, key } = cluster.admin.options;
writeFileSync(
  script,
  `const { Pool } = require(${JSON.stringify(join(projectRoot, 'node_modules/undici'))});
  const pool = new Pool(${JSON.stringify(cluster.url)}, { connect: ${JSON.stringify({ ca, cert, key })} });
  const [object, readers] = [Buffer.alloc(3000, 'x'), []];
  require('node:http').createServer(({ url }, response) => {
    if (url === '/memory') return response.end(object);
    if (url === '/reader') return readers.push(response), response.flushHeaders();
    if (url === '/event') return readers.forEach((reader) => reader.write(object.subarray(0, 1000))), response.end();
    const chunks = [];
    pool.dispatch({ method: 'GET', path: url }, {
      onRequestStart() {},
      onResponseStart: (_, status, headers) => response.writeHead(status, headers),
      onResponseData: (_, chunk) => chunks.push(chunk),
      onResponseEnd: () => response.end(Buffer.concat(chunks)),
      onResponseError: () => response.destroy(),
    });
  }).listen(${port}, '127.0.0.1');`,
);
const bare = new Daemon([process.execPath, script], { env: { NODE_OPTIONS: undefined } }).start();
const client = new Client({ url: `http://127.0.0.1:${port}` });
const ask = async (path: string) => once((await client.open(path)).resume(), 'end');
await bare.until(() => ask('/memory'));
for (const reader of await Promise.all(times(100, () => client.open('/reader')))) reader.on('error', () => {}).resume();

async function paced(count: number) {
  for (let done = 0; done < count; done++) await Promise.all([ask('/event'), sleep(20)]);
}

const works: [string, number, (count: number) => Promise<unknown>][] = [
  [
    'a small GET passed to the API server',
    2000,
    (count) =>
      repeat(
        (done) => done < count,
        () => ask('/api/v1/namespaces/default'),
      ),
  ],
  [
    '3 KB answered from memory',
    4000,
    (count) =>
      repeat(
        (done) => done < count,
        () => ask('/memory'),
      ),
  ],
  ['1 KB written to 100 readers', 100, paced],
];
const rows = [['node:http and undici, with nothing between', 'CPU']];
for (const [what, count, work] of works) {
  const samples: number[] = [];
  for (let round = 0; round < 6; round++) samples.push((await measure(() => work(count), bare.pid)).cpu / count);
  rows.push([what, spread(samples.slice(1), 'ms')]);
}
table(rows);
await bare.stop();
await cluster.stop();
process.exit();
