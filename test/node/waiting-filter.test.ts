import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { eventually, openShop, type Shop } from '../support/node/index.ts';

const rule = `filter-rules:
  - name: stamp
    resource: configmaps
    agents: [kubelet]
    fieldSelector: metadata.namespace=default
    patch: [{ op: add, path: /data/stamp, value: site }]
`;
let shop: Shop;

beforeAll(async () => {
  shop = await openShop();
  await shop.untilClusterAgrees();
  await shop.untilOnDisk();
}, 300_000);
afterAll(() => shop?.rig.stop());

async function rebootOffline(subnet: string) {
  const { rig } = shop;
  await rig.cutLink();
  // This answer waits until the hub has given up on the link, by when all that came before is on disk.
  await shop.tillReads('/api/v1/namespaces/default/configmaps').catch(() => {});
  await rig.powerOff();
  await rig.boot(`${subnet}.0/24`);
  await rig.write('/etc/rule.yaml', rule);
  await rig.startHub({ config: '/etc/rule.yaml' });
  await rig.startKubelet();
  await shop.untilServing(`${subnet}.0/24`);
}

const stamps = async () => (await shop.rig.inPod(shop.pods.stock, 'cat /*mutable/stamp 2>/dev/null || true')).trim();

test('pods boot offline under a new rule, and have its changes at the next offline boot once the link has been back', async () => {
  await rebootOffline('10.244.7');
  expect(await stamps()).toBe('');
  await shop.rig.restoreLink();
  await shop.untilClusterAgrees();
  await shop.untilOnDisk();
  await rebootOffline('10.244.8');
  await eventually(async () => expect(await stamps()).toBe('sitesite'));
}, 400_000);
