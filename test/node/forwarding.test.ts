import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import {
  configMap,
  type Daemon,
  eventually,
  issue,
  outpostCommand,
  type Rig,
  secret,
  startRig,
} from '../support/node/index.ts';
import { deployKubeProxy } from '../support/node/kube-proxy.ts';

const namespace = 'default';
const account = '/var/run/secrets/kubernetes.io/serviceaccount';
const clusterIP = '10.96.0.1';
const ownDomain = 'kubernetes.default.svc.shop.example';
const otherName = 'api.shop.example';
const path = `/api/v1/namespaces/${namespace}/configmaps`;
const flags = { 'cache-service-accounts': `${namespace}/default` };
/** Nothing listens there. */
const proxy = { name: 'HTTPS_PROXY', value: 'http://127.0.0.1:3128' };

let rig: Rig;
let hub: Daemon;
let token: string;
let pods: Record<string, any>;

/** Prints the status, and whose certificate it met. The node has no cluster DNS, so curl is told the address. */
const curl = (host: string, { ca = `${account}/ca.crt`, more = '', program = 'curl' } = {}) =>
  `${program} -sS --noproxy '*' --max-time 20 -o /dev/null -w '%{http_code} %{certs}' --cacert ${ca} ${more} \\
     ${host.endsWith(':10268') ? '' : `--connect-to ::${clusterIP}:443`} -H 'Authorization: Bearer ${token}' https://${host}${path}`;
const outcome = (output: string) =>
  `${output.slice(0, 3)} from the ${/Subject:CN ?= ?outpost/.test(output) ? 'hub' : 'server'}`;
const fromPod = async (name: string, ...how: Parameters<typeof curl>) =>
  outcome(await rig.inPod(pods[name], curl(...how)));
const fromHost = async (...how: Parameters<typeof curl>) => outcome(await rig.sh(curl(...how)));
const status = async () => JSON.parse(await rig.run([...outpostCommand, 'status', '-o', 'json']));
const unserved = async () => (await status()).traffic.unserved;
const firstCa = `sed '/END CERT/q' ${account}/ca.crt >/tmp/first.crt`;

/** A Go client that has been running since before the hub made its CA for the Service, and dials for each request. */
const veteran = `cp ${account}/ca.crt /tmp/ca.crt
  exec kubectl proxy --server=https://${clusterIP} --certificate-authority=/tmp/ca.crt --token=$(cat ${account}/token)`;

async function startPods(specs: Record<string, any>) {
  const start = async ([name, { annotations, ...spec }]: [string, any]) => [
    name,
    await rig.podReady(await rig.cluster.admin.create(rig.pod({ name, annotations }, spec))),
  ];
  pods = { ...pods, ...Object.fromEntries(await Promise.all(Object.entries(specs).map(start))) };
}

beforeAll(async () => {
  rig = await startRig({ hosts: [ownDomain, otherName] });
  const { cluster } = rig;
  await cluster.grant(`system:serviceaccount:${namespace}:default`, [{ resources: ['configmaps'] }], namespace);
  await cluster.admin.createAll([
    configMap({ namespace, name: 'company' }, { HTTPS_PROXY: proxy.value, exempt: '.svc' }),
    secret({ namespace, name: 'company' }, { no_proxy: '.svc' }),
  ]);
  // As on a node that is about to be upgraded: it has the local CA alone.
  hub = await rig.startHub({ ...flags, 'disabled-resource-filters': 'forwardkubesvctraffic' });
  await rig.startKubelet();
  await deployKubeProxy(rig, {}, [proxy, { name: 'NO_PROXY', value: rig.cloud.address }]);
  await startPods({ veteran: { script: veteran } });
  token = await rig.inPod(pods.veteran, `cat ${account}/token`);
  await eventually(() => fromPod('veteran', clusterIP, { more: '--connect-timeout 0.5' }), { timeout: 120_000 });

  await hub.stop();
  hub = await rig.startHub(flags);
  await eventually(async () => expect(await rig.sh('iptables-save -t nat')).toContain('169.254.2.1:10270'), {
    timeout: 120_000,
  });
  const exempt = { name: 'NO_PROXY', valueFrom: { configMapKeyRef: { name: 'company', key: 'exempt' } } };
  await startPods({
    till: { container: { env: [proxy, exempt] } },
    'on-host': {
      hostNetwork: true,
      container: { envFrom: [{ configMapRef: { name: 'company' } }, { secretRef: { name: 'company' } }] },
    },
    'opted-out': { annotations: { 'outpost/keep-service-env': 'true' } },
  });
}, 400_000);
afterAll(() => rig?.stop());

describe('with the link up', () => {
  test("kube-proxy, which has a company's proxy in its environment, reads from the hub", async () => {
    expect((await status()).traffic.agents).toContainEqual(expect.objectContaining({ agent: 'kube-proxy' }));
  });

  test.each([
    ['till', 'NO_PROXY'],
    ['on-host', 'no_proxy'],
  ])('so does the Go client in %s, whose %s comes from another object', async (name, variable) => {
    expect(await rig.inPod(pods[name], `echo -n $${variable}`)).toBe('.svc,169.254.2.1');
    expect(await rig.inPod(pods[name], `kubectl get --raw ${path}`)).toContain('company');
  });

  test('a client from before the CA is relayed at its first try, and status names it', async () => {
    expect(await rig.inPod(pods.veteran, `curl -sSf 127.0.0.1:8001${path}`)).toContain('company');
    const entry = { podUid: pods.veteran.metadata.uid, outcome: 'relayed', reason: 'started-before-ca', open: 1 };
    expect(await unserved()).toEqual([expect.objectContaining(entry)]);
    expect(await rig.run([...outpostCommand, 'status'])).toMatch(/kubectl \(pid \d+\) +relayed .*restart it/);
  });

  test("and its CA is still good for the hub's own address", async () => {
    expect(await fromPod('veteran', '169.254.2.1:10268', { ca: '/tmp/ca.crt' })).toBe('200 from the hub');
  });

  test.each([clusterIP, 'kubernetes.default.svc', ownDomain, '169.254.2.1:10268'])(
    'a new pod reaches the hub as %s, also with only the first certificate of its ca.crt',
    async (host) => {
      await rig.inPod(pods.till, firstCa);
      expect(await fromPod('till', host)).toBe('200 from the hub');
      expect(await fromPod('till', host, { ca: '/tmp/first.crt' })).toBe('200 from the hub');
      const kubectl = `kubectl --certificate-authority=/tmp/first.crt --token=${token} get --raw ${path}`;
      const server = host.endsWith(':10268') ? host : `${clusterIP} --tls-server-name=${host}`;
      expect(await rig.inPod(pods.till, `HTTPS_PROXY= ${kubectl} --server=https://${server}`)).toContain('company');
    },
  );

  test('so does a hostNetwork pod, which kube-proxy masquerades', async () => {
    expect(await fromPod('on-host', clusterIP)).toBe('200 from the hub');
  });

  test("a name that only the server's certificate has is relayed", async () => {
    expect(await fromPod('till', otherName)).toBe('200 from the server');
  });

  test("a pod that has opted out is relayed, and has the cluster's CA first", async () => {
    await rig.inPod(pods['opted-out'], firstCa);
    expect(await fromPod('opted-out', clusterIP, { ca: '/tmp/first.crt' })).toBe('200 from the server');
  });

  test("a CNI program is relayed until its kubeconfig has the hub's CA, and other host programs always", async () => {
    await rig.sh('mkdir -p /opt/cni/bin; cp "$(command -v curl)" /opt/cni/bin/plugin');
    const withCa = async (ca: string) => {
      await rig.write('/etc/cni/net.d/plugin.d/kubeconfig', `    certificate-authority-data: "${btoa(ca)}"\n`);
      await rig.write('/run/plugin.crt', ca);
      return fromHost(clusterIP, { ca: '/run/plugin.crt', program: '/opt/cni/bin/plugin' });
    };
    expect(await withCa(rig.cluster.ca)).toBe('200 from the server');
    expect(await withCa(await rig.inPod(pods.till, `cat ${account}/ca.crt`))).toBe('200 from the hub');
    expect(await fromHost(clusterIP, { ca: '/etc/kubernetes/pki/ca.crt' })).toBe('200 from the server');
    const entry = { executable: '/opt/cni/bin/plugin', outcome: 'relayed', reason: 'lacks-ca', count: 1 };
    expect(await unserved()).toContainEqual(expect.objectContaining(entry));
  });

  test.each([
    ['client-certificate', '--cert /tmp/client.pem'],
    ['lacks-ca', '--cacert /tmp/cluster.crt'],
  ])(
    'a program with its own login (%s) is relayed: at once if that shows, else after a failure',
    async (reason, more) => {
      const { cert, key } = await issue(rig.cluster.authority, 'admin', { groups: ['system:masters'] });
      const program = `/tmp/${reason}`;
      const files = `echo '${cert}${key}' >/tmp/client.pem; echo '${rig.cluster.ca}' >/tmp/cluster.crt`;
      await rig.inPod(pods.till, `${files}; cp /usr/bin/curl ${program}; echo '${more}' >/tmp/curlrc`);
      expect(await fromPod('till', clusterIP, { more, program })).toBe('200 from the server');
      const how = { more: '--config /tmp/curlrc' };
      await expect(fromPod('till', clusterIP, { ...how, program })).rejects.toThrow('curl');
      expect(await fromPod('till', clusterIP, { ...how, program })).toBe('200 from the server');
      expect(await unserved()).toContainEqual(
        expect.objectContaining({ executable: program, outcome: 'relayed', reason }),
      );
    },
  );
});

test('with the link cut and the hub restarted, pods and the CNI program still reach it by the Service', async () => {
  await rig.cutLink();
  await hub.stop();
  hub = await rig.startHub(flags);
  for (const host of [clusterIP, ownDomain]) expect(await fromPod('till', host)).toBe('200 from the hub');
  expect(await fromHost(clusterIP, { ca: '/run/plugin.crt', program: '/opt/cni/bin/plugin' })).toBe('200 from the hub');
  // There is nobody to relay it to, and by this name the local CA will do.
  await eventually(async () => expect((await status()).link.online).toBe(false), { timeout: 60_000 });
  expect(await fromPod('opted-out', 'kubernetes.default.svc')).toBe('200 from the hub');
}, 120_000);

test('with the filter switched off again, kube-proxy returns to the real endpoints', async () => {
  await hub.stop();
  hub = await rig.startHub({ ...flags, 'disabled-resource-filters': 'forwardkubesvctraffic' });
  await rig.restoreLink();
  await eventually(async () => expect(await fromPod('till', clusterIP)).toBe('200 from the server'), {
    timeout: 100_000,
  });
  expect(await fromPod('till', '169.254.2.1:10268')).toBe('200 from the hub');
}, 120_000);
