import { SettingError } from '../../kube/setting-error.ts';
import { HUB_KUBECONFIG, HUB_UNIT } from './layout.ts';

/** With a bootstrap kubeconfig, kubelet takes one that has no certificate for invalid, and overwrites it. */
const HUB_FLAGS = `--kubeconfig=${HUB_KUBECONFIG} --bootstrap-kubeconfig=`;

const WRITTEN_BY = '# Written by `outpost install`, which replaces it. `outpost uninstall` removes it.';

/** config/outpost.service, for this node. */
export function hubUnit(template: string, rootDir: string, kubeletUnit: string): string {
  const word = quote(rootDir);
  return template
    .replace(/(?<=^ExecStartPre=.* )\S+$/m, () => word.replaceAll('$', '$$$$'))
    .replace(/(?<=^ReadWritePaths=).*$/m, () => quote(`-${rootDir}`))
    .replace(/(?<=^Before=).*$/m, () => kubeletUnit);
}

/**
 * Repeats kubelet's own command line, variables unexpanded, with the hub's flags after it. The last of a repeated flag
 * wins, so it does not matter whether `--kubeconfig` comes from the unit, a drop-in or an environment file.
 */
export function kubeletDropIn(unitFiles: string): string {
  const command = commandsOf(unitFiles).findLast((line) => line !== '' && !line.endsWith(HUB_FLAGS));
  if (command === undefined) throw new Error("kubelet's unit has no ExecStart");
  return `${WRITTEN_BY}
[Unit]
Wants=${HUB_UNIT}
After=${HUB_UNIT}

[Service]
ExecStart=
ExecStart=${command} ${HUB_FLAGS}
`;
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
