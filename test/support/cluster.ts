import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { type CertificateOptions, issue, type KeyPair } from './authority.ts';
import { binary } from './binaries.ts';
import { Client, type ClientOptions, type Credentials } from './client.ts';
import { run } from './daemon.ts';
import { eventually } from './eventually.ts';
import { projectRoot, tempDir, unique } from './scratch.ts';

export interface Rule {
  /** The core group unless given. */
  apiGroups?: string[];
  resources: string[];
  resourceNames?: string[];
  /** get, list and watch unless given. */
  verbs?: string[];
}

/** Writes a kubeconfig with everything inline, and returns its path. */
export function writeKubeconfig({ url, ca, cert, key, token }: ClientOptions, path = join(tempDir(), 'kubeconfig')) {
  const data = (pem?: string) => pem && Buffer.from(pem).toString('base64');
  const config = {
    apiVersion: 'v1',
    kind: 'Config',
    'current-context': 'test',
    contexts: [{ name: 'test', context: { cluster: 'test', user: 'test' } }],
    clusters: [{ name: 'test', cluster: { server: url, 'certificate-authority-data': data(ca) } }],
    users: [{ name: 'test', user: { token, 'client-certificate-data': data(cert), 'client-key-data': data(key) } }],
  };
  writeFileSync(path, JSON.stringify(config), { mode: 0o600 });
  return path;
}

/** A running cluster, known by its directory: its clients, identities and namespaces. */
export class Cluster {
  readonly authority: KeyPair;
  /** One for each API server. */
  readonly urls: string[];
  /** In system:masters. */
  readonly admin: Client;

  constructor(readonly dir: string) {
    const { authority, urls, admin } = JSON.parse(readFileSync(join(dir, 'cluster.json'), 'utf8'));
    this.authority = authority;
    this.urls = urls;
    this.admin = this.client(admin);
  }

  get url() {
    return this.urls[0];
  }

  /** PEM. The same is in `ca.crt` in the cluster's directory. */
  get ca() {
    return this.authority.cert;
  }

  /** Anonymous unless given credentials. */
  client(options: Partial<ClientOptions> = {}) {
    return new Client({ url: this.url, ca: this.ca, ...options });
  }

  certificate(user: string, options?: CertificateOptions) {
    return issue(this.authority, user, options);
  }

  nodeCertificate(node: string, options?: CertificateOptions) {
    return this.certificate(`system:node:${node}`, { groups: ['system:nodes'], ...options });
  }

  /** The path of a new kubeconfig: the administrator's unless given credentials. */
  kubeconfig(credentials: Credentials = this.admin.options, url = this.url) {
    return writeKubeconfig({ ...credentials, url, ca: this.ca });
  }

  /** Runs kubectl as the administrator. */
  async kubectl(args: string[], input?: string) {
    const flags = [`--kubeconfig=${join(this.dir, 'admin.conf')}`, `--cache-dir=${join(this.dir, 'kubectl')}`];
    return run([await binary('kubectl'), ...flags, ...args], { input });
  }

  /** Gives nodes the reads that sharing and some filters need. Not for the shared cluster. */
  applyShippedRbac() {
    return this.kubectl(['apply', '-f', join(projectRoot, 'config/rbac.yaml')]);
  }

  /** Creates a namespace with a unique name and the `default` service account that pods need. */
  async namespace(prefix = 'test') {
    const name = unique(prefix);
    await this.admin.create({ apiVersion: 'v1', kind: 'Namespace', metadata: { name } });
    await this.serviceAccount(name, 'default');
    return name;
  }

  /** Makes sure that the account exists. */
  serviceAccount(namespace: string, name: string) {
    return this.admin.apply({ apiVersion: 'v1', kind: 'ServiceAccount', metadata: { namespace, name } });
  }

  /** A new token for a service account, which is created where missing. `spec` is the TokenRequest's. */
  async token(namespace: string, account = 'default', spec: object = {}): Promise<string> {
    await this.serviceAccount(namespace, account);
    const path = `/api/v1/namespaces/${namespace}/serviceaccounts/${account}/token`;
    return (await this.admin.create({ spec }, path)).status.token;
  }

  /**
   * Gives permissions to a user (`system:node:NAME`, `system:serviceaccount:NAMESPACE:NAME`, …), in one namespace or
   * everywhere. Resolves once they are in force, to a function that takes them away in the same manner.
   */
  async grant(user: string, rules: Rule[], namespace?: string) {
    const apiGroup = 'rbac.authorization.k8s.io';
    const kind = namespace ? 'Role' : 'ClusterRole';
    const name = unique('grant');
    const base = { apiVersion: `${apiGroup}/v1`, metadata: { name, namespace } };
    // The user may hold the rules by other means too, so a rule that only this role has shows when it is in force.
    const full = [...rules, { resources: [name] }].map((rule) => ({
      apiGroups: [''],
      verbs: ['get', 'list', 'watch'],
      ...rule,
    }));
    const inForce = async () => {
      const spec = { user, resourceAttributes: { namespace, resource: name, verb: 'get' } };
      const review = { apiVersion: 'authorization.k8s.io/v1', kind: 'SubjectAccessReview', spec };
      return (await this.admin.create(review)).status.allowed;
    };
    await this.admin.create({ ...base, kind, rules: full });
    const binding = await this.admin.create({
      ...base,
      kind: `${kind}Binding`,
      roleRef: { apiGroup, kind, name },
      subjects: [{ apiGroup, kind: 'User', name: user }],
    });
    await eventually(inForce);
    return async () => {
      await this.admin.delete(binding);
      await eventually(async () => !(await inForce()));
    };
  }
}

/** In the shared cluster these resources bypass the watch cache, so streaming lists work for them on any etcd. */
export const streamingResources = ['pods', 'configmaps', 'endpointslices.discovery.k8s.io'];

/** The cluster that all of test/api shares. It has no controllers. Keep to names and namespaces of your own in it. */
export function sharedCluster() {
  const dir = process.env.OUTPOST_TEST_CLUSTER;
  if (!dir) throw new Error('Only the tests in test/api have a shared cluster. Use startCluster().');
  return new Cluster(dir);
}
