import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { DatabaseSync } from 'node:sqlite';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import {
  configMap,
  eventually,
  type Hub,
  outpost,
  pod,
  protobuf,
  service,
  sharedCluster,
  startHub,
  tempDir,
} from '../../support/index.ts';
import { accountOf, cutLink, namesOf, storedViews } from './outage.ts';

const cluster = sharedCluster();
let hub: Hub;
let ns: string;
let settings: any;
let ownPods: string;
const cache = (...args: string[]) => outpost(['cache', ...args, '--root-dir', hub.rootDir]);

beforeAll(async () => {
  [hub, ns] = await Promise.all([startHub({ flags: { 'enable-resource-filter': false } }), cluster.namespace()]);
  await cluster.grant(accountOf(ns), [{ resources: ['configmaps'] }], ns);
  [settings] = await cluster.admin.createAll([
    configMap({ namespace: ns, name: 'settings' }),
    pod({ namespace: ns, name: 'web' }, { nodeName: hub.nodeName }),
    service({ namespace: ns, name: 'web' }, { clusterIP: 'None' }),
  ]);
  ownPods = `/api/v1/pods?fieldSelector=spec.nodeName%3D${hub.nodeName}`;
  await hub.client().request(ownPods, { accept: protobuf });
  await hub
    .client({ agent: 'flanneld' })
    .list('/api/v1/namespaces/default/services?resourceVersion=0&fieldSelector=metadata.name%3Dkubernetes');
  await hub.podClient({ token: await cluster.token(ns), agent: 'coredns' }).list(`/api/v1/namespaces/${ns}/configmaps`);
  await eventually(async () => (await storedViews(hub)).some((view) => view.agent === 'coredns'));
});
afterAll(() => hub.close());

test('ls shows who asked what, beside a running hub', async () => {
  const lines = (await cache('ls', 'po')).stdout
    .trim()
    .split('\n')
    .map((line) => line.split(/ +/));
  expect(lines).toEqual([
    ['RESOURCE', 'NAMESPACE', 'QUESTION', 'AGENT', 'CALLER', 'FORM', 'OBJECTS', 'SIZE', 'AGE', 'STATE'],
    [
      'pods',
      '-',
      `spec.nodeName=${hub.nodeName}`,
      'kubelet',
      'node',
      'list,protobuf',
      '1',
      expect.any(String),
      expect.any(String),
      'ok',
    ],
  ]);
  expect(JSON.parse((await cache('ls', '--agent', 'CoreDNS', '-o', 'json')).stdout)).toMatchObject([
    { caller: accountOf(ns), namespace: ns },
  ]);
});

test('get shows objects, and says where it shows only a part', async () => {
  expect((await cache('get', 'pods', '-n', ns)).stdout).toMatch(
    new RegExp(`^NAMESPACE +NAME.*\\n${ns} +web +\\d+ +protobuf`),
  );
  expect(JSON.parse((await cache('get', 'configmap', 'settings', '-o', 'json')).stdout)).toEqual(settings);
  expect((await cache('get', 'pod/web', '-A')).stdout).toContain(ns);
  const shared = JSON.parse((await cache('get', 'svc', '--agent', 'flanneld', '-o', 'json')).stdout);
  expect(namesOf(shared.items)).toEqual(['kubernetes']);
  const partial = await cache('get', 'pods', '-o', 'json');
  expect(JSON.parse(partial.stdout).items).toMatchObject([{ kind: 'Pod', spec: { nodeName: hub.nodeName } }]);
  expect(partial.stderr).toContain('protobuf');
  expect(await cache('get', 'pods', 'absent')).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('no pods named absent'),
  });
});

test('a missing cache or another key is named, and nothing is touched', async () => {
  const keyFile = join(tempDir(), 'key');
  writeFileSync(keyFile, 'x'.repeat(40));
  expect(await outpost(['cache', 'ls', '--root-dir', tempDir()])).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('cannot read the cache'),
  });
  expect(await cache('ls', '--cache-key-file', keyFile)).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('another key'),
  });
  expect(await cache('verify')).toMatchObject({ code: 0, stdout: expect.stringContaining(' 0 damaged') });
});

test('purge needs to be told what, and the running hub stops answering from it', async () => {
  expect((await cache('purge')).code).toBe(2);
  await cutLink(hub);
  expect((await cache('purge', '-n', ns)).stdout).toBe('1 views purged.\n');
  await eventually(async () => (await hub.metric('outpost_cache_views')) === (await storedViews(hub)).length);
  expect(await storedViews(hub)).not.toContainEqual(expect.objectContaining({ agent: 'coredns' }));
  expect((await hub.client().request(ownPods, { accept: protobuf })).status).toBe(200);
});

test('ls says that a reader has no answer once its shared view is gone', async () => {
  await hub.stop();
  await cache('purge', '--agent', 'outpost/shared');
  expect((await cache('ls', '--agent', 'flanneld')).stdout).toMatch(/ behind\n$/);
});

test('verify finds a damaged view, which the hub then answers with 503', async () => {
  new DatabaseSync(join(hub.rootDir, 'cache/cache.db')).exec("UPDATE segments SET value = CAST(value || 'x' AS BLOB)");
  expect(await cache('verify', 'pods')).toMatchObject({
    code: 1,
    stdout: expect.stringMatching(/pods .* damaged\n1 views read, 1 damaged/),
  });
  await hub.start();
  expect((await hub.client().request(ownPods, { accept: protobuf })).status).toBe(503);
  expect(hub.logs()).toContain('a cached view is lost');
});
