import { cpSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { load, loadAll } from 'js-yaml';
import { binary } from './binaries.ts';
import type { Cluster } from './cluster.ts';
import { run } from './daemon.ts';
import { projectRoot, tempDir } from './scratch.ts';

export const chart = join(projectRoot, 'config/chart');

/** Each file in config/ that is made from the template of that name, with the values that switch it on. */
const MANIFESTS = {
  'rbac.yaml': {},
  'installer.yaml': {},
  'controller.yaml': {},
  'controller-sites.yaml': { controller: { sites: true } },
  'controller-certificates.yaml': { controller: { approveServingCerts: true } },
  'daemonset-strategies.yaml': { daemonSetStrategies: true },
  'networkpolicy.yaml': { networkPolicyNamespaces: [''] },
};

/** Runs Helm with none of the user's settings. Without a cluster it has no kubeconfig. */
export async function helm(args: string[], { cluster, values }: { cluster?: Cluster; values?: object } = {}) {
  const home = tempDir('helm');
  const env = {
    HELM_CACHE_HOME: home,
    HELM_CONFIG_HOME: home,
    HELM_DATA_HOME: home,
    KUBECONFIG: cluster?.kubeconfig() ?? join(home, 'none'),
  };
  return run([await binary('helm'), ...args, ...(values ? ['--values=-'] : [])], {
    env,
    input: JSON.stringify(values),
  });
}

export async function renderChart(values: object = {}) {
  return (loadAll(await helm(['template', 'outpost', chart], { values })) as any[]).filter(Boolean);
}

/** The text of each plain manifest, by its name. */
export async function plainManifests() {
  const copy = tempDir('chart');
  cpSync(chart, copy, { recursive: true });
  const texts: Record<string, string> = {};
  for (const [name, values] of Object.entries(MANIFESTS)) {
    // Helm sorts a template's objects by kind. Inside another object, they keep their order.
    const wrapper = `text: {{ include (print .Template.BasePath "/${name}") . | toJson }}`;
    writeFileSync(join(copy, 'templates/wrapper.yaml'), wrapper);
    const { text } = load(await helm(['template', copy, '--show-only=templates/wrapper.yaml'], { values })) as any;
    const header = `# Made from chart/templates/${name} by \`make manifests\`. Edit that.`;
    texts[name] = `${header}\n${text.trim().replace(/^---\n/, '')}\n`;
  }
  return texts;
}
