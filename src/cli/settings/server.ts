import { address, choice, integer, list, path, port, text, toggle, type Values } from './kinds.ts';

export const HUB_IPV4 = '169.254.2.1';
const HUB_IPV6 = 'fd00::2:1';

export const hubSettings = {
  nodeName: text("This node's name. Without it, the NAME of system:node:NAME in the node's certificate."),
  rootDir: path('Directory for all state: pki/ and cache/.', '/var/lib/outpost'),
  workingMode: choice(
    'edge',
    'cloud',
    'local',
  )("cloud is for nodes beside the control plane: no cache, and fewer filters. Yurthub's local is refused.", 'edge'),
  v: integer(0)('Verbosity. From 4 up, the log has debug lines and one line per request.', 0),
};

export const serverSettings = {
  proxyPort: port('Plain HTTP for kubelet, on loopback only.', 10261),
  proxySecurePort: port('HTTPS for pods.', 10268),
  forwardPort: port('Where kube-proxy sends connections for the kubernetes Service.', 10270),
  servePort: port('Admin port: /v1/healthz, /v1/readyz, /v1/status and /metrics.', 10267),
  bindAddress: address('Address of the admin port.', '127.0.0.1'),
  enableDummyIf: toggle('Give pods a network interface of its own to reach the hub on.', true),
  dummyIfIp: address(`The hub's address on that interface: ${HUB_IPV4}, or ${HUB_IPV6} if --bind-address is IPv6.`),
  dummyIfName: text('Name of that interface.', 'hub-dummy0'),
  bindProxyAddress: address("The hub's address for pods when the interface is off.", '127.0.0.1'),
  trustedExecutables: list(
    "Programs, by file name or full path, that act as the node on the plain port when root or the hub's user runs them outside any pod.",
    'kubelet',
  ),
  otaUpgrades: toggle(
    "Serve Yurthub's /pods, upgrade, imagepull and /v1/token on the admin port, to trusted programs and authorised tokens.",
    false,
  ),
  servingCert: choice('local', 'cluster')(
    "Who signs the certificate that pods see: the hub's own CA, or the cluster, by CSR.",
    'local',
  ),
  tlsCertFile: path('Serve this certificate to pods instead. The cluster CA must have signed it.'),
  tlsPrivateKeyFile: path('Its key, unless the certificate file holds that too.'),
};

/** The hub's address for pods. */
export function podAddress(settings: Values<typeof serverSettings>): string {
  if (!settings.enableDummyIf) return settings.bindProxyAddress;
  return settings.dummyIfIp ?? (settings.bindAddress.includes(':') ? HUB_IPV6 : HUB_IPV4);
}

export const doctorSettings = {
  annotateNode: toggle(
    "Keep the Node's annotation outpost/verdict, which outpost fleet reads, and its Autonomy condition.",
    false,
  ),
};
