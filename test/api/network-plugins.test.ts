import { afterAll, afterEach, beforeAll, expect, test } from '@jest/globals';
import {
  type Client,
  configMap,
  eventually,
  type Hub,
  node,
  pod,
  protobuf,
  type Rule,
  sharedCluster,
  startHub,
  unique,
} from '../support/index.ts';

// The requests with which each plugin starts, in its order and encoding. docs/network-plugins.md names the versions.

interface Step {
  path: string;
  method?: string;
  accept?: string;
  body?: object;
  /** What the server answers. */
  online?: number;
  /** Where the offline hub's answer differs. */
  offline?: number;
}

const cluster = sharedCluster();
const typed = `${protobuf},application/json`;
const metadataList = 'application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io,application/json';
const group = `${unique('plugins')}.example.com`;
const definitions = '/apis/apiextensions.k8s.io/v1/customresourcedefinitions';
let hub: Hub;
let namespace: string;
let ownNode: string;
let ownPod: string;

beforeAll(async () => {
  namespace = await cluster.namespace();
  hub = await startHub({ flags: { 'cache-service-accounts': `${namespace}/calico-node,${namespace}/cilium` } });
  ownNode = `/api/v1/nodes/${hub.nodeName}`;
  ownPod = `/api/v1/namespaces/${namespace}/pods/plugin`;
  await cluster.admin.create(node({ name: hub.nodeName }, { podCIDR: '10.244.0.0/24' }));
  await cluster.admin.create(pod({ namespace, name: 'plugin' }, { nodeName: hub.nodeName, hostNetwork: true }));
  await cluster.admin.create(configMap({ namespace, name: 'cilium-config' }));
  // It stands in for Calico's and Cilium's own custom resources.
  const schema = { openAPIV3Schema: { type: 'object', 'x-kubernetes-preserve-unknown-fields': true } };
  await cluster.admin.create({
    apiVersion: 'apiextensions.k8s.io/v1',
    kind: 'CustomResourceDefinition',
    metadata: { name: `hosts.${group}` },
    spec: {
      group,
      scope: 'Cluster',
      names: { kind: 'Host', plural: 'hosts' },
      versions: [{ name: 'v1', served: true, storage: true, schema }],
    },
  });
  await eventually(() => cluster.admin.create({ apiVersion: `${group}/v1`, kind: 'Host', metadata: { name: 'own' } }));
});
afterEach(() => reconnect());
afterAll(async () => {
  await hub.close();
  await cluster.admin.delete(`${definitions}/hosts.${group}`);
});

async function reconnect() {
  await hub.link.restore();
  await eventually(() => hub.client({ agent: 'probe' }).get('/version'));
}

async function plugin(account: string, agent: string, rules: Rule[]) {
  await cluster.grant(`system:serviceaccount:${namespace}:${account}`, rules);
  return hub.podClient({ agent, token: await cluster.token(namespace, account) });
}

/** Starts the plugin online, and again after the hub has restarted with no link. */
async function boots(client: Client, steps: Step[], watchOwnWrites = async (): Promise<unknown> => undefined) {
  const run = async () => {
    const answers = [];
    for (const { path, method, accept = typed, body } of steps) {
      const headers = method === 'PATCH' ? { 'content-type': 'application/merge-patch+json' } : {};
      const { status } = await client.request(path, { method, accept, body, headers });
      answers.push(`${method ?? 'GET'} ${path} ${status}`);
    }
    return answers;
  };
  const expected = (status: (step: Step) => number | undefined) =>
    steps.map((step) => `${step.method ?? 'GET'} ${step.path} ${status(step) ?? 200}`);
  expect(await run()).toEqual(expected((step) => step.online));
  await watchOwnWrites();
  hub.link.refuse();
  await hub.restart();
  expect(await run()).toEqual(expected((step) => step.offline ?? step.online));
}

const informer = (path: string, accept?: string) => ({ path: `${path}?limit=500&resourceVersion=0`, accept });

test('Flannel gets all that it needs offline; only the patch that it can do without fails', async () => {
  const flannel = await plugin('flannel', 'flanneld/v0.0.0 (linux/amd64) kubernetes/$Format', [
    { resources: ['pods', 'nodes'] },
    { resources: ['nodes/status'], verbs: ['patch'] },
  ]);
  const annotations = { 'flannel.alpha.coreos.com/backend-data': '{"VNI":1,"VtepMAC":"02:00:00:00:00:01"}' };
  const conditions = [{ type: 'NetworkUnavailable', status: 'False', reason: 'FlannelIsUp' }];

  // On its first start Flannel reads the Node, then writes its MAC there. At a reboot it must read that MAC back.
  const { metadata } = await flannel.get('/api/v1/nodes?limit=500&resourceVersion=0');
  const watch = await flannel.watch(`/api/v1/nodes?resourceVersion=${metadata.resourceVersion}`);
  await flannel.get(ownNode);
  await flannel.patch(`${ownNode}/status`, { metadata: { annotations } });
  await watch.next(({ object }: any) => object.metadata.name === hub.nodeName);
  hub.link.refuse();
  await hub.restart();
  expect((await flannel.get(ownNode)).metadata.annotations).toEqual(annotations);
  await reconnect();

  await boots(
    flannel,
    [
      { path: ownPod },
      informer('/api/v1/nodes', 'application/json, */*'),
      { path: ownNode },
      { path: `${ownNode}/status`, method: 'PATCH', body: { status: { conditions } }, offline: 503 },
    ],
    () =>
      flannel
        .watch(`/api/v1/nodes?resourceVersion=${metadata.resourceVersion}`)
        .then((it) => it.next(({ bytes }) => bytes.includes('FlannelIsUp') && bytes.includes(hub.nodeName))),
  );
});

test("without --network-plugin, Calico's reads and its token request are answered offline, but not its patch of a pod", async () => {
  const calico = await plugin('calico-node', 'calico/v0.0.0 (linux/amd64) kubernetes/$Format', [
    { resources: ['nodes', 'pods', 'namespaces'] },
    { resources: ['configmaps'], resourceNames: ['full-cluster-state'] },
    { apiGroups: [group], resources: ['hosts'] },
    { resources: ['serviceaccounts/token', 'pods/status'], verbs: ['create', 'patch'] },
  ]);
  const token = `/api/v1/namespaces/${namespace}/serviceaccounts/default/token`;
  const podIp = { metadata: { annotations: { 'cni.projectcalico.org/podIP': '10.244.0.7/32' } } };
  await boots(calico, [
    { path: token, method: 'POST', body: { spec: { expirationSeconds: 86_400 } }, online: 201 },
    { path: '/api/v1/nodes/foo', online: 404 },
    { path: ownNode },
    { path: '/api/v1/namespaces/kube-system/configmaps/kubeadm-config?timeout=2s', online: 403 },
    { path: '/api/v1/namespaces/kube-system/configmaps/full-cluster-state?timeout=2s', online: 404 },
    { path: `${ownNode}?timeout=2s` },
    { path: `/apis/${group}/v1/hosts`, accept: 'application/json' },
    { path: `/api/v1/namespaces/${namespace}` },
    { path: ownPod },
    { path: `${ownPod}/status`, method: 'PATCH', body: podIp, offline: 503 },
  ]);
});

test("Cilium's reads are answered offline, and the update of its CiliumNode is not", async () => {
  const cilium = await plugin('cilium', 'cilium-agent/1.20.6', [
    { resources: ['nodes', 'namespaces', 'configmaps'] },
    { apiGroups: ['apiextensions.k8s.io'], resources: ['customresourcedefinitions'] },
    { apiGroups: [group], resources: ['hosts'], verbs: ['get', 'list', 'watch', 'update'] },
  ]);
  const hosts = `/apis/${group}/v1/hosts`;
  const connect = [{ path: '/api/v1/namespaces/kube-system' }, { path: '/version', accept: 'application/json, */*' }];
  await boots(cilium.with({ agent: 'cilium-dbg/1.20.6' }), [
    ...connect,
    { path: `/api/v1/namespaces/${namespace}/configmaps/cilium-config` },
    { path: hosts, accept: 'application/json' },
  ]);
  await reconnect();
  await boots(cilium, [
    ...connect,
    informer(definitions, metadataList),
    { path: `/api/v1/nodes?fieldSelector=metadata.name%3D${hub.nodeName}&limit=500&resourceVersion=0` },
    informer(hosts, 'application/json'),
    { path: `${hosts}/own`, method: 'PUT', body: await cluster.admin.get(`${hosts}/own`), offline: 503 },
  ]);
});
