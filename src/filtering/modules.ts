import { readFile } from 'node:fs/promises';
import { registerHooks } from 'node:module';
import { pathToFileURL } from 'node:url';
import { SettingError } from '../base/setting-error.ts';
import type { Filter } from './api.ts';
import {
  type Addition,
  type Check,
  findMistake,
  isResource,
  isTexts,
  optional,
  RESOURCE_SPELLING,
  SHARED_CHECKS,
} from './declaration.ts';
import { importModule } from './import-module.ts';
import { NO_INPUTS } from './inputs.ts';

const isFunction: Check = [(value): boolean => typeof value === 'function', 'a function'];

const CHECKS: Record<string, Check> = {
  ...SHARED_CHECKS,
  aliases: optional([(value): boolean => isTexts(value, SHARED_CHECKS.name[0]), 'a list of names']),
  resources: [(value): boolean => isTexts(value, isResource), `a list of resources, each ${RESOURCE_SPELLING}`],
  inputs: optional([
    (value): boolean => isTexts(value, (name) => Object.hasOwn(NO_INPUTS, name)),
    `a list out of ${Object.keys(NO_INPUTS).join(', ')}`,
  ]),
  onlyIfContains: optional([isTexts, 'a list of strings']),
  onlyIf: optional(isFunction),
  enabledByDefault: optional(isFunction),
  refusal: optional(isFunction),
  rewrite: isFunction,
};

/** Every filter that these files export. */
export async function loadModules(paths: readonly string[]): Promise<Addition[]> {
  // A module in /etc has no node_modules to find the package in, so that one name is resolved from here.
  registerHooks({
    resolve: (name, context, next) =>
      next(name, name === 'kube-outpost/filter' ? { ...context, parentURL: import.meta.url } : context),
  });
  return (await Promise.all(paths.map(loadModule))).flat();
}

async function loadModule(path: string): Promise<Addition[]> {
  const origin = `--filter-module ${path}`;
  try {
    const source = await readFile(path, 'utf8');
    const exported = new Set<unknown>(Object.values(await importModule(pathToFileURL(path).href)));
    const filters = [...exported].filter((value): value is Filter => value instanceof Object && 'rewrite' in value);
    if (filters.length === 0) throw new Error('it exports no filter; write export default defineFilter({ ... })');
    return filters.map((filter) => {
      const mistake = findMistake(filter, CHECKS);
      if (mistake) throw new Error(mistake[1]);
      return { filter: { ...filter, summary: filter.summary ?? `From ${path}.` }, origin, source };
    });
  } catch (error) {
    throw new SettingError(`${origin}: ${String(error instanceof Error ? error.message : error).split('\n')[0]}`);
  }
}
