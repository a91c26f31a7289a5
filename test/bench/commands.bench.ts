// Everything else that a user calls, on a small node, a usual one and one of ten times that size.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import {
  binary,
  configMap,
  endpointSlice,
  eventually,
  type Hub,
  injectedEnv,
  node,
  outpost,
  pod,
  prepareHub,
  protobuf,
  service,
  startCluster,
  startRig,
  tempDir,
  times,
} from '../support/node/index.ts';
import { cpuMs, figure, measure, median, spread, table, target } from './measure.ts';

const rounds = Number(process.env.ROUNDS ?? 5);
const sizes = [
  { pods: 2, services: 5 },
  { pods: 110, services: 500 },
  { pods: 1100, services: 5000 },
];

type Samples = { wall: number[]; cpu: number[] };

/** The CPU time of this process's children that have ended, in ms. */
function childrenCpuMs() {
  const [user, system] = readFileSync('/proc/self/stat', 'utf8').split(') ')[1].split(' ').slice(13);
  return (Number(user) + Number(system)) * 10;
}

async function repeat(count: number, work: () => unknown, cpuSoFar = childrenCpuMs) {
  const samples: Samples = { wall: [], cpu: [] };
  for (let round = 0; round < count; round++) {
    const before = cpuSoFar();
    samples.wall.push((await measure(work)).wall);
    samples.cpu.push(cpuSoFar() - before);
  }
  return samples;
}

const describe = ({ wall, cpu }: Samples) => `${spread(wall, 'ms')}, CPU ${figure(median(cpu))}`;

/** Grows the cluster to this size, and has the hub cache what kubelet would read of it. Each pod has a ConfigMap. */
async function fill(hub: Hub, namespace: string, from: (typeof sizes)[0], to: (typeof sizes)[0]) {
  const names = (key: keyof typeof to) => times(to[key] - from[key], (i) => ({ namespace, name: `n${from[key] + i}` }));
  const volumes = (name: string) => [{ name: 'scratch', configMap: { name } }];
  await hub.cluster.admin.createAll([
    ...names('pods').flatMap((metadata) => [
      configMap(metadata),
      pod(metadata, { nodeName: hub.nodeName, env: injectedEnv, volumes: volumes(metadata.name) }),
    ]),
    ...names('services').flatMap((metadata) => [service(metadata), endpointSlice(metadata)]),
  ]);
  const kubelet = hub.client({ accept: protobuf });
  for (const path of [
    `/api/v1/nodes?fieldSelector=metadata.name%3D${hub.nodeName}`,
    `/api/v1/pods?fieldSelector=spec.nodeName%3D${hub.nodeName}`,
    '/api/v1/services',
    '/apis/discovery.k8s.io/v1/endpointslices',
    ...names('pods').map(
      ({ name }) => `/api/v1/namespaces/${namespace}/configmaps?fieldSelector=metadata.name%3D${name}`,
    ),
  ]) {
    await eventually(async () => (await kubelet.request(path)).status === 200);
  }
  await hub.restart();
}

async function timeCommands(hub: Hub, namespace: string, pods: number) {
  const dir = tempDir();
  const [config, json, yaml] = ['settings', 'pods.json', 'pods.yaml'].map((name) => join(dir, name));
  writeFileSync(config, JSON.stringify(hub.flags));
  writeFileSync(json, await hub.cluster.kubectl(['get', 'pods', '-A', '-o', 'json']));
  writeFileSync(yaml, await hub.cluster.kubectl(['get', 'pods', '-A', '-o', 'yaml']));
  // doctor exits with 1 here, where no kubelet runs, so each is judged by what it prints.
  const commands: [string, string[], string][] = [
    ['status', ['status'], 'online'],
    ['doctor', ['doctor'], 'the node has all that the hub uses'],
    ['cache ls', ['cache', 'ls'], `n${pods - 1}`],
    ['cache get pods', ['cache', 'get', 'pods'], `n${pods - 1}`],
    ['cache get configmaps NAME', ['cache', 'get', 'configmaps', 'n1'], 'n1'],
    ['cache verify', ['cache', 'verify'], ' 0 damaged'],
    ['filter pods.json', ['filter', json], '127.0.0.1'],
    ['filter pods.yaml', ['filter', yaml], '127.0.0.1'],
    ['filter --diff pods.json', ['filter', '--diff', json], 'changed by serviceenv'],
  ];
  const samples = new Map<string, Samples>();
  const record = (name: string, taken: Samples) => {
    samples.set(name, taken);
    console.log(`  ${name}: ${describe(taken)}`);
  };
  for (const [name, args, expected] of commands) {
    const run = async () => {
      const { stdout, stderr } = await outpost([...args, `--config=${config}`]);
      if (!stdout.includes(expected)) throw new Error(`${name} did not print "${expected}":\n${stderr}${stdout}`);
    };
    record(name, await repeat(rounds, run));
  }

  const starts: Samples = { wall: [], cpu: [] };
  for (let round = 0; round < rounds; round++) {
    await hub.stop();
    const ready = async () => (await hub.admin('/v1/readyz')).status === 200;
    hub.launch();
    starts.wall.push((await measure(() => eventually(ready, { interval: 5 }))).wall);
    starts.cpu.push(cpuMs(hub.pid));
  }
  record('start, until ready', starts);

  // kubelet holds a connection for each watch, and the hub looks among them all for the owner of a new one.
  const kubelet = hub.client();
  const watch = `/api/v1/namespaces/${namespace}/configmaps?watch=1&resourceVersion=0&fieldSelector=metadata.name%3D`;
  const watches = await Promise.all(times(pods, (i) => kubelet.open(`${watch}n${i}`)));
  const connect = () => kubelet.json(`/api/v1/nodes/${hub.nodeName}`, { headers: { connection: 'close' } });
  record('a get on a new connection from kubelet', await repeat(rounds * 20, connect, () => cpuMs(hub.pid)));
  for (const open of watches) open.on('error', () => {}).destroy();
  return samples;
}

async function commands() {
  const cluster = await startCluster();
  const hub = await prepareHub({ cluster, flags: { 'kubelet-root-dir': tempDir() } });
  try {
    await cluster.applyShippedRbac();
    await cluster.admin.create(node({ name: hub.nodeName }));
    await hub.start();
    const namespace = await cluster.namespace();
    const results: Map<string, Samples>[] = [];
    for (const [i, size] of sizes.entries()) {
      console.log(`${size.pods} pods and ${size.services} Services`);
      await fill(hub, namespace, sizes[i - 1] ?? { pods: 0, services: 0 }, size);
      results.push(await timeCommands(hub, namespace, size.pods));
    }
    const [, usual, large] = results;
    const names = [...usual.keys()];
    table([
      ['', ...sizes.map(({ pods, services }) => `${pods} pods, ${services} Services`)],
      ...names.map((name) => [name, ...results.map((result) => describe(result.get(name)!))]),
    ]);
    const growth = Math.max(...names.map((name) => median(large.get(name)!.cpu) / median(usual.get(name)!.cpu)));
    target('the most that ten times the input multiplies a CPU time by', growth, { atMost: 10 }, 'x');
  } finally {
    await hub.close();
    await cluster.stop();
  }
}

async function exec() {
  const rig = await startRig();
  try {
    await rig.startHub();
    await rig.startKubelet();
    const { cluster } = rig;
    await cluster.grant('system:serviceaccount:default:default', [
      { resources: ['pods', 'pods/exec'], verbs: ['get', 'create'] },
    ]);
    const token = await cluster.token('default');
    await rig.podReady(await cluster.admin.create(rig.pod({ name: 'target' })));
    const kubectl = `${await binary('kubectl')} --kubeconfig=/dev/null --cache-dir=/run/kubectl --token=${token}`;
    const ways = {
      direct: `--server=${rig.serverUrl} --certificate-authority=/etc/kubernetes/pki/ca.crt`,
      'through the hub': '--server=https://169.254.2.1:10268 --certificate-authority=/var/lib/outpost/pki/ca.crt',
    };
    const rows = [['kubectl exec, output of', ...Object.keys(ways)]];
    for (const bytes of [1, 20e6, 200e6]) {
      const cells: string[] = [];
      for (const way of Object.values(ways)) {
        const script = `test $(${kubectl} ${way} exec target -- head -c ${bytes} /dev/zero | wc -c) = ${bytes}`;
        const { wall: samples } = await repeat(rounds, () => rig.sh(script));
        cells.push(`${spread(samples, 'ms')}${bytes > 1 ? `, ${figure(bytes / 1000 / median(samples))} MB/s` : ''}`);
      }
      rows.push([bytes > 1 ? `${bytes / 1e6} MB` : '1 byte', ...cells]);
    }
    table(rows);
  } finally {
    await rig.stop();
  }
}

if (process.getuid!() === 0) await exec();
else console.log('Left out: exec, since a real node needs root.');
await commands();
