// Calico's names, and the one change that the hub makes to its CNI configuration.

/** The annotations in which the CNI plugin records a pod's addresses and sandbox, and those that ask it for addresses. */
export const POD_IP = 'cni.projectcalico.org/podIP';
export const POD_IPS = 'cni.projectcalico.org/podIPs';
export const CONTAINER_ID = 'cni.projectcalico.org/containerID';
export const IP_ADDRS = 'cni.projectcalico.org/ipAddrs';
export const IP_ADDRS_NO_IPAM = 'cni.projectcalico.org/ipAddrsNoIpam';

/** Where the manifests and the operator keep the template of the CNI configuration. */
export const CNI_TEMPLATES = [
  { namespace: 'kube-system', name: 'calico-config', key: 'cni_network_config' },
  { namespace: 'calico-system', name: 'cni-config', key: 'config' },
] as const;

/** The CNI plugin's accounts, as `NAMESPACE/NAME`. Canal has one account for everything. */
export const PLUGIN_ACCOUNTS = [
  'kube-system/calico-cni-plugin',
  'calico-system/calico-cni-plugin',
  'kube-system/canal',
];
export const CALICO_ACCOUNTS = [
  ...PLUGIN_ACCOUNTS,
  'kube-system/calico-node',
  'calico-system/calico-node',
  'calico-system/calico-typha',
];

/**
 * Who switched `ip_addrs_no_ipam` on. Only where the cluster did may pods' authors use it. An adapted configuration
 * has the plugin say which in front of each path.
 */
export type FlagOwner = 'hub' | 'cluster';

export const PLUGIN_PATH = '/outpost/calico/';
const PREFIXED = new RegExp(`^${PLUGIN_PATH}(hub|cluster)(/.*)$`);

/** The part of a plugin's configuration that matters here. */
interface PluginConfig {
  type?: string;
  datastore_type?: string;
  calico_api_group?: string;
  ipam?: { type?: string };
  policy?: { type?: string; k8s_client_certificate?: string };
  feature_control?: { ip_addrs_no_ipam?: boolean };
  kubernetes?: { k8s_api_root?: string };
  /** The two fields that the hub changed, as they were. The plugin ignores it. */
  before_outpost?: Pick<PluginConfig, 'feature_control' | 'kubernetes'>;
}

interface NetworkConfig extends PluginConfig {
  plugins?: PluginConfig[];
}

/** A template is not JSON until install-cni has filled it in: `"mtu": __CNI_MTU__`. Strings are matched to skip them. */
const STRING_OR_PLACEHOLDER = /"(?:[^"\\]|\\.)*"|__[A-Z0-9_]+__/g;
const QUOTED_PLACEHOLDER = /"unquoted:(__[A-Z0-9_]+__)"/g;

/**
 * Lets the plugin take an address that it is told, and sends it to the hub under a path that says so. The flag is thus
 * never on for a plugin that reads a pod past the hub's check. Undefined for a configuration that it does not suit.
 */
export function adaptCniConfig(text: string, hubUrl: string): string | undefined {
  return edit(text, (plugin) => {
    const { feature_control, kubernetes } = plugin;
    if (!usesCalicoIpam(plugin) || unsuitable(plugin) || plugin.before_outpost) return false;
    const flagOwner: FlagOwner = feature_control?.ip_addrs_no_ipam === true ? 'cluster' : 'hub';
    plugin.before_outpost = { feature_control, kubernetes };
    plugin.feature_control = { ...feature_control, ip_addrs_no_ipam: true };
    plugin.kubernetes = { ...kubernetes, k8s_api_root: `${hubUrl}${PLUGIN_PATH}${flagOwner}` };
    return true;
  });
}

/** Takes back `adaptCniConfig`. Undefined for a configuration that was not adapted. */
export function restoreCniConfig(text: string): string | undefined {
  return edit(text, (plugin) => {
    if (!plugin.before_outpost) return false;
    const { feature_control, kubernetes } = plugin.before_outpost;
    Object.assign(plugin, { feature_control, kubernetes, before_outpost: undefined });
    return true;
  });
}

/** How a node's CNI configuration stands towards an offline boot. */
export interface CniFindings {
  readonly calicoIpam: boolean;
  readonly needsAdapting: boolean;
  /** Why the hub cannot help. */
  readonly unsuitable: string | undefined;
}

/** Undefined where it is not Calico's. */
export function examineCniConfig(text: string): CniFindings | undefined {
  const plugin = pluginIn(parse(text));
  if (!plugin) return undefined;
  const calicoIpam = usesCalicoIpam(plugin);
  return { calicoIpam, needsAdapting: calicoIpam && !plugin.before_outpost, unsuitable: unsuitable(plugin) };
}

/** Splits a URL that starts with `PLUGIN_PATH`. */
export function splitPluginUrl(url: string): { flagOwner: FlagOwner; url: string } | undefined {
  const [, flagOwner, rest] = PREFIXED.exec(url) ?? [];
  return rest ? { flagOwner: flagOwner as FlagOwner, url: rest } : undefined;
}

function usesCalicoIpam({ ipam }: PluginConfig): boolean {
  return ipam?.type === 'calico-ipam';
}

function unsuitable({ datastore_type, calico_api_group, policy }: PluginConfig): string | undefined {
  if (datastore_type !== 'kubernetes') return 'its datastore is not Kubernetes';
  if (calico_api_group === 'projectcalico.org/v3') return 'it uses the CRDs of projectcalico.org/v3';
  if (policy?.type !== 'k8s') return 'its policy type is not k8s';
  return policy.k8s_client_certificate ? 'it logs in with a client certificate' : undefined;
}

/** `change` gets Calico's entry, and returns whether it has changed it. */
function edit(text: string, change: (plugin: PluginConfig) => boolean): string | undefined {
  const config = parse(text);
  const plugin = pluginIn(config);
  if (!plugin || !change(plugin)) return undefined;
  return JSON.stringify(config, undefined, 2).replace(QUOTED_PLACEHOLDER, '$1');
}

function parse(text: string): NetworkConfig | undefined {
  try {
    return JSON.parse(text.replace(STRING_OR_PLACEHOLDER, (it) => (it.startsWith('"') ? it : `"unquoted:${it}"`)));
  } catch {
    return undefined;
  }
}

function pluginIn(config: NetworkConfig | undefined): PluginConfig | undefined {
  return (Array.isArray(config?.plugins) ? config.plugins : [config]).find((it) => it?.type === 'calico');
}
