import { deepEqual, equal } from 'node:assert';
import type { Daemon } from '../daemon.ts';
import { eventually } from '../eventually.ts';
import { configMap, secret, service } from '../fixtures.ts';
import { outpostCommand } from '../hub.ts';
import { deployKubeProxy } from './kube-proxy.ts';
import { type Rig, type RigOptions, startRig } from './rig.ts';

const namespace = 'default';
const clusterIP = '10.96.0.80';

/** What `stock` serves: a word from each of its volumes. */
export const stockPage = 'mutable immutable secret claim';

/**
 * A node behind the hub with three pods: kubeadm's kube-proxy; `stock`, which mounts one volume of each kind and is
 * behind a Service; and `till`, which calls that Service without pause and prints each answer, or the error.
 */
export class Shop {
  /** The hub of the last `boot`. */
  hub?: Daemon;

  constructor(
    readonly rig: Rig,
    readonly pods: { stock: any; till: any; kubeProxy: any },
  ) {}

  /** From power off, with pod addresses from a new /24 in 10.244.0.0/16. Resolves at the till's first answer. */
  async boot(podSubnet: string) {
    await this.rig.boot(podSubnet);
    this.hub = await startServices(this.rig);
    await this.untilServing(podSubnet);
  }

  async untilServing(podSubnet = '10.244.0.0/24') {
    // The till first prints its address, which tells this boot's log from the last one's.
    const serving = () => {
      const [address, ...answers] = this.rig.podLog(this.pods.till);
      return address.startsWith(podSubnet.replace('0/24', '')) && answers.includes(stockPage);
    };
    await eventually(serving, { timeout: 120_000, interval: 50 });
    await this.rig.forgetUnansweredCalls();
  }

  /** What the till has printed since its first good answer after the last boot. */
  answers() {
    const log = this.rig.podLog(this.pods.till);
    return log.slice(log.indexOf(stockPage));
  }

  async addressOf(pod: any) {
    return (await this.rig.inPod(pod, 'hostname -i')).trim();
  }

  /** As the cluster has them. */
  async stockEndpoints(): Promise<{ address: string; ready: boolean }[]> {
    const slices = `/apis/discovery.k8s.io/v1/namespaces/${namespace}/endpointslices`;
    const [slice] = await this.rig.cluster.admin.list(`${slices}?labelSelector=kubernetes.io/service-name%3Dstock`);
    return slice.endpoints.map(({ addresses, conditions }: any) => ({
      address: addresses[0],
      ready: conditions.ready,
    }));
  }

  /** Waits until the cluster has both pods and the Service's endpoint as ready, at their true addresses. */
  async untilClusterAgrees() {
    const { stock, till } = this.pods;
    for (const pod of [till, stock]) {
      const address = await this.addressOf(pod);
      await eventually(async () => equal((await this.rig.podReady(pod)).status.podIP, address), { timeout: 120_000 });
    }
    const address = await this.addressOf(stock);
    await eventually(async () => deepEqual(await this.stockEndpoints(), [{ address, ready: true }]));
  }

  /** The hub writes up to a second behind. This waits until the Service's endpoint, the last to change, is on disk. */
  async untilOnDisk() {
    const address = await this.addressOf(this.pods.stock);
    const cached = [...outpostCommand, 'cache', 'get', 'endpointslices', '--output=json'];
    await eventually(async () => (await this.rig.run(cached)).includes(`"${address}"`));
  }

  /** A GET of the API by the till, with its own token. */
  async tillReads(path: string) {
    return JSON.parse(await this.rig.inPod(this.pods.till, `kubectl get --raw ${path}`));
  }
}

async function startServices(rig: Rig) {
  const hub = await rig.startHub({ 'cache-service-accounts': `${namespace}/till` });
  await rig.startKubelet();
  return hub;
}

export async function openShop({ controllers = [], ...options }: RigOptions = {}) {
  const rig = await startRig({
    ...options,
    controllers: ['endpointslice-controller', 'persistentvolume-binder-controller', ...controllers],
    controllerFlags: { 'pvclaimbinder-sync-period': '1s', ...options.controllerFlags },
  });
  const { cluster } = rig;
  await cluster.applyShippedRbac();
  await rig.write('/var/lib/stock/word', 'claim');
  await cluster.serviceAccount(namespace, 'till');
  await cluster.grant(`system:serviceaccount:${namespace}:till`, [{ resources: ['configmaps'] }], namespace);
  await cluster.admin.createAll([
    configMap({ namespace, name: 'mutable' }, { word: 'mutable' }),
    { ...configMap({ namespace, name: 'immutable' }, { word: 'immutable' }), immutable: true },
    secret({ namespace, name: 'secret' }, { word: 'secret' }),
    service({ namespace, name: 'stock' }, { clusterIP }),
    ...localClaim('stock', '/var/lib/stock', rig.nodeName),
  ]);
  await startServices(rig);
  const claim = `/api/v1/namespaces/${namespace}/persistentvolumeclaims/stock`;
  await eventually(async () => equal((await cluster.admin.get(claim)).status.phase, 'Bound'));

  const kubeProxy = await deployKubeProxy(rig);
  const [stock, till] = await cluster.admin.createAll([stockPod(rig), tillPod(rig)]);
  const shop = new Shop(rig, { stock, till, kubeProxy });
  await shop.untilServing();
  return shop;
}

function stockPod(rig: Rig) {
  const volumes = {
    mutable: { configMap: { name: 'mutable' } },
    immutable: { configMap: { name: 'immutable' } },
    secret: { secret: { secretName: 'secret' } },
    claim: { persistentVolumeClaim: { claimName: 'stock' } },
  };
  const words = Object.keys(volumes).map((name) => `$(cat /${name}/word)`);
  const script = `echo ${words.join(' ')} >/tmp/index.html; exec httpd -f -p 8080 -h /tmp`;
  return rig.pod({ name: 'stock', labels: { app: 'stock' } }, { script, volumes });
}

function tillPod(rig: Rig) {
  // Until kube-proxy has its rules a connection attempt just hangs, so the first ones are given up quickly.
  const script = `hostname -i
    until curl -sf --connect-timeout 0.1 ${clusterIP}; do usleep 50000; done
    while usleep 200000; do curl -sSf --max-time 30 ${clusterIP} 2>&1; done`;
  return rig.pod({ name: 'till' }, { script, serviceAccountName: 'till' });
}

function localClaim(name: string, path: string, nodeName: string) {
  const terms = { accessModes: ['ReadWriteOnce'], storageClassName: '' };
  const onNode = { key: 'kubernetes.io/hostname', operator: 'In', values: [nodeName] };
  return [
    {
      apiVersion: 'v1',
      kind: 'PersistentVolume',
      metadata: { name },
      spec: {
        ...terms,
        capacity: { storage: '1Mi' },
        local: { path },
        claimRef: { namespace, name },
        nodeAffinity: { required: { nodeSelectorTerms: [{ matchExpressions: [onNode] }] } },
      },
    },
    {
      apiVersion: 'v1',
      kind: 'PersistentVolumeClaim',
      metadata: { namespace, name },
      spec: { ...terms, volumeName: name, resources: { requests: { storage: '1Mi' } } },
    },
  ];
}
