import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import {
  type Client,
  endpoint,
  endpointSlice,
  eventually,
  type Hub,
  pathOf,
  pod,
  protobuf,
  service,
  sharedCluster,
  startHub,
} from '../../support/index.ts';
import { type Events, encodings, grantReads, readerOf, slicesIn } from './reading.ts';

const { admin } = sharedCluster();
let hub: Hub;
let namespace: string;
let web: any;
let watches: Events[];

const states = ({ endpoints }: any) =>
  endpoints.map(({ addresses, conditions }: any) => `${addresses} ${conditions.ready ? 'ready' : 'unready'}`);
const far = '10.2.0.9 ready';
const ready = (status: string) => ({ conditions: [{ type: 'Ready', status }] });

/** As kubelet's status manager does it: a get, then a patch of the difference, if there is any. */
async function report(status?: object, client: Client = hub.client({ accept: protobuf })) {
  await client.request(pathOf(web));
  const headers = { 'content-type': 'application/strategic-merge-patch+json' };
  const body = { metadata: { uid: web.metadata.uid }, status };
  return status && (await client.request(`${pathOf(web)}/status`, { method: 'PATCH', headers, body })).status;
}

function moveTo(ip: string, old: string) {
  return { podIP: ip, '$setElementOrder/podIPs': [{ ip }], podIPs: [{ ip: old, $patch: 'delete' }, { ip }] };
}

function setSlice(name: string, address: string, isReady: boolean) {
  const local = endpoint(address, hub.nodeName, web.metadata);
  const conditions = { ready: isReady, serving: isReady, terminating: false };
  const remote = endpoint('10.2.0.9', 'far', { namespace, name: 'far' });
  return admin.apply(endpointSlice({ namespace, name }, [{ ...local, conditions }, remote]));
}

/** The next event about the Service `web`, on each watch. */
async function expectNext(state: string) {
  for (const events of watches) {
    expect(states((await events.until(({ name }) => name === 'web')).object)).toEqual([state, far]);
  }
}

const seen = async (name: string, agent = 'kube-proxy') =>
  states((await readerOf(hub, agent).list(slicesIn(namespace))).items.find(({ metadata }) => metadata.name === name));

beforeAll(async () => {
  hub = await startHub();
  await grantReads(hub);
  namespace = await hub.cluster.namespace();
  web = await admin.create(pod({ namespace, name: 'web' }, { nodeName: hub.nodeName }));
  await admin.create(service({ namespace, name: 'peers' }, { publishNotReadyAddresses: true }));
  await Promise.all(['web', 'peers'].map((name) => setSlice(name, '10.1.0.1', true)));
  expect(await report({ podIP: '10.1.0.1', podIPs: [{ ip: '10.1.0.1' }], ...ready('True') })).toBe(200);
  await report();
  const open = async ([, accept]: string[]) => readerOf(hub, 'kube-proxy', accept).listAndWatch(slicesIn(namespace));
  watches = (await Promise.all(encodings.map(open))).map(({ events }) => events);
  await seen('web', 'coredns');
});
afterAll(() => hub?.close());

test("online, the cluster's word stands", async () => {
  await setSlice('web', '10.1.0.1', false);
  await expectNext('10.1.0.1 unready');
  await setSlice('web', '10.1.0.1', true);
  await expectNext('10.1.0.1 ready');
});

describe('during an outage', () => {
  beforeAll(() => hub.link.refuse());

  test('a refused patch corrects open watches, but not the readiness of a Service that ignores it', async () => {
    expect(await report({ ...moveTo('10.1.7.1', '10.1.0.1'), ...ready('False') })).toBe(503);
    await expectNext('10.1.7.1 unready');
    expect(await seen('peers', 'coredns')).toEqual(['10.1.7.1 ready', far]);
  });

  test('what a patch leaves out is as kubelet has just read it', async () => {
    await report(moveTo('10.1.7.1', '10.1.0.1'));
    await expectNext('10.1.7.1 ready');
  });

  test('a get that no patch follows means that the cached pod is right', async () => {
    await report();
    await expectNext('10.1.0.1 ready');
    await report(moveTo('10.1.7.1', '10.1.0.1'));
    await expectNext('10.1.7.1 ready');
  });

  test("a caller that only bears kubelet's User-Agent is not believed", async () => {
    await report(moveTo('10.6.6.6', '10.1.0.1'), hub.client({ token: await hub.cluster.token(namespace) }));
    expect(await seen('web')).toEqual(['10.1.7.1 ready', far]);
  });

  test('a restart of the hub forgets nothing', async () => {
    await hub.restart();
    expect(await seen('web')).toEqual(['10.1.7.1 ready', far]);
  });
});

test('after the outage the corrections last until the cluster agrees, and no longer', async () => {
  await setSlice('web', '10.1.0.1', false);
  const { events } = await readerOf(hub, 'kube-proxy').listAndWatch(slicesIn(namespace));
  await hub.link.restore();
  const { metadata } = await setSlice('web', '10.1.0.2', false);
  await events.until(({ name, version, object }) => {
    expect(states(object)).toEqual(['10.1.7.1 ready', far]);
    return name === 'web' && version === metadata.resourceVersion;
  });

  await Promise.all(['web', 'peers'].map((name) => setSlice(name, '10.1.7.1', true)));
  await eventually(async () => !(await hub.admin('/v1/status')).json().filtering.correctingEndpoints);
  await setSlice('web', '10.1.7.1', false);
  await events.until(({ object }) => states(object)[0] === '10.1.7.1 unready');
  events.close();
});
