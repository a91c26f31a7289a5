import { sharedCluster, startHub, tempDir } from '../../support/index.ts';
import { Outcomes } from '../scenario.ts';
import { History } from './history.ts';
import { Judge } from './judge.ts';

export const cluster = sharedCluster();
export const namespaces = [await cluster.namespace('a'), await cluster.namespace('b')];
/** A label of every object, and the node's name. */
export const run = namespaces[0];
export const history = new History(cluster.admin, run);
await history.start();
export const judge = new Judge(history);
export const counts = new Outcomes();
// A server that is slow on a busy machine must not pass for one that is down.
export const hub = await startHub({
  nodeName: run,
  flags: { 'kubelet-root-dir': tempDir(), 'heartbeat-timeout-seconds': 30 },
});

export const link = {
  /** While it is `changing`, an answer may be the server's or the cache's. */
  state: 'online' as 'online' | 'offline' | 'changing',
};
