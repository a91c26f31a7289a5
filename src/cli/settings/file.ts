import { readFileSync } from 'node:fs';
import { dirname, resolve } from 'node:path';
import {
  constructFromEvents,
  EVENT_ID,
  type Event,
  FAILSAFE_SCHEMA,
  getScalarValue,
  parseEvents,
  YAMLException,
} from 'js-yaml';
import { SettingError } from '../../base/setting-error.ts';
import { flagOf, type Place, type Setting, type SettingsTable } from './kinds.ts';

type Mapping = Record<string, unknown>;

/** The settings of `table` that the YAML file sets. */
export function readSettingsFile(file: string, table: SettingsTable): Mapping {
  const { source, events, typed, texts } = load(file);
  const keys = new Map(Object.keys(table).map((key) => [fold(key), key]));
  const values: Mapping = {};
  for (const [name, value] of Object.entries(typed)) {
    const place: Place = (...path) => `${file}:${lineOf(source, events, [name, ...path])}`;
    const key = keys.get(fold(name));
    if (key === undefined) {
      throw new SettingError(`${place()}: there is no setting ${JSON.stringify(name)}; --help lists them`);
    }
    if (key in values) throw new SettingError(`${place()}: ${flagOf(key)} is set twice`);
    if (value === null) continue;
    const setting = table[key] as Setting<unknown>;
    if (setting.read) {
      values[key] = setting.read(value, place);
      continue;
    }
    try {
      values[key] = setting.parse(textsOf(texts[name], setting), dirname(resolve(file)));
    } catch (error) {
      throw new SettingError(`${place()}: ${flagOf(key)}: ${(error as Error).message}`);
    }
  }
  return values;
}

/** `proxy-port`, `proxyPort` and `PROXY_PORT` are one key. */
function fold(name: string): string {
  return name.replace(/[-_]/g, '').toLowerCase();
}

function textsOf(value: unknown, setting: Setting<unknown>): string[] {
  if (typeof value === 'string') return [value];
  if (setting.many && Array.isArray(value) && value.every((item) => typeof item === 'string')) return ['', ...value];
  throw new SettingError(setting.many ? 'expected a list of plain values' : 'expected one plain value');
}

/** `texts` has every scalar as it was written, so that a node named 0123 keeps its name. */
function load(file: string): { source: string; events: Event[]; typed: Mapping; texts: Mapping } {
  try {
    const source = new TextDecoder('utf-8', { fatal: true }).decode(readFileSync(file));
    const events = parseEvents(source, {});
    const [typed, ...more] = constructFromEvents(events, { source, maxAliases: 100 });
    if (more.some((document) => document !== null)) throw new Error('it holds more than one YAML document');
    if (typeof (typed ?? {}) !== 'object' || Array.isArray(typed)) throw new Error('expected lines of "name: value"');
    const [texts] = constructFromEvents(events, { source, schema: FAILSAFE_SCHEMA });
    return { source, events, typed: (typed ?? {}) as Mapping, texts: texts as Mapping };
  } catch (error) {
    if (error instanceof YAMLException)
      throw new SettingError(`${file}:${(error.mark?.line ?? 0) + 1}: this is not valid YAML: ${error.reason}`);
    throw new SettingError(`--config ${file}: ${(error as Error).message}`);
  }
}

/** The line of the deepest key or item on `path` that the file has. */
function lineOf(source: string, events: Event[], path: (string | number)[]): number {
  let node = 1;
  let offset = 0;
  for (const step of path) {
    const children = childrenOf(events, node);
    const inMapping = events[node]?.type === EVENT_ID.MAPPING;
    const isKey = (event?: Event): boolean => event?.type === EVENT_ID.SCALAR && getScalarValue(source, event) === step;
    const found = inMapping ? children.find((at, i) => i % 2 === 0 && isKey(events[at])) : children[Number(step)];
    const event = events[found ?? -1];
    if (found === undefined || !event) break;
    offset = Math.max(offset, 'start' in event ? event.start : 'valueStart' in event ? event.valueStart : 0);
    node = inMapping ? found + 1 : found;
  }
  return source.slice(0, offset).split('\n').length;
}

function childrenOf(events: Event[], parent: number): number[] {
  const opens = (at: number): boolean => 'start' in (events[at] as Event);
  const children: number[] = [];
  for (let at = parent + 1, depth = opens(parent) ? 1 : 0; depth > 0; at++) {
    if (events[at]?.type === EVENT_ID.POP) depth--;
    else if (depth === 1) children.push(at);
    if (opens(at)) depth++;
  }
  return children;
}
