import { existsSync } from 'node:fs';
import { type Command, Option } from 'commander';
import { SettingError } from '../../base/setting-error.ts';
import { SETTINGS_FILE } from '../../install/layout.ts';
import { flagOf, type Setting, type SettingsTable, SWITCH, type Values } from './kinds.ts';

export interface FlagOptions<T extends SettingsTable> {
  /** The flags that `--help` shows; all, unless given. The others are still accepted. */
  readonly shown?: readonly (keyof T)[];
  /** Without `--config`, read the installed hub's settings file if there is one. */
  readonly installed?: boolean;
  /** Headings for the help, each with the part of the table that goes under it. */
  readonly sections?: Readonly<Record<string, SettingsTable>>;
}

/** Gives a command `--config` and a flag for each setting. The command's action calls the returned function. */
export function addSettings<T extends SettingsTable>(
  command: Command,
  table: T,
  options: FlagOptions<T> = {},
): () => Promise<Values<T>> {
  const fallback = options.installed ? ` (default: ${SETTINGS_FILE}, if it exists)` : '';
  command.option('--config <path>', `YAML file with any of the flags as keys. A flag wins over it.${fallback}`);
  for (const [key, setting] of Object.entries(table)) {
    if (setting.read) continue;
    const option = optionOf(key, setting).hideHelp(options.shown?.includes(key) === false);
    const section = Object.entries(options.sections ?? {}).find(([, part]) => key in part);
    command.addOption(section ? option.helpGroup(`${section[0]}:`) : option);
  }
  return () => {
    const { config, ...flags } = command.opts();
    const installed = options.installed && existsSync(SETTINGS_FILE) ? SETTINGS_FILE : undefined;
    return resolveSettings(table, flags, config ?? installed);
  };
}

/** Every setting's value: from its flags' texts, else from the file, else its default. */
export async function resolveSettings<T extends SettingsTable>(
  table: T,
  flags: Readonly<Record<string, readonly string[] | undefined>>,
  file?: string,
): Promise<Values<T>> {
  const values = file ? (await import('./file.ts')).readSettingsFile(file, table) : {};
  for (const [key, setting] of Object.entries(table)) {
    try {
      if (flags[key] || !(key in values)) values[key] = setting.parse(flags[key] ?? [], '.');
    } catch (error) {
      throw new SettingError(`--${flagOf(key)}: ${(error as Error).message}`);
    }
  }
  return values as Values<T>;
}

function optionOf(key: string, { help, placeholder, fallback }: Setting<unknown>): Option {
  const dashes = key.length === 1 ? `-${key}, --${key}${key}` : `--${flagOf(key)}`;
  const option = new Option(`${dashes} <${placeholder}>`, fallback ? `${help} (default: ${fallback})` : help);
  // commander refuses to declare a long flag of one letter, such as klog's --v, but parses it.
  if (key.length === 1) Object.assign(option, { long: `--${key}`, flags: `-${key}, --${key} <${placeholder}>` });
  return option.argParser((value, before: string[] = []) => [...before, value]);
}

/**
 * Rewrites what Go programs accept and commander does not: `-v=2`, klog's `--log_dir` and `-logtostderr`, and a bare
 * switch, which must not swallow the next argument.
 */
export function fromGoSyntax(command: Command, args: readonly string[]): string[] {
  const optionsOf = (parent: Command): Option[] => [...parent.options, ...parent.commands.flatMap(optionsOf)];
  const options = optionsOf(command);
  return args.map((arg, i) => {
    const [, name = '', value] = /^--?(\w[\w-]*)(=.*)?$/s.exec(arg) ?? [];
    const option = options.find(({ long }) => long === `--${name.replaceAll('_', '-')}`);
    if (!option) return arg;
    const bare = option.flags.endsWith(`<${SWITCH}>`) && !/^(true|false)$/.test(args[i + 1] ?? '');
    return `${option.long}${value ?? (bare ? '=true' : '')}`;
  });
}
