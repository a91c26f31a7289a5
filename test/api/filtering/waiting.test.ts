import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, beforeEach, expect, test } from '@jest/globals';
import {
  configMap,
  eventually,
  type Hub,
  outpost,
  pathOf,
  pod,
  prepareHub,
  protobuf,
  sharedCluster,
  tempDir,
} from '../../support/index.ts';
import { grantReads, readerOf } from './reading.ts';

const { admin } = sharedCluster();
const config = join(tempDir('waiting'), 'outpost.yaml');
const rule = `filter-rules:
  - name: local-database
    resource: configmaps
    agents: [kubelet, coredns]
    patch: [{ op: replace, path: /data/host, value: site }]
`;
let hub: Hub;
let namespace: string;

const named = (name: string) => `/api/v1/namespaces/${namespace}/configmaps?fieldSelector=metadata.name%3D${name}`;
const kubelet = (accept = `${protobuf},application/json`) => readerOf(hub, 'kubelet', accept);
const hostIn = async (name: string, accept?: string) => (await kubelet(accept).list(named(name))).items[0].data.host;
const waiting = async () => (await hub.admin('/v1/status')).json().filtering.waiting;

const cachedInJson = (name: string) =>
  eventually(async () => {
    const { stdout } = await outpost(['cache', 'list', `--root-dir=${hub.rootDir}`, '--config=/dev/null']);
    expect(stdout).toMatch(new RegExp(`${name}.*json`));
  });

async function start(settings: string) {
  writeFileSync(config, settings);
  await hub.start();
}

async function restartOffline(settings: string, flags = {}) {
  await hub.stop();
  hub.link.refuse();
  Object.assign(hub.flags, flags);
  await start(settings);
}

beforeEach(async () => {
  namespace = await sharedCluster().namespace();
  hub = await prepareHub({ flags: { config, namespace } });
  await grantReads(hub);
  await admin.createAll(['watched', 'read-once'].map((name) => configMap({ namespace, name }, { host: 'cloud' })));
});
afterEach(() => hub?.close());

test('a rule that is added during an outage says that it waits, costs no answer, and applies once the link is back', async () => {
  await start('');
  expect([await hostIn('watched'), await hostIn('read-once')]).toEqual(['cloud', 'cloud']);
  await restartOffline(rule);
  const notice = { filter: 'local-database', resource: 'configmaps', message: expect.stringContaining('for kubelet') };
  await eventually(async () => expect(await waiting()).toEqual([notice]));
  expect(await hostIn('read-once')).toBe('cloud');
  const { items, events } = await kubelet().listAndWatch(named('watched'));
  expect(items[0].data.host).toBe('cloud');
  const ended = events.next();
  expect(await Promise.race([ended, waiting()])).toEqual([notice]);

  await hub.link.restore();
  expect(await ended).toMatchObject({ type: 'ERROR', object: { code: 410 } });
  expect([await hostIn('watched'), await waiting()]).toEqual(['site', []]);

  // kubelet has not asked for this one again.
  await cachedInJson('read-once');
  await restartOffline(rule);
  expect([await hostIn('watched'), await hostIn('read-once'), await waiting()]).toEqual(['site', 'site', []]);
});

test.each([`${protobuf},application/json`, protobuf])(
  'a rule that is removed during an outage costs no answer to a client that accepts %s',
  async (accept) => {
    await start(rule);
    expect(await hostIn('watched', accept)).toBe('site');
    await restartOffline('');
    const { items, events } = await kubelet(accept).listAndWatch(named('watched'));
    expect(items[0].data.host).toBe('cloud');
    await hub.link.restore();
    await admin.apply(configMap({ namespace, name: 'watched' }, { host: 'moved' }));
    await events.until(({ object }) => object.data.host === 'moved');
    events.close();
  },
);

test('what was cached as YAML is answered after a rule is added, and what was cached under the rule after it is removed', async () => {
  const read = async (name: string) => {
    const path = pathOf(configMap({ namespace, name }));
    const { status, text } = await hub.client({ agent: 'coredns', accept: 'application/yaml' }).request(path);
    return [status, /host"?: ?"?(\w+)/.exec(text)?.[1]];
  };
  await start('');
  await read('watched');
  await restartOffline(rule);
  await eventually(async () => expect(await read('watched')).toEqual([200, 'cloud']));
  await hub.link.restore();
  await eventually(async () => expect(await read('read-once')).toEqual([200, 'site']));
  await restartOffline('');
  await eventually(async () => expect(await read('read-once')).toEqual([200, 'cloud']));
});

test('an agent that yurt-hub-cfg had cached stays so when --namespace changes during an outage', async () => {
  await admin.create(configMap({ namespace, name: 'yurt-hub-cfg' }, { cache_agents: 'till' }));
  await start('');
  await eventually(async () => expect((await hub.admin('/v1/status')).json().cache.agents).toContain('till'));
  await readerOf(hub, 'till').list(named('watched'));
  await restartOffline('', { namespace: 'elsewhere' });
  expect((await readerOf(hub, 'till').list(named('watched'))).names).toEqual(['watched']);
});

test('after a rule is added online, what a pod needs is cached in JSON although kubelet does not read it again', async () => {
  const volumes = [{ name: 'settings', configMap: { name: 'read-once' } }];
  await admin.create(
    pod({ namespace, name: 'till' }, { nodeName: hub.nodeName, containers: [{ name: 'a', image: 'a' }], volumes }),
  );
  await start('');
  const pods = `/api/v1/pods?fieldSelector=spec.nodeName%3D${hub.nodeName}`;
  await Promise.all([kubelet().list(pods), hostIn('read-once')]);
  await hub.stop();
  await start(rule);
  // Upkeep runs only while the server answers somebody.
  const asking = setInterval(
    () =>
      hub
        .client()
        .request('/version')
        .catch(() => {}),
    1000,
  );
  await cachedInJson('read-once').finally(() => clearInterval(asking));
  await restartOffline(rule);
  expect(await hostIn('read-once')).toBe('site');
});
