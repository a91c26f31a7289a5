import { execFileSync } from 'node:child_process';
import { randomBytes, X509Certificate } from 'node:crypto';
import { mkdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import {
  type ControlPlane,
  configMap,
  createAuthority,
  eventually,
  issue,
  secret,
  startCluster,
  tempDir,
} from '../../support/index.ts';
import { kubeconfigWith, logIn } from './login.ts';

const newToken = () => `${randomBytes(3).toString('hex')}.${randomBytes(8).toString('hex')}`;
const joinToken = newToken();
let cluster: ControlPlane;
let pin: string;

const settings = (nodeName: string) => ({
  nodeName,
  rootDir: tempDir(),
  serverAddr: [new URL(cluster.url)],
  kubeletFiles: { certificate: '/nonexistent', ca: '/nonexistent' },
});
const becomes = (hub: Awaited<ReturnType<typeof logIn>>, name: string) =>
  eventually(async () => expect(await hub.whoAmI()).toBe(`system:node:${name}`));

beforeAll(async () => {
  const controllers = [
    'bootstrap-signer-controller',
    'certificatesigningrequest-approving-controller',
    'certificatesigningrequest-signing-controller',
  ];
  cluster = await startCluster({ controllers });
  // What `kubeadm init` leaves for nodes to join with.
  const [id, tokenSecret] = joinToken.split('.');
  const usages = { 'usage-bootstrap-authentication': 'true', 'usage-bootstrap-signing': 'true' };
  const token = secret(
    { namespace: 'kube-system', name: `bootstrap-token-${id}` },
    { 'token-id': id, 'token-secret': tokenSecret, ...usages },
  );
  await cluster.admin.create({ ...token, type: 'bootstrap.kubernetes.io/token' });
  const kubeconfig = `clusters:\n- name: ""\n  cluster: {server: "${cluster.url}", certificate-authority-data: ${btoa(cluster.ca)}}\ncontexts: null\ncurrent-context: ""\nusers: null\n`;
  await eventually(() =>
    cluster.admin.create(configMap({ namespace: 'kube-public', name: 'cluster-info' }, { kubeconfig })),
  );
  await cluster.grant('system:anonymous', [{ resources: ['configmaps'], verbs: ['get'] }], 'kube-public');
  const apiGroup = 'rbac.authorization.k8s.io';
  for (const [group, role] of [
    ['system:bootstrappers', 'system:node-bootstrapper'],
    ['system:bootstrappers', 'system:certificates.k8s.io:certificatesigningrequests:nodeclient'],
    ['system:nodes', 'system:certificates.k8s.io:certificatesigningrequests:selfnodeclient'],
  ]) {
    await cluster.admin.create({
      apiVersion: `${apiGroup}/v1`,
      kind: 'ClusterRoleBinding',
      metadata: { name: `join-${role}` },
      roleRef: { apiGroup, kind: 'ClusterRole', name: role },
      subjects: [{ apiGroup, kind: 'Group', name: group }],
    });
  }
  const digest = 'openssl x509 -pubkey -noout | openssl pkey -pubin -outform der | sha256sum';
  pin = `sha256:${execFileSync('sh', ['-c', digest], { input: cluster.ca }).toString().slice(0, 64)}`;
  await eventually(async () => {
    const { data } = await cluster.admin.get('/api/v1/namespaces/kube-public/configmaps/cluster-info');
    expect(data).toHaveProperty(`jws-kubeconfig-${joinToken.slice(0, 6)}`);
  });
});
afterAll(() => cluster?.stop());

test('--join-token with a pinned CA gets a certificate, which a restart keeps', async () => {
  const options = { ...settings('joined'), joinToken, discoveryTokenCaCertHash: [pin] };
  await becomes(await logIn(options), 'joined');
  expect(statSync(join(options.rootDir, 'pki/client.pem')).mode & 0o777).toBe(0o600);
  expect(await (await logIn({ ...options, joinToken: newToken() })).whoAmI()).toBe('system:node:joined');
});

test('a CA that is not pinned, or not signed with the token, is not trusted', async () => {
  const attempts = [
    [
      { joinToken, discoveryTokenCaCertHash: [`sha256:${'0'.repeat(64)}`] },
      'matches no --discovery-token-ca-cert-hash',
    ],
    [
      { joinToken: joinToken.replace(/\..*/, `.${'0'.repeat(16)}`), discoveryTokenUnsafeSkipCaVerification: true },
      'not signed',
    ],
    [{ joinToken: newToken(), discoveryTokenCaCertHash: [pin] }, 'unknown or has expired'],
  ] as const;
  for (const [options, cause] of attempts) {
    const { credentials, whoAmI } = await logIn({ ...settings('refused'), ...options });
    await eventually(() => expect(credentials.report().problem).toContain(cause));
    await expect(whoAmI({ caller: { kind: 'token', authorization: 'Bearer x' } })).rejects.toThrow('CA is not known');
    credentials.close();
  }
  await expect(logIn({ ...settings('refused'), joinToken })).rejects.toThrow(
    'pin it with --discovery-token-ca-cert-hash',
  );
});

test('--bootstrap-file is read again until its token works, and may then be deleted', async () => {
  const {
    kubeconfig: bootstrapFile,
    config,
    write,
  } = kubeconfigWith({ token: 'aaaaaa.expired000000000' }, {}, cluster);
  const options = { ...settings('filed'), bootstrapFile };
  const hub = await logIn({ ...options, serverAddr: [] });
  await eventually(() => expect(hub.credentials.report().problem).toContain('refuses the bootstrap token'));
  write('config', config.replace('aaaaaa.expired000000000', joinToken));
  await becomes(hub, 'filed');
  rmSync(bootstrapFile);
  expect(await (await logIn(options)).whoAmI()).toBe('system:node:filed');
});

test.each([
  ['client.pem', 'renewed with itself', 3_600_000, newToken()],
  ['yurthub-current.pem', 'renewed with itself', 3_600_000, newToken()],
  ['client.pem', 'replaced with the token', -60_000, joinToken],
])('an old %s is %s', async (file, _, left, token) => {
  const options = { ...settings('aged'), bootstrapFile: kubeconfigWith({ token }, {}, cluster).kubeconfig };
  const old = await cluster.nodeCertificate('aged', { notAfter: new Date(Date.now() + left) });
  mkdirSync(join(options.rootDir, 'pki'));
  writeFileSync(join(options.rootDir, 'pki', file), old.cert + old.key);
  const hub = await logIn(options);
  await eventually(() => Date.parse(hub.credentials.report().expires!) > Date.now() + 86_400_000);
  expect(readFileSync(join(options.rootDir, 'pki/client.pem'), 'utf8')).not.toContain(old.cert);
  await becomes(hub, 'aged');
});

test('a certificate from before the cluster was rebuilt is replaced with the token', async () => {
  const options = { ...settings('rebuilt'), joinToken, discoveryTokenCaCertHash: [pin] };
  const life = { groups: ['system:nodes'], notAfter: new Date('2099-01-01') };
  const old = await issue(await createAuthority('earlier'), 'system:node:rebuilt', life);
  mkdirSync(join(options.rootDir, 'pki'));
  writeFileSync(join(options.rootDir, 'pki/client.pem'), old.cert + old.key);
  writeFileSync(join(options.rootDir, 'pki/cluster-ca.crt'), cluster.ca);
  await becomes(await logIn(options), 'rebuilt');
});

test("--hub-cert-organizations adds groups, in a request of the form that OpenYurt's approver knows", async () => {
  const hubCertOrganizations = ['openyurt:tenant:shop'];
  const options = { ...settings('tenant'), joinToken, discoveryTokenCaCertHash: [pin], hubCertOrganizations };
  const hub = await logIn(options);
  const general =
    '/apis/certificates.k8s.io/v1/certificatesigningrequests?fieldSelector=spec.signerName=kubernetes.io/kube-apiserver-client';
  const csr = await eventually(async () => (await cluster.admin.list(general))[0] ?? false);
  expect(csr.spec.usages).toEqual(['digital signature', 'key encipherment', 'client auth']);
  await cluster.kubectl(['certificate', 'approve', csr.metadata.name]);
  await becomes(hub, 'tenant');
  const { subject } = new X509Certificate(readFileSync(join(options.rootDir, 'pki/client.pem')));
  expect(subject.match(/(?<=O=)\S+/g)!.sort()).toEqual(['openyurt:tenant:shop', 'system:nodes']);
});

test("a token carries the node over kubelet's expired certificate, until kubelet has a new one", async () => {
  const expired = await cluster.nodeCertificate('lapsed', { notAfter: new Date(Date.now() - 60_000) });
  const user = { 'client-certificate': 'pem', 'client-key': 'pem' };
  const { kubeconfig, write } = kubeconfigWith(user, { pem: expired.cert + expired.key }, cluster);
  const hub = await logIn({ kubeconfig, rootDir: tempDir(), joinToken });
  await becomes(hub, 'lapsed');
  const renewed = await cluster.nodeCertificate('lapsed', { notAfter: new Date('2099-01-01') });
  write('pem', renewed.cert + renewed.key);
  await eventually(() => expect(hub.credentials.report().expires).toMatch(/^2099/));
});
