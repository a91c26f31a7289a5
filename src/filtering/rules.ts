import { applyPatch, type Operation } from 'rfc6902';
import { SettingError } from '../base/setting-error.ts';
import { matchesFields, matchesLabels, parseFieldSelector, parseLabelSelector } from '../kube/selectors.ts';
import { isPlain } from '../wire/plain.ts';
import { defineFilter, hidden, unchanged } from './api.ts';
import {
  type Addition,
  type Check,
  findMistake,
  isResource,
  isText,
  optional,
  RESOURCE_SPELLING,
  type Rule,
  SHARED_CHECKS,
} from './declaration.ts';

interface Declared {
  readonly name: string;
  readonly summary?: string;
  readonly resource: string;
  readonly agents: string[];
  readonly before?: string;
  readonly after?: string;
  readonly labelSelector?: string;
  readonly fieldSelector?: string;
  readonly patch?: Operation[];
  readonly hide?: boolean;
}

const CHECKS: Record<string, Check> = {
  ...SHARED_CHECKS,
  resource: [isResource, `one resource, ${RESOURCE_SPELLING}`],
  labelSelector: optional([isText, 'a label selector, such as "tier=cloud"']),
  fieldSelector: optional([isText, 'a field selector, such as "metadata.namespace=shop"']),
  patch: optional([(value): boolean => Array.isArray(value) && value.length > 0, 'a list of JSON Patch operations']),
  hide: optional([(value): boolean => typeof value === 'boolean', 'true or false']),
};

const POINTER: Check = [
  (value): boolean => isText(value) && /^(\/([^~/]|~[01])*)+$/.test(value),
  'a JSON Pointer, such as /metadata/labels/tier, with ~1 for a slash in a key',
];
const VALUE: Check = [(value): boolean => value !== undefined, 'given'];
const OPERANDS = new Map<unknown, Record<string, Check>>([
  ['add', { value: VALUE }],
  ['remove', {}],
  ['replace', { value: VALUE }],
  ['move', { from: POINTER }],
  ['copy', { from: POINTER }],
  ['test', { value: VALUE }],
]);
const OP: Check = [(value): boolean => OPERANDS.has(value), `one of ${[...OPERANDS.keys()].join(', ')}`];

export function compileRules(rules: readonly Rule[]): Addition[] {
  return rules.map((written) => {
    const { tidied, place } = tidy(written);
    const rule = check(tidied, place);
    const selector = <T>(key: 'labelSelector' | 'fieldSelector', parse: (text: string) => T): T => {
      try {
        return parse(rule[key] ?? '');
      } catch (error) {
        throw new SettingError(`${place(key)}: filter-rules: ${key}: ${(error as Error).message}`);
      }
    };
    const byLabel = selector('labelSelector', parseLabelSelector);
    const byField = selector('fieldSelector', parseFieldSelector);
    const { name, resource, agents, before, after, patch } = rule;
    const filter = defineFilter<object>({
      name,
      summary: rule.summary ?? `${patch ? 'Patches' : 'Hides'} ${resource} by a rule in the settings file.`,
      resources: [resource],
      agents,
      before,
      after,
      onlyIf: (object) => byLabel.length === 0 || matchesLabels(byLabel, object.labels),
      rewrite(object) {
        if (!matchesFields(byField, object)) return unchanged;
        return patch ? patched(object, patch) : hidden;
      },
    });
    return { filter, origin: `${place()}: filter-rules`, source: JSON.stringify(rule) };
  });
}

/** A patch applies whole or not at all. A `test` that fails is a condition; any other failure is an error. */
function patched(object: object, patch: Operation[]): object | typeof unchanged {
  const results = applyPatch(object, patch);
  const failed = results.findIndex((error) => error !== null);
  if (failed < 0) return object;
  const { op, path } = patch[failed] as Operation;
  if (op === 'test') return unchanged;
  throw new Error(`cannot ${op} ${path}: ${results[failed]?.message}`);
}

/** Like the rest of the file, a rule's keys may be in any case, with dashes or not, and a list may be `a,b`. */
function tidy({ given, place }: Rule): { tidied: unknown; place: Rule['place'] } {
  if (!isPlain(given)) return { tidied: given, place };
  const known = (key: string): string =>
    Object.keys(CHECKS).find((it) => it.toLowerCase() === key.replace(/[-_]/g, '').toLowerCase()) ?? key;
  const tidied = Object.fromEntries(Object.entries(given).map(([key, value]) => [known(key), value ?? undefined]));
  for (const key of ['name', 'resource']) if (isText(tidied[key])) tidied[key] = tidied[key].toLowerCase();
  if (isText(tidied.agents)) tidied.agents = tidied.agents.split(',');
  const asWritten = (step: string | number, depth: number): string | number =>
    (depth === 0 && Object.keys(given).find((key) => known(key) === step)) || step;
  return { tidied, place: (...path): string => place(...path.map(asWritten)) };
}

function check(given: unknown, place: Rule['place']): Declared {
  function conform(value: unknown, checks: Record<string, Check>, ...path: (string | number)[]): void {
    if (!isPlain(value)) throw new SettingError(`${place(...path)}: filter-rules: expected lines of "name: value"`);
    const mistake = findMistake(value, checks);
    if (mistake) throw new SettingError(`${place(...path, mistake[0])}: filter-rules: ${mistake[1]}`);
  }
  conform(given, CHECKS);
  const rule = given as Declared;
  if (Boolean(rule.patch) === Boolean(rule.hide)) {
    throw new SettingError(`${place()}: filter-rules: ${rule.name} needs either patch or "hide: true"`);
  }
  rule.patch?.forEach((operation: Operation | null, i) => {
    const operands = OPERANDS.get(operation?.op) ?? { value: optional(VALUE), from: optional(VALUE) };
    conform(operation, { op: OP, path: POINTER, ...operands }, 'patch', i);
  });
  return rule;
}
