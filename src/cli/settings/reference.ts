import { sections } from './index.ts';
import { flagOf, type Setting, type SettingsTable } from './kinds.ts';

const INTRODUCTION = `# Settings

<!-- Made from src/cli/settings by \`npm run docs\`. Edit the table there. -->

Every setting is a flag of \`outpost serve\` and a key in the YAML file that \`--config\` names. A flag wins over the file.
The other commands read \`/etc/outpost/outpost.yaml\` when it exists and \`--config\` is not given.

\`\`\`yaml
kubeconfig: /etc/kubernetes/kubelet.conf
disabled-resource-filters: [serviceenv]
\`\`\`

| value | written as |
| --- | --- |
| switch | \`--flag\`, \`--flag=true\`, \`--flag=false\` |
| list | \`--flag=a,b\`, \`--flag=a --flag=b\`, or a YAML list. It replaces the default, and \`--flag=\` empties it. |
| duration | as in Go: \`10s\`, \`1h30m\` |
| size | as in Kubernetes: \`512Mi\`, \`2G\`, or bytes |
| path | in the file, relative to the file's directory |

A wrong setting exits with code 2 and one line that names it, with its line number if it is in the file.
`;

/** The text of docs/settings.md. */
export function settingsPage(): string {
  const parts = Object.entries<SettingsTable>(sections).map(([title, table]) => {
    const rows = Object.entries(table).map(([key, setting]) => `| ${cellsOf(key, setting).join(' | ')} |\n`);
    return `## ${title}\n\n| setting | value | default | meaning |\n| --- | --- | --- | --- |\n${rows.join('')}`;
  });
  return [INTRODUCTION, ...parts].join('\n');
}

function cellsOf(key: string, { read, placeholder, fallback, help }: Setting<unknown>): string[] {
  const cells = [`\`${read ? '' : '--'}${flagOf(key)}\``, placeholder, fallback ? `\`${fallback}\`` : '', help];
  return cells.map((cell) => cell.replace(/[|<]/g, '\\$&'));
}
