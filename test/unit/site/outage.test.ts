import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { siteEndpoints } from '../../../filters/siteendpoints.ts';
import { Notifier } from '../../../src/base/notifier.ts';
import { SILENT } from '../../../src/base/telemetry.ts';
import { unchanged } from '../../../src/filtering/api.ts';
import { Filtering } from '../../../src/filtering/filtering.ts';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { OutageTracker } from '../../../src/pods/outage.ts';
import { Site } from '../../../src/site/site.ts';
import { NO_TABLES, Table } from '../../../src/store/table.ts';
import { ListBody } from '../../../src/wire/list.ts';
import { RawObject } from '../../../src/wire/raw-object.ts';

// Minutes of an outage pass here at once. test/node/site.test.ts has the same with real nodes.

let link: Notifier & { online: boolean };
let held: Table<any>;
let tracker: OutageTracker;
let version = 0;
const services = new Map();

const clock = { now: () => Date.now(), date: () => Date.now() };
const boot = () => (tracker = new OutageTracker('here', { table: () => held }, link, clock));
const seconds = (count: number) => jest.advanceTimersByTime(1000 * count);

function setLink(online: boolean) {
  link.online = online;
  link.notify();
}

/** Passes a slice of the Service `web`, with one endpoint on each node, and returns the nodes that are shown as ready. */
function shown(nodes: Record<string, boolean | 'terminating' | 'published'>, name = 'web', more = {}) {
  const endpoints = Object.entries(nodes).map(([nodeName, state]) => ({
    addresses: ['10.0.0.1'],
    nodeName,
    conditions: {
      ready: state === true || state === 'published',
      serving: state === true,
      terminating: state === 'terminating',
    },
    targetRef: { name: nodeName, uid: nodeName },
  }));
  const labels = { 'kubernetes.io/service-name': 'web', ...more };
  const metadata = { namespace: 'shop', name, labels, resourceVersion: String(++version) };
  const slice = { apiVersion: 'discovery.k8s.io/v1', kind: 'EndpointSlice', metadata, endpoints };
  const object = new RawObject('json', Buffer.from(JSON.stringify(slice)));
  tracker.noticed(object);
  jest.advanceTimersByTime(50);
  const context: any = { hub: { nodeName: 'here' }, outage: tracker.current, peerPods: new Map(), services };
  const result: any = tracker.current ? siteEndpoints.rewrite(slice as any, context, object) : unchanged;
  return (result === unchanged ? slice : result).endpoints.flatMap((it: any) =>
    it.conditions.ready ? it.nodeName : [],
  );
}

/** It has no certificate, so it calls nobody. `sent` gets the bodies of its requests to the server. */
function startSite(sitePeers: object[], tables = NO_TABLES, sent: string[] = []) {
  const settings = { nodeName: 'here', nodeIp: '127.0.0.1', multiplexerPort: 0, sitePeers, siteLeaders: [] };
  const options: any = { ...settings, credentials: { certificate() {} }, log: SILENT, clock };
  const upstream: any = { nodeLink: link, send: ({ body }: any) => new Promise(() => sent.push(String(body))) };
  const site = new Site(options, { tables, upstream, reported: undefined, outage: tracker });
  site.start(undefined);
  return site;
}

beforeEach(() => {
  jest.useFakeTimers();
  link = Object.assign(new Notifier(), { online: true });
  services.clear();
  held = new Table(() => {});
  boot();
  seconds(10);
});
afterEach(() => {
  tracker.close();
  jest.useRealTimers();
});

test('other sites are left out from ten seconds into an outage until the link has been steady for a minute', () => {
  const slice = { here: true, far: true };
  setLink(false);
  seconds(9);
  expect(shown(slice)).toEqual(['here', 'far']);
  seconds(1);
  expect(shown(slice)).toEqual(['here']);
  setLink(true);
  seconds(59);
  expect(shown(slice)).toEqual(['here']);
  seconds(1);
  expect(shown(slice)).toEqual(['here', 'far']);
  expect(jest.getTimerCount()).toBe(0);
});

test("a Service's slices count together, and one with nothing ready on the site keeps its other endpoints", () => {
  setLink(false);
  seconds(10);
  expect(shown({ here: false }, 'web-1')).toEqual([]);
  expect(shown({ far: true }, 'web-2')).toEqual(['far']);
  expect(shown({ here: true }, 'web-1')).toEqual(['here']);
  expect(shown({ far: true }, 'web-2')).toEqual([]);
});

test("a neighbour's endpoint is held through a blip and a reboot, and let go once the link is steady", () => {
  setLink(false);
  shown({ neighbour: true, never: false });
  setLink(true);
  expect(shown({ neighbour: false, never: false })).toEqual(['neighbour']);
  setLink(false);
  seconds(3600);
  tracker.close();
  boot();
  expect(shown({ neighbour: false, never: false })).toEqual(['neighbour']);
  setLink(true);
  seconds(60);
  expect(shown({ neighbour: false, never: false })).toEqual([]);
  expect(held.size).toBe(0);
});

test('an endpoint is not held if it terminates, or if another serves', () => {
  setLink(false);
  shown({ a: true, b: true });
  setLink(true);
  expect(shown({ a: false, b: true })).toEqual(['b']);
  expect(shown({ a: 'terminating', b: 'terminating' })).toEqual([]);
});

test('nor if another slice of its Service serves', () => {
  setLink(false);
  shown({ a: true }, 'web-1');
  shown({ b: true }, 'web-2');
  setLink(true);
  expect(shown({ a: false }, 'web-1')).toEqual([]);
});

test('an endpoint that became ready between two cuts is held after the second', () => {
  setLink(false);
  shown({ old: true });
  setLink(true);
  shown({ young: true });
  setLink(false);
  setLink(true);
  expect(shown({ young: false })).toEqual(['young']);
});

test('a silent peer gives way to the site, but not to endpoints that are out of reach', () => {
  tracker.setPeers(new Set(), new Set(['peer']));
  setLink(false);
  seconds(10);
  expect(shown({ here: true, peer: true, far: true })).toEqual(['here']);
  expect(shown({ peer: true, far: true })).toEqual(['peer', 'far']);
});

test('a headless Service that publishes unready addresses goes on naming a silent peer', () => {
  const members = () => shown({ here: true, peer: true }, 'web', { 'service.kubernetes.io/headless': '' });
  tracker.setPeers(new Set(), new Set(['peer']));
  setLink(false);
  expect(members()).toEqual(['here']);
  services.set('shop/web', { publishesNotReady: true });
  expect(members()).toEqual(['here', 'peer']);
});

test('an endpoint that is published while it does not serve displaces no other', () => {
  setLink(false);
  seconds(10);
  setLink(true);
  expect(shown({ here: 'published', far: true })).toEqual(['here', 'far']);
});

test('what a store that opens late has held is let go like the rest, and not kept for the next outage', () => {
  held.restore('shop/web', ['old']);
  held.announceRestore(new Map(held));
  seconds(60);
  setLink(false);
  shown({ young: true });
  expect(shown({ young: false })).toEqual(['young']);
});

test("other sites' churn after a reconnect publishes nothing", () => {
  setLink(false);
  shown({ a: true, b: true });
  setLink(true);
  const { current } = tracker;
  shown({ a: true, b: false });
  expect(tracker.current).toBe(current);
});

test('a slice that was deleted in a gap of the watch does not go on displacing its siblings', async () => {
  setLink(false);
  seconds(10);
  shown({ here: true }, 'web-1');
  expect(shown({ far: true }, 'web-2')).toEqual([]);
  setLink(true);
  const selection = [{ filter: siteEndpoints as any, enabled: true, agents: ['outpost'] }];
  const filtering = new Filtering({ selection, hub: { nodeName: 'here' } as any, outage: tracker, log: SILENT, clock });
  const head = { type: { apiVersion: 'v1', kind: 'List' }, resourceVersion: '99', continue: '' };
  const list = filtering.stage(async ({ verb }) => {
    if (verb === 'watch') return new Promise(() => {});
    return { status: 200, headers: { 'content-type': 'application/json' }, body: ListBody.of('json', head, []) };
  });
  const { signal } = new AbortController();
  const { body } = await list(ownRequest('GET', '/apis/discovery.k8s.io/v1/endpointslices', { signal }));
  await (body as ListBody).read(() => {});
  filtering.close();
  expect(shown({ far: true }, 'web-2')).toEqual(['far']);
});

test('a peer that was never heard, as behind a firewall or before its upgrade, keeps its endpoints', () => {
  const site = startSite([{ name: 'peer', host: '127.0.0.1', port: 0 }]);
  seconds(15);
  expect(site.report()?.peers).toMatchObject([{ state: 'silent' }]);
  site.close();
  setLink(false);
  expect(shown({ peer: true, far: true })).toEqual(['peer', 'far']);
});

test('a hub without peers runs no timer and sends nothing, except to take back what an earlier run missed', () => {
  const sent: string[] = [];
  const alone = startSite([], NO_TABLES, sent);
  expect([alone.report(), jest.getTimerCount(), sent]).toEqual([undefined, 0, []]);
  const known = new Map([['10.0.0.2:10269', { name: 'peer', heard: true }]]);
  startSite([], { table: (name): any => (name === 'site-peers' ? known : new Map()) }, sent).close();
  expect(sent).toEqual([expect.stringContaining('"outpost/missed-peers":null')]);
});

test('a peer that is listed twice has one series in the metrics', () => {
  const site = startSite([0, 1].map((port) => ({ name: 'peer', host: '127.0.0.1', port })));
  site.close();
  expect(JSON.stringify(site.metrics()[0]).match(/"peer":"peer"/g)).toHaveLength(1);
});
