import { SettingError } from '../../base/setting-error.ts';
import { isBootstrapToken, serverUrl } from '../../kube/credentials.ts';
import { LB_MODES, LINK_DEFAULTS } from '../../upstream/link-options.ts';
import { choice, integer, kind, list, listOf, path, toggle } from './kinds.ts';

const server = kind('url', 'an https:// URL', serverUrl);

const pin = kind('sha256:hex', 'sha256: and 64 hex digits', (text) =>
  /^sha256:[0-9a-f]{64}$/i.test(text) ? text.toLowerCase() : undefined,
);

const bootstrapToken = kind('token', 'a bootstrap token', (text) => {
  if (isBootstrapToken(text)) return text;
  // The usual message would quote it.
  throw new SettingError('it is not a bootstrap token: 6 letters or digits, a dot, and 16 more');
});

export const upstreamSettings = {
  kubeconfig: path("The API server, its CA and the node's credentials. Its files are read again when they change."),
  serverAddr: listOf(server, "The API servers, in place of the kubeconfig's."),
  lbMode: choice(...LB_MODES)(
    'How to choose among servers that are up: in turn, the first listed, or (consistent-hashing) one per node.',
    LINK_DEFAULTS.lbMode,
  ),
  heartbeatFailedRetry: integer(1)(
    'Failed probes in a row that mark a server down.',
    LINK_DEFAULTS.heartbeatFailedRetry,
  ),
  heartbeatHealthyThreshold: integer(1)(
    'Good probes in a row that mark it up again.',
    LINK_DEFAULTS.heartbeatHealthyThreshold,
  ),
  heartbeatTimeoutSeconds: integer(1, 60)(
    'Seconds of complete silence from a server that fail a probe.',
    LINK_DEFAULTS.heartbeatTimeoutSeconds,
  ),
  heartbeatIntervalSeconds: integer(1, 86_400)(
    'Most seconds between probes while offline. A server that answers requests is never probed.',
    LINK_DEFAULTS.heartbeatIntervalSeconds,
  ),
  bootstrapMode: choice(
    'kubeletcertificate',
    'token',
  )("Without --kubeconfig: use kubelet's certificate at kubeadm's paths, or get one with a bootstrap token."),
  bootstrapFile: path('A kubeconfig with a bootstrap token, used when the hub has no valid client certificate.'),
  joinToken: bootstrapToken('A bootstrap token, used when the hub has no valid client certificate.'),
  discoveryTokenCaCertHash: listOf(
    pin,
    'Trust the CA found with a bootstrap token only if its key has one of these hashes.',
  ),
  discoveryTokenUnsafeSkipCaVerification: toggle('Trust any CA that is signed with the bootstrap token.', false),
  hubCertOrganizations: list("More groups for the hub's own certificate. Something must then approve its CSR."),
};
