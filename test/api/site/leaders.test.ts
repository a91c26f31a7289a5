import { expect, test } from '@jest/globals';
import { decodeEvent, decodeList } from '../../stress/decode.ts';
import {
  type Client,
  configMap,
  endpointSlice,
  eventually,
  type Flags,
  type Hub,
  node,
  outpost,
  protobuf,
  secret,
  service,
  sharedCluster,
  unique,
  type Watch,
} from '../../support/index.ts';
import { askAsNode, BareFollower, leadersOf, memberOf, prepareSiteHub, SERVICES, siteOf } from '../../support/site.ts';
import { accountOf, cutLink, restartOffline, restoreLink } from '../cache/outage.ts';

const cluster = sharedCluster();
const { admin } = cluster;
const json = 'application/json';
const slices = { apiGroups: ['discovery.k8s.io'], resources: ['endpointslices'] };
const userOf = (hub: Hub) => `system:node:${hub.nodeName}`;

/** A namespace, the hubs of one test, and readers whose events are held against the server's. */
class Shop {
  namespace = '';
  private readonly hubs: Hub[] = [];
  private readonly watches: Watch[] = [];
  private changes = 0;

  static async run(work: (shop: Shop) => Promise<void>) {
    const shop = new Shop();
    shop.namespace = await cluster.namespace();
    await admin.create(shop.service);
    try {
      await work(shop);
    } finally {
      for (const watch of shop.watches) watch.close();
      await Promise.all(shop.hubs.map((hub) => hub.close()));
    }
  }

  get service() {
    return service({ namespace: this.namespace, name: 'till' }, { clusterIP: 'None' });
  }

  get services() {
    return `/api/v1/namespaces/${this.namespace}/services`;
  }

  async hub(flags: Flags = {}) {
    const hub = await prepareSiteHub({ flags });
    this.hubs.push(hub);
    return hub;
  }

  /** A leader and its follower, both started. */
  async pair(leaderFlags: Flags = {}, followerFlags: Flags = {}) {
    const leader = await this.hub({ 'serve-followers': true, ...leaderFlags });
    const follower = await this.hub({ 'site-leaders': memberOf(leader), ...followerFlags });
    await Promise.all([leader.start(), follower.start()]);
    return { leader, follower };
  }

  change() {
    return admin.patch(this.service, { metadata: { annotations: { change: `${++this.changes}` } } });
  }

  /** Lists, and watches from there both through the client and on the server. */
  async read(client: Client, path = this.services, accept = json) {
    const list = decodeList((await client.request(`${path}?resourceVersion=0`, { accept })).body);
    const from = `${path}?resourceVersion=${list.version}`;
    const [watch, direct] = await Promise.all([client, admin].map((one) => one.watch(from, { accept })));
    this.watches.push(watch, direct);
    const bytes = ({ events }: Watch) => events.map((event) => event.bytes.toString('latin1'));
    /** The one watch is still open, and has had the server's events up to this object, byte for byte. */
    const reaches = async ({ metadata }: any) => {
      const isLast = (event: any) => decodeEvent(event).version === Number(metadata.resourceVersion);
      await Promise.all([watch, direct].map((one) => one.next(isLast)));
      expect(bytes(watch)).toEqual(bytes(direct));
      expect(watch.open).toBe(true);
    };
    return { list, watch, reaches };
  }

  /** Changes the Service until these are the hub's leaders, and once more. */
  async changeUntil(hub: Hub, ...leaders: Hub[]) {
    await eventually(async () => {
      await this.change();
      expect(await leadersOf(hub)).toEqual(leaders.map(({ nodeName }) => nodeName));
    });
    return this.change();
  }
}

const shopTest = (name: string, work: (shop: Shop) => Promise<void>) => test.concurrent(name, () => Shop.run(work));

shopTest('a leader keeps its verdicts through an outage, and after a restart in one serves nobody', async (shop) => {
  const leader = await shop.hub({ 'serve-followers': true, 'pool-scope-resources': '/v1/limitranges' });
  await Promise.all([leader.start(), cluster.grant(userOf(leader), [{ resources: ['limitranges'] }])]);
  const [known, stranger] = await Promise.all([0, 1].map(() => cluster.nodeCertificate(unique('node'))));
  await shop.read(leader.client());
  const latest = async () =>
    (await leader.client().json(`${shop.services}?resourceVersion=0`)).metadata.resourceVersion;
  const watch = async () => `/api/v1/services?watch=true&resourceVersion=${await latest()}`;
  const statuses = async () => [
    await askAsNode(leader, known, await watch()),
    await askAsNode(leader, known, '/api/v1/limitranges'),
  ];
  expect(await statuses()).toEqual([200, 403]);

  await cutLink(leader);
  expect(await askAsNode(leader, stranger, await watch())).toBe(503);
  // A verdict is due again after ten seconds.
  const due = performance.now() + 10_500;
  await eventually(() => performance.now() > due);
  expect(await statuses()).toEqual([200, 403]);

  await restartOffline(leader);
  expect(await statuses()).toEqual([503, 503]);
});

shopTest(
  "a cloud-mode leader gives the server's bytes, to those whom the server allows, and no Secret",
  async (shop) => {
    const { namespace } = shop;
    const sharesSecrets = { 'pool-scope-resources': '/v1/secrets,/v1/limitranges' };
    const { leader, follower } = await shop.pair({ 'working-mode': 'cloud', ...sharesSecrets }, sharesSecrets);
    const rules = [slices, { resources: ['secrets'] }];
    await Promise.all([leader, follower].map((hub) => cluster.grant(userOf(hub), rules)));
    await cluster.grant(userOf(leader), [{ resources: ['limitranges'] }]);
    const slice = await admin.create(endpointSlice({ namespace, name: 'till' }));
    const client = follower.client({ agent: 'reader' });

    const slicesPath = `/apis/discovery.k8s.io/v1/namespaces/${namespace}/endpointslices`;
    for (const [path, object] of [
      [shop.services, shop.service],
      [slicesPath, slice],
    ]) {
      const readers = [];
      for (const accept of [json, protobuf]) {
        // A shared view may be a moment behind the server, as the server's own cache may.
        await eventually(async () => {
          const lists = await Promise.all(
            [client, admin].map((one) => one.request(`${path}?resourceVersion=0`, { accept })),
          );
          expect(decodeList(lists[0].body).items).toEqual(decodeList(lists[1].body).items);
        });
        readers.push(await shop.read(client, path, accept));
      }
      const other = { ...object, metadata: { namespace, name: 'other' } };
      await admin.create(other);
      await admin.patch(other, { metadata: { labels: { a: 'b' } } });
      // A list of the latest state moves the view on by a watch of its own, ahead of the leader's.
      await admin.delete(other);
      await client.request(path.replace(`/namespaces/${namespace}`, ''));
      const last = await admin.patch(object, { metadata: { labels: { a: 'c' } } });
      for (const reader of readers) await reader.reaches(last);
    }

    const serves = 'serves endpointslices.discovery.k8s.io, services';
    await eventually(async () => (await siteOf(follower)).leaders[0].resources.length === 2);
    const status = async (hub: Hub) => (await outpost(['status', `--serve-port=${hub.flags['serve-port']}`])).stdout;
    const [followerStatus, leaderStatus] = await Promise.all([follower, leader].map(status));
    expect(followerStatus).toContain(`leader ${memberOf(leader).replace('/', ' at ')} ${serves}`);
    expect(followerStatus).toMatch(/[\d.]+[KM]i of events saved/);
    expect(leaderStatus).toContain('leading 1 node');
    expect(await follower.metric('outpost_site_leader_resources', { leader: leader.nodeName })).toBe(2);
    expect(await leader.metric('outpost_site_followers')).toBe(1);
    const received = await follower.metric('outpost_site_received_bytes_total');
    expect(received).toBeGreaterThan(0);
    expect(await follower.metric('outpost_site_saved_bytes_total')).toBeGreaterThan(received);

    // The leader's trust in the node is nothing to the node's pods.
    const pod = follower.podClient({ token: await cluster.token(namespace) });
    expect((await pod.request(`${shop.services}?resourceVersion=0`)).status).toBe(403);
    await expect(pod.watch(`${shop.services}?resourceVersion=0`)).rejects.toMatchObject({ status: 403 });

    // Both hubs share Secrets among their own readers, and both nodes may read them.
    const stored = await admin.create(secret({ namespace, name: 'key' }));
    const secrets = await shop.read(client, `/api/v1/namespaces/${namespace}/secrets`);
    await secrets.reaches(await admin.patch(stored, { stringData: { key: 'new' } }));
    expect(await follower.metric('outpost_shared_readers', { resource: 'secrets' })).toBe(1);
    expect((await siteOf(follower)).leaders[0].resources).not.toContain('secrets');
    const certificate = await cluster.nodeCertificate(follower.nodeName);
    const ask = (path: string) => askAsNode(leader, certificate, path);
    expect(await ask('/api/v1/services')).toBe(200);
    for (const path of ['/api/v1/secrets', `/api/v1/namespaces/${namespace}/secrets?watch=true&resourceVersion=1`])
      expect(await ask(path)).toBe(403);
    // Only the leader may read these.
    expect(await ask('/api/v1/limitranges')).toBe(403);
    expect(leader.logs()).toContain(`${follower.nodeName} may not list and watch limitranges`);
  },
);

shopTest('a follower goes to the next leader and to the server when leaders die, and comes back', async (shop) => {
  const [first, second, follower] = await Promise.all([shop.hub(), shop.hub(), shop.hub()]);
  const flags = { 'site-leaders': [first, second].map((hub) => memberOf(hub)).join() };
  await Promise.all([first, second, follower].map((hub) => hub.start(flags)));
  const reader = await shop.read(follower.client(), shop.services, protobuf);
  await reader.reaches(await shop.changeUntil(follower, first));

  await Promise.all([first.kill(), shop.change()]);
  await reader.reaches(await shop.changeUntil(follower, second));
  await first.start();
  await reader.reaches(await shop.changeUntil(follower, first));
  await Promise.all([first.kill(), second.kill(), shop.change()]);
  await reader.reaches(await shop.changeUntil(follower));
});

shopTest('a follower leaves a leader that stalls, and comes back', async (shop) => {
  const { leader, follower } = await shop.pair();
  const reader = await shop.read(follower.client());
  await reader.reaches(await shop.changeUntil(follower, leader));

  leader.daemon.signal('SIGSTOP');
  await reader.reaches(await shop.change());
  expect(await leadersOf(follower)).toEqual([]);
  leader.daemon.signal('SIGCONT');
  await reader.reaches(await shop.changeUntil(follower, leader));
});

shopTest("a follower leaves its pool's leader while that has no uplink, and comes back", async (shop) => {
  const { namespace } = shop;
  const pool = unique('pool');
  const leader = await shop.hub({ namespace, 'nodepool-name': pool });
  // In the ConfigMap a leader has no port: all hubs of a fleet use the same.
  const follower = await shop.hub({
    namespace,
    'nodepool-name': pool,
    'multiplexer-port': leader.flags['multiplexer-port'],
  });
  const name = `leader-hub-${pool}`;
  const data = {
    leaders: `${leader.nodeName}/127.0.0.1`,
    'pool-scoped-metadata': '/v1/services,discovery.k8s.io/v1/endpointslices',
    'enable-leader-election': 'true',
    interconnectivity: 'true',
  };
  for (const hub of [leader, follower]) {
    await admin.create(node({ name: hub.nodeName, labels: { 'apps.openyurt.io/nodepool': pool } }));
    await cluster.grant(userOf(hub), [{ resources: ['configmaps'] }], namespace);
  }
  await Promise.all([leader.start(), follower.start()]);
  const reader = await shop.read(follower.client());
  const elected = await admin.create(
    configMap({ namespace, name, labels: { 'openyurt.io/configmap-name': name } }, data),
  );
  await reader.reaches(await shop.changeUntil(follower, leader));

  await cutLink(leader);
  await reader.reaches(await shop.change());
  expect((await siteOf(follower)).leaders[0]).toMatchObject({
    resources: [],
    problem: expect.stringMatching(/API server/),
  });
  await restoreLink(leader);
  await reader.reaches(await shop.changeUntil(follower, leader));

  await admin.patch(elected, { data: { 'enable-leader-election': 'false' } });
  await reader.reaches(await shop.changeUntil(follower));
  await eventually(async () => (await siteOf(leader)) === undefined);
});

shopTest('a follower with no uplink gets changes from its leader, for the readers that it had', async (shop) => {
  const { namespace } = shop;
  const { leader, follower } = await shop.pair();
  const [known, late] = await Promise.all(
    ['known', 'late'].map(async (name) => {
      await cluster.grant(accountOf(namespace, name), [{ resources: ['services'] }], namespace);
      return follower.podClient({ token: await cluster.token(namespace, name), agent: 'coredns' });
    }),
  );
  const before = await shop.read(known);
  await before.reaches(await shop.changeUntil(follower, leader));

  await cutLink(follower);
  const during = await shop.read(known);
  const changed = await shop.change();
  for (const reader of [before, during]) await reader.reaches(changed);

  await restartOffline(follower);
  const missed = await shop.change();
  const rebooted = await shop.read(known);
  if (rebooted.list.version < Number(missed.metadata.resourceVersion)) await rebooted.reaches(missed);
  await rebooted.reaches(await shop.change());
  expect((await late.request(`${shop.services}?resourceVersion=0`)).status).toBe(503);
  expect((await known.request('/api/v1/services?resourceVersion=0')).status).toBe(503);

  await restoreLink(follower);
  await rebooted.reaches(await shop.change());
});

shopTest('a follower leaves a leader that has fallen behind the server without knowing it', async (shop) => {
  const leader = await shop.hub({ 'serve-followers': true });
  await leader.start();
  const bare = new BareFollower(cluster, await cluster.nodeCertificate(unique('node')), memberOf(leader));
  try {
    const { follower, has } = bare.follow(SERVICES, 'json', 500);
    await eventually(() => follower.leader !== undefined || bare.leaders.all[0].problem !== undefined);
    leader.link.blackHole();
    const changed = await shop.change();
    await eventually(() => has(changed));
    expect(bare.leaders.all[0].problem).toBe('it has fallen behind the API server');
  } finally {
    bare.close();
  }
});
