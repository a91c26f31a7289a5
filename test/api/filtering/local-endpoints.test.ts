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
  tempDir,
} from '../../support/index.ts';
import { type Events, encodings, grantReads, readerOf, slicesIn } from './reading.ts';

const { admin } = sharedCluster();
let hub: Hub;
let namespace: string;
let web: any;
let late: any;
let watches: Events[];
let lastState: string;

const states = ({ endpoints }: any) =>
  (endpoints ?? []).map(({ addresses, conditions }: any) => `${addresses} ${conditions.ready ? 'ready' : 'unready'}`);
const far = '10.2.0.9 ready';
const ready = (status: string) => ({ conditions: [{ type: 'Ready', status }] });

/** As kubelet's status manager does it: a get, then a patch of the difference, if there is any. */
async function report(status?: object, client: Client = hub.client({ accept: protobuf }), about = web) {
  await client.request(pathOf(about));
  const headers = { 'content-type': 'application/strategic-merge-patch+json' };
  const body = { metadata: { uid: about.metadata.uid }, status };
  return status && (await client.request(`${pathOf(about)}/status`, { method: 'PATCH', headers, body })).status;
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

/** The next change of the Service `web`, on each watch. */
async function expectNext(state: string) {
  for (const events of watches) {
    const isNews = ({ name, object }: any) => name === 'web' && states(object)[0] !== lastState;
    expect(states((await events.until(isNews)).object)).toEqual([state, far]);
  }
  lastState = state;
}

const seen = async (name: string, agent = 'kube-proxy') =>
  states((await readerOf(hub, agent).list(slicesIn(namespace))).items.find(({ metadata }) => metadata.name === name));

beforeAll(async () => {
  // test/api/site has it together with siteendpoints, which would leave out the far endpoint.
  hub = await startHub({ flags: { 'disabled-resource-filters': 'siteendpoints' } });
  await grantReads(hub);
  namespace = await hub.cluster.namespace();
  web = await admin.create(pod({ namespace, name: 'web' }, { nodeName: hub.nodeName }));
  await admin.create(service({ namespace, name: 'peers' }, { publishNotReadyAddresses: true }));
  await Promise.all(['web', 'peers'].map((name) => setSlice(name, '10.1.0.1', true)));
  expect(await report({ podIP: '10.1.0.1', podIPs: [{ ip: '10.1.0.1' }], ...ready('True') })).toBe(200);
  await report();

  // As the EndpointSlice controller leaves them while a pod has no IP.
  late = await admin.create(pod({ namespace, name: 'late', labels: { app: 'late' } }, { nodeName: hub.nodeName }));
  await report(undefined, undefined, late);
  const selecting = { selector: { app: 'late' }, ports: [{ name: 'http', port: 80, targetPort: 'http' }] };
  const remote = [endpoint('10.2.0.9', 'far', { namespace, name: 'far' })];
  const empty = (name: string) => ({ ...endpointSlice({ namespace, name }, []), ports: [] });
  await admin.createAll([
    ...['alone', 'among', 'apart'].map((name) => service({ namespace, name }, selecting)),
    service({ namespace, name: 'unrelated' }),
    ...['alone', 'unrelated'].map(empty),
    endpointSlice({ namespace, name: 'among' }, remote),
    { ...endpointSlice({ namespace, name: 'apart' }, remote), ports: [{ name: 'http', port: 9090 }] },
  ]);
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

  test('a pod that the cluster knew without an IP joins the slices of its Services that have its ports, or none', async () => {
    await report({ podIP: '10.1.7.2', podIPs: [{ ip: '10.1.7.2' }], ...ready('True') }, undefined, late);
    for (const events of watches) {
      const { object } = await events.until(({ name }) => name === 'alone');
      expect(object.ports).toEqual([{ name: 'http', protocol: 'TCP', port: 8080 }]);
      expect(object.endpoints).toEqual([
        { ...endpoint('10.1.7.2', hub.nodeName, late.metadata), conditions: { ready: true, serving: true } },
      ]);
    }
    const others = await Promise.all(['among', 'apart', 'unrelated'].map((name) => seen(name)));
    expect(others).toEqual([[far, '10.1.7.2 ready'], [far], []]);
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
    if (name === 'web') expect(states(object)).toEqual(['10.1.7.1 ready', far]);
    return name === 'web' && version === metadata.resourceVersion;
  });

  await Promise.all(['web', 'peers'].map((name) => setSlice(name, '10.1.7.1', true)));
  const listed = [endpoint('10.1.7.2', hub.nodeName, late.metadata)];
  await Promise.all(['alone', 'among'].map((name) => admin.apply(endpointSlice({ namespace, name }, listed))));
  await eventually(async () => !(await hub.admin('/v1/status')).json().filtering.correctingEndpoints);
  await setSlice('web', '10.1.7.1', false);
  await events.until(({ object }) => states(object)[0] === '10.1.7.1 unready');
  events.close();
});

test("kubelet is heard where no other filter names pods, and believed while the node's certificate has expired", async () => {
  await setSlice('web', '10.1.0.1', true);
  await report(ready('True'));
  const { cluster, nodeName, link } = hub;
  const expired = await cluster.nodeCertificate(nodeName, { notAfter: new Date(Date.now() - 60_000) });
  const kubeconfig = cluster.kubeconfig(expired, link.url);
  await hub.restart({ kubeconfig, 'root-dir': tempDir('hub'), 'disabled-resource-filters': 'serviceenv' });
  const slices = [{ apiGroups: ['discovery.k8s.io'], resources: ['endpointslices'] }];
  await cluster.grant(`system:serviceaccount:${namespace}:default`, slices, namespace);
  const proxy = readerOf(hub, 'kube-proxy');
  proxy.client.options.token = await cluster.token(namespace);
  const { events } = await proxy.listAndWatch(slicesIn(namespace));

  expect(await report(moveTo('10.1.8.1', '10.1.0.1'))).toBe(503);
  expect(states((await events.until(({ name }) => name === 'web')).object)).toEqual(['10.1.8.1 ready', far]);
  expect((await hub.admin('/v1/status')).json().link.online).toBe(true);
  events.close();
});
