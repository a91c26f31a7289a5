import { existsSync, readFileSync, renameSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, describe, expect, test } from '@jest/globals';
import { UnreachableError } from '../../../src/kube/status.ts';
import { eventually, type KeyPair, sharedCluster, startHub, unique } from '../../support/index.ts';
import { closeLater } from '../upstream/connect.ts';
import { kubeconfigWith, logIn } from './login.ts';

const cluster = sharedCluster();
const ONE_PEM = { 'client-certificate': 'current.pem', 'client-key': 'current.pem' };
const pem = ({ cert, key }: KeyPair) => cert + key;
let node: KeyPair;
let namespace: string;
const account = (name: string) => `system:serviceaccount:${namespace}:${name}`;

beforeAll(async () => {
  node = await cluster.nodeCertificate('till-7');
  namespace = await cluster.namespace();
});

describe('a kubeconfig', () => {
  test('names the node by its certificate: inline, in two files, or in one with its key', async () => {
    const two = kubeconfigWith({ 'client-certificate': './c', 'client-key': 'k' }, { c: node.cert, k: node.key });
    const one = kubeconfigWith(ONE_PEM, { 'current.pem': node.key + node.cert });
    for (const kubeconfig of [cluster.kubeconfig(node), two.kubeconfig, one.kubeconfig]) {
      const { whoAmI, credentials } = await logIn({ kubeconfig });
      expect(await whoAmI()).toBe('system:node:till-7');
      expect(credentials.nodeName).toBe('till-7');
    }
    expect((await logIn({ kubeconfig: cluster.kubeconfig() })).credentials.nodeName).toBeUndefined();
  });

  test('reads the same with a byte order mark, CRLF and comments', async () => {
    const saved = (text: string) => `\uFEFF# edited\n${text}`.replaceAll('\n', '\r\n');
    const { kubeconfig, config, write } = kubeconfigWith(ONE_PEM, {
      'current.pem': saved(pem(node)),
      'ca.crt': saved(cluster.ca),
    });
    write('config', saved(config));
    expect(await (await logIn({ kubeconfig })).whoAmI()).toBe('system:node:till-7');
    const token = kubeconfigWith({ tokenFile: 't' }, { t: `\uFEFF${await cluster.token(namespace)}\r\n` });
    expect(await (await logIn(token)).whoAmI()).toBe(account('default'));
  });

  test.each([
    ['', /no cluster|not YAML/],
    ['users: [\n  token: hunter2', /not YAML \(line \d/],
    ['current-context: lost\ncontexts: []', /no context named "lost"/],
    ['clusters: 7', /clusters are not a list/],
    ['clusters: [{cluster: {server: "http://127.0.0.1:10261"}}]', /not an https/],
    ['clusters: [{cluster: {server: a, certificate-authority-data: aGk=}}]', /no PEM certificate/],
    ['clusters: [{cluster: {server: a}}]\nusers: [{user: {client-certificate: gone.pem}}]', /ENOENT.*gone.pem/],
    ['clusters: [{cluster: {server: a}}]\nusers: [{user: {auth-provider: {name: oidc}}}]', /auth-provider/],
    ['clusters: [{cluster: {server: a}}]\nusers: [{user: {token: "hunter2\\nx"}}]', /token/],
    ['clusters: [{cluster: {server: a}}]\nusers: [{user: {exec: {args: 1}}}]', /exec needs a command/],
  ])('that is wrong is refused with the cause: %j', async (config, cause) => {
    const { kubeconfig } = kubeconfigWith({}, { config });
    const error = await logIn({ kubeconfig }).catch((error) => error);
    expect(error).toMatchObject({ name: 'SettingError', message: expect.stringMatching(cause) });
    expect(error.message).toContain(`--kubeconfig ${kubeconfig}`);
    expect(error.message).not.toMatch(/hunter2|\n/);
  });

  test('has its token file read again as soon as the server refuses the token', async () => {
    const { kubeconfig, write } = kubeconfigWith({ tokenFile: 't' }, { t: 'stale' });
    const { whoAmI, ask } = await logIn({ kubeconfig });
    expect((await ask('/api')).status).toBe(401);
    write('t', await cluster.token(namespace, 'fresh'));
    expect(await whoAmI()).toBe(account('fresh'));
  });
});

describe("kubelet's certificate", () => {
  test('is followed as it rotates, while watches go on and a damaged file changes nothing', async () => {
    const { dir, write } = kubeconfigWith(
      {},
      { 'old.pem': pem(node), 'new.pem': pem(await cluster.nodeCertificate('till-8')) },
    );
    const kubeletFiles = { certificate: join(dir, 'current.pem'), ca: join(dir, 'ca.crt') };
    symlinkSync('old.pem', kubeletFiles.certificate);
    const hub = await logIn({ bootstrapMode: 'kubeletcertificate', serverAddr: [new URL(cluster.url)], kubeletFiles });
    const name = unique('service');
    const watch = await hub.watch(`/api/v1/namespaces/${namespace}/services`);
    write('old.pem', 'half a fi');
    await eventually(() => hub.log.lines.some(({ level }) => level === 'warn'));
    expect(await hub.whoAmI()).toBe('system:node:till-7');

    symlinkSync('new.pem', join(dir, 'updated.pem'));
    renameSync(join(dir, 'updated.pem'), kubeletFiles.certificate);
    await eventually(async () => (await hub.whoAmI()) === 'system:node:till-8');
    const spec = { clusterIP: 'None' };
    await cluster.admin.create({ apiVersion: 'v1', kind: 'Service', metadata: { namespace, name }, spec });
    expect((await watch.next()).object.metadata.name).toBe(name);
  });

  test('is followed where the kubeconfig holds only the first one, unless it is older or for another node', async () => {
    const until = (year: number, name = 'inline') => cluster.nodeCertificate(name, { notAfter: new Date(`${year}`) });
    const kubeconfig = cluster.kubeconfig(await until(2090));
    const expiryBeside = async ({ cert, key }: { cert: string; key: string }) => {
      const { dir } = kubeconfigWith({}, { 'current.pem': cert + key });
      const hub = await logIn({ kubeconfig, kubeletFiles: { certificate: join(dir, 'current.pem'), ca: '' } });
      expect(await hub.whoAmI()).toBe('system:node:inline');
      return hub.credentials.report().expires!.slice(0, 4);
    };
    const rotated = [await until(2099), await until(2080), await until(2099, 'other')];
    expect(await Promise.all(rotated.map(expiryBeside))).toEqual(['2099', '2090', '2090']);
  });

  test("once expired makes the node's requests offline, and nobody else's, until it is replaced", async () => {
    const expired = await cluster.nodeCertificate('till-7', { notAfter: new Date(Date.now() - 60_000) });
    const { kubeconfig, write } = kubeconfigWith(ONE_PEM, { 'current.pem': pem(expired) });
    const { whoAmI, watch, link, credentials, log } = await logIn({ kubeconfig });
    await expect(whoAmI()).rejects.toThrow(UnreachableError);
    await expect(whoAmI()).rejects.toThrow(/expired at .*--join-token/);
    expect(log.lines).toHaveLength(1);
    const waiting = watch('/api/v1/namespaces/default/services', { waitForLink: true });
    const caller = { kind: 'token', authorization: `Bearer ${await cluster.token(namespace)}` } as const;
    expect(await whoAmI({ caller })).toBe(account('default'));
    expect(link.online).toBe(true);

    write('current.pem', pem(node));
    await (await waiting).next();
    expect(credentials.report()).toMatchObject({ kind: 'certificate', problem: undefined });
  });

  test("counts as expired when the server's clock says so and this machine's does not", async () => {
    const expired = await cluster.nodeCertificate('till-7', { notAfter: new Date(Date.now() - 60_000) });
    const { whoAmI } = await logIn({ kubeconfig: cluster.kubeconfig(expired) });
    const { now } = Date;
    Date.now = () => now() - 3_600_000;
    try {
      await expect(whoAmI()).rejects.toThrow('expired at');
    } finally {
      Date.now = now;
    }
  });
});

describe('an exec plugin', () => {
  const apiVersion = 'client.authentication.k8s.io/v1';
  const output = (status: object) => JSON.stringify({ apiVersion, kind: 'ExecCredential', status });
  const plugin = (script: string, files: Record<string, string> = {}) => {
    const exec = {
      apiVersion,
      command: './plugin',
      args: ['a b'],
      env: [{ name: 'ZONE', value: 'z' }],
      provideClusterInfo: true,
    };
    return kubeconfigWith({ exec }, { plugin: `#!/bin/sh\ncd "$(dirname "$0")"\n${script}\n`, ...files });
  };

  test('gets its arguments, its environment and the cluster, and runs once for many requests', async () => {
    const out = output({ clientCertificateData: node.cert, clientKeyData: node.key });
    const { kubeconfig, dir } = plugin('echo "[\\"$1\\",\\"$ZONE\\",$KUBERNETES_EXEC_INFO]" >> runs; cat out', { out });
    const { whoAmI, credentials } = await logIn({ kubeconfig });
    await credentials.ready();
    expect(await Promise.all([whoAmI(), whoAmI()])).toEqual(['system:node:till-7', 'system:node:till-7']);
    const info = { apiVersion, kind: 'ExecCredential', spec: { interactive: false, cluster: { server: cluster.url } } };
    expect(JSON.parse(readFileSync(join(dir, 'runs'), 'utf8'))).toMatchObject(['a b', 'z', info]);
  });

  test('runs again when its token is refused, or about to expire', async () => {
    const { kubeconfig, write } = plugin('cat out', { out: output({ token: 'revoked' }) });
    const { whoAmI, credentials } = await logIn({ kubeconfig });
    await credentials.ready();
    write('out', output({ token: await cluster.token(namespace, 'a'), expirationTimestamp: new Date() }));
    await eventually(async () => (await whoAmI()) === account('a'));
    write('out', output({ token: await cluster.token(namespace, 'b') }));
    await eventually(async () => (await whoAmI()) === account('b'));
  });

  test.each([
    ['echo hunter2 >&2; exit 3', 'exit code 3'],
    ['echo hunter2', 'did not print JSON'],
  ])('that fails (%s) makes the node offline until it works', async (script, cause) => {
    const { kubeconfig, write } = plugin(`if [ -e out ]; then cat out; else ${script}; fi`);
    const { whoAmI, credentials, log } = await logIn({ kubeconfig });
    await credentials.ready();
    await expect(whoAmI()).rejects.toMatchObject({ name: 'UnreachableError', message: expect.stringContaining(cause) });
    expect(JSON.stringify(log.lines)).not.toContain('hunter2');
    write('out', output({ token: await cluster.token(namespace) }));
    await eventually(async () => (await whoAmI()) === account('default'));
  });

  test('that hangs holds up neither the start nor a request, and ends with the hub', async () => {
    const { kubeconfig, dir } = plugin('echo $$ > pid; exec sleep 300');
    const { whoAmI, credentials } = await logIn({ kubeconfig });
    await expect(whoAmI()).rejects.toThrow('has not finished');
    const pid = await eventually(() => readFileSync(join(dir, 'pid'), 'utf8').trim() || false);
    credentials.close();
    await eventually(() => !existsSync(`/proc/${pid}`));
  });
});

test('the hub starts, and answers kubelet from its cache, with a certificate or a plugin that does not work', async () => {
  const hub = closeLater(await startHub({ nodeName: 'till-7', flags: { 'node-name': 'till-7' } }));
  const path = '/apis/storage.k8s.io/v1/csidrivers';
  const online = await hub.client().get(path);
  const expired = await cluster.nodeCertificate('till-7', { notAfter: new Date(Date.now() - 60_000) });
  for (const { kubeconfig } of [
    kubeconfigWith(ONE_PEM, { 'current.pem': pem(expired) }),
    kubeconfigWith(ONE_PEM, { 'current.pem': '' }),
    kubeconfigWith({ exec: { apiVersion: 'client.authentication.k8s.io/v1', command: 'sleep', args: [300] } }),
  ]) {
    await hub.restart({ kubeconfig });
    const answer = await hub.client().request(path);
    expect(answer.headers['cache-status']).toBe('outpost; hit');
    expect(answer.json()).toEqual(online);
    expect(await hub.metric('outpost_link_up')).toBe(1);
  }
  expect(await hub.stop()).toBe(0);
});
