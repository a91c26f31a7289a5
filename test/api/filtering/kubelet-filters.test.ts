import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import {
  configMap,
  type Hub,
  injectedEnv,
  pathOf,
  pod,
  publicName,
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
      await expectUntouched(await createPod({ env: injectedEnv }, keep));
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

  describe('rootca', () => {
    test("appends the hub's CA to kube-root-ca.crt, and to no other ConfigMap", async () => {
      const data = { 'ca.crt': hub.cluster.ca.trim(), note: 'kept' };
      const root = await admin.apply(configMap({ namespace, name: 'kube-root-ca.crt' }, data));
      expect((await kubelet().listed(root)).data).toEqual({ ...data, 'ca.crt': `${data['ca.crt']}\n${hub.ca}` });
      await expectUntouched(await admin.apply(configMap({ namespace, name: 'other-ca.crt' }, data)));
    });
  });

  describe('inclusterconfig', () => {
    const apply = (conf: string, where = 'kube-system') =>
      admin.apply(configMap({ namespace: where, name: 'kube-proxy' }, { 'config.conf': conf, other: 'kubeconfig: x' }));
    const conf = 'clientConnection:\r\n  kubeconfig: /var/lib/kube-proxy/kubeconfig.conf\r\n  qps: 0\r\n';

    test("comments out the kubeconfig line of kube-proxy's configuration", async () => {
      const { data } = await kubelet().get(await apply(conf));
      expect(data).toEqual({ 'config.conf': conf.replace('  kubeconfig', '  #kubeconfig'), other: 'kubeconfig: x' });
    });

    test('leaves a configuration without one, and a ConfigMap in another namespace', async () => {
      await expectUntouched(await apply('clientConnection:\n  # kubeconfig: /old\n  qps: 0\n'));
      await expectUntouched(await apply(conf, namespace));
    });
  });
});
