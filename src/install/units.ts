import { SettingError } from '../base/setting-error.ts';
import type { Kubelet } from './kubelet.ts';
import {
  CURRENT_RELEASE,
  HUB_KUBECONFIG,
  HUB_SOCKET,
  HUB_UNIT,
  KUBELET_FLAGS_FILE,
  PROGRAM_DIR,
  REJOIN_UNIT,
} from './layout.ts';

/** With a bootstrap kubeconfig, kubelet takes one that has no certificate for invalid, and overwrites it. */
const HUB_FLAGS = `--kubeconfig=${HUB_KUBECONFIG} --bootstrap-kubeconfig=`;
const FLAGS_VARIABLE = '$OUTPOST_KUBELET_ARGS';

const WRITTEN_BY = '# Written by `outpost install`, which replaces it. `outpost uninstall` removes it.';

/** Plugins renew keys in kubelet's directories, keep caches under HOME, unpack themselves in /tmp and use HSMs. */
const FOR_PLUGINS = `# The node's credential plugin needs the files and devices that it has under kubelet.
ProtectSystem=yes
`;

/** config/outpost.service, for this node. */
export function hubUnit(template: string, rootDir: string, kubeletUnit: string, credentialPlugin = false): string {
  const word = quote(rootDir);
  return template
    .replace(/(?<=^ExecStartPre=.* )\S+$/m, () => word.replaceAll('$', '$$$$'))
    .replace(/^# Files and devices\b(.+\n)+/m, (section) => (credentialPlugin ? FOR_PLUGINS : section))
    .replace(/(?<=^ReadWritePaths=).*$/m, () => quote(`-${rootDir}`))
    .replace(/(?<=^Before=).*$/m, () => kubeletUnit);
}

/** config/outpost.socket, for this node. */
export function hubSocket(template: string, proxyPort: number): string {
  return template.replace(/(?<=^ListenStream=.*:)\d+$/m, String(proxyPort));
}

/** An earlier release's `install` replaces the hub's unit, and leaves its drop-ins. */
export function downgradeDropIn(release: string): string {
  const handOver = `${PROGRAM_DIR}/${release}/bin/outpost install --prepare-downgrade`;
  return `${WRITTEN_BY}
# A release without ${HUB_SOCKET} needs kubelet's port to be free, and the cache's key in a plain file.
[Service]
ExecStartPre=-+/bin/sh -c '[ -e ${CURRENT_RELEASE}/config/${HUB_SOCKET} ] || ${handOver}'
`;
}

/**
 * Repeats kubelet's own command line, variables unexpanded, with the hub's flags after it. The last of a repeated flag
 * wins, so it does not matter whether `--kubeconfig` comes from the unit, a drop-in or an environment file.
 */
export function kubeletDropIn(unitFiles: string): string {
  const isOurs = (line: string): boolean => line.endsWith(FLAGS_VARIABLE) || line.endsWith(HUB_FLAGS);
  const command = commandsOf(unitFiles).findLast((line) => line !== '' && !isOurs(line));
  if (command === undefined) throw new Error("kubelet's unit has no ExecStart");
  return `${WRITTEN_BY}
[Unit]
Wants=${HUB_SOCKET} ${HUB_UNIT}
After=${HUB_SOCKET} ${HUB_UNIT}

[Service]
EnvironmentFile=-${KUBELET_FLAGS_FILE}
# With a bootstrap kubeconfig and no other, kubelet is joining a cluster. It does that past the hub.
ExecStartPre=+/bin/sh -c '[ -e "$$OUTPOST_OWN_KUBECONFIG" ] || [ ! -e "$$OUTPOST_BOOTSTRAP_KUBECONFIG" ] || rm ${KUBELET_FLAGS_FILE}'
ExecStartPre=-+/bin/sh -c '[ -e ${KUBELET_FLAGS_FILE} ] || systemctl start --no-block ${REJOIN_UNIT}'
# Behind the hub, it starts only while systemd holds the port, or under a release that has no socket unit.
ExecStartPre=+/bin/sh -c '[ ! -e ${KUBELET_FLAGS_FILE} ] || systemctl is-active --quiet ${HUB_SOCKET} || [ -e ${CURRENT_RELEASE}/bin -a ! -e ${CURRENT_RELEASE}/config/${HUB_SOCKET} ]'
ExecStart=
ExecStart=${command} ${FLAGS_VARIABLE}
`;
}

export function kubeletFlagsFile({ ownKubeconfig = '', ownBootstrapKubeconfig = '' }: Kubelet): string {
  return environmentFile({
    [FLAGS_VARIABLE.slice(1)]: HUB_FLAGS,
    OUTPOST_OWN_KUBECONFIG: ownKubeconfig,
    OUTPOST_BOOTSTRAP_KUBECONFIG: ownBootstrapKubeconfig,
  });
}

export function hubKubeconfig(proxyPort: number): string {
  return `${WRITTEN_BY}
apiVersion: v1
kind: Config
clusters:
  - name: outpost
    cluster:
      server: http://127.0.0.1:${proxyPort}
contexts:
  - name: outpost
    context:
      cluster: outpost
current-context: outpost
`;
}

export function environmentFile(environment: Readonly<Record<string, string>>): string {
  const lines = Object.entries(environment).map(([name, value]) => `${name}="${value.replace(/["\\$`]/g, '\\$&')}"`);
  return [WRITTEN_BY, ...lines.sort(), ''].join('\n');
}

/** The values of ExecStart in the output of `systemctl cat`. */
function commandsOf(unitFiles: string): string[] {
  const joined = unitFiles
    .split(/\r?\n/)
    .filter((line) => !/^\s*[#;]/.test(line))
    .join('\n')
    .replace(/\s*\\\n[ \t]*/g, ' ');
  return [...joined.matchAll(/^[ \t]*ExecStart[ \t]*=(.*)$/gm)].map(([, command = '']) => command.trim());
}

function quote(path: string): string {
  if (/\p{Cc}/u.test(path)) throw new SettingError(`--root-dir: ${JSON.stringify(path)} has a control character`);
  const escaped = path.replace(/["\\]/g, '\\$&').replaceAll('%', '%%');
  return /^[\w/.-]+$/.test(path) ? path : `"${escaped}"`;
}
