import 'reflect-metadata';
import { webcrypto } from 'node:crypto';
import { isIP } from 'node:net';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import * as x509 from '@peculiar/x509';
import { installController, startController } from '../../support/controller.ts';
import {
  type Client,
  type ControlPlane,
  eventually,
  type Hub,
  startCluster,
  startHub,
  unique,
} from '../../support/index.ts';

const NAMES = ['kubernetes', 'kubernetes.default', 'kubernetes.default.svc', '10.96.0.1', '169.254.2.1', 'fd00::2:1'];
const signingAlgorithm = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };

let cluster: ControlPlane;
let kubeconfig: string;
let controller: Awaited<ReturnType<typeof startController>>;
let edge: Client;
let hub: Hub | undefined;

beforeAll(async () => {
  cluster = await startCluster({
    // NodeRestriction would turn some forgeries away before the controller saw them.
    apiServerFlags: { 'enable-admission-plugins': undefined },
    controllers: ['certificatesigningrequest-signing-controller'],
  });
  kubeconfig = await installController(cluster, ['controller.yaml', 'controller-certificates.yaml']);
  const addresses = '169.254.2.1,fd00:0::2:1,127.0.0.1';
  controller = await startController({ kubeconfig, 'approve-serving-certs': true, 'hub-addresses': addresses });
  edge = cluster.client(await cluster.nodeCertificate('edge'));
});
afterAll(async () => {
  await hub?.close();
  await controller?.daemon.stop();
  await cluster?.stop();
});

const alternativeNames = (names: (string | x509.JsonGeneralName)[]) =>
  new x509.SubjectAlternativeNameExtension(
    names.map((value) => (typeof value === 'string' ? { type: isIP(value) ? 'ip' : 'dns', value } : value)),
  );

async function pem({
  name = 'O=system:nodes, CN=system:node:edge',
  extensions = [alternativeNames(NAMES)],
  attributes,
}: any = {}) {
  const keys = await webcrypto.subtle.generateKey(signingAlgorithm, false, ['sign', 'verify']);
  const request = { name, extensions, attributes, keys, signingAlgorithm };
  return `${(await x509.Pkcs10CertificateRequestGenerator.create(request)).toString('pem')}\n`;
}

const submit = (client: Client, request: string, spec = {}) =>
  client.create({
    apiVersion: 'certificates.k8s.io/v1',
    kind: 'CertificateSigningRequest',
    metadata: { name: unique('csr') },
    spec: {
      request: btoa(request),
      signerName: 'kubernetes.io/kubelet-serving',
      usages: ['digital signature', 'server auth'],
      ...spec,
    },
  });

const signed = (csr: object) => eventually(async () => (await cluster.admin.get(csr)).status.certificate !== undefined);

test("a hub with --serving-cert=cluster comes to serve a certificate of the cluster's", async () => {
  hub = await startHub({ cluster, flags: { 'serving-cert': 'cluster' } });
  const pod = hub.podClient({ ca: cluster.ca, headers: { connection: 'close' } });
  expect(await eventually(() => pod.get('/version'))).toHaveProperty('gitVersion');
});

test('forged requests are left unapproved, and an honest one after them is signed', async () => {
  const asking = (...more: any[]) => pem({ extensions: [alternativeNames([...NAMES, ...more])] });
  const foreign = alternativeNames(['bank.example']);
  const forged = {
    'from another node': submit(cluster.client(await cluster.nodeCertificate('other')), await pem()),
    'from an administrator': submit(cluster.admin, await pem()),
    'from a user named like the node': submit(
      cluster.client(await cluster.certificate('system:node:edge', { groups: ['system:masters'] })),
      await pem(),
    ),
    'a foreign name': submit(edge, await asking('bank.example')),
    'a longer name': submit(edge, await asking('kubernetes.default.svc.bank.example')),
    'a wildcard': submit(edge, await asking('*.default.svc')),
    'a foreign address': submit(edge, await asking('10.96.0.10')),
    'a URI': submit(edge, await asking({ type: 'url', value: 'spiffe://cluster/admin' })),
    "kubelet's own": submit(edge, await pem({ extensions: [alternativeNames(['edge', '192.0.2.7'])] })),
    'no names': submit(edge, await pem({ extensions: [] })),
    'another group': submit(edge, await pem({ name: 'O=system:nodes, O=system:masters, CN=system:node:edge' })),
    'a second common name': submit(edge, await pem({ name: 'O=system:nodes, CN=kubernetes, CN=system:node:edge' })),
    'a CA': submit(
      edge,
      await pem({ extensions: [alternativeNames(NAMES), new x509.BasicConstraintsExtension(true)] }),
    ),
    'a second list of extensions': submit(
      edge,
      await pem({
        extensions: [new x509.BasicConstraintsExtension(false)],
        attributes: [new x509.ExtensionsAttribute([foreign])],
      }),
    ),
    'a second PEM block': submit(edge, `${await pem({ extensions: [foreign] })}${await pem()}`),
    'for clients too': submit(edge, await pem(), { usages: ['digital signature', 'server auth', 'client auth'] }),
    'for another signer': submit(edge, await pem(), { signerName: 'kubernetes.io/kube-apiserver-client' }),
  };
  await Promise.all(Object.values(forged));
  await signed(await submit(edge, await pem()));
  await controller.idle();
  for (const [what, csr] of Object.entries(forged)) {
    expect({ what, status: (await cluster.admin.get(await csr)).status }).toEqual({ what, status: {} });
  }
});

test('nothing is approved unless it is asked for', async () => {
  await controller.daemon.stop();
  const csr = await submit(edge, await pem());
  controller = await startController({ kubeconfig });
  await controller.idle();
  expect((await cluster.admin.get(csr)).status).toEqual({});
});
