import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { forwardKubeSvcTraffic } from '../../../filters/forwardkubesvctraffic.ts';
import { unchanged } from '../../../src/filtering/api.ts';
import {
  endpoint,
  endpointSlice,
  eventually,
  type Hub,
  issue,
  node,
  prepareHub,
  service,
  sharedCluster,
  tempDir,
  unique,
} from '../../support/index.ts';
import { encodings, grantReads, nodesOf, POOL, Reader, readerOf, slicesIn, TOPOLOGY } from './reading.ts';

const LISTEN = 'nodeport.openyurt.io/listen';
const { admin } = sharedCluster();
const [pool, neighbour, stranger] = ['pool', 'neighbour', 'stranger'].map(unique);
let hub: Hub;
let self: string;
let namespace: string;

beforeAll(async () => {
  hub = await prepareHub({ flags: { 'enable-pool-service-topology': true } });
  self = hub.nodeName;
  await grantReads(hub);
  namespace = await hub.cluster.namespace();
  const labelled = (name: string, value: string) => node({ name, labels: { [POOL]: value } });
  await admin.createAll([labelled(self, pool), labelled(neighbour, pool), labelled(stranger, 'elsewhere')]);
  await hub.start();
});
afterAll(() => hub?.close());

const setPool = (name: string, value: string | null) =>
  admin.patch(`/api/v1/nodes/${name}`, { metadata: { labels: { [POOL]: value } } });
const annotate = (target: object, key: string, value: string | null) =>
  admin.patch(target, { metadata: { annotations: { [key]: value } } });
const createService = (annotations: Record<string, string>, spec: object = {}) =>
  admin.create(service({ namespace, name: unique('svc'), annotations }, spec));

async function createBackends(topology: string | undefined, nodes: (string | undefined)[]) {
  const owner = await createService(topology ? { [TOPOLOGY]: topology } : {});
  const { name } = owner.metadata;
  const endpoints = nodes.map((at, i) => ({ ...endpoint(`10.1.0.${i + 1}`, at, { name: `pod-${i}` }), zone: `z${i}` }));
  const labels = { 'kubernetes.io/service-name': name };
  return { owner, slice: await admin.create(endpointSlice({ namespace, name: `${name}-a`, labels }, endpoints)) };
}

describe.each(encodings)('in %s', (_, accept) => {
  const proxy = () => readerOf(hub, 'kube-proxy/v1.34.3', accept);
  const direct = new Reader(admin.with({ accept }));
  const expectNodes = (slice: object, nodes: unknown[], reader = proxy()) =>
    eventually(async () => expect(nodesOf(await reader.listed(slice))).toEqual(nodes));

  describe('servicetopology', () => {
    const everywhere = () => [stranger, self, undefined, neighbour, self];

    test.each([
      ['kubernetes.io/hostname', () => [self, self]],
      ['openyurt.io/nodepool', () => [self, neighbour, self]],
      ['kubernetes.io/zone', () => [self, neighbour, self]],
      ['example.com/rack', everywhere],
      [undefined, everywhere],
    ])('with topologyKeys %s', async (topology, kept) => {
      const { slice } = await createBackends(topology, everywhere());
      await expectNodes(slice, kept());
      const real = await direct.get(slice);
      const endpoints = real.endpoints.filter(({ nodeName }: any) => kept().includes(nodeName));
      expect(await proxy().get(slice)).toEqual({ ...real, endpoints });
    });

    test('still sends a slice that it has emptied', async () => {
      await expectNodes((await createBackends('kubernetes.io/hostname', [neighbour, undefined])).slice, []);
      await expectNodes((await createBackends('openyurt.io/nodepool', [stranger])).slice, []);
    });

    test('leaves a slice that names no Service', async () => {
      const orphan = endpointSlice({ namespace, name: unique('orphan') }, [endpoint('10.1.0.1', stranger)]);
      await expectNodes(await admin.create({ ...orphan, metadata: { ...orphan.metadata, labels: {} } }), [stranger]);
    });

    test('serves its default agents and no others', async () => {
      const { slice } = await createBackends('kubernetes.io/hostname', [self, stranger]);
      for (const agent of ['cilium-agent', 'coredns', 'nginx-ingress-controller']) {
        await expectNodes(slice, [self], readerOf(hub, agent, accept));
      }
      await expectNodes(slice, [self, stranger], readerOf(hub, 'prometheus', accept));
    });

    test('filters Endpoints too, and drops a subset that is left empty', async () => {
      const { metadata } = await createService({ [TOPOLOGY]: 'kubernetes.io/hostname' });
      const at = (nodeName: string, i: number) => ({ ip: `10.1.0.${i}`, nodeName });
      const ports = (port: number) => [{ port, protocol: 'TCP' }];
      const subsets = [
        { addresses: [at(stranger, 1)], ports: ports(81) },
        {
          addresses: [at(stranger, 2), at(self, 3)],
          notReadyAddresses: [at(self, 4), at(neighbour, 5)],
          ports: ports(82),
        },
      ];
      const endpoints = { apiVersion: 'v1', kind: 'Endpoints', metadata: { namespace, name: metadata.name }, subsets };
      await admin.create(endpoints);
      const kept = { addresses: [at(self, 3)], notReadyAddresses: [at(self, 4)], ports: ports(82) };
      await eventually(async () => expect((await proxy().get(endpoints)).subsets).toEqual([kept]));
    });

    test("an open watch follows the annotation, the pool's members and the node's own label", async () => {
      const { owner, slice } = await createBackends(undefined, [self, neighbour, stranger]);
      await expectNodes(slice, [self, neighbour, stranger]);
      const path = `${slicesIn(namespace)}?fieldSelector=metadata.name%3D${slice.metadata.name}`;
      const { events } = await proxy().listAndWatch(path);
      let held = slice.metadata.resourceVersion;
      const becomes = (nodes: string[]) =>
        events.until(({ type, version, object }) => {
          expect(type).toBe('MODIFIED');
          expect(version).not.toBe(held);
          held = version;
          return nodesOf(object).join() === nodes.join();
        });

      await annotate(owner, TOPOLOGY, 'openyurt.io/nodepool');
      await becomes([self, neighbour]);
      await setPool(stranger, pool);
      await becomes([self, neighbour, stranger]);
      await setPool(stranger, 'elsewhere');
      await becomes([self, neighbour]);
      await setPool(self, 'elsewhere');
      await becomes([self, stranger]);
      await setPool(self, null);
      await becomes([self]);
      await setPool(self, pool);
      await annotate(owner, TOPOLOGY, null);
      await becomes([self, neighbour, stranger]);
      events.close();
    });
  });

  describe('discardcloudservice', () => {
    test.each([
      ['LoadBalancer', 'true', false],
      ['LoadBalancer', 'false', true],
      ['LoadBalancer', undefined, true],
      ['ClusterIP', 'true', true],
    ])('a %s Service with discard=%s is shown: %s', async (type, discard, shown) => {
      const created = await createService(discard ? { 'svc.openyurt.io/discard': discard } : {}, { type });
      expect(Boolean(await proxy().get(created))).toBe(shown);
      expect(Boolean(await proxy().listed(created))).toBe(shown);
      expect(Boolean(await readerOf(hub, 'cilium-agent', accept).get(created))).toBe(shown);
      expect(await readerOf(hub, 'kubelet', accept).get(created)).toBeDefined();
    });

    test("hides the tunnel's Service in kube-system alone", async () => {
      const name = 'x-tunnel-server-internal-svc';
      expect(await proxy().get(await admin.apply(service({ namespace: 'kube-system', name })))).toBeUndefined();
      expect(await proxy().get(await admin.apply(service({ namespace, name })))).toBeDefined();
    });
  });

  describe('nodeportisolation', () => {
    test.each([
      ['NodePort', 'POOL', true],
      ['NodePort', 'other, POOL', true],
      ['NodePort', '*', true],
      ['NodePort', '-other,*', true],
      ['NodePort', 'POOL,-POOL', true],
      ['NodePort', '-POOL,POOL', false],
      ['NodePort', '*,-POOL', false],
      ['NodePort', '-*,*', false],
      ['NodePort', '-POOL', false],
      ['NodePort', 'other', false],
      ['NodePort', '', false],
      ['NodePort', undefined, true],
      ['LoadBalancer', 'POOL', true],
      ['LoadBalancer', '-POOL', false],
      ['ClusterIP', '-POOL', true],
    ])('a %s Service with listen=%j is shown: %s', async (type, listen, shown) => {
      const annotations: any = listen === undefined ? {} : { [LISTEN]: listen.replaceAll('POOL', pool) };
      const created = await createService(annotations, { type });
      await eventually(async () => expect(Boolean(await proxy().get(created))).toBe(shown));
      await admin.delete(created);
    });

    test('a node that leaves its pool gets the Service by its open watch, and loses it on returning', async () => {
      const created = await createService({ [LISTEN]: 'other' }, { type: 'NodePort' });
      const { name } = created.metadata;
      const path = `/api/v1/namespaces/${namespace}/services?fieldSelector=metadata.name%3D${name}`;
      const { names, events } = await proxy().listAndWatch(path);
      expect(names).toEqual([]);
      await setPool(self, null);
      expect(await events.until(({ type }) => type !== 'DELETED')).toMatchObject({ type: 'ADDED', name });
      await setPool(self, pool);
      expect(await events.next()).toMatchObject({ type: 'DELETED', name });
      events.close();
      await admin.delete(created);
    });
  });
});

test('offline, also after a restart, the filters give the same output', async () => {
  const { slice } = await createBackends('openyurt.io/nodepool', [self, neighbour, stranger]);
  const hidden = await createService({ [LISTEN]: 'other' }, { type: 'NodePort' });
  const proxy = readerOf(hub, 'kube-proxy');
  const check = async () => {
    const { items } = await proxy.list(slicesIn(namespace));
    expect(nodesOf(items.find(({ metadata }) => metadata.name === slice.metadata.name))).toEqual([self, neighbour]);
    expect((await proxy.list(`/api/v1/namespaces/${namespace}/services`)).names).not.toContain(hidden.metadata.name);
  };
  await eventually(check);
  await hub.stop();
  hub.link.refuse();
  // It would leave out the neighbour, which is no peer.
  await hub.start({ 'disabled-resource-filters': 'siteendpoints' });
  await check();
  await hub.link.restore();
});

test('--nodepool-name beats the label, and pools count only with --enable-pool-service-topology', async () => {
  await hub.restart({ 'nodepool-name': 'named', 'enable-pool-service-topology': false });
  const proxy = readerOf(hub, 'kube-proxy');
  expect(await proxy.get(await createService({ [LISTEN]: 'named' }, { type: 'NodePort' }))).toBeDefined();
  expect(await proxy.get(await createService({ [LISTEN]: pool }, { type: 'NodePort' }))).toBeUndefined();
  const pooled = await createBackends('openyurt.io/nodepool', [self, stranger]);
  const local = await createBackends('kubernetes.io/hostname', [self, stranger]);
  await eventually(async () => expect(nodesOf(await proxy.get(local.slice))).toEqual([self]));
  expect(nodesOf(await proxy.get(pooled.slice))).toEqual([self, stranger]);
});

describe('forwardkubesvctraffic', () => {
  const path = `${slicesIn('default')}/kubernetes`;

  beforeAll(async () => {
    await eventually(() => admin.get(path));
    const { cert, key } = await issue(hub.cluster.authority, 'hub', { hosts: ['127.0.0.1'] });
    const file = join(tempDir(), 'hub.pem');
    writeFileSync(file, cert + key);
    await hub.restart({ 'tls-cert-file': file, 'enabled-resource-filters': 'forwardkubesvctraffic' });
  });

  test.each(encodings)(
    'in %s, makes the hub the one endpoint of default/kubernetes, and of no other',
    async (_, accept) => {
      const [proxy, direct] = [readerOf(hub, 'kube-proxy', accept), new Reader(admin.with({ accept }))];
      const real = await direct.get(path);
      expect(await proxy.get(path)).toEqual({
        ...real,
        endpoints: [{ addresses: ['127.0.0.1'], conditions: { ready: true } }],
        ports: [{ ...real.ports[0], name: 'https', port: hub.flags['proxy-secure-port'] }],
      });
      const other = await admin.apply(endpointSlice({ namespace, name: 'kubernetes', labels: { env: 'default' } }));
      expect(await proxy.get(other)).toEqual(await direct.get(other));
    },
  );

  test('leaves the slice of another address family, and does nothing while the hub has no certificate for the Service', async () => {
    const real = await admin.get(path);
    const flags = { 'tls-cert-file': undefined, 'enabled-resource-filters': undefined, 'serving-cert': 'cluster' };
    await hub.restart(flags);
    expect(await hub.client({ agent: 'kube-proxy' }).get(path)).toEqual(real);
    const context: any = { hub: { host: 'fd00::2:1', port: 10268 } };
    expect(forwardKubeSvcTraffic.rewrite(real, context, real)).toBe(unchanged);
  });
});
