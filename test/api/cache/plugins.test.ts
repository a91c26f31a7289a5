import { afterEach, beforeEach, describe, expect, test } from '@jest/globals';
import { ownRequest } from '../../../src/kube/own-request.ts';
import { bufferResponse } from '../../../src/wire/framing.ts';
import { configMap, eventually, pod, protobuf, secret, sharedCluster, tempDir, unique } from '../../support/index.ts';
import { cacheInProcess } from './in-process.ts';
import { accountOf } from './outage.ts';

// What a network plugin needs of the cache, besides ordinary reads.

const cluster = sharedCluster();
const { admin } = cluster;
const DAY = 24 * 3600;
let hub: Awaited<ReturnType<typeof cacheInProcess>>;
let namespace: string;
let plugin: { token: string; agent: string };

beforeEach(async () => {
  namespace = await cluster.namespace();
  hub = await cacheInProcess({ rootDir: tempDir(), cacheServiceAccounts: [`${namespace}/plugin`] });
  plugin = { token: await cluster.token(namespace, 'plugin'), agent: 'cni' };
});
afterEach(() => hub.cache.close());

async function restart() {
  await hub.cache.close();
  hub = await cacheInProcess(hub.options, hub.nodeName);
}

async function offline(urls: string[], as = plugin) {
  const statuses = [];
  for (const url of urls) statuses.push((await hub.offline(url, as)).status);
  return statuses;
}

describe('the 404 for a list', () => {
  test('is given again, to a watch too, whether it is a Status or plain text', async () => {
    const group = `${unique('absent')}.example.com`;
    await cluster.grant(accountOf(namespace, 'plugin'), [{ apiGroups: ['', group], resources: ['things'] }]);
    const lists = [`/apis/${group}/v1/things`, '/api/v1/things'];
    const online = [];
    for (const url of lists) online.push(await hub.ask(`${url}?limit=500`, plugin));
    expect(online.map(({ status }) => status)).toEqual([404, 404]);
    await hub.pass(10);
    await restart();
    for (const [i, url] of lists.entries()) {
      for (const query of ['?limit=500', '?resourceVersion=0', '?watch=true', '?watch=true&resourceVersion=7']) {
        expect(await hub.offline(url + query, plugin)).toEqual(online[i]);
      }
    }
    expect(await offline([`/apis/${group}/v2/things`])).toEqual([503]);
    expect(await offline(lists, { ...plugin, token: await cluster.token(namespace) })).toEqual([503, 503]);
  });

  test('ends when the caller sees the resource, and replaces the list once the resource is removed', async () => {
    const group = `${unique('later')}.example.com`;
    const things = `/apis/${group}/v1/things`;
    await cluster.grant(accountOf(namespace, 'plugin'), [{ apiGroups: [group], resources: ['things'] }]);
    const online = (url: string, status: number) =>
      eventually(async () => (await hub.ask(url, plugin)).status === status);
    await online(things, 404);
    const schema = { openAPIV3Schema: { type: 'object' } };
    const definition = await admin.create({
      apiVersion: 'apiextensions.k8s.io/v1',
      kind: 'CustomResourceDefinition',
      metadata: { name: `things.${group}` },
      spec: {
        group,
        scope: 'Cluster',
        names: { kind: 'Thing', plural: 'things' },
        versions: [{ name: 'v1', served: true, storage: true, schema }],
      },
    });
    await online(`${things}?labelSelector=a`, 200);
    expect(await offline([things])).toEqual([503]);
    await online(things, 200);
    expect(await offline([things])).toEqual([200]);
    await admin.delete(definition);
    await online(things, 404);
    expect(await offline([things, `${things}?labelSelector=a`])).toEqual([404, 404]);
  });
});

describe('the 409 for a create', () => {
  const path = () => `/api/v1/namespaces/${namespace}/configmaps`;
  let revoke: () => Promise<void>;

  async function send(
    method: string,
    url: string,
    body?: Buffer,
    { token = plugin.token, type = 'application/json', rehearsal = false } = {},
  ) {
    const caller = { kind: 'token', authorization: `Bearer ${token}` } as const;
    const options = { caller, headers: { 'content-type': type }, signal: new AbortController().signal };
    return hub
      .handle({ ...ownRequest(method, url, options), agent: 'cni', body, rehearsal })
      .then((response) => bufferResponse(response))
      .then(
        ({ status, body }) => ({ status, text: body.toString() }),
        (error) => ({ status: error.status.code, text: '' }),
      );
  }
  const bodyOf = (name: string) => Buffer.from(JSON.stringify(configMap({ namespace, name })));
  const create = async (name: string, options = {}) => (await send('POST', path(), bodyOf(name), options)).status;
  async function createOffline(names: string[], options = {}) {
    hub.link.online = false;
    const statuses = await Promise.all(names.map((name) => create(name, options)));
    hub.link.online = true;
    return statuses;
  }

  beforeEach(async () => {
    const rules = [{ resources: ['configmaps'], verbs: ['get', 'list', 'create', 'patch', 'delete'] }];
    revoke = await cluster.grant(accountOf(namespace, 'plugin'), rules, namespace);
    await cluster.grant(accountOf(namespace), rules, namespace);
    await admin.createAll(['a', 'b', 'c', 'd'].map((name) => configMap({ namespace, name })));
  });

  test("is given again in the server's words, only to that cached caller and for that name", async () => {
    const token = await cluster.token(namespace);
    const encoded = await admin.request(`/api/v1/namespaces/${await cluster.namespace()}/configmaps?dryRun=All`, {
      method: 'POST',
      body: { metadata: { name: 'b' } },
      accept: protobuf,
    });
    const online = await send('POST', path(), bodyOf('a'));
    expect(online).toEqual({ status: 409, text: expect.stringContaining('AlreadyExists') });
    expect([await create('b'), await create('new'), await create('a', { token })]).toEqual([409, 201, 409]);
    await send('PATCH', `${path()}/a`, Buffer.from('{"data":{"x":"y"}}'), { type: 'application/merge-patch+json' });
    await hub.ask(path(), plugin);
    await restart();
    for (const rehearsal of [true, false]) {
      expect(await createOffline(['a', 'c', 'new'], { rehearsal })).toEqual([409, 503, 503]);
    }
    expect(await createOffline(['a'], { token })).toEqual([503]);
    expect(await offline([`${path()}/a`, path()])).toEqual([200, 200]);
    hub.link.online = false;
    expect(await send('POST', path(), bodyOf('a'))).toEqual(online);
    expect((await send('POST', path(), encoded.body, { type: protobuf })).status).toBe(409);
  });

  test('ends when the caller sees the object go, or is refused', async () => {
    const names = ['a', 'b', 'c', 'd'];
    for (const name of names) await create(name);
    await send('DELETE', `${path()}/a`);
    await admin.delete(`${path()}/b`);
    expect(await create('b')).toBe(201);
    expect(await createOffline(names)).toEqual([503, 503, 409, 409]);
    await admin.delete(`${path()}/c`);
    await hub.ask(path(), plugin);
    await hub.pass(10);
    expect(await createOffline(names)).toEqual([503, 503, 503, 409]);
    await revoke();
    expect(await create('other')).toBe(403);
    expect(await createOffline(['d'])).toEqual([503]);
  });
});

describe("a plugin's reads", () => {
  const startPod = (namespace: string, name: string, nodeName = hub.nodeName) =>
    admin.create(pod({ namespace, name }, { nodeName }));
  const urlsOf = ({ metadata }: any) => [
    `/api/v1/namespaces/${metadata.namespace}/pods/${metadata.name}`,
    `/api/v1/namespaces/${metadata.namespace}`,
  ];
  const read = async (urls: string[]) => {
    for (const url of urls) await hub.ask(url, plugin);
  };
  async function days() {
    await hub.ask(hub.ownPods);
    for (const seconds of [10, DAY, DAY]) await hub.pass(seconds);
  }

  test('stay while the node has pods, and cover those that started without the hub', async () => {
    await cluster.grant(accountOf(namespace, 'plugin'), [
      { resources: ['pods', 'namespaces', 'configmaps', 'secrets'] },
    ]);
    const older = await startPod(await cluster.namespace(), 'older');
    const brief = await startPod(namespace, 'brief');
    await admin.createAll([configMap({ namespace, name: 'settings' }), secret({ namespace, name: 'key' })]);
    const base = `/api/v1/namespaces/${namespace}`;
    const general = ['/apis', `${base}/configmaps/settings`];
    const perSandbox = Array.from({ length: 64 }, (_, i) => `${base}/configmaps/sandbox-${i}`);
    await read([...perSandbox, ...urlsOf(brief), ...general, `${base}/secrets/key`]);
    await restart();
    await days();
    expect(await offline([...urlsOf(older), ...urlsOf(brief), ...general])).toEqual(Array(6).fill(200));
    expect(await offline([`${base}/secrets/key`, ...perSandbox.slice(0, 2)])).toEqual([503, 503, 404]);
    expect(hub.cache.store.table('plugin-credentials').size).toBe(0);

    await admin.delete(brief);
    await days();
    expect(await offline([...urlsOf(older), ...general, ...urlsOf(brief)])).toEqual([200, 200, 200, 200, 503, 503]);
    await admin.delete(older);
    await days();
    expect(await offline(general)).toEqual([503, 503]);
  });

  test('cover only what the server allows the plugin', async () => {
    await cluster.grant(accountOf(namespace, 'plugin'), [{ resources: ['pods'] }], namespace);
    const [forbidden, own] = [await startPod(await cluster.namespace(), 'older'), await startPod(namespace, 'own')];
    await read(urlsOf(own).slice(0, 1));
    await days();
    expect(await offline([...urlsOf(forbidden), ...urlsOf(own)])).toEqual([403, 503, 200, 503]);
  });

  test("age as usual where it has got only another node's pod", async () => {
    await cluster.grant(accountOf(namespace, 'plugin'), [{ resources: ['pods'] }], namespace);
    const [own, remote] = [await startPod(namespace, 'own'), await startPod(namespace, 'remote', unique('node'))];
    await read(['/apis', urlsOf(remote)[0]]);
    await days();
    expect(await offline(['/apis', urlsOf(remote)[0], urlsOf(own)[0]])).toEqual([503, 503, 503]);
  });
});
