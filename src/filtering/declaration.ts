import type { Filter } from './api.ts';

/** A test of one key of a user's declaration, and what it expects. */
export type Check = readonly [test: (value: unknown) => boolean, expected: string];

export const isText = (value: unknown): value is string => typeof value === 'string' && value.trim() !== '';

export function isTexts(value: unknown, test: (text: string) => boolean = isText): value is string[] {
  return Array.isArray(value) && value.length > 0 && value.every((item) => isText(item) && test(item));
}

const CORE_RESOURCES =
  `configmaps endpoints events limitranges namespaces nodes persistentvolumeclaims persistentvolumes
  pods podtemplates replicationcontrollers resourcequotas secrets serviceaccounts services`.split(/\s+/);

/** A filter for `pod` or `deployments` would never run, and say nothing. */
export function isResource(value: unknown): boolean {
  const grouped = /^[a-z][a-z0-9-]*(?!\.v\d+((alpha|beta)\d+)?(\.|$))(\.[a-z0-9-]+)+$/;
  return isText(value) && (CORE_RESOURCES.includes(value) || grouped.test(value));
}

export function optional([test, expected]: Check): Check {
  return [(value): boolean => value === undefined || test(value), expected];
}

export const RESOURCE_SPELLING = 'in the plural, with its group and no version, such as pods or deployments.apps';

/** What modules and rules have in common. */
export const SHARED_CHECKS = {
  name: [
    (value): boolean => isText(value) && /^[a-z0-9][a-z0-9-]{0,62}$/.test(value),
    'lower-case letters, digits and dashes',
  ],
  summary: optional([isText, 'one line of text']),
  agents: [isTexts, 'a list of agents, such as [kubelet], or ["*"] for all'],
  before: optional([isText, "a built-in filter's name"]),
  after: optional([isText, "a built-in filter's name"]),
} satisfies Record<string, Check>;

/** The first key that is wrong, missing or unknown, and what to tell its author. */
export function findMistake(given: object, checks: Readonly<Record<string, Check>>): [string, string] | undefined {
  const unknown = Object.keys(given).find((key) => !Object.hasOwn(checks, key));
  if (unknown) return [unknown, `${JSON.stringify(unknown)} is not one of ${Object.keys(checks).join(', ')}`];
  const wrong = Object.entries(checks).find(([key, [test]]) => !test((given as Record<string, unknown>)[key]));
  return wrong && [wrong[0], `${wrong[0]} must be ${wrong[1][1]}`];
}

/** A user's filter. `origin` starts any error about it. */
export interface Addition {
  readonly filter: Filter;
  readonly origin: string;
  readonly source: string;
}

/** An entry of `filter-rules` as it was written, and `file:line` of its parts. */
export interface Rule {
  readonly given: unknown;
  place(...path: (string | number)[]): string;
}
