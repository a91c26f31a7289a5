import { createHash, createHmac, type X509Certificate } from 'node:crypto';
import { type Log, SILENT } from '../../base/telemetry.ts';
import type { Cluster, Credential, CredentialSource } from '../../kube/credentials.ts';
import type { Handler } from '../../kube/handler.ts';
import { callJson } from '../../kube/own-request.ts';
import { KEY_USAGES, requestCertificate } from '../pki/csr.ts';
import { certificatesIn, type KeyPair } from '../pki/key-pair.ts';
import { parseKubeconfig } from './kubeconfig.ts';

const CLUSTER_INFO = '/api/v1/namespaces/kube-public/configmaps/cluster-info';
const DISCOVERY_TIMEOUT_MS = 60_000;

/** Makes a client of the cluster: `createUpstream`. */
export type Connect = (options: { cluster: Cluster; credentials: CredentialSource; log: Log }) => {
  readonly send: Handler;
  close(): void;
};

/** Its outages are the hub's own, which are logged already. */
async function withClient<T>(
  connect: Connect,
  cluster: Cluster,
  credential: Credential,
  use: (send: Handler) => Promise<T>,
): Promise<T> {
  const client = connect({ cluster, credentials: { current: () => credential, rejected(): void {} }, log: SILENT });
  try {
    return await use(client.send);
  } finally {
    client.close();
  }
}

/**
 * Gets the cluster's CA as `kubeadm join` does, from a server that cannot be verified yet and so is told nothing. It must
 * show a signature made with the token, and only CAs whose keys are pinned are trusted, unless there are no pins.
 */
export async function discoverCa(
  connect: Connect,
  cluster: Cluster,
  { token, pins }: { token: string; pins: readonly string[] },
): Promise<string> {
  const { data = {} } = await withClient(connect, { ...cluster, ca: undefined, insecureSkipVerify: true }, {}, (send) =>
    callJson<{ data?: Record<string, string> }>(send, 'GET', CLUSTER_INFO, {
      signal: AbortSignal.timeout(DISCOVERY_TIMEOUT_MS),
    }),
  );
  const [id, secret = ''] = token.split('.');
  const { kubeconfig = '', [`jws-kubeconfig-${id}`]: signed } = data;
  if (!signed) throw new Error(`cluster-info has no signature for the token ${id}, which is unknown or has expired`);
  const [head, , signature] = signed.split('.');
  const expected = createHmac('sha256', secret).update(`${head}.${Buffer.from(kubeconfig).toString('base64url')}`);
  if (signature !== expected.digest('base64url')) throw new Error(`cluster-info was not signed with the token ${id}`);
  const offered = await parseKubeconfig(kubeconfig, '/', () => Promise.reject(new Error('cluster-info names a file')));
  return pinned(offered.cluster.ca ?? '', pins);
}

export function pinsIn(pem: string): string[] {
  return certificatesIn(pem).map(pinOf);
}

/** As kubeadm writes it. A CA that is issued again with the same key keeps it. */
function pinOf({ publicKey }: X509Certificate): string {
  return `sha256:${createHash('sha256')
    .update(publicKey.export({ type: 'spki', format: 'der' }))
    .digest('hex')}`;
}

/** Those of the CAs whose public keys are pinned; all of them where there are no pins. */
export function pinned(ca: string, pins: readonly string[]): string {
  const offered = certificatesIn(ca).map((certificate) => ({ certificate, pin: pinOf(certificate) }));
  const trusted = offered.filter(({ pin }) => pins.length === 0 || pins.includes(pin));
  if (trusted.length > 0) return trusted.map(({ certificate }) => certificate).join('');
  throw new Error(`the cluster's CA (${offered.map(({ pin }) => pin)}) matches no --discovery-token-ca-cert-hash`);
}

/** Asks for a client certificate as kubelet does, so that kube-controller-manager approves it. */
export function requestNodeCertificate(
  connect: Connect,
  cluster: Cluster,
  credential: Credential,
  {
    nodeName,
    organizations,
    signal,
    log,
  }: { nodeName: string; organizations: readonly string[]; signal: AbortSignal; log: Log },
): Promise<KeyPair> {
  const groups = [...new Set(['system:nodes', ...organizations])];
  const request = {
    commonName: `system:node:${nodeName}`,
    organizations: groups,
    // kubelet's signer takes no other groups.
    signerName: `kubernetes.io/kube-apiserver-client${groups.length === 1 ? '-kubelet' : ''}`,
    usages: [...KEY_USAGES, 'client auth'],
  };
  return withClient(connect, cluster, credential, (send) => requestCertificate(send, request, { signal, log }));
}
