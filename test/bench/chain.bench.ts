// The filter stage against whole-body JSON.parse and stringify, on a real server's list of pods, a tenth to rewrite.

import assert from 'node:assert/strict';
import { getHeapStatistics, setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { builtInFilters } from '../../filters/index.ts';
import { SYSTEM_CLOCK } from '../../src/base/clock.ts';
import { resolveSettings } from '../../src/cli/settings/flags.ts';
import { settingsTable } from '../../src/cli/settings/index.ts';
import { Filtering } from '../../src/filtering/filtering.ts';
import { selectFilters } from '../../src/filtering/selection.ts';
import { readBody } from '../../src/kube/body.ts';
import { ownRequest } from '../../src/kube/own-request.ts';
import { contentTypeOf, type Encoding } from '../../src/wire/encoding.ts';
import { injectedEnv, pod, publicName, startCluster, times } from '../support/index.ts';
import { cpuMs, figure, median, spread, table, target } from './measure.ts';

const PODS = 2000;
const ROUNDS = 7;
const TURN_MS = 1000;
const CHUNK = 64 << 10;
const hub = { host: '169.254.2.1', port: 10268, nodeName: 'bench', poolTopology: false };

async function serversLists() {
  const cluster = await startCluster();
  try {
    const name = (i: number) => `copy-000-${i}`;
    const pods = times(PODS, (i) => pod({ namespace: 'default', name: name(i) }, { env: i % 10 ? [] : injectedEnv }));
    await cluster.admin.createAll(pods);
    const list = async (it: Encoding) =>
      (await cluster.admin.request('/api/v1/pods', { accept: contentTypeOf(it) })).body;
    return { json: await list('json'), protobuf: await list('protobuf') };
  } finally {
    await cluster.stop();
  }
}

async function* inChunks(bytes: Buffer) {
  for (let at = 0; at < bytes.length; at += CHUNK) yield bytes.subarray(at, at + CHUNK);
}

const selection = await selectFilters(builtInFilters, await resolveSettings(settingsTable, {}));
const log = { debug() {}, info() {}, warn: console.warn, error: console.error };
let upstream: AsyncIterable<Buffer>;
const handle = new Filtering({ selection, hub, log, clock: SYSTEM_CLOCK }).stage(async ({ headers }) => ({
  status: 200,
  headers: { 'content-type': headers.accept },
  body: upstream,
}));

/** What kubelet gets where the server sends `body`. */
async function chain(encoding: Encoding, body: AsyncIterable<Buffer>) {
  upstream = body;
  const options = { signal: new AbortController().signal, headers: { accept: contentTypeOf(encoding) } };
  return (await handle({ ...ownRequest('GET', '/api/v1/pods', options), agent: 'kubelet' }))
    .body as AsyncIterable<Buffer>;
}

async function* wholeBody(body: AsyncIterable<Buffer>) {
  const list = JSON.parse((await readBody(body, Infinity)).toString());
  for (const variable of list.items.flatMap((item: any) => item.spec.containers[0].env)) {
    if (variable.name === 'KUBERNETES_SERVICE_HOST') variable.value = hub.host;
    if (variable.name === 'KUBERNETES_SERVICE_PORT') variable.value = String(hub.port);
  }
  yield Buffer.from(JSON.stringify(list));
}

async function drain(body: AsyncIterable<Buffer>) {
  for await (const _ of body);
}

const lists = await serversLists();
const methods = {
  'JSON.parse and stringify': async () => wholeBody(inChunks(lists.json)),
  'chain, JSON': () => chain('json', inChunks(lists.json)),
  'chain, protobuf': () => chain('protobuf', inChunks(lists.protobuf)),
};

const outputs: string[] = [];
for (const method of Object.values(methods)) outputs.push(`${await readBody(await method(), Infinity)}`);
assert.deepEqual(JSON.parse(outputs[1]), JSON.parse(outputs[0]));
for (const text of outputs.splice(0)) {
  assert.deepEqual([text.split(hub.host).length - 1, text.includes(publicName)], [PODS / 10, false]);
}

setFlagsFromString('--expose-gc');
const collect = runInNewContext('gc');
const rates = Object.keys(methods).map((): number[] => []);
for (let round = 0; round < ROUNDS; round++) {
  for (const [i, method] of Object.values(methods).entries()) {
    // Turns of equal length, in which each method pays for collecting its own garbage and nobody else's.
    collect();
    const start = cpuMs();
    let passes = 0;
    for (; cpuMs() - start < TURN_MS; passes++) await drain(await method());
    rates[i].push((passes * PODS * 1000) / (cpuMs() - start));
  }
}
console.log(
  `${PODS} pods: ${figure(lists.json.length / 1e6)} MB of JSON, ${figure(lists.protobuf.length / 1e6)} MB of protobuf`,
);
table([['', 'per CPU-second'], ...Object.keys(methods).map((name, i) => [name, spread(rates[i], 'pods')])]);

/** The most memory that is live at any tenth of a JSON list made of so many copies of the pods, under other names. */
async function liveMb(copies: number) {
  const [start, end] = [lists.json.indexOf('"items":[') + '"items":['.length, lists.json.lastIndexOf(']')];
  const items = Buffer.from(lists.json.subarray(start, end));
  const names = [...items.toString('latin1').matchAll(/(?<=copy-)000/g)].map((match) => match.index);
  let most = 0;
  async function* long() {
    yield lists.json.subarray(0, start);
    for (let copy = 0; copy < copies; copy++) {
      for (const name of names) items.write(String(copy).padStart(3, '0'), name);
      if (copy > 0) yield Buffer.from(',');
      for await (const chunk of inChunks(items)) yield Buffer.from(chunk);
      if (copy % 10 < 9 && copy < copies - 1) continue;
      // A buffer's memory is counted until the collection after the one that finds it dead.
      for (const _ of [1, 2]) collect();
      const { used_heap_size, external_memory } = getHeapStatistics();
      most = Math.max(most, (used_heap_size + external_memory) / 2 ** 20);
    }
    yield lists.json.subarray(end);
  }
  await drain(await chain('json', long()));
  return most;
}

// The stage remembers which objects it has changed, up to a bound: a few MB that do not depend on the list.
const [short, long] = [await liveMb(10), await liveMb(100)];
const [base, json, protobuf] = rates.map(median);
target('JSON against the whole-body method', json / base, { atLeast: 4 }, 'x');
target('protobuf against the whole-body method', protobuf / base, { atLeast: 8 }, 'x');
target(
  `more live memory for a JSON list of ${100 * PODS} pods than of ${10 * PODS}`,
  long - short,
  { atMost: 5 },
  ' MB',
);
