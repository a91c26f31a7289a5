export const PROGRAM_DIR = '/opt/outpost';
/** A link to the release that the unit runs. */
export const CURRENT_RELEASE = `${PROGRAM_DIR}/current`;

export const SETTINGS_FILE = '/etc/outpost/outpost.yaml';
/** The settings as they were when an install last succeeded. */
export const PROVEN_SETTINGS_FILE = `${SETTINGS_FILE}.installed`;
export const ENVIRONMENT_FILE = '/etc/outpost/environment';
/** What kubelet is given instead of its own kubeconfig. */
export const HUB_KUBECONFIG = '/etc/outpost/kubelet.conf';

export const UNIT_DIR = '/etc/systemd/system';
export const HUB_UNIT = 'outpost.service';
export const HUB_UNIT_FILE = `${UNIT_DIR}/${HUB_UNIT}`;

/** Drop-ins apply in the order of their names, and this one has to be the last. */
export function dropInOf(unit: string): string {
  return `${UNIT_DIR}/${unit}.d/zz-outpost.conf`;
}
