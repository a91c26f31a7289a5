import { readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, describe, expect, test } from '@jest/globals';
import { load } from 'js-yaml';
import {
  binary,
  type Client,
  eventually,
  freePort,
  type Hub,
  type HubOptions,
  outpost,
  projectRoot,
  protobuf,
  run,
  sharedCluster,
  startHub,
  tempDir,
  toArguments,
  writeKubeconfig,
} from '../../support/index.ts';

const cluster = sharedCluster();
const review = { apiVersion: 'authentication.k8s.io/v1', kind: 'SelfSubjectReview' };
const whoIs = async (client: Client) => (await client.create(review)).status.userInfo.username;
const status = (hub: Hub, ...args: string[]) => outpost(['status', `--serve-port=${hub.flags['serve-port']}`, ...args]);

describe('a running hub', () => {
  let hub: Hub;
  let namespace: string;
  let token: string;
  let secrets: string;
  beforeAll(async () => {
    [hub, namespace] = await Promise.all([startHub({ flags: { v: 4 } }), cluster.namespace()]);
    token = await cluster.token(namespace);
    secrets = `/api/v1/namespaces/${namespace}/secrets`;
    const verbs = ['get', 'list', 'watch', 'create'];
    await cluster.grant(`system:serviceaccount:${namespace}:default`, [{ resources: ['secrets'], verbs }], namespace);
  });
  afterAll(() => hub.close());

  test("the server sees the node, a token's own user on either port, and anonymous for the rest", async () => {
    const account = `system:serviceaccount:${namespace}:default`;
    expect(await whoIs(hub.client())).toBe(`system:node:${hub.nodeName}`);
    expect([await whoIs(hub.client({ token })), await whoIs(hub.podClient({ token }))]).toEqual([account, account]);
    await expect(whoIs(hub.podClient({ agent: 'kubelet/v1.34.3' }))).rejects.toThrow('system:anonymous');
    await expect(whoIs(hub.client({ headers: { authorization: 'Bearer' } }))).rejects.toThrow('system:anonymous');
    await expect(whoIs(hub.client({ token: 'wrong' }))).rejects.toMatchObject({ status: 401 });
    await expect(whoIs(hub.client({ headers: { 'impersonate-user': 'admin' } }))).rejects.toMatchObject({
      status: 403,
    });
  });

  test("writes, watches and reads give the server's own bytes", async () => {
    const pod = hub.podClient({ token });
    const watch = await pod.watch(secrets);
    const stringData = { password: 'hunter2', padding: 'x'.repeat(300_000) };
    await pod.create({ apiVersion: 'v1', kind: 'Secret', metadata: { namespace, name: 'hush' }, stringData });
    expect((await watch.next()).object.metadata.name).toBe('hush');
    watch.close();
    for (const accept of ['application/json', protobuf]) {
      const read = (client: Client) => client.request(`${secrets}/hush`, { accept });
      const [through, direct] = await Promise.all([read(pod), read(cluster.admin)]);
      expect(through.headers['content-type']).toBe(direct.headers['content-type']);
      expect(through.body.equals(direct.body)).toBe(true);
    }
  });

  test("Go's client verifies the hub by its CA, under a name of the kubernetes Service too", async () => {
    const kubeconfig = writeKubeconfig({ url: hub.secureUrl, ca: hub.ca, token });
    const flags = toArguments({ kubeconfig, 'tls-server-name': 'kubernetes.default.svc' });
    expect(await run([await binary('kubectl'), ...flags, 'get', '--raw', secrets])).toContain('SecretList');
  });

  test("it counts the node's lease renewals", async () => {
    const metadata = { namespace: 'kube-node-lease', name: hub.nodeName };
    await hub
      .client()
      .update(await hub.client().create({ apiVersion: 'coordination.k8s.io/v1', kind: 'Lease', metadata }));
    expect(JSON.parse((await status(hub, '-o', 'json')).stdout).traffic.leaseRenewals).toBe(2);
  });

  test('every metric that an alert or the docs name exists', async () => {
    const text = (file: string) => readFileSync(join(projectRoot, file), 'utf8');
    const rules = JSON.stringify(load(text('config/alerts.yaml')));
    const served: string[] = (await hub.admin('/metrics')).text.match(/(?<=^# TYPE )\S+/gm)!;
    expect(
      `${rules} ${text('docs/operations.md')}`.match(/outpost_\w+/g)!.filter((it) => !served.includes(it)),
    ).toEqual([]);
    expect(served.filter((name) => !name.startsWith('outpost_'))).toEqual([]);
  });

  test('a second hub on its root directory, or on any of its ports, is refused by name', async () => {
    const own = {
      'root-dir': tempDir(),
      'proxy-port': await freePort(),
      'proxy-secure-port': await freePort(),
      'serve-port': await freePort(),
    };
    for (const flag of Object.keys(own)) {
      const { code, stderr } = await outpost(toArguments({ ...hub.flags, ...own, [flag]: hub.flags[flag] }));
      expect([code, stderr.trim().split('\n').at(-1)]).toEqual([1, expect.stringContaining(`--${flag}`)]);
    }
  });

  test('offline it is still ready, and status shows the outage, the agents and what was missed on one screen', async () => {
    await hub.link.refuse();
    expect((await hub.client().request(`${secrets}/hush`)).json()).toMatchObject({ kind: 'Status', code: 503 });
    expect([(await hub.admin('/v1/healthz')).status, (await hub.admin('/v1/readyz')).status]).toEqual([200, 200]);
    expect((await hub.admin('/v1/status')).headers['x-content-type-options']).toBe('nosniff');
    const { stdout } = await status(hub);
    expect(stdout).toMatch(
      /Link +! offline.*local CA.*masterservice.*Outbox.*uplink.*\nkubelet .*\nget secrets +kubelet/s,
    );
    expect(stdout.split('\n').length).toBeLessThan(36);
    await hub.link.restore();
    await eventually(() => whoIs(hub.client()));
  });

  test('the admin port and the log show no token and no object data, and the root directory is private', async () => {
    const admin = (await hub.admin('/v1/status')).text + (await hub.admin('/metrics')).text;
    expect(admin).not.toContain('hush');
    for (const secret of [token.slice(-40), 'hunter2', btoa('hunter2')])
      expect(admin + hub.logs()).not.toContain(secret);
    expect(statSync(hub.rootDir).mode & 0o777).toBe(0o700);
  });

  test('SIGTERM ends open watches, commits what was just read, and exits with 0', async () => {
    const path = '/api/v1/namespaces/default/services/kubernetes';
    await Promise.all([hub.client().watch('/api/v1/services'), hub.podClient({ token }).watch(secrets)]);
    const service = await hub.client().get(path);
    expect(await hub.stop()).toBe(0);
    expect(await status(hub)).toMatchObject({ code: 1, stderr: expect.stringContaining('no hub answers') });
    await hub.link.refuse();
    await hub.start();
    expect(await hub.client().get(path)).toEqual(service);
  });
});

describe("Yurthub's command line", () => {
  let hub: Hub;
  const start = async (flags: HubOptions['flags']) => (hub = await startHub({ nodeName: 'yurt', flags }));
  afterEach(() => hub.close());

  test('starts the hub, with one log line for each flag that has nothing to do', async () => {
    const idle = {
      'disk-cache-path': '/etc/kubernetes/cache/',
      'gc-frequency': 120,
      'enable-iptables': false,
      'enable-node-pool': true,
      'kubelet-health-grace-period': '40s',
      'min-request-timeout': '30m0s',
      'max-requests-in-flight': 250,
      profiling: true,
    };
    await start({
      ...idle,
      v: 2,
      'multiplexer-port': 10269,
      'node-ip': '127.0.0.1',
      'node-name': 'yurt',
      'nodepool-name': '',
      'server-addr': cluster.url,
      'bootstrap-mode': 'kubeletcertificate',
      'bind-address': '127.0.0.1',
      'bind-proxy-address': '127.0.0.1',
      'working-mode': 'edge',
      namespace: 'kube-system',
      'lb-mode': 'rr',
      'heartbeat-failed-retry': 3,
      'heartbeat-healthy-threshold': 2,
      'heartbeat-timeout-seconds': 2,
      'heartbeat-interval-seconds': 10,
      'join-token': '',
      'bootstrap-file': '',
      'discovery-token-ca-cert-hash': `sha256:${'0'.repeat(64)}`,
      'discovery-token-unsafe-skip-ca-verification': false,
      'hub-cert-organizations': 'a,b',
      'dummy-if-ip': '',
      'dummy-if-name': 'hub-dummy0',
      'enable-resource-filter': true,
      'disabled-resource-filters': 'serviceenvupdater,nodeportisolation',
      'enable-pool-service-topology': false,
      'pool-scope-resources': '/v1/services,discovery.k8s.io/v1/endpointslices',
    });
    expect(
      hub
        .logs()
        .match(/(?<=--)[a-z-]+(?= has no effect)/g)!
        .sort(),
    ).toEqual(Object.keys(idle).sort());
    expect(await whoIs(hub.client())).toBe('system:node:yurt');
  });

  test('cloud mode proxies and filters, with fewer filters and no cache', async () => {
    await start({ 'working-mode': 'cloud' });
    const path = '/api/v1/namespaces/default/services/kubernetes';
    expect((await hub.client().get(path)).spec.ports[0].port).toBe(hub.flags['proxy-secure-port']);
    const { stdout } = await status(hub);
    expect(stdout).toMatch(/off: .*discardcloudservice.*serviceenv.*Cache +none in cloud mode/s);
    await hub.link.refuse();
    expect((await hub.client().request(path)).status).toBe(503);
  });
});
