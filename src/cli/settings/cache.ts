import type { Resource } from '../../kube/request.ts';
import { choice, ignored, kind, list, listOf, path, type Setting, size } from './kinds.ts';

const account = kind('namespace/name', 'NAMESPACE/NAME', (text) =>
  /^[a-z0-9-]+\/[a-z0-9.-]+$/i.test(text) ? text.toLowerCase() : undefined,
);

const resource = kind(
  'group/version/resource',
  'GROUP/VERSION/RESOURCE, such as /v1/services',
  (text): Resource | undefined => {
    const [, group = '', version, resource] =
      /^(?:([a-z0-9.-]*)\/)?(v\w+)\/([a-z0-9-]+)$/.exec(text.toLowerCase()) ?? [];
    return version && resource ? { group, version, resource } : undefined;
  },
);

const SHARED_BY_DEFAULT = '/v1/services,discovery.k8s.io/v1/endpointslices';
const resources = listOf(
  resource,
  'More resources whose readers share one list and watch, besides Services and EndpointSlices. Empty shares nothing.',
);

/** As in Yurthub, the flag adds to the default. */
const poolScopeResources: Setting<Resource[]> = {
  ...resources,
  parse: (texts, dir) =>
    texts.length > 0 && texts.join('') === '' ? [] : resources.parse([SHARED_BY_DEFAULT, ...texts], dir),
};

export const cacheSettings = {
  cacheAgents: list(
    'Agents to cache besides kubelet, kube-proxy, CoreDNS and the other defaults; * for all, and -NAME for one less.',
  ),
  cacheServiceAccounts: listOf(account, 'Service accounts to cache whatever their User-Agent.'),
  networkPlugin: choice('none', 'calico')(
    'The network plugin that the hub helps to boot offline. calico is for Canal too; Flannel needs no help.',
    'none',
  ),
  cacheMaxSize: size("Limit for the views on disk, compressed. The least used go first, and kubelet's last.", '256Mi'),
  cacheKeyFile: path(
    'File with the key that seals the cache, 32 bytes or more. Without it, the hub makes a key, which install seals where there is a TPM.',
  ),
  kubeletRootDir: path(
    "kubelet's --root-dir, to check a cached pod list against the pods on disk.",
    '/var/lib/kubelet',
  ),
  poolScopeResources,
  diskCachePath: ignored("the cache is in the root directory, and Yurthub's is not read"),
  gcFrequency: ignored('the cache is kept in order all the time'),
};
