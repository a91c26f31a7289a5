import { afterEach, expect, test } from '@jest/globals';
import { restoreCniConfig } from '../../src/kube/calico.ts';
import { blockPath, calicoApi, readIpam } from '../support/calico/ipam.ts';
import { CalicoNode, cniTemplate, filledIn, layouts } from '../support/calico/node.ts';
import { annotation } from '../support/calico/plugin.ts';
import { eventually, protobuf } from '../support/index.ts';
import { cutLink, restartOffline, restoreLink } from './cache/outage.ts';

// test/stress/calico.stress.ts makes the same requests with the manifest's layout, and with faults at random points.

let node: CalicoNode;

afterEach(() => node.close());

/** A node whose pod `web` started before the hub was told of Calico. Resolves to that pod's addresses. */
async function open({ template = cniTemplate(), annotations = {} } = {}) {
  node = await CalicoNode.open(layouts.operator, template);
  await node.startCalico();
  await node.createPod('web');
  const addresses = await node.start('web');
  await node.report();
  await node.admin.patch(node.podPath('web'), { metadata: { annotations } });
  await node.switchOn();
  return addresses;
}

async function rebootOffline() {
  await node.untilStored();
  await cutLink(node.hub);
  await node.reboot();
  await node.startCalico();
}

async function reconnect() {
  await restoreLink(node.hub);
  await eventually(async () => (await node.outbox()).waiting === 0);
}

/** Does something before the plugin's next request that matches. */
function once(pattern: RegExp, action: () => Promise<unknown>) {
  node.plugin.before = async (request) => {
    if (!pattern.test(request)) return;
    node.plugin.before = () => {};
    await action();
  };
}

const taking = (addresses: string[]) => ({ [annotation('ipAddrsNoIpam')]: JSON.stringify(addresses) });

test('a pod keeps its addresses through two offline reboots, and no late DEL frees them after the return', async () => {
  const addresses = await open();
  const path = blockPath(node.blocks[0]);
  const body = '{"spec":{"sequenceNumber":1799999999999999901}}';
  await node.admin.json(path, { method: 'PATCH', body, headers: { 'content-type': 'application/merge-patch+json' } });
  await rebootOffline();
  expect(await node.start('web')).toEqual(addresses);
  await node.reboot();
  expect(await node.start('web')).toEqual(addresses);

  // These wait for the rename, which a slow link draws out.
  node.hub.link.shape({ delay: 50 });
  await restoreLink(node.hub);
  for (const old of node.sandboxes.slice(0, 2)) await node.tearDown(old);
  node.hub.link.shape();
  await node.assertAgreement();
  expect((await node.admin.request(path)).text).toContain('"sequenceNumber":1799999999999999902');

  await node.stop('web');
  expect(await readIpam(node.admin, node.network)).toEqual({ allocations: [], handles: [] });
});

test('the calico-node that has created a tier gets 409 for it offline', async () => {
  await open();
  const tier = { apiVersion: 'crd.projectcalico.org/v1', kind: 'Tier', metadata: { name: node.network } };
  await node.agent.create(tier);
  await restartOffline(node.hub);
  await expect(node.agent.create(tier)).rejects.toMatchObject({ status: 409 });
  await node.admin.delete(tier);
});

test('the addresses of a pod that stopped offline are freed after the return', async () => {
  await open();
  await rebootOffline();
  await node.start('web');
  await node.stop('web');
  await reconnect();
  await node.assertAgreement();
});

test('an ADD fails if the link returns and its addresses are freed before it ends', async () => {
  await open();
  await rebootOffline();
  await node.stop('web');
  once(/^PATCH/, reconnect);
  await expect(node.start('web')).rejects.toMatchObject({ status: 409 });
  await node.start('web');
  await node.assertAgreement();
});

test('addresses that were freed just before an outage are not offered, and the failing ADDs queue nothing', async () => {
  await open();
  await node.stop('web');
  await rebootOffline();
  for (let tries = 0; tries < 5; tries++) await expect(node.start('web')).rejects.toThrow('no address');
  expect((await node.outbox()).waiting).toBe(0);
});

test('what an ADD had allocated when the link failed is freed after the return', async () => {
  await open();
  await node.createPod('late');
  once(/^PUT .*ipamhandles/, () => cutLink(node.hub));
  await expect(node.start('late')).rejects.toMatchObject({ status: 503 });
  await node.stop('late');
  await reconnect();
  await node.assertAgreement();
});

test('status names a pod whose address the cluster freed during the outage', async () => {
  await open();
  await rebootOffline();
  await node.start('web');
  await node.admin.patch(blockPath(node.blocks[0]), { spec: { allocations: [null], attributes: [] } });
  await reconnect();
  expect(JSON.stringify((await node.outbox()).refused)).toMatch(/pods\/web.*410|410.*pods\/web/);
});

test("a pod's author cannot take an address with the hub's flag, online, offline or once the hub's setting is off", async () => {
  const addresses = await open();
  expect(JSON.parse(node.config).plugins[0].feature_control).toEqual({ ip_addrs_no_ipam: true });
  await node.createPod('thief', taking(addresses));
  const own = await node.start('thief');
  await node.assertAgreement();

  const forged = { [annotation('podIPs')]: addresses.join(), [annotation('containerID')]: 'f'.repeat(64) };
  await node.admin.patch(node.podPath('thief'), { metadata: { annotations: forged } });
  await node.createPod('idle', { ...taking(addresses), ...forged });
  await node.startCalico();
  await node.untilStored(['idle']);
  await rebootOffline();
  expect(await node.start('thief')).toEqual(own);
  await expect(node.start('idle')).rejects.toThrow('no address');
  await node.start('web');
  await reconnect();
  await node.assertAgreement();

  // The adapted configuration stays on the node until Calico starts again.
  await node.hub.restart({ 'network-plugin': undefined });
  await node.start('thief');
  await node.assertAgreement();
  const plugin = node.hub.podClient({ token: await node.hub.cluster.token('calico-system', 'calico-cni-plugin') });
  const { status, text } = await plugin.request(`/outpost/calico/hub${node.podPath('thief')}`, { accept: protobuf });
  expect([status, text.includes('cni.projectcalico.org/podIPs')]).toEqual([200, true]);
  // managedFields names it too, after "f:".
  expect(text).not.toMatch(/(?<!f:)cni.projectcalico.org\/ipAddrsNoIpam/);
});

test('a pod whose author has named a false sandbox in it is renamed all the same', async () => {
  const addresses = await open({ annotations: { [annotation('containerID')]: 'f'.repeat(64) } });
  await rebootOffline();
  expect(await node.start('web')).toEqual(addresses);
  await reconnect();
  await node.tearDown(node.sandboxes[0]);
  await node.assertAgreement();
});

test('where the cluster has switched the feature on, authors keep it, and so does an uninstall', async () => {
  const template = cniTemplate({ feature_control: { ip_addrs_no_ipam: true } });
  await open({ template });
  await node.createPod('fixed', taking(['192.0.2.7']));
  expect(await node.start('fixed')).toEqual(['192.0.2.7']);
  await rebootOffline();
  expect(await node.start('fixed')).toEqual(['192.0.2.7']);
  expect(JSON.parse(restoreCniConfig(node.config)!)).toEqual(JSON.parse(filledIn(template, node.network)));
});

test("only kubelet sees the flag, and only the plugin's account gets the offline answers", async () => {
  await open();
  const { namespace, name } = node.layout;
  const stored = await node.admin.get(`/api/v1/namespaces/${namespace}/configmaps/${name}`);
  expect(stored.data.config).toBe(cniTemplate());

  const { cluster } = node.hub;
  const rules = [{ resources: ['pods', 'pods/status'], verbs: ['get', 'patch'] }];
  await cluster.grant(`system:serviceaccount:${node.namespace}:default`, rules, node.namespace);
  const other = node.hub.podClient({ token: await cluster.token(node.namespace), agent: 'coredns' });
  const pod = `/outpost/calico/hub${node.podPath('web')}`;
  const patch = () => other.patch(`${pod}/status`, { metadata: { annotations: { [annotation('podIPs')]: 'x' } } });
  await patch();
  const online = await other.get(pod);
  await cutLink(node.hub);
  expect(await other.get(pod)).toEqual(online);
  await expect(patch()).rejects.toMatchObject({ status: 503 });
  await expect(other.get(`${calicoApi}/ipamhandles/any`)).rejects.toMatchObject({ status: 503 });
});

test('offline, Felix is shown the address that kubelet reports for a pod, and other clients are not', async () => {
  const [old] = await open();
  const { hub, layout } = node;
  await hub.cluster.grant(`system:serviceaccount:${layout.namespace}:calico-node`, [{ resources: ['pods'] }]);
  const token = await hub.cluster.token(layout.namespace, 'calico-node');
  const shownTo = async (agent: string) =>
    (await hub.podClient({ token, agent }).list(`/api/v1/namespaces/${node.namespace}/pods`))[0].status.podIP;
  expect(await shownTo('calico-node')).toBe(old);

  await cutLink(hub);
  const { uid } = (await node.admin.get(node.podPath('web'))).metadata;
  const report = { metadata: { uid }, status: { podIP: '192.0.2.7', podIPs: [{ ip: '192.0.2.7' }] } };
  const reported = hub.client().patch(`${node.podPath('web')}/status`, report, 'strategic-merge-patch+json');
  await expect(reported).rejects.toMatchObject({ status: 503 });
  await eventually(async () => expect(await shownTo('calico-node')).toBe('192.0.2.7'));
  expect(await shownTo('calico')).toBe(old);
});
