import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import {
  configMap,
  type Hub,
  injectedEnv,
  pathOf,
  pod,
  publicName,
  secret,
  service,
  sharedCluster,
  startHub,
  unique,
} from '../../support/index.ts';
import { encodings, envOf, grantReads, Reader, readerOf } from './reading.ts';

const HOST = 'KUBERNETES_SERVICE_HOST';
const PORT = 'KUBERNETES_SERVICE_PORT';
const keep = { 'outpost/keep-service-env': 'true' };
const { admin } = sharedCluster();
let hub: Hub;
let namespace: string;
let port: number;
let hubEnv: string[];

beforeAll(async () => {
  hub = await startHub({ flags: { 'host-network-service-addr': '[fd00::9]:6443' } });
  await grantReads(hub);
  namespace = await hub.cluster.namespace();
  await hub.cluster.grant(`system:node:${hub.nodeName}`, [{ resources: ['secrets'] }], namespace);
  port = Number(hub.flags['proxy-secure-port']);
  hubEnv = [`${HOST}=127.0.0.1`, `${PORT}=${port}`];
});
afterAll(() => hub?.close());

const container = (name: string, rest: object) => ({ name, image: 'app:1', ...rest });
const variable = (name: string, value: string) => ({ name, value });

describe.each(encodings)('in %s', (_, accept) => {
  const kubelet = () => readerOf(hub, 'Kubelet/v1.34.3', accept);
  const direct = new Reader(admin.with({ accept }));
  const createPod = (spec: object, annotations = {}) =>
    admin.create(pod({ namespace, name: unique('pod'), annotations }, { nodeName: hub.nodeName, ...spec }));
  const envSeen = async (fields: object, spec = {}, annotations = {}) => {
    const created = await createPod({ containers: [container('app', fields)], ...spec }, annotations);
    return envOf((await kubelet().listed(created)).spec.containers[0]);
  };
  const expectUntouched = async (object: object) => {
    const [through, straight] = await Promise.all([kubelet(), direct].map((it) => it.client.request(pathOf(object))));
    expect([through.status, through.body.toString('latin1')]).toEqual([200, straight.body.toString('latin1')]);
  };

  describe('serviceenv', () => {
    test('rewrites every kind of container, and nothing else', async () => {
      const env = [variable('FIRST', '1'), ...injectedEnv, variable('LAST', '2')];
      const created = await createPod({
        initContainers: [container('init', { env })],
        containers: [container('app', { env }), container('plain', {}), container('sidecar', { env })],
      });
      const spec = { ephemeralContainers: [container('debug', { env })] };
      await admin.patch(`${pathOf(created)}/ephemeralcontainers`, { spec });
      const expected = JSON.stringify(await direct.get(created))
        .replaceAll(publicName, '127.0.0.1')
        .replaceAll('"443"', `"${port}"`);
      const seen = await kubelet().get(created);
      expect(seen).toEqual(JSON.parse(expected));
      expect(envOf(seen.spec.ephemeralContainers[0])).toEqual(['FIRST=1', ...hubEnv, 'LAST=2']);
    });

    test('completes the pair where only one is set, by value or by reference', async () => {
      const valueFrom = { configMapKeyRef: { name: 'api', key: 'host' } };
      expect((await envSeen({ env: [injectedEnv[0]] })).sort()).toEqual(hubEnv);
      expect(await envSeen({ env: [injectedEnv[1]] })).toEqual(hubEnv);
      const created = await createPod({ containers: [container('app', { env: [{ name: HOST, valueFrom }] })] });
      const { env } = (await kubelet().get(created)).spec.containers[0];
      expect(env).toEqual([variable(PORT, `${port}`), variable(HOST, '127.0.0.1')]);
    });

    test('overrides an envFrom, unless its prefix rules the variables out', async () => {
      const from = (prefix?: string) => ({ envFrom: [{ prefix, secretRef: { name: 'settings' } }] });
      expect(await envSeen(from())).toEqual(hubEnv);
      expect(await envSeen(from('KUBERNETES_'))).toEqual(hubEnv);
      expect(await envSeen(from('APP_'))).toEqual([]);
    });

    test('sets a variable before the first reference to it, and overwrites each of its duplicates', async () => {
      const url = variable('URL', `https://$(${HOST}):$(${PORT})`);
      expect(await envSeen({ env: [url, ...injectedEnv] })).toEqual([...hubEnv, `URL=${url.value}`]);
      expect(await envSeen({ env: [...injectedEnv, ...injectedEnv] })).toEqual([...hubEnv, ...hubEnv]);
    });

    test('makes the variables in the style of Docker links follow', async () => {
      const names = ['KUBERNETES_PORT', 'KUBERNETES_PORT_443_TCP', 'KUBERNETES_PORT_443_TCP_ADDR'];
      const env = [...injectedEnv, ...names.map((name) => variable(name, publicName))];
      const url = `tcp://127.0.0.1:${port}`;
      const links = [`${names[0]}=${url}`, `${names[1]}=${url}`, `${names[2]}=127.0.0.1`];
      expect(await envSeen({ env })).toEqual([...hubEnv, ...links]);
    });

    test('gives every hostNetwork pod the address for those', async () => {
      const forced = [`${HOST}=fd00::9`, `${PORT}=6443`];
      expect(await envSeen({}, { hostNetwork: true })).toEqual(forced);
      const env = [...injectedEnv, variable('KUBERNETES_PORT', 'tcp://old:443')];
      expect(await envSeen({ env }, { hostNetwork: true })).toEqual([
        ...forced,
        'KUBERNETES_PORT=tcp://[fd00::9]:6443',
      ]);
    });

    test('passes a pod byte for byte that sets neither, is right already, or has opted out', async () => {
      await expectUntouched(await createPod({ env: [variable(`${HOST}_BACKUP`, publicName)] }));
      await expectUntouched(await createPod({ env: [variable(HOST, '127.0.0.1'), variable(PORT, `${port}`)] }));
      await expectUntouched(await createPod({ env: injectedEnv, automountServiceAccountToken: false }, keep));
    });
  });

  describe('masterservice', () => {
    test("gives default/kubernetes the hub's address and port", async () => {
      const path = '/api/v1/namespaces/default/services/kubernetes';
      const real = await direct.get(path);
      const spec = { clusterIP: '127.0.0.1', clusterIPs: ['127.0.0.1'], ports: [{ ...real.spec.ports[0], port }] };
      expect(await kubelet().get(path)).toEqual({ ...real, spec: { ...real.spec, ...spec } });
      expect(await readerOf(hub, 'kube-proxy', accept).get(path)).toEqual(real);
    });

    test('leaves a Service of that name in another namespace', async () => {
      const ports = [{ name: 'https', port: 443 }];
      await expectUntouched(await admin.apply(service({ namespace, name: 'kubernetes' }, { ports })));
    });

    test('gives a pod that has opted out the real address', async () => {
      const real = new URL(hub.link.url);
      expect(await envSeen({}, {}, keep)).toEqual([`${HOST}=${real.hostname}`, `${PORT}=${real.port}`]);
    });
  });

  describe('noproxy', () => {
    const proxy = variable('HTTPS_PROXY', 'http://proxy:3128');
    const listsSeen = async (...given: Parameters<typeof envSeen>) =>
      (await envSeen(...given)).filter((entry: string) => /^no_proxy=/i.test(entry));
    const valueFrom = { configMapKeyRef: { name: 'company', key: 'exempt' } };

    test.each<[string, object[], string[]]>([
      [
        'each case that is set',
        [variable('NO_PROXY', 'a,'), variable('no_proxy', 'b')],
        ['NO_PROXY=a,127.0.0.1', 'no_proxy=b,127.0.0.1'],
      ],
      [
        'no list that would hide the other',
        [proxy, variable('NO_PROXY', ''), variable('no_proxy', 'b')],
        ['NO_PROXY=?', 'no_proxy=b,127.0.0.1'],
      ],
      ['a proxy without a list', [variable('https_proxy', 'x')], ['NO_PROXY=127.0.0.1', 'no_proxy=$(NO_PROXY)']],
    ])('extends %s', async (_, env, expected) => {
      expect(await listsSeen({ env })).toEqual(expected);
    });

    test('extends a list from valueFrom, and keeps one that envFrom may supply', async () => {
      const { spec } = await kubelet().get(await createPod({ env: [{ name: 'no_proxy', valueFrom }] }));
      expect(spec.containers[0].env.slice(-2)).toEqual([
        { name: 'no_proxy', valueFrom },
        variable('no_proxy', '$(no_proxy),127.0.0.1'),
      ]);
      const [list] = await listsSeen({ env: [proxy], envFrom: [{ configMapRef: { name: 'company' } }] });
      expect(list).toBe('NO_PROXY=$(NO_PROXY),$(no_proxy),127.0.0.1');
    });

    test('extends the lists in ConfigMaps and Secrets', async () => {
      const [named, data] = [
        { namespace, name: unique('company') },
        { no_proxy: 'a\n', other: 'b' },
      ];
      const [map, sealed] = await admin.createAll([configMap(named, data), secret(named, data)]);
      expect((await kubelet().get(map)).data).toEqual({ no_proxy: 'a,127.0.0.1,fd00::9', other: 'b' });
      expect((await kubelet().get(sealed)).data).toEqual({ no_proxy: btoa('a,127.0.0.1,fd00::9'), other: btoa('b') });
    });

    test('exempts the address that a hostNetwork pod is given', async () => {
      expect(await listsSeen({ env: [variable('NO_PROXY', 'a')] }, { hostNetwork: true })).toEqual([
        'NO_PROXY=a,fd00::9',
      ]);
    });

    test('leaves a pod that exempts everything, or the hub, or has no proxy', async () => {
      for (const entry of [variable('NO_PROXY', '*'), variable('NO_PROXY', 'a, 127.0.0.1'), variable('MY_PROXY', 'x')])
        await expectUntouched(await createPod({ env: [entry] }));
    });
  });

  describe('rootca', () => {
    test("puts the hub's CA first in kube-root-ca.crt, and in no other ConfigMap", async () => {
      const data = { 'ca.crt': hub.cluster.ca.trim(), note: 'kept' };
      const root = await admin.apply(configMap({ namespace, name: 'kube-root-ca.crt' }, data));
      expect((await kubelet().listed(root)).data).toEqual({
        note: 'kept',
        'ca.crt': `${hub.ca}${data['ca.crt']}\n`,
        'cluster-first.crt': `${data['ca.crt']}\n${hub.ca}`,
      });
      await expectUntouched(await admin.apply(configMap({ namespace, name: 'other-ca.crt' }, data)));
    });

    test("mounts the cluster's CA first in a pod that has opted out, and changes nothing else", async () => {
      const items = [{ key: 'ca.crt', path: 'ca.crt', mode: 0o400 }];
      const sources = [{ serviceAccountToken: { path: 'token' } }, { configMap: { name: 'kube-root-ca.crt', items } }];
      const volumes = [
        { name: 'tmp', emptyDir: { medium: 'Memory' } },
        { name: 'api', projected: { sources } },
      ];
      const created = await createPod({ containers: [container('app', { env: injectedEnv })], volumes }, keep);
      const expected = JSON.stringify(await direct.get(created)).replaceAll(
        '"key":"ca.crt"',
        '"key":"cluster-first.crt"',
      );
      expect(expected).toContain('cluster-first.crt');
      expect(await kubelet().get(created)).toEqual(JSON.parse(expected));
    });
  });

  describe('inclusterconfig', () => {
    const account = '/var/run/secrets/kubernetes.io/serviceaccount';
    const server = 'https://ABC.eks.example:443';
    const kubeconfig = `clusters:\r\n- cluster:\r\n    certificate-authority: ${account}/ca.crt\r\n    server: ${server}\r\n  name: a\r\nusers:\r\n- user:\r\n    tokenFile: ${account}/token\r\n`;
    const asJson = JSON.stringify({
      clusters: [{ cluster: { server, 'certificate-authority': `${account}/ca.crt` } }],
      users: [{ user: { tokenFile: `${account}/token` } }],
    });
    const apply = (data: Record<string, string>, where = 'kube-system') =>
      admin.apply(configMap({ namespace: where, name: unique('kube-proxy') }, data));

    test.each([
      ['kubeconfig.conf', kubeconfig],
      ['kubeconfig', asJson],
    ])("changes the server in kube-proxy's %s, and nothing else", async (key, text) => {
      const conf = 'clientConnection:\n  kubeconfig: /var/lib/kube-proxy/kubeconfig\n';
      const { data } = await kubelet().get(await apply({ [key]: text, config: conf }));
      expect(data).toEqual({ [key]: text.replace(server, 'https://[fd00::9]:6443'), config: conf });
    });

    test('leaves a kubeconfig with a login or a CA of its own, and one in another namespace', async () => {
      const others = [
        `${kubeconfig}    client-certificate: /etc/kube-proxy.pem\n`,
        kubeconfig.replace(`${account}/ca.crt`, '/etc/kubernetes/ca.crt'),
        kubeconfig.replace('tokenFile', '# tokenFile'),
      ];
      for (const text of others) await expectUntouched(await apply({ kubeconfig: text }));
      await expectUntouched(await apply({ kubeconfig }, namespace));
    });
  });
});
