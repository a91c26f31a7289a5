import { defineFilter, podsMustTrustHub, unchanged } from '../src/filtering/api.ts';
import { type ConfigMap, familyOf } from '../src/kube/objects.ts';

const ACCOUNT = String.raw`["']?: *["']?(/var)?/run/secrets/kubernetes\.io/serviceaccount`;
const ACCOUNT_CA = new RegExp(String.raw`^[^#\n]*\bcertificate-authority${ACCOUNT}/ca\.crt\b`, 'm');
const ACCOUNT_TOKEN = new RegExp(String.raw`^[^#\n]*\btokenFile${ACCOUNT}/token\b`, 'm');
/** With any of these the hub could not be verified or reached, or could not pass the login on. */
const UNSUITABLE = /^[^#\n]*\b(certificate-authority-data|client-certificate|tls-server-name|proxy-url)\b/m;
const SERVER = /^([^#\n]*\bserver["']?: *["']?)https?:\/\/(?:\[[\da-f:.]+\])?[^\s"',}\]]*/gim;

/**
 * kube-proxy cannot use a ClusterIP, so its kubeconfig names the real server. Only that address changes: with the
 * kubeconfig taken away, a kube-proxy that has `--master` or another login would be left without credentials.
 */
export const inClusterConfig = defineFilter({
  name: 'inclusterconfig',
  summary: "Points the kubeconfig in kube-proxy's ConfigMap at the hub.",
  resources: ['configmaps'],
  agents: ['kubelet'],
  fields: { configmaps: ['data'] },
  onlyIf: (configMap) => configMap.namespace === 'kube-system' && configMap.meta.name.startsWith('kube-proxy'),
  // Whoever switches masterservice off wants pods to stay away from the hub.
  enabledByDefault: (setup) => setup.isEnabled('masterservice'),
  refusal: podsMustTrustHub,
  rewrite(configMap: ConfigMap, { hub }) {
    const { host, port } = hub.hostNetworkService ?? hub;
    const url = `https://${familyOf(host) === 'IPv6' ? `[${host}]` : host}:${port}`;
    const changes = Object.entries(configMap.data ?? {})
      .filter(([, text]) => ACCOUNT_CA.test(text) && ACCOUNT_TOKEN.test(text) && !UNSUITABLE.test(text))
      .filter(([, text]) => text.match(SERVER)?.length === 1)
      .map(([key, text]) => [key, text.replace(SERVER, `$1${url}`)]);
    if (changes.length === 0) return unchanged;
    return { ...configMap, data: { ...configMap.data, ...Object.fromEntries(changes) } };
  },
});
