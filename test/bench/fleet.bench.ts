// `outpost fleet` and the controller's metrics on 5,000 Nodes of realistic size, one in twenty of them offline.
import { createHash } from 'node:crypto';
import { installController, startController } from '../support/controller.ts';
import { attempt } from '../support/daemon.ts';
import { shopNode, tolerating } from '../support/fleet.ts';
import { outpostCommand } from '../support/hub.ts';
import { pod, startCluster, times } from '../support/index.ts';
import { figure, measure, median, peakRssMb, spread, table, target } from './measure.ts';

const NODES = 5000;
const OFFLINE = 250;
const PODS_EACH = 10;
const ROUNDS = 5;

const digest = (text: string) => createHash('sha256').update(text).digest('hex');

/** With kubelet's labels, conditions and most images (50), which are the bulk of a real Node. */
function fullNode(i: number) {
  const name = `shop-${i}`;
  const report = i % 50 === 1 ? { offlineReboot: 'blocked', reasons: ['pull-always', 'no-dns'] } : {};
  const node = shopNode(name, { pool: `region-${i % 300}`, report, silentFor: i < OFFLINE ? 60 * i : undefined });
  Object.assign(node.metadata.labels, {
    'kubernetes.io/arch': 'amd64',
    'kubernetes.io/os': 'linux',
    'kubernetes.io/hostname': name,
  });
  const resources = { cpu: '4', memory: '8039284Ki', pods: '110', 'ephemeral-storage': '61255492Ki' };
  const now = new Date();
  const calm = ['NetworkUnavailable', 'MemoryPressure', 'DiskPressure', 'PIDPressure'].map((type) => ({
    type,
    status: 'False',
    reason: `KubeletHasNo${type}`,
    message: `kubelet has no ${type}`,
    lastHeartbeatTime: now,
    lastTransitionTime: now,
  }));
  node.status = {
    conditions: [...calm, ...node.status.conditions],
    capacity: resources,
    allocatable: resources,
    addresses: [
      { type: 'InternalIP', address: `10.${i >> 8}.${i % 256}.2` },
      { type: 'Hostname', address: name },
    ],
    nodeInfo: {
      machineID: digest(name),
      bootID: digest(`${i}`),
      kubeletVersion: 'v1.34.3',
      osImage: 'Debian GNU/Linux 13',
    },
    images: times(50, (n) => {
      const image = `registry.example.com/retail/service-${n}`;
      return { names: [`${image}@sha256:${digest(`${n}/${i % 20}`)}`, `${image}:v1.${i % 20}.0`], sizeBytes: 1e8 + n };
    }),
  };
  return node;
}

const cluster = await startCluster();
try {
  console.log(`creating ${NODES} nodes, and ${OFFLINE * PODS_EACH} pods on those that are offline`);
  await cluster.admin.createAll(times(NODES, fullNode));
  await cluster.admin.createAll(
    times(OFFLINE * PODS_EACH, (i) =>
      pod(
        { namespace: 'default', name: `pod-${i}` },
        { nodeName: `shop-${i % OFFLINE}`, tolerations: tolerating(72 * 3600) },
      ),
    ),
  );
  console.log(
    `a Node is ${figure((await cluster.admin.request('/api/v1/nodes/shop-0')).text.length / 1000)} KB of JSON`,
  );

  /** The whole process's CPU time in seconds, its start included. */
  const cpuOf = async (args: string[], row: RegExp) => {
    const command = [...outpostCommand, 'fleet', `--kubeconfig=${cluster.kubeconfig()}`, ...args];
    const env = { NODE_OPTIONS: undefined, TIMEFORMAT: '%U %S' };
    const { stdout, stderr } = await attempt(['bash', '-c', 'time "$@"', 'bash', ...command], { env });
    const [, user, system] = /^([\d.]+) ([\d.]+)\n$/.exec(stderr) ?? [];
    if (!user || stdout.match(row)?.length !== NODES) throw new Error(`not every node was printed: ${stderr}`);
    return Number(user) + Number(system);
  };
  const samples = { table: [] as number[], json: [] as number[], scrape: [] as number[] };
  for (let round = 0; round < ROUNDS; round++) {
    samples.table.push(await cpuOf([], /^shop-/gm));
    samples.json.push(await cpuOf(['-o', 'json'], /"name": "shop-/g));
  }
  const { daemon, metrics } = await startController({ kubeconfig: await installController(cluster) });
  const series = (await metrics()).match(/^outpost_fleet_/gm)!.length;
  for (let round = 0; round < ROUNDS; round++) samples.scrape.push((await measure(metrics, daemon.pid)).cpu / 1000);
  const peak = peakRssMb(daemon.pid);
  await daemon.stop();

  table([
    ['work', 'CPU'],
    ['outpost fleet', spread(samples.table, 's')],
    ['outpost fleet -o json', spread(samples.json, 's')],
    [`a scrape of the controller, ${figure(series)} series`, spread(samples.scrape, 's')],
  ]);
  target("the command's CPU", Math.max(median(samples.table), median(samples.json)), { atMost: 2 }, ' s');
  target("the controller's peak RSS", peak, { atMost: 200 }, ' MB');
} finally {
  await cluster.stop();
}
