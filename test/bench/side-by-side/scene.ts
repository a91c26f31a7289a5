import { setTimeout as sleep } from 'node:timers/promises';
import {
  Client,
  type ControlPlane,
  endpoint,
  endpointSlice,
  injectedEnv,
  node,
  pod,
  service,
  times,
} from '../../support/index.ts';
import { type Contender, direct, type Hub, nodeName, outpost, yurthub } from './contenders.ts';

export const namespace = 'default';
export const leasePath = `/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/${nodeName}`;

const STAMP = /stamp-\d{10}/;
const stamp = (number: number) => `stamp-${String(number).padStart(10, '0')}`;
const annotations = { 'bench/stamp': stamp(0) };

/** A tenth of the objects give a filter something to do. */
export const isFiltered = (name: string) => name.endsWith('0');

const makers = {
  pods: (name: string) => pod({ namespace, name, annotations }, { nodeName, env: isFiltered(name) ? injectedEnv : [] }),
  services: (name: string) =>
    service({
      namespace,
      name,
      annotations: isFiltered(name) ? { 'openyurt.io/topologyKeys': 'kubernetes.io/hostname' } : {},
    }),
  endpointslices: (name: string) =>
    endpointSlice(
      { namespace, name, annotations },
      [nodeName, 'second', 'third'].map((on, i) => endpoint(`10.244.${i}.10`, on, { namespace, name: `${name}-${i}` })),
    ),
};

/** One cluster, the proxies in front of it, and the state that the workloads ask for. */
export class Scene {
  private readonly counts = { pods: 0, services: 0, endpointslices: 0 };
  private stamps = 0;

  constructor(
    readonly cluster: ControlPlane,
    readonly direct: Contender,
    readonly hubs: Hub[],
  ) {}

  static async open(cluster: ControlPlane, peer: string | undefined) {
    await cluster.admin.create(node({ name: nodeName }));
    const lease = { apiVersion: 'coordination.k8s.io/v1', kind: 'Lease', spec: { holderIdentity: nodeName } };
    await cluster.admin.create({ ...lease, metadata: { namespace: 'kube-node-lease', name: nodeName } });
    const rules = [
      { apiGroups: ['', 'discovery.k8s.io'], resources: ['*'] },
      { apiGroups: ['coordination.k8s.io'], resources: ['leases'], verbs: ['get', 'update'] },
    ];
    await cluster.grant(`system:node:${nodeName}`, rules);
    await cluster.grant(`system:serviceaccount:${namespace}:bench`, rules);
    const token = await cluster.token(namespace, 'bench', { expirationSeconds: 86_400 });
    const certificate = await cluster.nodeCertificate(nodeName);
    const hubs = [await outpost(cluster, certificate, token), ...(peer ? [await yurthub(peer, cluster, token)] : [])];
    for (const hub of hubs) hub.daemon.start();
    return new Scene(cluster, direct(cluster, certificate, token), hubs);
  }

  /** Numbers only grow. */
  async atLeast(wanted: Partial<Scene['counts']>) {
    for (const [resource, count] of Object.entries(wanted) as [keyof typeof makers, number][]) {
      const have = this.counts[resource];
      if (count <= have) continue;
      await this.cluster.admin.createAll(times(count - have, (i) => makers[resource](`app-${have + i}`)));
      this.counts[resource] = count;
    }
    await this.settle();
  }

  /** Gives a pod the status of one that runs. */
  async run(name: string) {
    const status = { phase: 'Running', podIP: '10.244.0.10', conditions: [{ type: 'Ready', status: 'True' }] };
    await this.cluster.admin.patch(`/api/v1/namespaces/${namespace}/pods/${name}/status`, { status });
  }

  async settle() {
    await Promise.all(this.hubs.map((hub) => hub.settle()));
  }

  /** Starts or kills the API server, and waits until the proxies have noticed. */
  async setOnline(online: boolean) {
    const [server] = this.cluster.apiServers;
    if (server.running !== online) await (online ? this.cluster.startApiServer() : server.stop());
    // Neither caches this agent. Yurthub answers 502 for as long as it takes the server to be alive.
    const noticed = (status: number) => (online ? status === 200 : status !== 200 && status !== 502);
    for (const hub of this.hubs) {
      await hub.daemon.until(async () => noticed((await hub.client('plain').request(leasePath)).status));
    }
  }

  /**
   * Returns a function that changes the first `spread` objects in turn, at a steady rate, and resolves to the rate
   * reached and a text that only the last event holds. It writes to etcd, since 500 updates a second through the API
   * server would take two cores.
   */
  async churner(resource: 'pods' | 'endpointslices', spread: number) {
    const etcd = new Client({ url: this.cluster.etcdUrl });
    const call = (method: string, body: object) => etcd.json(`/v3/kv/${method}`, { method: 'POST', body });
    const keys = times(spread, (i) => btoa(`/registry/${resource}/${namespace}/app-${i}`));
    const values = await Promise.all(keys.map(async (key) => atob((await call('range', { key })).kvs[0].value)));
    const put = (i: number) =>
      call('put', { key: keys[i % spread], value: btoa(values[i % spread].replace(STAMP, stamp(++this.stamps))) });
    return async (count: number, perSecond: number) => {
      const start = performance.now();
      let begun = 0;
      // Few at a time: the server drops a watcher that a burst after a stall would overrun.
      const writer = async () => {
        while (begun < count - 1) {
          const turn = begun++;
          const early = start + (turn * 1000) / perSecond - performance.now();
          if (early > 0) await sleep(early);
          await put(turn);
        }
      };
      await Promise.all(times(6, writer));
      await put(count - 1);
      return { last: stamp(this.stamps), rate: (count * 1000) / (performance.now() - start) };
    };
  }
}
