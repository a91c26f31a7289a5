import {
  CORE_SCHEMA,
  DUMP_SCHEMA,
  dump,
  intCoreTag,
  loadAll,
  mergeTag,
  type ScalarTagDefinition,
  type Schema,
  YAMLException,
} from 'js-yaml';
import type { Line, Part, PartRole, Syntax } from './syntax.ts';

/** Aliases of aliases multiply: this many cannot make more than a few megabytes. */
const MAX_ALIASES = 30;

/** An integer that a double cannot hold is a bigint. */
function exact(schema: Schema): Schema {
  const tag = schema.tags.find(({ tagName }) => tagName === intCoreTag.tagName) as ScalarTagDefinition;
  return schema.withTags({
    ...tag,
    resolve: (text, ...rest): unknown =>
      /^-?\d+$/.test(text) && !Number.isSafeInteger(Number(text)) ? BigInt(text) : tag.resolve(text, ...rest),
    identify: (value): boolean => typeof value === 'bigint' || tag.identify(value),
  });
}

const READING = { schema: exact(CORE_SCHEMA.withTags(mergeTag)), maxAliases: MAX_ALIASES };
const WRITING = {
  schema: exact(DUMP_SCHEMA),
  seqNoIndent: true,
  lineWidth: -1,
  noRefs: true,
  quoteStyle: 'double',
} as const;

export function toYaml(value: unknown): string {
  return dump(value, WRITING);
}

/** The YAML library takes whole texts, so a file is cut where a document or an entry of its `items` starts. */
export const yaml: Syntax = {
  reader(found): (line?: Line) => void {
    let [held, start, rest] = ['', 0, ''];
    let role: PartRole = 'object';
    /** The space and dash that start each item. */
    let dash: string | undefined;
    /** `held` ends with the line `items:`, and any blank ones. */
    let awaitsItems = false;

    function flush(next: PartRole): void {
      const values = parse(held, start);
      if (role === 'item') for (const item of values.flat()) found(role, item, start);
      else if (role === 'object') for (const value of values) value !== null && found(role, value, start);
      else {
        const { items: _, ...members } = (values[0] ?? {}) as { items?: unknown };
        found(role, members, start);
      }
      [held, start, role] = ['', 0, next];
    }

    function endDocument(): void {
      if (role === 'item') flush('close');
      flush('object');
      awaitsItems = false;
    }

    function take(text: string, number: number): void {
      const blank = /^\s*(#|$)/.test(text);
      if (/^---(\s|$)/.test(text) && !/^%/m.test(held.slice(0, 200))) endDocument();
      else if (awaitsItems && !blank) {
        dash = /^ *-(?=\s)/.exec(text)?.[0];
        if (dash) {
          role = 'open';
          flush('item');
        }
      } else if (role === 'item' && !blank) {
        if (dash && text.startsWith(dash)) flush('item');
        else if (/^\S/.test(text)) flush('close');
      }
      if (!blank) awaitsItems = role === 'object' && /^items:\s*(\s#.*\s*)?$/.test(text);
      start ||= number;
      held += text;
    }

    let last = 0;
    return (line) => {
      last = line?.number ?? last;
      rest += line?.text ?? '';
      if (line && !line.text.endsWith('\n')) return;
      take(rest, last);
      rest = '';
      if (!line) endDocument();
    };
  },

  printer(): (part: Part) => string {
    let [documents, items] = [0, 0];
    return ({ role, value }) => {
      if (role === 'item') return `${items++ > 0 ? '' : 'items:\n'}${toYaml([value])}`;
      const members = Object.keys(value).length > 0 ? toYaml(value) : '';
      if (role === 'close') return `${items > 0 ? '' : 'items: []\n'}${members}`;
      items = 0;
      return `${documents++ > 0 ? '---\n' : ''}${members}`;
    };
  },
};

function parse(text: string, firstLine: number): unknown[] {
  try {
    return loadAll(text, READING);
  } catch (error) {
    if (!(error instanceof YAMLException)) throw error;
    throw new Error(`line ${firstLine + (error.mark?.line ?? 0)}: not valid YAML: ${error.reason}`);
  }
}
