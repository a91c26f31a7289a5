import { readFileSync, rmSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, describe, expect, test } from '@jest/globals';
import { loadAll } from 'js-yaml';
import { SYSTEM_CLOCK } from '../../src/base/clock.ts';
import { SILENT } from '../../src/base/telemetry.ts';
import { VERSION } from '../../src/base/version.ts';
import { resolveSettings } from '../../src/cli/settings/flags.ts';
import { settingsTable } from '../../src/cli/settings/index.ts';
import { Annotator } from '../../src/doctor/annotation.ts';
import { checkCredentials, checkLink } from '../../src/doctor/link.ts';
import { permissionsFor } from '../../src/doctor/permissions.ts';
import { fetchRehearsal } from '../../src/doctor/socket.ts';
import { autonomyOf } from '../../src/kube/autonomy.ts';
import { createUpstream } from '../../src/upstream/upstream.ts';
import {
  type Cluster,
  configMap,
  eventually,
  type Hub,
  type HubOptions,
  node,
  outpost,
  pod,
  prepareHub,
  projectRoot,
  protobuf,
  secret,
  sharedCluster,
  startCluster,
  toArguments,
} from '../support/index.ts';

const DAY = 86_400_000;
const rbac = join(projectRoot, 'config/rbac.yaml');
const cleanUp: (() => unknown)[] = [];
afterEach(async () => {
  for (const close of cleanUp.splice(0).reverse()) await close();
});

async function prepare(options?: HubOptions) {
  const hub = await prepareHub(options);
  cleanUp.push(() => hub.close());
  return hub;
}

/** The findings of these checks, a line each. */
async function doctor(hub: Hub, ...checks: string[]) {
  const { stdout, stderr, code } = await outpost(['doctor', '-o', 'json', ...toArguments(hub.flags)]);
  expect(stderr).toBe('');
  const findings: any[] = JSON.parse(stdout);
  expect(findings.filter(({ level, fix }) => level !== 'ok' && !fix)).toEqual([]);
  expect(code).toBe(findings.some(({ level }) => level === 'fail') ? 1 : 0);
  return findings.filter(({ check }) => checks.includes(check)).map(({ level, message }) => `${level} ${message}`);
}

/** Runs each kubectl command in the fix of the first finding whose message has this. */
async function typeFix(hub: Hub, cluster: Cluster, message: string) {
  const { stdout } = await outpost(['doctor', '-o', 'json', ...toArguments(hub.flags)]);
  const { fix } = JSON.parse(stdout).find((finding: any) => finding.message.includes(message));
  for (const [, command] of fix.matchAll(/`kubectl ([^`]+)`/g)) await cluster.kubectl(command.split(' '));
}

async function sendAsNode(cluster: Cluster, nodeName: string) {
  const credential = await cluster.nodeCertificate(nodeName);
  const credentials = { current: () => credential, rejected() {} };
  const upstream = createUpstream({
    cluster: { servers: [new URL(cluster.url)], ca: cluster.ca },
    credentials,
    log: SILENT,
    clock: SYSTEM_CLOCK,
  });
  cleanUp.push(() => upstream.close());
  return upstream;
}

/** Reads through the hub as kubelet does. */
function read(hub: Hub, path: string) {
  const client = hub.client({ accept: protobuf });
  return eventually(async () => (await client.request(`/api/v1/${path}`)).status === 200);
}

async function readKubeletsLists(hub: Hub) {
  await read(hub, `nodes?fieldSelector=metadata.name=${hub.nodeName}`);
  await read(hub, `pods?fieldSelector=spec.nodeName=${hub.nodeName}`);
  await read(hub, 'services?fieldSelector=spec.clusterIP!=None');
}

describe('the shipped RBAC', () => {
  test("has exactly the rules in doctor's table", async () => {
    const settings = await resolveSettings(settingsTable, { enablePoolServiceTopology: ['true'] });
    const wanted = permissionsFor({ ...settings, nodeName: 'edge' }, [])
      .filter(({ role }) => role)
      .map(({ role, namespace, group, resource, name, verbs }) => ({
        metadata: { name: role, namespace },
        rules: [{ apiGroups: [group], resources: [resource], resourceNames: name && [name], verbs }],
      }));
    const roles = (loadAll(readFileSync(rbac, 'utf8')) as any[]).filter(({ rules }) => rules);
    expect(roles).toHaveLength(wanted.length);
    expect(roles.map(({ metadata, rules }) => ({ metadata, rules }))).toEqual(expect.arrayContaining(wanted));
  });

  // It is bound to all nodes, so it would change what other tests' hubs may do in the shared cluster.
  test('is all that the hub lacks on a real server, where it runs without it and doctor says what that costs', async () => {
    const cluster = await startCluster();
    cleanUp.push(() => cluster.stop());
    const hub = await prepare({ cluster, flags: { 'enable-pool-service-topology': true } });
    await hub.start();
    await eventually(async () =>
      expect(await doctor(hub, 'filters', 'permissions')).toEqual([
        expect.stringMatching(/^warn yurt-hub-cfg is forbidden/),
        expect.stringMatching(/^warn .* list or watch configmaps yurt-hub-cfg; .* the settings in yurt-hub-cfg$/),
        expect.stringMatching(/^warn .* list or watch endpointslices.discovery.k8s.io; .* one shared watch$/),
        expect.stringMatching(/^warn .* list or watch nodes; .* topology by pool$/),
      ]),
    );

    await typeFix(hub, cluster, 'one shared watch');
    await cluster.kubectl(['apply', '-f', join(projectRoot, 'config/networkpolicy.yaml')]);
    await eventually(async () =>
      expect(await doctor(hub, 'permissions')).toEqual([expect.stringContaining('topology by pool')]),
    );
    await typeFix(hub, cluster, 'topology by pool');
    expect(readFileSync(rbac, 'utf8')).toContain('kubectl create clusterrolebinding outpost-pools');
    await cluster.admin.create(configMap({ namespace: 'kube-system', name: 'yurt-hub-cfg' }, { cache_agents: 'till' }));
    await hub.restart();
    await eventually(async () =>
      expect(await doctor(hub, 'filters', 'permissions')).toEqual([
        'ok they have all their inputs',
        'ok the node has all that the hub uses',
      ]),
    );
    await hub.client().get('/apis/discovery.k8s.io/v1/endpointslices');
    const { cache } = JSON.parse((await hub.admin('/v1/status')).text);
    expect(cache.agents).toContain('till');
    expect(cache.shared).toContainEqual(expect.objectContaining({ resource: 'endpointslices.discovery.k8s.io' }));
    expect((await hub.client().request('/api/v1/namespaces/kube-system/configmaps')).status).toBe(403);
  });
});

test('doctor names what each pod would lack after an offline reboot, until kubelet has read it', async () => {
  const cluster = sharedCluster();
  const hub = await prepare();
  const { nodeName } = hub;
  const namespace = await cluster.namespace();
  await hub.start();
  expect(await doctor(hub, 'reboot')).toContain(
    'fail no pod would start: kubelet would not get a current list of its pods from the cache',
  );

  await cluster.admin.createAll([node({ name: nodeName }), secret({ namespace, name: 'tls' })]);
  const volumes = [{ name: 'scratch', secret: { secretName: 'tls' } }];
  const { metadata } = await cluster.admin.create(pod({ namespace, name: 'till' }, { nodeName, volumes }));
  await readKubeletsLists(hub);
  await eventually(async () =>
    expect(await doctor(hub, 'reboot', 'permissions')).toEqual(
      expect.arrayContaining([
        `fail ${namespace}/till would not start: the cache lacks configmaps/kube-root-ca.crt, secrets/tls, a token`,
      ]),
    ),
  );

  await read(hub, `namespaces/${namespace}/secrets?fieldSelector=metadata.name=tls`);
  await read(hub, `namespaces/${namespace}/configmaps?fieldSelector=metadata.name=kube-root-ca.crt`);
  const spec = { boundObjectRef: { apiVersion: 'v1', kind: 'Pod', name: 'till', uid: metadata.uid } };
  await hub.client().create({ spec }, `/api/v1/namespaces/${namespace}/serviceaccounts/default/token`);
  expect((await doctor(hub, 'permissions')).filter((line) => line.startsWith('fail'))).toEqual([]);
  await hub.stop();
  hub.link.refuse();
  expect(await doctor(hub, 'hub', 'ports', 'link', 'reboot', 'eviction')).toEqual([
    'fail it is not running, or not ready',
    expect.stringMatching(/^ok .* are free for the hub$/),
    expect.stringMatching(/^warn outpost cannot reach the API server/),
    'ok every pod (1) would start with no uplink',
    expect.stringMatching(/^warn no DNS server/),
    `warn ${namespace}/till would be evicted about 5m50s into an outage`,
  ]);
  await typeFix(hub, cluster, 'would be evicted');
  const { metadata: asking } = await cluster.admin.get(node({ name: nodeName }));
  expect(autonomyOf(asking)).toEqual({ state: 'on', seconds: Infinity });
});

test("doctor finds an expired certificate, another user's, and a port that is taken", async () => {
  const cluster = sharedCluster();
  const hub = await prepare({ flags: { 'node-name': 'edge' } });
  const use = (credentials: object) => Object.assign(hub.flags, { kubeconfig: cluster.kubeconfig(credentials) });
  use(await cluster.nodeCertificate('edge', { notAfter: new Date(Date.now() - 1000) }));
  hub.flags['proxy-port'] = new URL(hub.link.url).port;
  expect(await doctor(hub, 'ports', 'credentials', 'link', 'clock', 'identity')).toEqual([
    expect.stringMatching(/^fail another program has 127.0.0.1 port/),
    expect.stringMatching(/^fail .*certificate expired/),
    expect.stringMatching(/^ok the API server answered/),
    "ok it agrees with the API server's",
  ]);

  use(await cluster.certificate('somebody'));
  expect(await doctor(hub, 'identity', 'permissions')).toEqual(
    expect.arrayContaining([
      'warn the API server knows the hub as somebody, not as system:node:edge',
      "fail the node may not patch nodes/status edge; that is needed for the node's status",
    ]),
  );
});

test('doctor finds a wrong clock, and a certificate that nobody renews', async () => {
  const cluster = sharedCluster();
  const { send } = await sendAsNode(cluster, 'edge');
  const { findings } = await checkLink(send, AbortSignal.timeout(60_000), () => Date.now() - DAY);
  expect(findings[1]).toMatchObject({ level: 'warn', message: expect.stringMatching(/^it is 86\d{3} s behind/) });

  const certificate = await cluster.nodeCertificate('edge', { notAfter: new Date(Date.now() + 100 * DAY) });
  const at = (time: number) => checkCredentials({ current: () => certificate, rejected() {} }, time);
  expect(await at(Date.now())).toMatchObject({ level: 'ok' });
  expect(await at(Date.now() + 95 * DAY)).toMatchObject({ level: 'warn', check: 'credentials' });
  expect(await at(0)).toMatchObject({ level: 'fail', check: 'clock' });
});

test("the Node's annotation is written when the verdict changes, and only then", async () => {
  const cluster = sharedCluster();
  const hub = await prepare();
  const { nodeName, rootDir } = hub;
  const created = await cluster.admin.create(node({ name: nodeName }));
  await hub.start();
  const { send, link } = await sendAsNode(cluster, nodeName);
  let writes = 0;
  const annotator = new Annotator({
    nodeName,
    link,
    log: SILENT,
    clock: SYSTEM_CLOCK,
    send: (request) =>
      send(request).finally(() => request.verb === 'patch' && !request.url.endsWith('/status') && writes++),
    health: () => ({}),
    evidence: () => fetchRehearsal(rootDir),
    surroundings: () => ({ hub: { host: '127.0.0.1', port: 1 }, servers: [], proxyFor: () => undefined }),
  });
  const since = expect.stringMatching(/^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$/);
  const published = async () => {
    await annotator.check();
    return JSON.parse((await cluster.admin.get(created)).metadata.annotations['outpost/verdict']);
  };
  for (let again = 0; again < 2; again++) {
    expect(await published()).toEqual({ version: VERSION, offlineReboot: 'blocked', reasons: ['uncached'], since });
    expect(writes).toBe(1);
  }
  for (let again = 0; again < 2; again++) {
    await readKubeletsLists(hub);
    // That puts what it has read on disk.
    await hub.restart();
    expect(await published()).toEqual({ version: VERSION, offlineReboot: 'ready', reasons: [], since });
    expect(writes).toBe(2);
  }
});

describe('the rehearsal', () => {
  /** A pod on the hub's node, with the token that kubelet got for it, and leave to use ConfigMaps. */
  async function podClient(hub: Hub, namespace: string, name: string, agent: string) {
    const cluster = sharedCluster();
    const spec = { nodeName: hub.nodeName, serviceAccountName: name };
    await cluster.serviceAccount(namespace, name);
    const rules = [{ resources: ['configmaps'], verbs: ['get', 'list', 'watch', 'create'] }];
    await cluster.grant(`system:serviceaccount:${namespace}:${name}`, rules, namespace);
    const created = await cluster.admin.create(pod({ namespace, name }, spec));
    const boundObjectRef = { apiVersion: 'v1', kind: 'Pod', name, uid: created.metadata.uid };
    const path = `/api/v1/namespaces/${namespace}/serviceaccounts/${name}/token`;
    const { status } = await eventually(() => hub.client().create({ spec: { boundObjectRef } }, path));
    return { created, token: status.token, client: hub.client({ token: status.token, agent }) };
  }

  test('answers the token requests and creates that an outage answers, and counts none', async () => {
    const hub = await prepare();
    const namespace = await sharedCluster().namespace();
    await hub.start();
    const { client } = await podClient(hub, namespace, 'daemon', 'flanneld');
    const rules = [{ resources: ['serviceaccounts/token'], verbs: ['create'] }];
    await sharedCluster().grant(`system:serviceaccount:${namespace}:daemon`, rules, namespace);
    await readKubeletsLists(hub);
    const refused = async () =>
      (await fetchRehearsal(hub.rootDir)).clients.flatMap(({ outcomes }) =>
        outcomes.filter((it) => it.write && it.refused).map(({ kind }) => kind),
      );
    await client.create({ spec: {} }, `/api/v1/namespaces/${namespace}/serviceaccounts/default/token`);
    await client.create(configMap({ namespace, name: 'tier' }));
    expect(await refused()).toEqual(['create configmaps']);
    await expect(client.create(configMap({ namespace, name: 'tier' }))).rejects.toMatchObject({ status: 409 });
    expect(await refused()).toEqual([]);
    expect(await hub.metric('outpost_tokens_replayed_total')).toBe(0);
  });

  test('refuses what an outage refuses, also after a restart, and forgets a pod that has gone', async () => {
    const cluster = sharedCluster();
    const hub = await prepare();
    const namespace = await cluster.namespace();
    const configMaps = `/api/v1/namespaces/${namespace}/configmaps`;
    await hub.start();
    const kept = await podClient(hub, namespace, 'kept', 'coredns');
    const lost = await podClient(hub, namespace, 'lost', 'till');
    await readKubeletsLists(hub);
    for (const { client } of [kept, lost]) await client.get(configMaps);
    await lost.client.create(configMap({ namespace, name: 'note' }));
    // The server refuses this too.
    expect((await kept.client.request('/api/v1/secrets')).status).toBe(403);

    const expected = [
      `warn ${namespace}/lost would lose the API: the hub would refuse to list configmaps`,
      `warn ${namespace}/lost would lose the API: the hub would refuse to create configmaps`,
    ];
    expect(await doctor(hub, 'clients')).toEqual(expected);
    await hub.restart();
    expect(await doctor(hub, 'clients')).toEqual(expected);
    expect(JSON.stringify(await fetchRehearsal(hub.rootDir))).not.toContain(lost.token.split('.')[2]);
    expect(statSync(join(hub.rootDir, 'doctor.sock')).mode & 0o777).toBe(0o600);
    expect(JSON.parse((await hub.admin('/v1/status')).text).cache).toMatchObject({ hits: 0, misses: 0 });

    hub.link.refuse();
    expect((await kept.client.request(configMaps)).status).toBe(200);
    expect((await lost.client.request(configMaps)).status).toBe(503);
    hub.link.restore();
    await typeFix(hub, cluster, 'refuse to list configmaps');
    await eventually(async () => {
      await readKubeletsLists(hub);
      await lost.client.get(configMaps);
      expect(await doctor(hub, 'clients')).toEqual([expected[1]]);
    });
    await cluster.kubectl(['delete', 'pod', '-n', namespace, 'lost', '--force']);
    await eventually(async () => {
      await readKubeletsLists(hub);
      expect(await doctor(hub, 'clients')).toEqual([]);
    });
  });

  test("takes none of kubelet's harmless refusals for a fault, but does a list that the cache has lost", async () => {
    const hub = await prepare();
    const { nodeName } = hub;
    await sharedCluster().admin.create(node({ name: nodeName }));
    await hub.start();
    await readKubeletsLists(hub);
    const kubelet = hub.client({ accept: protobuf });
    await kubelet.request(`/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/${nodeName}`);
    await kubelet.request(`/apis/storage.k8s.io/v1/csinodes/${nodeName}`);
    await hub.client().patch(`/api/v1/nodes/${nodeName}/status`, { status: {} });
    expect(await doctor(hub, 'reboot')).toEqual(['ok every pod (0) would start with no uplink']);

    hub.link.refuse();
    expect((await kubelet.request('/apis/storage.k8s.io/v1/csidrivers?limit=500&resourceVersion=0')).status).toBe(503);
    expect(await doctor(hub, 'reboot')).toEqual([
      'fail kubelet would not work: the hub would refuse to list csidrivers.storage.k8s.io',
    ]);
    // As with a hub of an earlier version, or a disk that was full at its start.
    rmSync(join(hub.rootDir, 'doctor.sock'));
    expect(await doctor(hub, 'clients')).toEqual([expect.stringMatching(/^warn their requests cannot be rehearsed/)]);
  });
});

test('a pod certificate, and an image volume that is always pulled, stop their pods', async () => {
  const cluster = await startCluster({
    apiServerFlags: {
      'feature-gates': 'ImageVolume=true,PodCertificateRequest=true',
      'runtime-config': 'certificates.k8s.io/v1alpha1=true',
    },
  });
  cleanUp.push(() => cluster.stop());
  const hub = await prepare({ cluster });
  const namespace = await cluster.namespace();
  const podCertificate = { signerName: 'shop.invalid/tills', keyType: 'ED25519', credentialBundlePath: 'login' };
  const sources = {
    certified: { projected: { sources: [{ podCertificate }] } },
    latest: { image: { reference: 'images.invalid/prices:latest' } },
    pinned: { image: { reference: 'images.invalid/prices:1' } },
  };
  for (const [name, source] of Object.entries(sources)) {
    const spec = {
      nodeName: hub.nodeName,
      automountServiceAccountToken: false,
      volumes: [{ name: 'scratch', ...source }],
    };
    await cluster.admin.create(pod({ namespace, name }, spec));
  }
  await cluster.admin.create(node({ name: hub.nodeName }));
  await hub.start();
  await readKubeletsLists(hub);
  expect((await doctor(hub, 'reboot')).filter((line) => line.startsWith('fail'))).toEqual([
    `fail ${namespace}/certified would not start: a podCertificate volume needs a new certificate after every reboot`,
    `fail ${namespace}/latest would not start: an image volume's pullPolicy is Always`,
  ]);
});
