import { SYSTEM_CLOCK } from '../../../src/base/clock.ts';
import { SILENT } from '../../../src/base/telemetry.ts';
import { startController as startParts } from '../../../src/controller/controller.ts';
import { openCredentials } from '../../../src/host/credentials/credentials.ts';
import type { ApiRequest } from '../../../src/kube/handler.ts';
import { LINK_DEFAULTS } from '../../../src/upstream/link-options.ts';
import { createUpstream } from '../../../src/upstream/upstream.ts';
import { addNode } from '../../support/controller.ts';
import { type Cluster, eventually, unique } from '../../support/index.ts';

/** The controller in the test's own process, with a clock that can be put forward and a watch that can stall. */
export async function embedController(kubeconfig: string) {
  let ahead = 0;
  const clock = { ...SYSTEM_CLOCK, now: () => SYSTEM_CLOCK.now() + ahead };
  const log = SILENT;
  const credentials = await openCredentials({ kubeconfig, inCluster: false }, log, SYSTEM_CLOCK);
  const upstream = createUpstream(
    { cluster: credentials.cluster, credentials, log, clock: SYSTEM_CLOCK },
    LINK_DEFAULTS,
  );
  await credentials.ready();
  const stopping = new AbortController();
  /** The paths and queries of its lists of Nodes. */
  const nodeLists: string[] = [];
  const watched = new Set<string>();
  let stalled = false;
  let beforeList: (() => Promise<void>) | undefined;
  async function* unlessStalled(chunks: AsyncIterable<Buffer>) {
    for await (const chunk of chunks) if (!stalled) yield chunk;
  }
  async function handle(request: ApiRequest) {
    const { url, verb } = request;
    if (verb === 'watch' && url.includes('/kube-system/')) watched.add(url.replace(/\?.*/, ''));
    if (!url.startsWith('/api/v1/nodes')) return upstream.send(request);
    if (verb === 'list') {
      nodeLists.push(decodeURIComponent(url));
      await beforeList?.();
      beforeList = undefined;
    }
    const response = await upstream.send(request);
    return verb === 'watch' ? { ...response, body: unlessStalled(response.body as AsyncIterable<Buffer>) } : response;
  }
  const options = { namespace: 'kube-system', hubAddresses: [], approveServingCerts: false };
  const parts = await startParts({ handle, log, clock, signal: stopping.signal }, options);
  await eventually(() => parts.report().ready);
  return {
    nodeLists,
    /** How many of the two collections for sites it has listed and begun to watch. */
    watching: () => watched.size,
    /** Resolves once it has seen every change of a Node so far. */
    async sees(cluster: Cluster) {
      await addNode(cluster, { name: unique('sentinel') });
      const { length } = await cluster.admin.list('/api/v1/nodes');
      await eventually(() => Object.values(parts.report().nodes).reduce((sum, count) => sum + count) >= length);
    },
    /** From now on its watch of Nodes brings nothing. */
    stall() {
      stalled = true;
    },
    beforeNextList(action: () => Promise<void>) {
      beforeList = action;
    },
    advance(milliseconds: number) {
      ahead += milliseconds;
    },
    metric: (name: string) =>
      parts.metrics().find((one) => one.name === `outpost_controller_${name}`)!.samples[0].value,
    stop() {
      stopping.abort();
      upstream.close();
      credentials.close();
    },
  };
}
