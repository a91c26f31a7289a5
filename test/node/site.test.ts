import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { eventually } from '../support/node/index.ts';
import { openTwoNodes, patiently, type SiteNode, type TwoNodes } from '../support/node/two-nodes.ts';

let site: TwoNodes;
let leader: SiteNode;
let follower: SiteNode;

/** Waits until `check` passes on both nodes. */
const onBoth = (check: (node: SiteNode) => Promise<unknown>) =>
  eventually(() => Promise.all(site.nodes.map(check)), patiently);

const untilLinkIs = (online: boolean) =>
  onBoth(async (node) => expect((await node.hubStatus()).link.online).toBe(online));

const untilPeersAreLive = () =>
  onBoth(async (node) => {
    const { name } = node === leader ? follower : leader;
    expect((await node.hubStatus()).site.peers).toContainEqual(expect.objectContaining({ name, state: 'live' }));
  });

const untilFollowing = () =>
  eventually(async () => {
    const resources = expect.arrayContaining(['services', 'endpointslices.discovery.k8s.io']);
    expect((await follower.hubStatus()).site.leaders).toMatchObject([{ name: leader.name, resources }]);
  }, patiently);

const untilNodesLookDead = () => onBoth(async ({ rig }) => expect(await rig.nodeReadiness()).toBe('Unknown'));

const untilRemoteDnsServersAre = (count: number) =>
  onBoth(async (node) => expect(await node.remoteDnsServers()).toBe(count));

beforeAll(async () => {
  site = await openTwoNodes();
  [leader, follower] = site.nodes;
}, 400_000);

afterAll(() => site?.stop());

describe('online', () => {
  test('the hubs find each other', untilPeersAreLive);

  test('one follows the other for Services and EndpointSlices', untilFollowing);

  test('lookups go to the DNS servers of every shop', () => untilRemoteDnsServersAre(300));
});

describe('with the uplink cut', () => {
  beforeAll(() => site.cutLink());

  test("lookups go only to the site's own DNS server", async () => {
    await untilRemoteDnsServersAre(0);
    await site.untilWorking();
  });

  test('Services and DNS work across nodes after one reboots with new pod addresses', async () => {
    await site.reboot([follower]);
    expect(await follower.addressOf('web')).toMatch(/^10\.244\.17\./);
    await untilPeersAreLive();
  });

  test('Services and DNS work across nodes after a power cut of both', async () => {
    await site.reboot(site.nodes);
    expect(await leader.addressOf('web')).toMatch(/^10\.244\.1\./);
    expect(await follower.addressOf('web')).toMatch(/^10\.244\.18\./);
    await untilPeersAreLive();
  });

  test('the cluster takes both nodes for dead, and has their endpoints unready at the old addresses', async () => {
    await untilNodesLookDead();
    const unready = (subnet: string) => ({ address: expect.stringContaining(subnet), ready: false });
    const expected = {
      'web-edge-1': unready('10.244.0.'),
      'web-edge-2': unready('10.244.16.'),
      coredns: unready('10.244.16.'),
    };
    await eventually(async () => expect(await site.endpoints()).toEqual(expected), patiently);
  });
});

describe('when the link returns', () => {
  test('no call or lookup fails across a blip that brings in the unready endpoints', async () => {
    const since = await site.untilWorking();
    // Paused, the controllers cannot put the endpoints right before the hubs have seen them.
    const controllers = site.cluster.controllerManager!;
    controllers.signal('SIGSTOP');
    try {
      await site.restoreLink();
      await site.untilStored();
    } finally {
      await site.cutLink();
      controllers.signal('SIGCONT');
    }
    await untilLinkIs(false);
    await untilNodesLookDead();
    expect(await site.failuresSince(since, 25)).toEqual([]);
  });

  test("no call or lookup fails across a reconnect, up to the return of the other shops' DNS servers", async () => {
    const since = Date.now();
    await site.restoreLink();
    await site.untilClusterAgrees();
    await untilRemoteDnsServersAre(300);
    expect(await site.failuresSince(since, 25)).toEqual([]);
  });

  test('the follower is back with its leader', untilFollowing);
});
