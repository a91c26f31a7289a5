import { configMap, eventually, pod, prepareHub, protobuf, startCluster, times } from '../support/index.ts';
import { median, spread, table, target } from './measure.ts';

const objects = 50_000;
const rounds = 7;
const cluster = await startCluster();
const hub = await prepareHub({ cluster });
try {
  console.log(`creating ${objects} objects`);
  const namespace = await cluster.namespace();
  const settings = (i: number) =>
    Object.fromEntries(times(20, (key) => [`setting-${key}`, `${Math.sin(i * 20 + key)}`]));
  await cluster.admin.createAll(times(110, (i) => pod({ namespace, name: `pod-${i}` }, { nodeName: hub.nodeName })));
  await cluster.admin.createAll(times(objects - 110, (i) => configMap({ namespace, name: `map-${i}` }, settings(i))));
  await cluster.grant(`system:node:${hub.nodeName}`, [{ resources: ['configmaps'] }]);

  const maps = `/api/v1/namespaces/${namespace}/configmaps`;
  const questions = {
    "kubelet's 110 pods": `/api/v1/pods?fieldSelector=spec.nodeName%3D${hub.nodeName}`,
    'one object out of the largest view': `${maps}/map-4711`,
    'all of the largest view': maps,
  };
  const kubelet = hub.client({ accept: protobuf });
  await hub.start();
  for (const path of [questions["kubelet's 110 pods"], maps]) await kubelet.request(path);
  // As many small views as a full node has.
  for (let i = 0; i < 300; i++) await kubelet.request(`${maps}?fieldSelector=metadata.name%3Dmap-${i}`);
  await hub.stop();
  hub.link.refuse();

  const rows = [['from the start of the process to the last byte of', 'time']];
  const medians: number[] = [];
  for (const [what, path] of Object.entries(questions)) {
    const samples: number[] = [];
    for (let round = 0; round < rounds; round++) {
      const start = performance.now();
      hub.launch();
      await eventually(async () => (await kubelet.request(path)).status === 200, { interval: 5 });
      samples.push(performance.now() - start);
      await hub.stop();
    }
    rows.push([what, spread(samples, 'ms')]);
    medians.push(median(samples));
  }
  table(rows);
  target(
    `first offline answer from ${objects} objects, the slowest of these`,
    Math.max(...medians),
    { atMost: 1000 },
    ' ms',
  );
} finally {
  await hub.close();
  await cluster.stop();
}
