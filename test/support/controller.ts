import { join } from 'node:path';
import { Client } from './client.ts';
import type { Cluster } from './cluster.ts';
import { Daemon, type Flags, toArguments } from './daemon.ts';
import { eventually } from './eventually.ts';
import { node } from './fixtures.ts';
import { outpostCommand } from './hub.ts';
import { freePort, projectRoot } from './scratch.ts';

export const edgeLabel = { 'openyurt.io/is-edge-worker': 'true' };
export const durationAnnotation = 'node.openyurt.io/autonomy-duration';
export const poolLabel = 'apps.openyurt.io/nodepool';
export const leaderLabel = 'node-restriction.kubernetes.io/outpost-leader';

let transitions = 0;

/** Writes a Node's Ready condition, as kubelet does, or kube-controller-manager for a silent node. */
export function setReady(cluster: Cluster, name: string, ready: boolean) {
  // The server keeps whole seconds, and a test's outages follow each other faster than that.
  const lastTransitionTime = new Date(Date.now() + 1000 * transitions++);
  const conditions = [{ type: 'Ready', status: ready ? 'True' : 'Unknown', lastTransitionTime }];
  return cluster.admin.patch(`/api/v1/nodes/${name}/status`, { status: { conditions } });
}

/** Creates a Node that is Ready. */
export function addNode(cluster: Cluster, metadata: Parameters<typeof node>[0], address = '192.0.2.10') {
  const addresses = [
    { type: 'ExternalIP', address: '198.51.100.1' },
    { type: 'InternalIP', address },
  ];
  const conditions = [{ type: 'Ready', status: 'True' }];
  return cluster.admin.create({ ...node(metadata), status: { addresses, conditions } });
}

/** Applies files of config/, and returns a kubeconfig for the controller's account. */
export async function installController(cluster: Cluster, files = ['controller.yaml']) {
  await cluster.kubectl(['apply', ...files.map((file) => `--filename=${join(projectRoot, 'config', file)}`)]);
  const token = await cluster.token('kube-system', 'outpost-controller');
  // RBAC takes effect a moment after it is written, and in the order of the writes.
  await (await cluster.grant('nobody', [], 'default'))();
  await (await cluster.grant('nobody', []))();
  return cluster.kubeconfig({ token });
}

/** The built controller as a process of its own, ready. */
export async function startController(flags: Flags) {
  const port = await freePort();
  const command = [...outpostCommand, 'controller', ...toArguments({ 'serve-port': port, ...flags })];
  const daemon = new Daemon(command, { env: { NODE_OPTIONS: undefined } }).start();
  const admin = new Client({ url: `http://127.0.0.1:${port}`, headers: { connection: 'close' } });
  await daemon.until(async () => (await admin.request('/v1/readyz')).status === 200);
  const metrics = async () => (await admin.request('/metrics')).text;
  const metric = async (name: string) => {
    const text = await metrics();
    return Number(new RegExp(`^outpost_controller_${name} (.*)`, 'm').exec(text)![1]);
  };
  const idle = () => eventually(async () => (await metric('waiting')) === 0, { timeout: 900_000 });
  return { daemon, metric, metrics, idle };
}
