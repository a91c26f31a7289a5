export const PROGRAM_DIR = '/opt/outpost';
/** A link to the release that the unit runs. */
export const CURRENT_RELEASE = `${PROGRAM_DIR}/current`;

export const SETTINGS_FILE = '/etc/outpost/outpost.yaml';
/** The settings as they were when an install last succeeded. */
export const PROVEN_SETTINGS_FILE = `${SETTINGS_FILE}.installed`;
export const ENVIRONMENT_FILE = '/etc/outpost/environment';
/** What kubelet is given instead of its own kubeconfig. */
export const HUB_KUBECONFIG = '/etc/outpost/kubelet.conf';
/** The flags that put kubelet behind the hub. Without this file kubelet runs as if there were no hub. */
export const KUBELET_FLAGS_FILE = '/etc/outpost/kubelet.env';
/** The unit's RuntimeDirectory. */
export const RUNTIME_DIR = '/run/outpost';

export const UNIT_DIR = '/etc/systemd/system';
export const HUB_UNIT = 'outpost.service';
export const HUB_UNIT_FILE = `${UNIT_DIR}/${HUB_UNIT}`;
export const DOWNGRADE_DROP_IN = `${HUB_UNIT_FILE}.d/downgrade.conf`;
export const HUB_SOCKET = 'outpost.socket';
export const HUB_SOCKET_FILE = `${UNIT_DIR}/${HUB_SOCKET}`;
export const REJOIN_UNIT = 'outpost-rejoin.service';
export const REJOIN_UNIT_FILE = `${UNIT_DIR}/${REJOIN_UNIT}`;

/** Drop-ins apply in the order of their names, and this one has to be the last. */
export function dropInOf(unit: string): string {
  return `${UNIT_DIR}/${unit}.d/zz-outpost.conf`;
}
