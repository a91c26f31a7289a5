import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, afterEach, beforeAll, describe, expect, test } from '@jest/globals';
import {
  type CertificateOptions,
  type ControlPlane,
  createAuthority,
  eventually,
  type Hub,
  issue,
  outpost,
  prepareHub,
  startCluster,
  tempDir,
  toArguments,
} from '../../support/index.ts';

const CSRS = '/apis/certificates.k8s.io/v1/certificatesigningrequests';
const DAY = 86_400_000;
let cluster: ControlPlane;
let hub: Hub;
beforeAll(async () => {
  cluster = await startCluster({ controllers: ['certificatesigningrequest-signing-controller'] });
});
afterAll(() => cluster.stop());
afterEach(() => hub.close());

/** Whether a pod that knows only this CA gets an answer. */
const trustedBy = (ca: string) =>
  hub
    .podClient({ ca })
    .request('/version')
    .then(Boolean, () => false);
const serving = async () => (await hub.admin('/v1/status')).json().serving;

async function writePair(file: string, options: CertificateOptions = {}, authority = cluster.authority) {
  const { cert, key } = await issue(authority, 'hub', { hosts: ['127.0.0.1'], ...options });
  writeFileSync(file, cert + key);
  return file;
}

async function decide(decision: 'approve' | 'deny') {
  const pending = ({ spec, status }: any) => spec.username === `system:node:${hub.nodeName}` && !status.conditions;
  const csr = await eventually(async () => (await cluster.admin.list(CSRS)).find(pending) ?? false);
  await cluster.kubectl(['certificate', decision, csr.metadata.name]);
}

describe('--serving-cert=cluster', () => {
  const prepare = async () => (hub = await prepareHub({ cluster, flags: { 'serving-cert': 'cluster' } }));

  test('serves the local certificate and forwards no traffic until a CSR is approved, asks again after a denial, and restarts offline', async () => {
    await (await prepare()).start();
    expect([await trustedBy(hub.ca), await trustedBy(cluster.ca)]).toEqual([true, false]);
    const slices = '/apis/discovery.k8s.io/v1/namespaces/default/endpointslices';
    await cluster.grant(`system:node:${hub.nodeName}`, [
      { apiGroups: ['discovery.k8s.io'], resources: ['endpointslices'] },
    ]);
    const kubeProxy = await hub.client({ agent: 'kube-proxy' }).watch(slices);
    const forwarded = ({ object }: any) => object.ports[0].port === hub.flags['proxy-secure-port'];
    expect(forwarded(await kubeProxy.next())).toBe(false);
    await decide('deny');
    await eventually(async () => expect((await serving()).problem).toContain('Denied'));
    await decide('approve');
    await eventually(() => trustedBy(cluster.ca));
    await kubeProxy.until(forwarded);
    kubeProxy.close();

    await hub.kill();
    await hub.link.refuse();
    await hub.start();
    expect(await trustedBy(cluster.ca)).toBe(true);
    expect(await hub.metric('outpost_serving_certificate_expiry_timestamp_seconds')).toBeGreaterThan(Date.now() / 1000);
  });

  test.each([
    ['that is near its end, and serves it meanwhile', DAY, 'cluster'],
    ['that expired in an outage, and serves the local one meanwhile', -DAY, 'local'],
  ])('renews a certificate %s', async (_what, left, source) => {
    await prepare();
    mkdirSync(join(hub.rootDir, 'pki'));
    const life = { notBefore: new Date(Date.now() - 99 * DAY), notAfter: new Date(Date.now() + left) };
    await writePair(join(hub.rootDir, 'pki/cluster-serving.pem'), life);
    await hub.start();
    expect(await serving()).toMatchObject({ source });
    await decide('approve');
    await eventually(async () => Date.parse((await serving()).expires) > Date.now() + 2 * DAY);
    expect(await trustedBy(cluster.ca)).toBe(true);
  });
});

describe('--tls-cert-file', () => {
  test('is served, and followed when it is replaced', async () => {
    const file = await writePair(join(tempDir(), 'server.pem'));
    hub = await prepareHub({ cluster, flags: { 'tls-cert-file': file, 'tls-private-key-file': file } });
    await hub.start();
    expect(await trustedBy(cluster.ca)).toBe(true);
    await writePair(file, { notAfter: new Date('2099-01-01T00:00:00Z') });
    await eventually(async () => {
      const { socket } = await hub.podClient({ ca: cluster.ca }).open('/version');
      expect((socket as any).getPeerCertificate().valid_to).toContain('2099');
    });
  });

  test('is refused where pods could not trust it', async () => {
    hub = await prepareHub({ cluster });
    const refusal = async (file: string) => outpost(toArguments({ ...hub.flags, 'tls-cert-file': file }));
    const saying = (text: string) => ({ code: 2, stderr: expect.stringContaining(text) });
    const file = join(tempDir(), 'server.pem');
    expect(await refusal(await writePair(file, { hosts: ['127.0.0.9'] }))).toMatchObject(
      saying('not valid for 127.0.0.1'),
    );
    expect(await refusal(await writePair(file, {}, await createAuthority('other')))).toMatchObject(
      saying('not signed'),
    );
  });
});
