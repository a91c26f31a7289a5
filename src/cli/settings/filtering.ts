import { builtInFilters } from '../../../filters/index.ts';
import { SettingError } from '../../base/setting-error.ts';
import type { Address } from '../../filtering/api.ts';
import type { Rule } from '../../filtering/declaration.ts';
import { kind, list, listOf, type Place, path, structured, text, toggle } from './kinds.ts';

const names = builtInFilters.map(({ name }) => name).join(', ');

const hostAndPort = kind('host:port', 'HOST:PORT, with an IPv6 address in brackets', (value): Address | undefined => {
  const [, name, ip, port] = /^(?:([\w.-]+)|\[([\da-f:.]+)\]):(\d{1,5})$/i.exec(value) ?? [];
  return Number(port) > 0 && Number(port) < 65536 ? { host: (name ?? ip) as string, port: Number(port) } : undefined;
});

export const filteringSettings = {
  enableResourceFilter: toggle('false switches all filters off.', true),
  disabledResourceFilters: list(`Filters to take from the default set. The built-in ones: ${names}.`),
  enabledResourceFilters: list('Filters to add to the default set.'),
  filterAgents: structured('More agents for filters, as lines of "FILTER: [AGENT, ...]".', {}, readAgents),
  filterModule: listOf(path, 'JavaScript files that export filters of your own.'),
  filterRules: structured('Filters of your own that patch or hide objects, with no code.', [], readRules),
  hostNetworkServiceAddr: hostAndPort("The API address for hostNetwork pods, in place of the hub's."),
  nodepoolName: text("This node's pool. Without it, the node's label apps.openyurt.io/nodepool."),
  enablePoolServiceTopology: toggle("Let Services keep their traffic within the node's pool.", false),
  namespace: text('Namespace of the ConfigMap yurt-hub-cfg.', 'kube-system'),
};

function readAgents(value: unknown, place: Place): Record<string, string[]> {
  const wrong = (...at: string[]): SettingError =>
    new SettingError(`${place(...at)}: filter-agents: expected lines of "FILTER: [AGENT, ...]"`);
  if (typeof value !== 'object' || Array.isArray(value)) throw wrong();
  return Object.fromEntries(
    Object.entries(value as object).map(([name, agents]) => {
      const texts: unknown[] = [agents ?? []].flat();
      if (!texts.every((agent) => typeof agent === 'string')) throw wrong(name);
      return [name, list('').parse(texts, '.')];
    }),
  );
}

/** `selectFilters` checks each, so that a hub without rules never loads the code for them. */
function readRules(value: unknown, place: Place): Rule[] {
  if (!Array.isArray(value)) throw new SettingError(`${place()}: filter-rules: expected a list of rules`);
  return value.map((given, i) => ({ given, place: (...at) => place(i, ...at) }));
}
