import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { siteEndpoints } from '../../../filters/siteendpoints.ts';
import { Notifier } from '../../../src/base/notifier.ts';
import { unchanged } from '../../../src/filtering/api.ts';
import { OutageTracker } from '../../../src/pods/outage.ts';
import { RawObject } from '../../../src/wire/raw-object.ts';

// Minutes of an outage pass here at once. test/node/site.test.ts has the same with real nodes.

let link: Notifier & { online: boolean };
let held: Map<string, any>;
let tracker: OutageTracker;
let version = 0;

const clock = { now: () => Date.now(), date: () => Date.now() };
const boot = () => (tracker = new OutageTracker('here', { table: () => held }, link, clock));
const seconds = (count: number) => jest.advanceTimersByTime(1000 * count);

function setLink(online: boolean) {
  link.online = online;
  link.notify();
}

/** Passes a slice of the Service `web`, with one endpoint on each node, and returns the nodes that are shown as ready. */
function shown(nodes: Record<string, boolean | 'terminating'>, name = 'web') {
  const endpoints = Object.entries(nodes).map(([nodeName, state]) => ({
    addresses: ['10.0.0.1'],
    nodeName,
    conditions: { ready: state === true, terminating: state === 'terminating' },
    targetRef: { name: nodeName, uid: nodeName },
  }));
  const labels = { 'kubernetes.io/service-name': 'web' };
  const metadata = { namespace: 'shop', name, labels, resourceVersion: String(++version) };
  const slice = { apiVersion: 'discovery.k8s.io/v1', kind: 'EndpointSlice', metadata, endpoints };
  const object = new RawObject('json', Buffer.from(JSON.stringify(slice)));
  tracker.noticed(object);
  jest.advanceTimersByTime(50);
  const context: any = { hub: { nodeName: 'here' }, outage: tracker.current, peerPods: new Map() };
  const result: any = tracker.current ? siteEndpoints.rewrite(slice as any, context, object) : unchanged;
  return (result === unchanged ? slice : result).endpoints.flatMap((it: any) =>
    it.conditions.ready ? it.nodeName : [],
  );
}

beforeEach(() => {
  jest.useFakeTimers();
  link = Object.assign(new Notifier(), { online: true });
  held = new Map();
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
