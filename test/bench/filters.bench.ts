import { equal } from 'node:assert';
import { builtInFilters } from '../../filters/index.ts';
import type { Context, InputName } from '../../src/filtering/api.ts';
import { Chain } from '../../src/filtering/chain.ts';
import { contentTypeOf, type Encoding } from '../../src/wire/encoding.ts';
import { ListBody } from '../../src/wire/list.ts';
import { RawObject, readObject } from '../../src/wire/raw-object.ts';
import { configMap, endpointSlice, injectedEnv, pathOf, pod, service, startCluster, times } from '../support/index.ts';
import { figure, measure, median, spread, table, target } from './measure.ts';

const COUNT = 5000;
const CHUNK = 64 << 10;
const slices = 'endpointslices.discovery.k8s.io';

const cluster = await startCluster();
const namespace = await cluster.namespace();
const named = (name: string, annotations?: Record<string, string>) => ({ namespace, name, annotations });
const caData = { 'ca.crt': cluster.ca };
const plain = {
  pods: pod(named('plain')),
  services: service(named('plain')),
  [slices]: endpointSlice(named('plain')),
  configmaps: configMap(named('plain'), caData),
};
const https = { ports: [{ name: 'https', port: 443 }] };
const discard = { 'svc.openyurt.io/discard': 'true' };
const listen = { 'nodeport.openyurt.io/listen': 'other' };
const account = '/var/run/secrets/kubernetes.io/serviceaccount';
const proxyData = {
  ...caData,
  kubeconfig: `certificate-authority: ${account}/ca.crt\nserver: https://api.example\ntokenFile: ${account}/token\n`,
};
const apiServers = {
  ...endpointSlice(
    named('api'),
    times(3, (i) => ({ addresses: [`10.0.0.${i + 1}`], conditions: { ready: true } })),
  ),
  ...https,
};
const kubernetes = { namespace: 'default', name: 'kubernetes' };

/** Each filter with an object that it changes or hides. Where it goes by a name, the copies bear that name. */
const cases: [string, keyof typeof plain, object, object?][] = [
  ['serviceenv', 'pods', pod(named('injected'), { env: injectedEnv })],
  ['servicetopology', slices, endpointSlice(named('near'))],
  ['masterservice', 'services', service(named('api'), https), kubernetes],
  ['discardcloudservice', 'services', service(named('cloud', discard), { type: 'LoadBalancer' })],
  [
    'inclusterconfig',
    'configmaps',
    configMap(named('proxy'), proxyData),
    { namespace: 'kube-system', name: 'kube-proxy' },
  ],
  ['nodeportisolation', 'services', service(named('port', listen), { type: 'NodePort' })],
  ['forwardkubesvctraffic', slices, apiServers, kubernetes],
  ['noproxy', 'pods', pod(named('proxied'), { env: [{ name: 'NO_PROXY', value: '.svc' }] })],
  ['rootca', 'configmaps', configMap(named('root'), caData), { name: 'kube-root-ca.crt' }],
  ['localendpoints', slices, JSON.parse(JSON.stringify(endpointSlice(named('local'))).replace('node-0', 'edge-1'))],
];
await cluster.admin.createAll([...Object.values(plain), ...cases.map(([, , object]) => object)]);

const inputs: Omit<Context<InputName>, 'resource'> = {
  hub: { host: '169.254.2.1', port: 10268, nodeName: 'edge-1', localCa: cluster.ca.toLowerCase(), poolTopology: true },
  services: new Map([[`${namespace}/near`, { topology: 'pool' }]]),
  pool: 'site',
  poolNodes: new Set(['edge-1', 'node-1']),
  localPods: new Map([[`${namespace}/local-0`, { ips: ['10.244.7.2'], ready: true }]]),
  clusterSigned: true,
};

async function stored(object: object, encoding: Encoding) {
  const { body } = await cluster.admin.request(pathOf(object), { accept: contentTypeOf(encoding) });
  const read = readObject(encoding, body);
  return new RawObject(encoding, read.listItem(), read.type);
}

/** Copies of the server's own objects, as the chunks of one list. */
async function listOf(encoding: Encoding, [, resource, matching, rename]: (typeof cases)[number]) {
  const [other, match] = await Promise.all([plain[resource], matching].map((object) => stored(object, encoding)));
  const items = times(COUNT, (i) => {
    const [object, metadata] = i % 10 === 0 ? [match, rename] : [other, undefined];
    return object.patched(
      { metadata: { ...object.meta } },
      { metadata: { ...object.meta, name: `n-${i}`, ...metadata } },
    );
  });
  const head = { type: { ...other.type, kind: `${other.type.kind}List` }, resourceVersion: '1', continue: '' };
  const parts: Buffer[] = [];
  for await (const part of ListBody.of(encoding, head, items)) parts.push(part);
  const whole = Buffer.concat(parts);
  return times(Math.ceil(whole.length / CHUNK), (i) => whole.subarray(i * CHUNK, (i + 1) * CHUNK));
}

const runs = [];
for (const encoding of ['json', 'protobuf'] as const) {
  for (const each of cases) {
    runs.push({
      encoding,
      name: each[0],
      resource: each[1],
      chunks: await listOf(encoding, each),
      rates: [] as number[],
    });
  }
}
await cluster.stop();

for (let round = 0; round < 20; round++) {
  for (const { encoding, name, resource, chunks, rates } of runs) {
    let matched = 0;
    const filters = builtInFilters.filter((filter) => filter.name === name);
    const chain = new Chain(filters, { ...inputs, resource }, '', (_filter, _object, result) => {
      if (result === 'changed' || result === 'hidden') matched++;
    });
    async function* arriving() {
      yield* chunks;
    }
    const { cpu } = await measure(async () => {
      for (let pass = 0; pass < 3; pass++) {
        for await (const _ of ListBody.split(encoding, arriving()).rewrite((item) => chain.apply(item)));
      }
    });
    equal(matched, (3 * COUNT) / 10, `${name} must match a tenth`);
    const bytes = 3 * chunks.reduce((sum, { length }) => sum + length, 0);
    if (round >= 5) rates.push(bytes / cpu / 1000);
  }
}

const results = runs.map((run) => {
  const reference = runs.find(({ name, encoding }) => name === 'serviceenv' && encoding === run.encoding)!;
  return { ...run, ratio: median(run.rates) / median(reference.rates) };
});
table([
  ['filter', 'encoding', `${COUNT} of`, 'per CPU-second', 'of serviceenv'],
  ...results.map((it) => [
    it.name,
    it.encoding,
    it.resource.split('.')[0],
    spread(it.rates, 'MB'),
    `${figure(it.ratio)}x`,
  ]),
]);
for (const encoding of ['json', 'protobuf']) {
  const [slowest] = results.filter((it) => it.encoding === encoding).sort((a, b) => a.ratio - b.ratio);
  target(`slowest filter in ${encoding}, ${slowest.name}, against serviceenv`, slowest.ratio, { atLeast: 0.5 }, 'x');
}
