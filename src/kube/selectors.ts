import { StatusError } from './status.ts';

/** `=` is `in` with one value, and `!=` is `notin`. */
export interface Requirement {
  readonly key: string;
  readonly operator: 'in' | 'notin' | 'exists' | 'absent' | '>' | '<';
  readonly values: readonly string[];
  /** A field's key, split once it has been needed. */
  path?: readonly string[];
}

/** All must hold, so an empty one matches everything. */
export type Selector = readonly Requirement[];

export interface Selectors {
  readonly labelSelector: string;
  readonly fieldSelector: string;
}

const LABEL_TOKEN = /!=|==|[=!(),<>]|[^=!(),<> \t\r\n]+/g;
const LABEL_NAME = /^[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?$/;
const DNS_LABEL = /^[a-z0-9]([-a-z0-9]*[a-z0-9])?$/;
const OPERATORS = new Map<string | undefined, Requirement['operator']>([
  ['=', 'in'],
  ['==', 'in'],
  ['!=', 'notin'],
  ['in', 'in'],
  ['notin', 'notin'],
  ['>', '>'],
  ['<', '<'],
]);

/** Throws a 400 for what the server would refuse. */
export function parseLabelSelector(text: string): Selector {
  const tokens = (text.match(LABEL_TOKEN) ?? []).reverse();
  const selector: Requirement[] = [];
  if (tokens.length === 0) return selector;
  do selector.push(takeRequirement(tokens));
  while (take(tokens, ','));
  if (tokens.length > 0) throw unexpected(tokens.pop(), 'a comma');
  return selector;
}

/** Throws a 400 for what the server would refuse. Which fields exist is the resource's business. */
export function parseFieldSelector(text: string): Selector {
  return (text.match(/(?:\\.?|[^\\,])+/gs) ?? []).map((term) => {
    const operator = /!=|==|=/.exec(term);
    if (!operator) throw unexpected(term, 'FIELD=VALUE or FIELD!=VALUE');
    const value = term.slice(operator.index + operator[0].length).replace(/\\.?|=/gs, (escaped) => {
      if (!/^\\[\\,=]$/.test(escaped)) throw unexpected(escaped, 'one of the escapes \\\\ \\, \\=');
      return escaped.slice(1);
    });
    return { key: term.slice(0, operator.index), operator: operator[0] === '!=' ? 'notin' : 'in', values: [value] };
  });
}

export function matchesLabels(selector: Selector, labels: Readonly<Record<string, string>> | undefined): boolean {
  return selector.every((it) => admits(it, labels && Object.hasOwn(labels, it.key) ? labels[it.key] : undefined));
}

/** Each key is a dotted path into a plain object. An absent field is "", or "false" where it is asked for as a flag. */
export function matchesFields(selector: Selector, object: unknown): boolean {
  return selector.every((it) => {
    it.path ??= it.key.split('.');
    const value = it.path.reduce(member, object);
    return admits(it, String(value ?? (FLAG_FIELDS.has(it.key) ? false : '')));
  });
}

const FLAG_FIELDS = new Set(['spec.hostNetwork', 'spec.unschedulable']);

/** True only where it is certain that whatever `narrow` selects, `wide` selects too. */
export function implies(narrow: Selectors, wide: Selectors): boolean {
  try {
    return (
      entails(parseLabelSelector(narrow.labelSelector), parseLabelSelector(wide.labelSelector)) &&
      entails(parseFieldSelector(narrow.fieldSelector), parseFieldSelector(wide.fieldSelector))
    );
  } catch {
    return false;
  }
}

function entails(narrow: Selector, wide: Selector): boolean {
  return wide.every((wanted) => narrow.some((given) => given.key === wanted.key && follows(given, wanted)));
}

function follows(given: Requirement, wanted: Requirement): boolean {
  if (given.operator === 'in') return given.values.every((value) => admits(wanted, value));
  if (given.operator === 'absent') return admits(wanted, undefined);
  if (wanted.operator === 'exists') return given.operator !== 'notin';
  if (given.operator !== wanted.operator) return false;
  if (given.operator === 'notin') return wanted.values.every((value) => given.values.includes(value));
  return given.values[0] === wanted.values[0] || admits(wanted, given.values[0]);
}

export function admits({ operator, values }: Requirement, value: string | undefined): boolean {
  if (value === undefined) return operator === 'notin' || operator === 'absent';
  if (operator === 'in' || operator === 'notin') return values.includes(value) === (operator === 'in');
  if (operator === 'exists' || operator === 'absent') return operator === 'exists';
  if (!isInt64(value)) return false;
  const bound = BigInt(values[0] as string);
  return operator === '>' ? BigInt(value) > bound : BigInt(value) < bound;
}

function member(object: unknown, key: string): unknown {
  return object && Object.hasOwn(object, key) ? (object as Record<string, unknown>)[key] : undefined;
}

/** `tokens` is reversed: the next one is its last. */
function takeRequirement(tokens: string[]): Requirement {
  const negated = take(tokens, '!');
  const key = tokens.pop();
  if (key === undefined || !isLabelKey(key)) throw unexpected(key, 'a label key');
  if (negated || endsRequirement(tokens)) return { key, operator: negated ? 'absent' : 'exists', values: [] };
  const word = tokens.pop();
  const operator = OPERATORS.get(word);
  if (!operator) throw unexpected(word, 'one of = == != in notin > <');
  if (word === operator && (word === 'in' || word === 'notin')) return { key, operator, values: takeSet(tokens) };
  const value = endsRequirement(tokens) ? '' : takeValue(tokens);
  if ((operator === '>' || operator === '<') && !isInt64(value)) throw unexpected(value, 'a whole number');
  return { key, operator, values: [value] };
}

/** A gap between commas or brackets is the empty value. */
function takeSet(tokens: string[]): string[] {
  if (!take(tokens, '(')) throw unexpected(tokens.pop(), '(');
  const values: string[] = [];
  let commas = -1;
  do {
    const gap = tokens.at(-1) === ',' || tokens.at(-1) === ')';
    values.push(gap ? '' : takeValue(tokens));
    commas = gap ? commas + 1 : 0;
  } while (take(tokens, ','));
  // The server's parser takes commas in pairs, and wants a value after each pair.
  if (commas > 0 && commas % 2 === 0) throw unexpected(')', 'a label value');
  if (!take(tokens, ')')) throw unexpected(tokens.pop(), 'a comma or )');
  return values;
}

function takeValue(tokens: string[]): string {
  const value = tokens.pop();
  if (value === undefined || !LABEL_NAME.test(value)) throw unexpected(value, 'a label value');
  return value;
}

function take(tokens: string[], token: string): boolean {
  return tokens.at(-1) === token && tokens.pop() === token;
}

function endsRequirement(tokens: string[]): boolean {
  return tokens.length === 0 || tokens.at(-1) === ',';
}

function isLabelKey(key: string): boolean {
  const slash = key.indexOf('/');
  const prefix = slash < 0 ? [] : key.slice(0, slash).split('.');
  return slash <= 253 && prefix.every((label) => DNS_LABEL.test(label)) && LABEL_NAME.test(key.slice(slash + 1));
}

function isInt64(text: string): boolean {
  return /^[+-]?\d{1,63}$/.test(text) && BigInt.asIntN(64, BigInt(text)) === BigInt(text);
}

function unexpected(found: string | undefined, expected: string): StatusError {
  const what = found === undefined ? 'ends' : `has ${JSON.stringify(found.slice(0, 80))}`;
  return new StatusError(400, 'BadRequest', `the selector ${what} where ${expected} belongs`);
}
