import { copyFileSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import {
  configMap,
  eventually,
  type Hub,
  injectedEnv,
  outpost,
  pathOf,
  pod,
  prepareHub,
  projectRoot,
  protobuf,
  secret,
  service,
  sharedCluster,
  tempDir,
  unique,
} from '../../support/index.ts';
import { envOf, grantReads, readerOf } from './reading.ts';

const { admin } = sharedCluster();
const group = `${unique('shop')}.example`;
const dir = tempDir('filters');
const example = (name: string) => join(projectRoot, 'config/filters', name);
const files = { config: join(dir, 'outpost.yaml'), mirror: join(dir, 'mirror.js'), own: join(dir, 'own.mjs') };
const flags = { config: files.config, 'filter-module': [files.mirror, files.own] };
let hub: Hub;
let namespace: string;

const module = `
import { defineFilter, hidden, unchanged } from 'kube-outpost/filter';
export const tills = defineFilter({
  name: 'tills', resources: ['tills.${group}'], agents: ['*'],
  rewrite: (till, { hub }) => till.spec.closed ? hidden : { ...till, spec: { ...till.spec, node: hub.nodeName } },
});
export const witness = defineFilter({
  name: 'witness', resources: ['pods'], agents: ['kubelet'], before: 'serviceenv', onlyIfContains: ['_SERVICE_HOST'],
  rewrite(pod) { pod.metadata.labels.saw = pod.spec.containers[0].env[2].value; return pod; },
});
export const fragile = defineFilter({
  name: 'fragile', resources: ['configmaps', 'secrets'], agents: ['shop'],
  rewrite(object) {
    if (!object.data.json) return unchanged;
    object.data.touched = 'eWVz';
    JSON.parse(object.data.json);
    return object;
  },
});`;

const rules = `
  - name: local-database
    resource: configmaps
    agents: [shop]
    fieldSelector: metadata.name=database
    patch:
      - {op: test, path: /data/host, value: db.cloud.example}
      - {op: replace, path: /data/host, value: db.site.example}
filter-agents:
  local-database: [Warehouse]
`;

beforeAll(async () => {
  copyFileSync(example('registry-mirror.js'), files.mirror);
  writeFileSync(files.own, module);
  writeFileSync(files.config, readFileSync(example('hide-services.yaml'), 'utf8') + rules);
  hub = await prepareHub({ flags });
  namespace = await hub.cluster.namespace();
  await grantReads(hub);
  const more = [{ apiGroups: [group], resources: ['tills'], verbs: ['*'] }, { resources: ['secrets'] }];
  await hub.cluster.grant(`system:node:${hub.nodeName}`, more, namespace);
  await hub.start();
});
afterAll(() => hub?.close());

test('the registry mirror rewrites images for a kubelet that prefers protobuf', async () => {
  const images = {
    'nginx:1.27': 'mirror.example:5000/docker/library/nginx:1.27',
    'grafana/loki': 'mirror.example:5000/docker/grafana/loki',
    'registry.k8s.io/pause:3.10': 'mirror.example:5000/k8s/pause:3.10',
    'quay.io/cilium/cilium': 'quay.io/cilium/cilium',
    'localhost/app': 'localhost/app',
  };
  const containers = Object.keys(images).map((image, i) => ({ name: `c${i}`, image }));
  const kubelet = readerOf(hub, 'kubelet', `${protobuf}, application/json`);
  const { events } = await kubelet.listAndWatch(`/api/v1/namespaces/${namespace}/pods`);
  const created = await admin.create(pod({ namespace, name: 'images' }, { containers }));
  for (const seen of [(await events.next()).object, await kubelet.listed(created)]) {
    expect(seen.spec.containers.map(({ image }: any) => image)).toEqual(Object.values(images));
  }
  events.close();
});

test('a module runs in the place that it names', async () => {
  const seen = await hub.client().get(await admin.create(pod({ namespace, name: 'order' }, { env: injectedEnv })));
  expect(seen.metadata.labels.saw).toBe(injectedEnv[0].value);
  expect(envOf(seen.spec.containers[0])).toContain('KUBERNETES_SERVICE_HOST=127.0.0.1');
});

test('a module filters a custom resource, and numbers beyond a double survive', async () => {
  const schema = { openAPIV3Schema: { type: 'object', 'x-kubernetes-preserve-unknown-fields': true } };
  const definition = await admin.create({
    apiVersion: 'apiextensions.k8s.io/v1',
    kind: 'CustomResourceDefinition',
    metadata: { name: `tills.${group}` },
    spec: {
      group,
      scope: 'Namespaced',
      names: { plural: 'tills', kind: 'Till' },
      versions: [{ name: 'v1', served: true, storage: true, schema }],
    },
  });
  const path = `/apis/${group}/v1/namespaces/${namespace}/tills`;
  const client = hub.client({ agent: 'anything' });
  const create = (name: string, spec: string) =>
    client.json(path, {
      method: 'POST',
      body: `{"apiVersion":"${group}/v1","kind":"Till","metadata":{"name":"${name}"},"spec":${spec}}`,
    });
  const open = await eventually(() => create('open', '{"serial":9007199254740993}'));
  expect(open.spec.node).toBe(hub.nodeName);
  expect((await create('closed', '{"closed":true}')).metadata.name).toBe('closed');
  const list = await client.request(path);
  expect(list.json().items).toMatchObject([{ kind: 'Till', metadata: { name: 'open' }, spec: { node: hub.nodeName } }]);
  expect(list.text).toContain('9007199254740993');
  await admin.delete(definition);
});

test('a filter that throws leaves that object as it was, and is counted and logged once, without secrets', async () => {
  const shop = hub.client({ agent: 'shop' });
  const hushed = await admin.create(secret({ namespace, name: 'key' }, { json: 'hunter2' }));
  expect(await shop.get(hushed)).toEqual(hushed);
  await admin.createAll([
    configMap({ namespace, name: 'bad' }, { json: '{' }),
    configMap({ namespace, name: 'good' }, { json: '{}' }),
  ]);
  const listed = await shop.list(`/api/v1/namespaces/${namespace}/configmaps`);
  expect(listed.map(({ data }) => data)).toEqual([{ json: '{' }, { json: '{}', touched: 'eWVz' }]);
  expect(await hub.metric('outpost_filter_objects_total', { filter: 'fragile', result: 'failed' })).toBe(2);
  await eventually(() => expect(hub.logs().match(/a filter failed/g)).toHaveLength(1));
  expect(hub.logs()).not.toContain(hushed.data.json);
});

test('a rule patches what its selector and its test admit, for its agents', async () => {
  const apply = (name: string, host: string) => admin.apply(configMap({ namespace, name }, { host }));
  const hostSeen = async (agent: string, object: object) => (await hub.client({ agent }).get(pathOf(object))).data.host;
  const database = await apply('database', 'db.cloud.example');
  expect(await hostSeen('shop', database)).toBe('db.site.example');
  expect(await hostSeen('warehouse', database)).toBe('db.site.example');
  expect(await hostSeen('kubelet', database)).toBe('db.cloud.example');
  expect(await hostSeen('shop', await apply('reports', 'db.cloud.example'))).toBe('db.cloud.example');
  expect(await hostSeen('shop', await apply('database', 'db.other.example'))).toBe('db.other.example');
});

test('a watch of bare metadata in protobuf goes on under a filter that needs JSON', async () => {
  const reader = readerOf(hub, 'shop', `${protobuf};as=PartialObjectMetadata;g=meta.k8s.io;v=v1, application/json`);
  const events = await reader.watch(`/api/v1/namespaces/${namespace}/configmaps?fieldSelector=metadata.name%3Dbare`);
  await admin.create(configMap({ namespace, name: 'bare' }));
  expect(await events.next()).toMatchObject({ type: 'ADDED', name: 'bare' });
  events.close();
});

const cloudService = () => service({ namespace, name: 'billing', labels: { 'site.example/reach': 'cloud' } });

test('modules and rules both work with filter --diff', async () => {
  const containers = [{ name: 'app', image: 'nginx' }];
  const diff = async (agent: string, object: object) => {
    const args = ['filter', '-', '--diff', `--agent=${agent}`, `--config=${files.config}`];
    return (await outpost([...args, `--filter-module=${files.mirror}`], { input: JSON.stringify(object) })).stdout;
  };
  expect(await diff('kubelet', pod({ namespace, name: 'a' }, { containers }))).toContain('docker/library/nginx');
  expect(await diff('kube-proxy', cloudService())).toContain('hide-cloud-services');
});

test('the example rule hides Services by label, until the usual flag switches it off', async () => {
  await admin.createAll([cloudService(), service({ namespace, name: 'stock' })]);
  const path = `/api/v1/namespaces/${namespace}/services`;
  const proxy = readerOf(hub, 'kube-proxy', `${protobuf}, */*`);
  const { names, resourceVersion } = await proxy.list(path);
  expect(names).toEqual(['stock']);
  await hub.restart({ 'disabled-resource-filters': 'hide-cloud-services' });
  const events = await proxy.watch(path, resourceVersion);
  expect(await events.next()).toMatchObject({ name: 'billing', object: { spec: { type: 'ClusterIP' } } });
  events.close();
});

test.each([
  ['export const x = 1', 'it exports no filter'],
  ['export default {', 'Unexpected end of input'],
  ["export default { name: 'a', resources: ['Pod'], agents: ['x'], rewrite() {} }", 'resources must be'],
  ["export default { name: 'a', resources: ['pods'], agents: ['x'], after: 'no', rewrite() {} }", 'no filter "no"'],
])('the module `%s` stops the start with one line', async (source, message) => {
  const path = join(dir, `${unique('bad')}.mjs`);
  writeFileSync(path, source);
  const { code, stderr } = await outpost(['filters', `--filter-module=${path}`]);
  expect([code, stderr.trim().split('\n')]).toEqual([2, [expect.stringContaining(message)]]);
  expect(stderr).toContain(path);
});
