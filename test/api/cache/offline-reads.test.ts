import { readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import {
  type Client,
  configMap,
  eventually,
  type Hub,
  injectedEnv,
  pod,
  protobuf,
  publicName,
  secret,
  sharedCluster,
  startHub,
  times,
  unique,
} from '../../support/index.ts';
import { accountOf, cutLink, namesOf, restartOffline, restoreLink, storedViews, streaming } from './outage.ts';

const cluster = sharedCluster();
const { admin } = cluster;
const json = 'application/json';
const table = 'application/json;as=Table;v=v1;g=meta.k8s.io,application/json';
const aggregated = 'application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json';

describe('after kill -9 and a start with no link', () => {
  const groups = [`${unique('a')}.example.com`, `${unique('b')}.example.com`];
  const recorded = new Map<string, Awaited<ReturnType<Client['request']>>>();
  let hub: Hub;
  let ns: string;
  let other: string;
  let token: string;
  let app: Client;
  let maps: string;
  let ownPods: string;
  const widgets = (group: string, version: string) => `/apis/${group}/${version}/namespaces/${ns}/widgets`;
  const sameQuestions = (): [string, string][] => [
    ...[json, protobuf].flatMap((accept): [string, string][] => [
      [maps, accept],
      [`${maps}/map-1`, accept],
      [`/api/v1/namespaces/${ns}/secrets/password`, accept],
      [`/api/v1/namespaces/${ns}/secrets/absent`, accept],
      [`/api/v1/namespaces/${other}/configmaps/forbidden`, accept],
    ]),
    [maps, table],
    [`${maps}/map-2`, 'application/yaml'],
    [`/api/v1/namespaces/${ns}/events?fieldSelector=reason%3DStarted`, json],
    [widgets(groups[0], 'v1'), json],
    [widgets(groups[0], 'v2'), json],
    [widgets(groups[1], 'v1'), json],
    ...['/version', '/api', '/api/v1', '/apis/apps/v1', '/openapi/v3', '/openapi/v3/api/v1'].map(
      (it): [string, string] => [it, json],
    ),
    ['/apis', aggregated],
  ];

  beforeAll(async () => {
    [hub, ns, other] = await Promise.all([
      startHub({ flags: { 'cache-agents': 'Shop' } }),
      cluster.namespace(),
      cluster.namespace(),
    ]);
    maps = `/api/v1/namespaces/${ns}/configmaps`;
    ownPods = `/api/v1/pods?fieldSelector=spec.nodeName%3D${hub.nodeName}`;
    token = await cluster.token(ns);
    app = hub.podClient({ token, agent: 'shop/1.0' });
    await cluster.grant(
      accountOf(ns),
      [{ apiGroups: ['', ...groups], resources: ['configmaps', 'secrets', 'events', 'widgets'] }],
      ns,
    );
    await admin.createAll([
      ...times(5, (i) => configMap({ namespace: ns, name: `map-${i}`, labels: { even: `${i % 2 === 0}` } })),
      secret({ namespace: ns, name: 'password' }, { key: 'correct horse battery staple' }),
      pod({ namespace: ns, name: 'web' }, { nodeName: hub.nodeName, env: injectedEnv }),
    ]);
    for (const [index, group] of groups.entries()) {
      const schema = { openAPIV3Schema: { type: 'object', 'x-kubernetes-preserve-unknown-fields': true } };
      const versions = ['v1', 'v2'].map((name) => ({ name, served: true, storage: name === 'v1', schema }));
      const spec = { group, scope: 'Namespaced', names: { plural: 'widgets', kind: 'Widget' }, versions };
      await admin.create({
        apiVersion: 'apiextensions.k8s.io/v1',
        kind: 'CustomResourceDefinition',
        metadata: { name: `widgets.${group}` },
        spec,
      });
      await eventually(() =>
        admin.create({
          apiVersion: `${group}/v1`,
          kind: 'Widget',
          metadata: { namespace: ns, name: `widget-${index}` },
        }),
      );
    }

    for (const [path, accept] of sameQuestions())
      recorded.set(`${path} ${accept}`, await app.request(path, { accept }));
    await hub.client().list(ownPods);
    await hub.client().request(`/apis/storage.k8s.io/v1/csinodes/${hub.nodeName}`);
    await app.with({ agent: 'uncached' }).list(`/api/v1/namespaces/${ns}/secrets`);
    await app.get('/apis/batch');
    await eventually(async () => (await storedViews(hub)).some((view) => view.question === '/apis/batch'));
    await hub.kill();
    hub.link.refuse();
    await hub.start();
  });

  afterAll(async () => {
    await hub.close();
    for (const group of groups)
      await admin.delete(`/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.${group}`);
  });

  test('the same questions get the same status and bytes, marked as remembered', async () => {
    for (const [path, accept] of sameQuestions()) {
      const before = recorded.get(`${path} ${accept}`)!;
      const now = await app.request(path, { accept });
      const seen = ({ status, headers, body }: typeof now) => [
        path,
        accept,
        status,
        headers['content-type'],
        body.toString('latin1'),
      ];
      expect(seen(now)).toEqual(seen(before));
      expect(now.headers).toMatchObject({ 'cache-status': 'outpost; hit', age: expect.stringMatching(/^\d+$/) });
      expect(before.headers['cache-status']).toBeUndefined();
    }
    expect(new Set([...recorded.values()].map(({ status }) => status))).toEqual(new Set([200, 403, 404]));
  });

  test('narrower questions are answered from a list', async () => {
    expect(namesOf(await app.list(`${maps}?labelSelector=even%3Dfalse`))).toEqual(['map-1', 'map-3']);
    expect(await app.get(`${maps}/map-4`)).toEqual(await admin.get(`${maps}/map-4`));
    expect((await app.request(`${maps}/never`)).json()).toEqual((await admin.request(`${maps}/never`)).json());
    const widget = `${widgets(groups[0], 'v2')}/widget-0`;
    expect(await app.get(widget)).toEqual(await admin.get(widget));
  });

  test.each([json, protobuf])('a list is served as a streaming list in %s', async (accept) => {
    const watches = await Promise.all([app, admin].map((client) => client.watch(`${maps}?${streaming}`, { accept })));
    const [offline, real] = await Promise.all(watches.map((watch) => watch.until(({ type }) => type === 'BOOKMARK')));
    expect(offline.slice(0, -1).map(({ bytes }) => bytes)).toEqual(real.slice(0, -1).map(({ bytes }) => bytes));
    expect(offline.at(-1)!.bytes.toString()).toContain('k8s.io/initial-events-end');
    for (const watch of watches) watch.close();
  });

  test('what was not read, or cannot be known, is 503', async () => {
    for (const path of [
      `/api/v1/namespaces/${ns}/secrets`,
      `/api/v1/namespaces/${ns}/secrets/another`,
      `/api/v1/namespaces/${other}/configmaps`,
      '/api/v1/configmaps',
      `/api/v1/namespaces/${ns}/events?fieldSelector=reason%3DStopped`,
      `${maps}?fieldSelector=data.key%3Dvalue`,
      `${maps}?resourceVersion=1&resourceVersionMatch=Exact`,
      widgets(groups[1], 'v2'),
      '/apis/batch/v1',
      '/healthz',
    ]) {
      const { status, headers, json } = await app.request(path);
      expect([path, status, json().kind, headers['retry-after']]).toEqual([path, 503, 'Status', undefined]);
    }
  });

  test('a view answers only in its own encoding', async () => {
    expect((await hub.client().request(ownPods, { accept: protobuf })).status).toBe(503);
    expect((await hub.client().request(ownPods, { accept: `${protobuf}, ${json}` })).headers['content-type']).toBe(
      json,
    );
  });

  test("nobody reads another caller's views, whatever their User-Agent or their token's claims", async () => {
    const [head, claims] = token.split('.');
    const strangers = [
      app.with({ token: undefined }),
      app.with({ token: `${head}.${claims}.forged` }),
      app.with({ token: await cluster.token(other) }),
      app.with({ headers: { 'impersonate-user': 'somebody' } }),
      hub.client({ agent: 'shop' }),
    ];
    for (const stranger of strangers) expect((await stranger.request(maps)).status).toBe(503);
    expect((await app.with({ agent: 'kubelet' }).request(ownPods)).status).toBe(503);
  });

  test("the node's 404 is not remembered, since kubelet would exit on it", async () => {
    expect((await hub.client().request(`/apis/storage.k8s.io/v1/csinodes/${hub.nodeName}`)).status).toBe(503);
  });

  test('nothing is on disk in the clear, and only the owner can read the files', () => {
    const directory = join(hub.rootDir, 'cache');
    expect(statSync(directory).mode & 0o777).toBe(0o700);
    for (const file of readdirSync(directory).map((name) => join(directory, name))) {
      const text = readFileSync(file, 'latin1');
      for (const clear of [btoa('correct horse battery staple'), 'correct horse', token.slice(-30), ns])
        expect(text).not.toContain(clear);
      expect(statSync(file).mode & 0o077).toBe(0);
    }
  });

  test('answers are filtered afresh', async () => {
    expect((await hub.client().request(ownPods)).text).not.toContain(publicName);
    await hub.restart({ 'disabled-resource-filters': 'serviceenv' });
    expect((await hub.client().request(ownPods)).text).toContain(publicName);
  });
});

describe('what a view holds', () => {
  let hub: Hub;
  let accounts: string;

  /** A namespace with three ConfigMaps, and a client that may read them. */
  async function scene(agent = 'coredns') {
    const ns = await cluster.namespace();
    const revoke = await cluster.grant(accountOf(ns), [{ resources: ['configmaps'], verbs: ['*'] }], ns);
    const objects = await admin.createAll(
      times(3, (i) => configMap({ namespace: ns, name: `map-${i}`, labels: { app: 'shop' } })),
    );
    return {
      ns,
      revoke,
      objects,
      maps: `/api/v1/namespaces/${ns}/configmaps`,
      app: hub.podClient({ token: await cluster.token(ns), agent }),
    };
  }

  async function offline(check: () => Promise<void>) {
    await cutLink(hub);
    await check().finally(() => restoreLink(hub));
  }

  beforeAll(async () => {
    accounts = await cluster.namespace();
    hub = await startHub({ flags: { 'cache-service-accounts': `${accounts}/plugin` } });
  });
  afterAll(() => hub.close());

  test('a paged list replaces it only after its last page', async () => {
    const [whole, partial, never] = await Promise.all([scene(), scene(), scene()]);
    let token = '';
    do token = (await whole.app.json(`${whole.maps}?limit=1&continue=${token}`)).metadata.continue;
    while (token);
    await partial.app.list(partial.maps);
    await admin.create(configMap({ namespace: partial.ns, name: 'on-the-last-page' }));
    for (const { app, maps } of [partial, never]) await app.list(`${maps}?limit=2`);
    await offline(async () => {
      expect(await whole.app.list(whole.maps)).toEqual(await admin.list(whole.maps));
      expect(namesOf(await partial.app.list(partial.maps))).toEqual(['map-0', 'map-1', 'map-2']);
      expect((await never.app.request(`${never.maps}?limit=2`)).status).toBe(503);
      // A list that began offline goes on at the server.
      const { metadata } = await whole.app.json(`${whole.maps}?limit=1`);
      expect(namesOf(await admin.list(`${whole.maps}?continue=${metadata.continue}`))).toEqual(['map-1', 'map-2']);
    });
  });

  test('a streaming list, and the events after it, are served as a list', async () => {
    const scenes = await Promise.all([json, protobuf].map(async (accept) => ({ accept, ...(await scene()) })));
    for (const { app, maps, objects, accept } of scenes) {
      const watch = await app.watch(`${maps}?${streaming}`, { accept });
      await watch.next(({ type }) => type === 'BOOKMARK');
      await admin.patch(objects[0], { data: { key: 'changed' } });
      await admin.delete(objects[1]);
      await watch.next(({ type }) => type === 'DELETED');
      watch.close();
    }
    await restartOffline(hub);
    await offline(async () => {
      for (const { app, maps, accept } of scenes) {
        const { body } = await app.request(maps, { accept });
        const version = (await storedViews(hub)).find((view) => maps.includes(`/${view.namespace}/`)).resourceVersion;
        const real = await admin.request(`${maps}?resourceVersion=${version}&resourceVersionMatch=Exact`, { accept });
        expect(body.toString('latin1')).toBe(real.body.toString('latin1'));
        expect(body.toString()).toContain('changed');
      }
    });
  });

  test('a get gives nothing older than what its client has seen since', async () => {
    const [written, deleted] = await Promise.all([scene(), scene()]);
    await written.app.get(written.objects[0]);
    await written.app.get(written.objects[1]);
    const reply = await written.app.patch(written.objects[0], { data: { key: 'mine' } });
    await written.app.delete(written.objects[1]);
    await written.app.request(`${written.maps}/new`);
    const created = await written.app.create(configMap({ namespace: written.ns, name: 'new' }));
    await written.app.request('/api/v1/configmaps/map-0');
    await deleted.app.get(deleted.objects[0]);
    await admin.delete(deleted.objects[0]);
    await deleted.app.list(`${deleted.maps}?labelSelector=app%3Dshop`);
    await offline(async () => {
      expect(await written.app.get(written.objects[0])).toEqual(reply);
      expect(await written.app.get(created)).toEqual(created);
      expect((await written.app.request(`${written.maps}/map-1`)).status).toBe(503);
      expect((await deleted.app.request(`${deleted.maps}/map-0`)).status).toBe(503);
      expect(await deleted.app.get(deleted.objects[1])).toEqual(deleted.objects[1]);
    });
  });

  test('a look into the past does not stand in for the present', async () => {
    const { app, maps, objects } = await scene();
    const { metadata } = await admin.json(maps);
    await admin.delete(objects[0]);
    await app.list(maps);
    const tagged = `${maps}?labelSelector=app`;
    await app.list(`${tagged}&resourceVersion=${metadata.resourceVersion}&resourceVersionMatch=Exact`);
    await app.request(`${maps}?resourceVersion=${metadata.resourceVersion}&limit=9`, { accept: protobuf });
    await offline(async () => {
      expect(namesOf(await app.list(tagged))).toEqual(['map-1', 'map-2']);
      expect((await app.request(maps, { accept: protobuf })).status).toBe(503);
    });
  });

  test("it outlives its caller's token, and a 403 withdraws it", async () => {
    const [rotated, refused] = await Promise.all([scene(), scene()]);
    for (const { app, maps } of [rotated, refused]) await app.list(maps);
    const renewed = rotated.app.with({
      token: await cluster.token(rotated.ns, 'default', { expirationSeconds: 7200 }),
    });
    await renewed.get('/version');
    await refused.revoke();
    // The server gives up on this before it has authorised it.
    expect((await refused.app.request(`${refused.maps}?timeout=1ns`)).status).toBeGreaterThan(400);
    expect((await refused.app.with({ agent: 'another' }).request(`${refused.maps}?labelSelector=x`)).status).toBe(403);
    await offline(async () => {
      expect(await renewed.list(rotated.maps)).toHaveLength(3);
      expect((await refused.app.request(refused.maps)).status).toBe(503);
    });
  });

  test('--cache-service-accounts caches a caller under any User-Agent', async () => {
    const [plugin, neighbour] = await Promise.all(
      ['plugin', 'default'].map(async (name) =>
        hub.podClient({ token: await cluster.token(accounts, name), agent: 'Go-http-client/2.0' }),
      ),
    );
    for (const client of [plugin, neighbour]) await client.get('/version');
    await offline(async () => {
      expect((await plugin.request('/version')).status).toBe(200);
      expect((await neighbour.request('/version')).status).toBe(503);
    });
  });
});
