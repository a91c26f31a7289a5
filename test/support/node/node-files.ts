import type { KeyPair } from '../authority.ts';
import { image } from './image.ts';

/** Where kubeadm puts things. */
export const paths = {
  kubeconfig: '/etc/kubernetes/kubelet.conf',
  bootstrapKubeconfig: '/etc/kubernetes/bootstrap-kubelet.conf',
  ca: '/etc/kubernetes/pki/ca.crt',
  certificate: '/var/lib/kubelet/pki/kubelet-client-current.pem',
  kubeletConfig: '/var/lib/kubelet/config.yaml',
  /** Not kubeadm's: it names the hub's plain port, and has no credentials. */
  hubKubeconfig: '/etc/kubernetes/through-hub.conf',
};

export const containerdSocket = '/run/containerd/containerd.sock';
export const cniPlugins = '/usr/lib/cni';

const containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "${image}"
  # Root in a container or CI job often lacks CAP_SYS_RESOURCE.
  restrict_oom_score_adj = true
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "${cniPlugins}"
`;

function kubeconfig(cluster: object, user: object) {
  return {
    apiVersion: 'v1',
    kind: 'Config',
    'current-context': 'default',
    contexts: [{ name: 'default', context: { cluster: 'default', user: 'default' } }],
    clusters: [{ name: 'default', cluster }],
    users: [{ name: 'default', user }],
  };
}

/** The files of a node that has joined a cluster, by their paths. */
export function nodeFiles(server: string, ca: string, { cert, key }: KeyPair, kubeletConfig: object = {}) {
  return {
    '/etc/containerd/config.toml': containerdConfig,
    [paths.ca]: ca,
    [paths.certificate]: cert + key,
    [paths.kubeconfig]: kubeconfig(
      { server, 'certificate-authority-data': Buffer.from(ca).toString('base64') },
      { 'client-certificate': paths.certificate, 'client-key': paths.certificate },
    ),
    [paths.hubKubeconfig]: kubeconfig({ server: 'http://127.0.0.1:10261' }, {}),
    [paths.kubeletConfig]: {
      apiVersion: 'kubelet.config.k8s.io/v1beta1',
      kind: 'KubeletConfiguration',
      containerRuntimeEndpoint: `unix://${containerdSocket}`,
      cgroupDriver: 'cgroupfs',
      rotateCertificates: true,
      authentication: { x509: { clientCAFile: paths.ca } },
      resolvConf: '',
      volumePluginDir: '/var/lib/kubelet/volume-plugins',
      // The host's swap, disk and memory are not this node's concern.
      failSwapOn: false,
      imageGCHighThresholdPercent: 100,
      evictionHard: { 'memory.available': '1Mi' },
      ...kubeletConfig,
    },
  };
}

/** Leases are kept in /run, so a reboot forgets them, as it does with most plugins. */
export function podNetwork(subnet: string) {
  const ipam = { type: 'host-local', subnet, dataDir: '/run/cni-leases', routes: [{ dst: '0.0.0.0/0' }] };
  return { cniVersion: '0.4.0', name: 'pods', plugins: [{ type: 'ptp', ipam }] };
}
