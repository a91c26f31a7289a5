import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { poolLabel } from '../../support/controller.ts';
import {
  configMap,
  endpoint,
  endpointSlice,
  eventually,
  freePort,
  type Hub,
  outpost,
  pathOf,
  pod,
  prepareHub,
  protobuf,
  sharedCluster,
  unique,
} from '../../support/index.ts';
import { type Events, grantReads, readerOf, slicesIn } from '../filtering/reading.ts';

const cluster = sharedCluster();
const { admin } = cluster;
/** `here` is given its peers by address, and `there` finds them in its pool's roster. */
let here: Hub;
let there: Hub;
let namespace: string;
let roster: any;
let pods: Record<'local' | 'near' | 'far', any>;
let events: Events;

const [LOCAL, NEAR, FAR] = ['10.1.0.1', '10.2.0.1', '10.9.0.1'];
const addressOf = (hub: Hub) => `127.0.0.1:${hub.flags['multiplexer-port']}`;
const siteOf = async (hub: Hub) => (await hub.admin('/v1/status')).json().site;
const readyIn = ({ endpoints }: any) =>
  (endpoints ?? []).flatMap(({ addresses, conditions }: any) => (conditions.ready ? addresses : []));
const missedBy = async ({ nodeName }: Hub) =>
  (await admin.get(`/api/v1/nodes/${nodeName}`)).metadata.annotations?.['outpost/missed-peers'];

/** By Service, the ready addresses that a reader on `here` is shown. */
async function shown(agent = 'kube-proxy') {
  const { items } = await readerOf(here, agent).list(slicesIn(namespace));
  return Object.fromEntries(items.map((slice) => [slice.metadata.name, readyIn(slice)]));
}

/** As kubelet's status manager does it: a get, then a patch. */
async function report(hub: Hub, about: any, ip: string, ready = 'True') {
  const client = hub.client({ accept: protobuf });
  await client.request(pathOf(about));
  const headers = { 'content-type': 'application/strategic-merge-patch+json' };
  const podIPs = [{ ip }, { $patch: 'replace' }];
  const status = { podIP: ip, podIPs, conditions: [{ type: 'Ready', status: ready }] };
  const body = { metadata: { uid: about.metadata.uid }, status };
  await client.request(`${pathOf(about)}/status`, { method: 'PATCH', headers, body });
}

const heard = (hub: Hub, peer: Hub) =>
  eventually(async () => expect((await siteOf(hub)).peers).toMatchObject([{ name: peer.nodeName, state: 'live' }]));

beforeAll(async () => {
  namespace = await cluster.namespace();
  const prepare = async () =>
    prepareHub({ flags: { namespace, 'node-ip': '127.0.0.1', 'multiplexer-port': await freePort() } });
  [here, there] = await Promise.all([prepare(), prepare()]);
  const pool = unique('shop');
  for (const hub of [here, there]) {
    await admin.create({
      apiVersion: 'v1',
      kind: 'Node',
      metadata: { name: hub.nodeName, labels: { [poolLabel]: pool } },
    });
    await grantReads(hub);
  }
  const nodes = [here, there].map((hub) => `${hub.nodeName}/${addressOf(hub)}`).join(',');
  roster = await admin.create(configMap({ namespace, name: `outpost-site-${pool}` }, { nodes }));

  const place = (name: string, nodeName: string) => admin.create(pod({ namespace, name }, { nodeName }));
  pods = {
    local: await place('local', here.nodeName),
    near: await place('near', there.nodeName),
    far: await place('far', 'another-shop'),
  };
  const [local, near, far] = Object.values(pods).map(({ spec, metadata }, index) =>
    endpoint([LOCAL, NEAR, FAR][index], spec.nodeName, metadata),
  );
  await admin.createAll([
    endpointSlice({ namespace, name: 'web' }, [local, near, far]),
    endpointSlice({ namespace, name: 'headless', labels: { 'service.kubernetes.io/headless': '' } }, [local, far]),
    endpointSlice({ namespace, name: 'neighbours' }, [near]),
    endpointSlice({ namespace, name: 'remote' }, [far]),
  ]);

  await Promise.all([here.start({ 'site-peers': [here, there].map(addressOf).join(',') }), there.start()]);
  await report(there, pods.near, NEAR);
  await there.client().request(pathOf(pods.far));
  events = (await readerOf(here, 'kube-proxy', protobuf).listAndWatch(slicesIn(namespace))).events;
  await Promise.all([shown(), shown('coredns')]);
});
afterAll(() => Promise.all([here?.close(), there?.close()]));

test("hubs find each other by address and by their pool's roster, and say so", async () => {
  await Promise.all([heard(here, there), heard(there, here)]);
  expect(await here.metric('outpost_site_peer_live', { peer: there.nodeName })).toBe(1);
  const { stdout } = await outpost(['status', `--serve-port=${here.flags['serve-port']}`]);
  expect(stdout).toContain(`peer ${there.nodeName} at ${addressOf(there)} is live`);
});

test('online, every endpoint is served', async () => {
  expect(await shown()).toEqual({ web: [LOCAL, NEAR, FAR], headless: [LOCAL, FAR], neighbours: [NEAR], remote: [FAR] });
});

describe('with the uplink down', () => {
  const nextOf = (service: string, addresses: string[]) =>
    events.until(({ name, object }) => name === service && `${readyIn(object)}` === `${addresses}`);

  test("a peer's new address and readiness reach open watches", async () => {
    for (const hub of [here, there]) hub.link.refuse();
    await report(there, pods.near, '10.2.0.2');
    await nextOf('neighbours', ['10.2.0.2']);
    await report(there, pods.near, '10.2.0.2', 'False');
    await nextOf('neighbours', []);
  });

  test('a peer is believed only about its own pods, and never that one has an address of this machine', async () => {
    await report(there, pods.far, '10.2.0.66');
    await report(there, pods.local, '10.2.0.67');
    await report(there, pods.near, '127.0.0.1');
    await eventually(async () => expect((await siteOf(here)).peers[0].pods).toBe(3));
    await eventually(async () => expect((await shown()).neighbours).toEqual([NEAR]));
    expect(await shown()).toMatchObject({ headless: [LOCAL, FAR], remote: [FAR] });
  });

  test('after a power cut of both, the site serves what it can, and headless Services stay whole', async () => {
    await Promise.all([here.restart(), there.restart()]);
    await report(there, pods.near, '10.2.0.3');
    const expected = { web: [LOCAL, '10.2.0.3'], headless: [LOCAL, FAR], neighbours: ['10.2.0.3'], remote: [FAR] };
    await eventually(async () => expect(await shown()).toEqual(expected));
    expect(await shown('coredns')).toEqual(expected);
    expect(here.logs() + there.logs()).not.toContain('refused a caller');
  });

  test("a silent peer loses its endpoints, unless they are a Service's last", async () => {
    await there.kill();
    await eventually(async () => expect((await shown()).web).toEqual([LOCAL]));
    expect((await shown()).neighbours).toHaveLength(1);
    expect(await here.metric('outpost_site_peer_live')).toBe(0);
  });
});

test('a hub that is online tells the cluster which peer it misses, until that is back', async () => {
  expect(await missedBy(here)).toBeUndefined();
  for (const hub of [here, there]) hub.link.restore();
  await eventually(async () => expect(await missedBy(here)).toBe(there.nodeName));
  await there.start();
  await eventually(async () => expect(await missedBy(here)).toBeUndefined());
});

test('a hub whose roster is deleted closes its port', async () => {
  await heard(there, here);
  await admin.delete(roster);
  await eventually(async () => expect(await siteOf(there)).toBeUndefined());
  await eventually(async () => expect((await siteOf(here)).peers[0].problem).toContain('ECONNREFUSED'));
});
