// How soon an open watch is corrected after an input changes, and what that costs on the uplink.
import { setTimeout as sleep } from 'node:timers/promises';
import { ListBody } from '../../src/wire/list.ts';
import { configMap, endpointSlice, protobuf, service, startCluster, startHub, times } from '../support/index.ts';
import { figure, spread, table, target } from './measure.ts';

const COUNT = 2000;
const ROUNDS = 6;
const slices = '/apis/discovery.k8s.io/v1/endpointslices';

const cluster = await startCluster();
const { admin } = cluster;
const named = (i: number) => ({ namespace: 'default', name: `svc-${i}` });
await admin.createAll(times(COUNT, (i) => [service(named(i)), endpointSlice(named(i))]).flat());
await cluster.grant('system:node:edge-1', [
  { resources: ['configmaps'] },
  { apiGroups: ['discovery.k8s.io'], resources: ['endpointslices'] },
]);
const hub = await startHub({ cluster, nodeName: 'edge-1' });

const setTopology = (on: boolean) =>
  admin.patch(service(named(0)), {
    metadata: { annotations: { 'openyurt.io/topologyKeys': on ? 'kubernetes.io/hostname' : null } },
  });
const setAgent = (on: boolean) =>
  admin.apply(configMap({ namespace: 'kube-system', name: 'yurt-hub-cfg' }, { servicetopology: on ? 'traefik' : '' }));

async function time(what: string, agent: string, change: (on: boolean) => Promise<unknown>) {
  const client = hub.client({ agent, accept: protobuf });
  const { body } = await client.request(`${slices}?resourceVersion=0`);
  const { resourceVersion } = await ListBody.split('protobuf', body).read(() => {});
  const watch = await client.watch(`${slices}?resourceVersion=${resourceVersion}`);
  const delays: number[] = [];
  hub.link.resetCounts();
  for (let round = 0; round < ROUNDS; round++) {
    await sleep(500);
    const start = performance.now();
    await change(round % 2 === 0);
    await watch.next();
    delays.push(performance.now() - start);
  }
  watch.close();
  return { what, delays, bytes: hub.link.bytes.down / ROUNDS };
}

try {
  const results = [await time("a Service's annotation", 'kube-proxy', setTopology)];
  await setTopology(true);
  results.push(await time('yurt-hub-cfg', 'traefik', setAgent));
  table([
    [`with ${COUNT} EndpointSlices, an edit of`, 'reaches a watch in', 'download per edit'],
    ...results.map(({ what, delays, bytes }) => [what, spread(delays, 'ms'), `${figure(bytes / 1000)} KB`]),
  ]);
  target('slowest correction', Math.max(...results.flatMap(({ delays }) => delays)), { atMost: 2000 }, ' ms');
} finally {
  await hub.close();
  await cluster.stop();
}
