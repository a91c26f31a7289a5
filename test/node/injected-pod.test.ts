import type { Server } from 'node:https';
import { join } from 'node:path';
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import {
  binary,
  Client,
  configMap,
  Daemon,
  eventually,
  injectedEnv,
  publicName,
  type Rig,
  secret,
  startInjector,
  startRig,
  tempDir,
} from '../support/node/index.ts';

const namespace = 'default';
const configMaps = `/api/v1/namespaces/${namespace}/configmaps`;
const secretPath = `/api/v1/namespaces/${namespace}/secrets/card-key`;
const mounted = '/var/run/secrets/kubernetes.io/serviceaccount';
const flags = { 'cache-agents': 'kubectl,curl', 'trusted-executables': 'kubelet,curl' };

let rig: Rig;
let hub: Daemon;
let injector: Server;
let till: any;
let hostPod: any;

/** What kubelet asks, and may have: the pods of its node, and a Secret that one of them mounts. */
const nodeOnly = () => [`/api/v1/pods?fieldSelector=spec.nodeName%3D${rig.nodeName}`, secretPath];
const statusAsKubelet = (path: string) =>
  `curl -s -o /dev/null -w '%{http_code}' -A kubelet/v1.34.3 'http://127.0.0.1:10261${path}'`;

/** Both clients know only what Kubernetes gives every pod: two variables, a CA and a token. */
const clients = {
  kubectl: (path: string) => `kubectl get --raw ${path}`,
  curl: (path: string) =>
    `curl -sS --fail-with-body --cacert ${mounted}/ca.crt -H "Authorization: Bearer $(cat ${mounted}/token)" \\
       https://$KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT${path}`,
};

async function expectToList(client: (path: string) => string) {
  const { items } = JSON.parse(await rig.inPod(till, client(configMaps)));
  expect(items.map(({ metadata }: any) => metadata.name)).toEqual(['kube-root-ca.crt', 'prices']);
}

const addressIn = (pod: any) => rig.inPod(pod, 'echo -n $KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT');

beforeAll(async () => {
  rig = await startRig();
  const { cluster } = rig;
  const path = join(tempDir(), 'injector');
  await rig.cloud.forward('9443', path);
  injector = await startInjector(cluster, 9443, { path });
  hub = await rig.startHub(flags);
  await rig.startKubelet();

  await cluster.serviceAccount(namespace, 'till');
  await cluster.grant(`system:serviceaccount:${namespace}:till`, [{ resources: ['configmaps'] }], namespace);
  await cluster.admin.createAll([configMap({ namespace, name: 'prices' }), secret({ namespace, name: 'card-key' })]);
  const volumes = { card: { secret: { secretName: 'card-key' } } };
  const pods = await cluster.admin.createAll([
    rig.pod({ name: 'till' }, { serviceAccountName: 'till', volumes }),
    rig.pod({ name: 'on-host' }, { hostNetwork: true, securityContext: { runAsUser: 0 } }),
  ]);
  [till, hostPod] = await Promise.all(pods.map((pod) => rig.podReady(pod)));
}, 300_000);

afterAll(async () => {
  injector?.close();
  await rig?.stop();
});

describe('with the link up', () => {
  test('kubelet runs through the hub, under a node name that is not the host name', async () => {
    expect((await rig.run(['uname', '-n'])).trim()).not.toBe(rig.nodeName);
    await eventually(async () => expect(await rig.nodeReadiness()).toBe('True'));
    expect(await rig.sh(`ss -Htnp dst ${rig.cloud.address}`)).not.toContain('kubelet');
  });

  test('the cluster has the injected name, and the container has the hub', async () => {
    expect(till.spec.containers[0].env).toEqual(injectedEnv);
    expect(await addressIn(till)).toBe('169.254.2.1:10268');
  });

  test.each(Object.entries(clients))("the pod's %s verifies the hub and lists", (_, client) => expectToList(client));

  test('the pod is its own service account, and no more', async () => {
    const user = await rig.inPod(till, 'kubectl auth whoami -o jsonpath={.status.userInfo.username}');
    expect(user).toBe(`system:serviceaccount:${namespace}:till`);
    await expect(rig.inPod(till, clients.kubectl(secretPath))).rejects.toThrow('Forbidden');
  });

  test('a trusted curl on the node may act as the node, but the same curl as root in a hostNetwork pod may not', async () => {
    for (const path of nodeOnly()) {
      expect(await rig.sh(statusAsKubelet(path))).toBe('200');
      expect(await rig.inPod(hostPod, statusAsKubelet(path))).toBe('403');
    }
  });

  test('a port-forward to a hostNetwork pod is anonymous', async () => {
    const kubectl = [await binary('kubectl'), `--kubeconfig=${rig.cluster.kubeconfig()}`, `--cache-dir=${tempDir()}`];
    const forward = new Daemon([...kubectl, 'port-forward', '--address=127.0.0.1', 'pod/on-host', ':10261']).start();
    const address = await forward.until(() => forward.logs().match(/127\.0\.0\.1:\d+/)![0]);
    const client = new Client({ url: `http://${address}`, agent: 'kubelet/v1.34.3' });
    for (const path of nodeOnly()) await expect(client.get(path)).rejects.toThrow(/403.*system:anonymous/);
    await forward.stop();
  });
});

describe('with the link cut', () => {
  beforeAll(() => rig.cutLink());
  afterAll(() => rig.restoreLink());

  test.each(Object.entries(clients))("the pod's %s still lists", (_, client) => expectToList(client));

  test("a hostNetwork pod gets nothing of kubelet's cache", async () => {
    for (const path of nodeOnly()) expect(await rig.inPod(hostPod, statusAsKubelet(path))).toBe('503');
  });
});

test('with serviceenv disabled, a new pod sees the injected name', async () => {
  await hub.stop();
  hub = await rig.startHub({ ...flags, 'disabled-resource-filters': 'serviceenv' });
  const pod = await rig.podReady(await rig.cluster.admin.create(rig.pod({ name: 'unfiltered' })));
  expect(await addressIn(pod)).toBe(`${publicName}:443`);
});
