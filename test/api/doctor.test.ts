import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterEach, describe, expect, test } from '@jest/globals';
import { loadAll } from 'js-yaml';
import { inspectCache } from '../../src/cache/inspect.ts';
import { surveyCache } from '../../src/cache/survey.ts';
import { resolveSettings } from '../../src/cli/settings/flags.ts';
import { settingsTable } from '../../src/cli/settings/index.ts';
import { annotator } from '../../src/node/doctor/annotation.ts';
import { checkCredentials, checkLink } from '../../src/node/doctor/link.ts';
import { permissionsFor } from '../../src/node/doctor/permissions.ts';
import { SILENT } from '../../src/telemetry.ts';
import { createUpstream } from '../../src/upstream/upstream.ts';
import { VERSION } from '../../src/version.ts';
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

async function sendAsNode(cluster: Cluster, nodeName: string) {
  const credential = await cluster.nodeCertificate(nodeName);
  const credentials = { current: () => credential, rejected() {} };
  const upstream = createUpstream({
    cluster: { servers: [new URL(cluster.url)], ca: cluster.ca },
    credentials,
    log: SILENT,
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

    await cluster.kubectl(['apply', '-f', rbac, '-f', join(projectRoot, 'config/networkpolicy.yaml')]);
    await eventually(async () =>
      expect(await doctor(hub, 'permissions')).toEqual([expect.stringContaining('topology by pool')]),
    );
    await cluster.kubectl(/kubectl (create clusterrolebinding .*)/.exec(readFileSync(rbac, 'utf8'))![1].split(' '));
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
    expect.stringMatching(/^ok .* are free$/),
    expect.stringMatching(/^warn outpost cannot reach the API server/),
    'ok every pod (1) would start with no uplink',
    expect.stringMatching(/^warn no DNS server/),
    `warn ${namespace}/till would be evicted about 5m50s into an outage`,
  ]);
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
  const annotate = annotator({
    nodeName,
    link,
    log: SILENT,
    send: (request) => send(request).finally(() => writes++),
    async survey() {
      const cache = await inspectCache({ rootDir, kubeletRootDir: rootDir });
      return surveyCache(cache, nodeName).finally(() => cache.store.close());
    },
  });
  const published = async () => {
    await annotate();
    return JSON.parse((await cluster.admin.get(created)).metadata.annotations['outpost/verdict']);
  };
  for (let again = 0; again < 2; again++) {
    expect(await published()).toEqual({ version: VERSION, offlineReboot: 'blocked', reasons: ['uncached'] });
    expect(writes).toBe(1);
  }
  for (let again = 0; again < 2; again++) {
    await readKubeletsLists(hub);
    // That puts what it has read on disk.
    await hub.restart();
    expect(await published()).toEqual({ version: VERSION, offlineReboot: 'ready', reasons: [] });
    expect(writes).toBe(2);
  }
});
