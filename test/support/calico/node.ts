import { deepEqual } from 'node:assert';
import { randomBytes, randomInt } from 'node:crypto';
import { type Cluster, sharedCluster } from '../cluster.ts';
import { eventually } from '../eventually.ts';
import { configMap, node, pod, times } from '../fixtures.ts';
import { type Hub, outpost, startHub } from '../hub.ts';
import { unique } from '../scratch.ts';
import { blockPath, calicoApi, readIpam } from './ipam.ts';
import { annotation, StandInPlugin } from './plugin.ts';

const group = 'crd.projectcalico.org';
const apiVersion = `${group}/v1`;

/** Where Calico's accounts and the template of its CNI configuration are. */
export const layouts = {
  manifest: { namespace: 'kube-system', name: 'calico-config', key: 'cni_network_config' },
  operator: { namespace: 'calico-system', name: 'cni-config', key: 'config' },
};

/** With `more` in Calico's entry. Like the real template, it is not JSON until its placeholders are filled in. */
export function cniTemplate(more: object = {}) {
  const calico = {
    type: 'calico',
    datastore_type: 'kubernetes',
    mtu: '__CNI_MTU__',
    ipam: { type: 'calico-ipam' },
    policy: { type: 'k8s' },
    kubernetes: { kubeconfig: '__KUBECONFIG_FILEPATH__' },
    ...more,
  };
  return JSON.stringify({ name: '__NETWORK__', plugins: [calico] }).replace('"__CNI_MTU__"', '__CNI_MTU__');
}

export const filledIn = (template: string, network = 'pods') =>
  template.replace('__CNI_MTU__', '1450').replace('__NETWORK__', network);

export interface Sandbox {
  pod: string;
  id: string;
  /** While it runs. */
  addresses?: string[];
  /** A DEL of it has succeeded. */
  deleted?: boolean;
}

/** A hub, with stand-ins for kubelet, the container runtime and Calico's programs. Pods get an address of each family. */
export class CalicoNode {
  /** Oldest first. */
  readonly sandboxes: Sandbox[] = [];
  readonly network = unique('pods');
  readonly blocks: string[];
  plugin!: StandInPlugin;
  /** The plugin's CNI configuration. */
  config = '';
  private agentToken = '';

  private constructor(
    readonly hub: Hub,
    readonly namespace: string,
    readonly layout: (typeof layouts)['manifest'],
  ) {
    const [a, b] = [randomInt(1, 256), randomInt(1, 256)];
    this.blocks = [`10.${a}.${b}.16/28`, `fd00:${a}:${b}::10/124`];
  }

  /** Calico has not started yet, and the hub has not been told of it. */
  static async open(layout = layouts.manifest, template = cniTemplate()) {
    const cluster = sharedCluster();
    const it = new CalicoNode(await startHub(), await cluster.namespace('calico'), layout);
    await defineKinds(cluster);
    await it.createObjects(template);
    return it;
  }

  get admin() {
    return this.hub.cluster.admin;
  }

  /** A client with calico-node's token. */
  get agent() {
    return this.hub.podClient({ token: this.agentToken, agent: 'calico-node' });
  }

  get running() {
    return this.sandboxes.filter(({ addresses }) => addresses);
  }

  podPath(name: string) {
    return `/api/v1/namespaces/${this.namespace}/pods/${name}`;
  }

  /** As at the start of calico-node's pod: it gets the plugin's token and writes the plugin's configuration. */
  async startCalico() {
    const { namespace, name, key } = this.layout;
    const { data } = await eventually(() => this.hub.client().get(configMap({ namespace, name })));
    const path = `/api/v1/namespaces/${namespace}/serviceaccounts/calico-cni-plugin/token`;
    const { status } = await this.agent.create({ spec: { expirationSeconds: 86_400 } }, path);
    this.config = filledIn(data[key], this.network);
    const client = this.hub.podClient({ token: status.token, agent: 'calico' });
    this.plugin = new StandInPlugin(client, this.config, this.namespace, this.blocks);
  }

  /** Gives the hub `--network-plugin=calico`, starts Calico again, and waits until what the hub reads ahead is on disk. */
  async switchOn() {
    await this.hub.restart({ 'network-plugin': 'calico' });
    await this.startCalico();
    await this.untilStored();
  }

  /** The plugin's copy of each pod that it has set up, without which that pod does not start after a power cut. */
  async untilStored(more: string[] = []) {
    const names = [`agent-${this.hub.nodeName}`, ...this.running.map(({ pod }) => pod), ...more];
    await eventually(async () => {
      const { stdout } = await outpost(['cache', 'ls', '--root-dir', this.hub.rootDir, '-o', 'json']);
      const stored = JSON.parse(stdout).map(({ question }: any) => question);
      deepEqual([...new Set(names).difference(new Set(stored))], []);
    });
  }

  createPod(name: string, annotations?: Record<string, string>) {
    return this.admin.create(pod({ namespace: this.namespace, name, annotations }, { nodeName: this.hub.nodeName }));
  }

  /** Tears down the pod's last sandbox if need be, and sets up a new one. Resolves to its addresses. */
  async start(name: string) {
    await this.stop(name);
    const sandbox: Sandbox = { pod: name, id: randomBytes(32).toString('hex') };
    this.sandboxes.push(sandbox);
    sandbox.addresses = await this.plugin.add(name, sandbox.id);
    return sandbox.addresses;
  }

  async stop(name: string) {
    const last = this.sandboxes.findLast(({ pod }) => pod === name);
    if (last && !last.deleted) await this.tearDown(last);
  }

  /** kubelet also does this again when it collects an old sandbox, which may be much later. */
  async tearDown(sandbox: Sandbox) {
    sandbox.addresses = undefined;
    await this.plugin.del(sandbox.pod, sandbox.id);
    sandbox.deleted = true;
  }

  /** kubelet's report of the running pods' addresses. */
  async report() {
    for (const { pod, addresses = [] } of this.running) {
      const status = { podIP: addresses[0], podIPs: addresses.map((ip) => ({ ip })) };
      await this.admin.patch(`${this.podPath(pod)}/status`, { status });
    }
  }

  /** The power fails, and comes back. The link stays as it is. */
  async reboot() {
    await this.hub.kill();
    for (const sandbox of this.sandboxes) sandbox.addresses = undefined;
    await this.hub.start();
  }

  async outbox() {
    const { kinds, refused } = (await this.hub.admin('/v1/status')).json().cache.outbox;
    return { waiting: kinds.find(({ kind }: any) => kind === 'calico').waiting, refused };
  }

  /** Whatever has happened, no address is in use twice, and IPAM has each one that is in use as its pod's. */
  async assertNoneHeldTwice() {
    const inUse = this.running.flatMap(({ pod, addresses = [] }) => addresses.map((address) => `${address} ${pod}`));
    const { allocations } = await readIpam(this.admin, this.network);
    const allocated = new Set(allocations.map(({ address, pod }) => `${address} ${pod}`));
    deepEqual([...new Set(inUse).difference(allocated)], [], 'these addresses are in use, and not allocated so');
  }

  /** Blocks, handles and annotations name the running sandboxes and nothing else, and all other addresses are free. */
  async assertAgreement() {
    const { allocations, handles } = await readIpam(this.admin, this.network);
    const handleOf = ({ id }: Sandbox) => `${this.network}.${id}`;
    const expected = this.running.flatMap((it) =>
      it.addresses!.map((address) => ({ pod: it.pod, address, handle: handleOf(it) })),
    );
    deepEqual(new Set(allocations), new Set(expected));
    deepEqual(handles.sort(), this.running.map(handleOf).sort());
    for (const cidr of this.blocks) {
      const { spec } = await this.admin.get(blockPath(cidr));
      const free = times(16, (ordinal) => ordinal).filter((ordinal) => spec.allocations[ordinal] === null);
      deepEqual([spec.unallocated.length, new Set(spec.unallocated)], [free.length, new Set(free)]);
    }
    for (const sandbox of this.running) {
      const { annotations } = (await this.admin.get(this.podPath(sandbox.pod))).metadata;
      const recorded = annotations[annotation('podIPs')].replace(/\/\d+/g, '');
      deepEqual([recorded, annotations[annotation('containerID')]], [sandbox.addresses!.join(), sandbox.id]);
      const { spec } = await this.admin.get(`${calicoApi}/ipamhandles/${handleOf(sandbox)}`);
      deepEqual(spec.block, Object.fromEntries(this.blocks.map((cidr) => [cidr, 1])));
    }
  }

  async close() {
    await this.hub.close();
    for (const cidr of this.blocks) await this.admin.delete(blockPath(cidr));
  }

  private async createObjects(template: string) {
    const { cluster, nodeName } = this.hub;
    const { namespace, name, key } = this.layout;
    const account = (name: string) => `system:serviceaccount:${namespace}:${name}`;
    await this.admin.apply({ apiVersion: 'v1', kind: 'Namespace', metadata: { name: namespace } });
    for (const it of ['calico-node', 'calico-cni-plugin']) await cluster.serviceAccount(namespace, it);
    await cluster.grant(account('calico-node'), [
      { apiGroups: ['', group], resources: ['serviceaccounts/token', 'tiers'], verbs: ['create'] },
    ]);
    await cluster.grant(account('calico-cni-plugin'), [
      { resources: ['pods', 'nodes', 'namespaces'], verbs: ['get'] },
      { resources: ['pods/status'], verbs: ['patch'] },
      { apiGroups: [group], resources: ['*'], verbs: ['get', 'list', 'create', 'update', 'delete'] },
    ]);
    await this.admin.create(node({ name: nodeName }));
    await this.admin.apply(configMap({ namespace, name }, { [key]: template }));
    const env = [{ name: 'CNI_NETWORK_CONFIG', valueFrom: { configMapKeyRef: { name, key } } }];
    const spec = { nodeName, env, hostNetwork: true, serviceAccountName: 'calico-node' };
    const { metadata } = await this.admin.create(pod({ namespace, name: `agent-${nodeName}` }, spec));
    const boundObjectRef = { kind: 'Pod', name: metadata.name, uid: metadata.uid };
    this.agentToken = await cluster.token(namespace, 'calico-node', { boundObjectRef });
    for (const cidr of this.blocks) {
      const empty = { allocations: times(16, () => null), unallocated: times(16, (it) => it), attributes: [] };
      const metadata = { name: blockPath(cidr).split('/').at(-1) };
      await this.admin.create({ apiVersion, kind: 'IPAMBlock', metadata, spec: { cidr, ...empty } });
    }
  }
}

/** Calico's kinds, with no schema. */
async function defineKinds({ admin }: Cluster) {
  const schema = { openAPIV3Schema: { type: 'object', 'x-kubernetes-preserve-unknown-fields': true } };
  for (const kind of ['IPAMBlock', 'IPAMHandle', 'ClusterInformation', 'Tier']) {
    const plural = `${kind.toLowerCase()}s`;
    const versions = [{ name: 'v1', served: true, storage: true, schema }];
    await admin.apply({
      apiVersion: 'apiextensions.k8s.io/v1',
      kind: 'CustomResourceDefinition',
      metadata: { name: `${plural}.${group}` },
      spec: { group, scope: 'Cluster', names: { kind, plural }, versions },
    });
    await eventually(() => admin.list(`${calicoApi}/${plural}`));
  }
  await admin.apply({ apiVersion, kind: 'ClusterInformation', metadata: { name: 'default' } });
}
