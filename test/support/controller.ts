import { join } from 'node:path';
import { Client } from './client.ts';
import type { Cluster } from './cluster.ts';
import { Daemon, type Flags, toArguments } from './daemon.ts';
import { eventually } from './eventually.ts';
import { outpostCommand } from './hub.ts';
import { freePort, projectRoot } from './scratch.ts';

export const edgeLabel = { 'openyurt.io/is-edge-worker': 'true' };
export const durationAnnotation = 'node.openyurt.io/autonomy-duration';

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
  const metric = async (name: string) => {
    const { text } = await admin.request('/metrics');
    return Number(new RegExp(`^outpost_controller_${name} (.*)`, 'm').exec(text)![1]);
  };
  const idle = () => eventually(async () => (await metric('waiting')) === 0, { timeout: 900_000 });
  return { daemon, metric, idle };
}
