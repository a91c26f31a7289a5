// The controller on 500 autonomous nodes with 10,000 pods: its memory, and that it writes only what is wrong.
import { durationAnnotation, edgeLabel, installController, startController } from '../support/controller.ts';
import { node, pod, startCluster, times } from '../support/index.ts';
import { cpuMs, figure, peakRssMb, table, target } from './measure.ts';

const NODES = 500;
const PODS = 10_000;

const cluster = await startCluster();
try {
  const kubeconfig = await installController(cluster);
  console.log(`creating ${NODES} nodes and ${PODS} pods`);
  const annotations = { [durationAnnotation]: '72h' };
  await cluster.admin.createAll(times(NODES, (i) => node({ name: `node-${i}`, labels: edgeLabel, annotations })));
  await cluster.admin.createAll(
    times(PODS, (i) => pod({ namespace: 'default', name: `pod-${i}` }, { nodeName: `node-${i % NODES}` })),
  );

  /** As the server counts them, refused ones too. */
  const patches = async () => {
    const lines = (await cluster.admin.request('/metrics')).text.match(
      /^apiserver_request_total.*resource="pods".*verb="PATCH".*/gm,
    );
    return (lines ?? []).reduce((sum, line) => sum + Number(line.split(' ').at(-1)), 0);
  };
  const pass = async (name: string) => {
    const [started, before] = [performance.now(), await patches()];
    const { daemon, idle } = await startController({ kubeconfig });
    await idle();
    const used = {
      seconds: (performance.now() - started) / 1000,
      cpu: cpuMs(daemon.pid) / 1000,
      peak: peakRssMb(daemon.pid),
    };
    await daemon.stop();
    return { name, ...used, writes: (await patches()) - before };
  };
  const passes = [await pass('every pod wrong'), await pass('every pod right')];

  table([
    ['start with', 'done after', 'CPU', 'peak RSS', 'writes'],
    ...passes.map(({ name, seconds, cpu, peak, writes }) => [
      name,
      `${figure(seconds)} s`,
      `${figure(cpu)} s`,
      `${figure(peak)} MB`,
      String(writes),
    ]),
  ]);
  target('peak RSS', Math.max(...passes.map(({ peak }) => peak)), { atMost: 200 }, ' MB');
  target('writes for wrong pods', passes[0].writes, { atLeast: PODS });
  target('writes for pods that are right', passes[0].writes - PODS + passes[1].writes, { atMost: 0 });
} finally {
  await cluster.stop();
}
