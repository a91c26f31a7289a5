import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { examineCniConfig, restoreCniConfig } from '../kube/calico.ts';
import { type Changes, readIfPresent } from './changes.ts';

export const CNI_DIR = '/etc/cni/net.d';
export const RESTART_CALICO = "with the link up, delete this node's calico-node or canal pod, so that it starts again";

/** The container runtime uses the first configuration by name, so what other plugins have left behind does not count. */
export function activeCniConfig(dir = CNI_DIR): string {
  const [first] = configFiles(dir);
  return (first && readIfPresent(first)) ?? '';
}

/** Takes the hub's flag and address out of Calico's configuration, which Calico itself rewrites only when it starts. */
export async function restoreCniConfigs(changes: Changes, dir = CNI_DIR): Promise<void> {
  for (const file of configFiles(dir)) {
    const restored = restoreCniConfig(readIfPresent(file) ?? '');
    // A dry run must not print it: it may hold a token.
    if (restored) await changes.setFile(file, restored, '');
  }
}

/** Where the node runs Calico, says what is left to do for an offline boot. */
export function adviseOnCalico(networkPlugin: string, changes: Changes, dir = CNI_DIR): void {
  const config = examineCniConfig(activeCniConfig(dir));
  if (config && networkPlugin !== 'calico') {
    changes.say('This node runs Calico. For its pods to start offline, run `outpost install --network-plugin=calico`.');
  } else if (config?.needsAdapting && !config.unsuitable) {
    changes.say(`Calico cannot start pods offline yet: ${RESTART_CALICO}.`);
  }
}

function configFiles(dir: string): string[] {
  const names = existsSync(dir) ? readdirSync(dir).sort() : [];
  return names.filter((name) => /\.(conf|conflist|json)$/.test(name)).map((name) => join(dir, name));
}
