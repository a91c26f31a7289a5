import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { hostPort } from '../../base/net.ts';
import { SettingError } from '../../base/setting-error.ts';
import { type KeyPair, nodeNameIn, parseKeyPair, validityOf } from '../pki/key-pair.ts';
import { pinned } from './bootstrap.ts';
import { type AuthInfo, authorities, type Read, readKubeconfig } from './kubeconfig.ts';

const KUBELET_FILES = {
  certificate: '/var/lib/kubelet/pki/kubelet-client-current.pem',
  ca: '/etc/kubernetes/pki/ca.crt',
};
const YURTHUB_DIR = '/var/lib/yurthub';
const SERVICE_ACCOUNT = '/var/run/secrets/kubernetes.io/serviceaccount';

export interface LoginOptions {
  readonly kubeconfig?: string;
  readonly serverAddr?: readonly URL[];
  readonly nodeName?: string;
  readonly rootDir?: string;
  readonly bootstrapMode?: 'kubeletcertificate' | 'token';
  readonly joinToken?: string;
  readonly bootstrapFile?: string;
  readonly discoveryTokenCaCertHash?: readonly string[];
  readonly discoveryTokenUnsafeSkipCaVerification?: boolean;
  readonly hubCertOrganizations?: readonly string[];
  /** A bootstrap token may be handed in while the hub runs. */
  readonly otaUpgrades?: boolean;
  /** Without a kubeconfig, log in as the pod that this runs in. */
  readonly inCluster?: boolean;
  /** Where kubeadm's files are, if not at kubeadm's paths. */
  readonly kubeletFiles?: typeof KUBELET_FILES;
}

/** Where the settings say that the login comes from, and the setting to name when it cannot be read. */
export interface LoginSource {
  readonly setting: string;
  load(read: Read): Promise<AuthInfo>;
}

export function loginSource(options: LoginOptions): LoginSource {
  const { kubeconfig, bootstrapMode, bootstrapFile, joinToken } = options;
  const { KUBERNETES_SERVICE_HOST: host, KUBERNETES_SERVICE_PORT: port = '443' } = process.env;
  if (kubeconfig) {
    return {
      setting: `--kubeconfig ${kubeconfig}`,
      load: async (read) => rotated(await readKubeconfig(kubeconfig, read), options, read),
    };
  }
  if (bootstrapMode === 'kubeletcertificate') {
    return { setting: '--bootstrap-mode=kubeletcertificate', load: (read) => kubeletLogin(options, read) };
  }
  if (bootstrapFile || joinToken) {
    return {
      setting: bootstrapFile ? `--bootstrap-file ${bootstrapFile}` : '--join-token',
      load: (read) => tokenLogin(options, read),
    };
  }
  if (bootstrapMode === 'token')
    throw new SettingError('--bootstrap-mode=token needs --bootstrap-file or --join-token');
  if (options.inCluster && host) {
    const server = new URL(`https://${hostPort({ host, port: Number(port) })}`);
    return { setting: "the pod's service account", load: (read) => podLogin(server, read) };
  }
  throw new SettingError('--kubeconfig is not set, so there is no server and there are no credentials');
}

/** Where the hub keeps a CA that it got by bootstrapping. */
export function savedCaFile({ rootDir = '.' }: LoginOptions): string {
  return join(rootDir, 'pki', 'cluster-ca.crt');
}

/** Where the hub keeps its own certificate, then where Yurthub may have left one: its token expired long ago. */
export function certificateFiles({ rootDir = '.' }: LoginOptions): { file: string; inherited: string[] } {
  const inherited = [rootDir, YURTHUB_DIR].map((dir) => join(dir, 'pki/yurthub-current.pem'));
  return { file: join(rootDir, 'pki/client.pem'), inherited };
}

/** kubelet rotates into a file of its own, also where its kubeconfig holds the first certificate and never changes. */
async function rotated(login: AuthInfo, options: LoginOptions, read: Read): Promise<AuthInfo> {
  const first = login.credential.cert;
  if (!first) return login;
  const latest = await kubeletPair(options, read).catch(() => undefined);
  if (!latest || nodeNameIn(latest.cert) !== nodeNameIn(first)) return login;
  return validityOf(latest.cert).to > validityOf(first).to ? { ...login, credential: latest } : login;
}

async function kubeletPair({ kubeletFiles = KUBELET_FILES }: LoginOptions, read: Read): Promise<KeyPair> {
  const pem = await read(kubeletFiles.certificate);
  return parseKeyPair(pem, pem, kubeletFiles.certificate);
}

async function kubeletLogin(options: LoginOptions, read: Read): Promise<AuthInfo> {
  const cluster = { servers: [], ca: authorities(await read((options.kubeletFiles ?? KUBELET_FILES).ca)) };
  try {
    return { cluster, credential: await kubeletPair(options, read) };
  } catch (error) {
    return { cluster, credential: {}, problem: (error as Error).message };
  }
}

/** The cluster alone: a bootstrap token is for getting a certificate, never for the node's requests. */
async function tokenLogin(options: LoginOptions, read: Read): Promise<AuthInfo> {
  const { bootstrapFile, kubeletFiles = KUBELET_FILES, discoveryTokenCaCertHash: pins = [] } = options;
  const known = (file: string): Promise<string> =>
    read(file)
      .then((pem) => pinned(pem, pins))
      .catch(() => '');
  const saved = await known(savedCaFile(options));
  const given = await (bootstrapFile ? readKubeconfig(bootstrapFile, read) : undefined)?.catch((error) => {
    // Once it has done its job, people delete the file, and so does Yurthub's installer.
    const { file, inherited } = certificateFiles(options);
    if (error.code !== 'ENOENT' || !(saved || [file, ...inherited].some(existsSync))) throw error;
  });
  const ca = given?.cluster.ca ? pinned(given.cluster.ca, pins) : saved || (await known(kubeletFiles.ca));
  if (!ca && pins.length === 0 && !options.discoveryTokenUnsafeSkipCaVerification) {
    throw new Error("the cluster's CA is unknown; pin it with --discovery-token-ca-cert-hash");
  }
  const cluster = { servers: [], ...given?.cluster, ca, insecureSkipVerify: false };
  return { cluster, credential: {}, problem: 'the hub has no certificate yet' };
}

async function podLogin(server: URL, read: Read): Promise<AuthInfo> {
  const ca = authorities(await read(`${SERVICE_ACCOUNT}/ca.crt`));
  return { cluster: { servers: [server], ca }, credential: { token: (await read(`${SERVICE_ACCOUNT}/token`)).trim() } };
}
