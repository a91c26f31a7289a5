import { pipeline, type Readable } from 'node:stream';
import { DecodeStream } from 'encoding-sniffer';
import type { TypeMeta } from '../../wire/encoding.ts';
import { itemType } from '../../wire/list-format.ts';
import { isPlain } from '../../wire/plain.ts';
import { json } from './json.ts';
import type { Line, Part, PartRole, Syntax } from './syntax.ts';
import { yaml } from './yaml.ts';

/** How much of a file that starts with `{` is read to tell JSON from flow-style YAML. */
const SAMPLE_CHARACTERS = 256 << 10;

/** Reads what kubectl saved, holding one object at a time. */
export async function readSaved(input: Readable): Promise<{ syntax: Syntax; parts: AsyncIterable<Part> }> {
  const chunks = linesOf(pipeline(input, new DecodeStream({ defaultEncoding: 'utf8' }), () => {}));
  let lines: Line[] = [];
  while (lines.length === 0) {
    const { done, value } = await chunks.next();
    if (done) throw new Error('it is empty');
    const first = value.findIndex(({ text }) => text.trim() !== '');
    if (first >= 0) lines = value.slice(first);
  }
  const braced = lines[0]?.text.trimStart().startsWith('{');
  while (braced && textOf(lines).length < SAMPLE_CHARACTERS) {
    const { done, value } = await chunks.next();
    if (done) break;
    lines = lines.concat(value);
  }
  const syntax = braced && isJson(lines) ? json : yaml;

  async function* parts(): AsyncGenerator<Part> {
    const ready: Part[] = [];
    const read = syntax.reader(classifier(ready));
    for (const line of lines) read(line);
    for await (const more of chunks) {
      yield* ready.splice(0);
      for (const line of more) read(line);
    }
    read();
    yield* ready;
  }
  return { syntax, parts: parts() };
}

/** What is valid as neither counts as JSON if its first key is quoted, so that the error suits its author. */
function isJson(sample: readonly Line[]): boolean {
  const accepts = ({ reader }: Syntax, lines: readonly (Line | undefined)[]): boolean => {
    try {
      lines.forEach(reader(() => {}));
      return true;
    } catch {
      return false;
    }
  };
  return accepts(json, sample) || (/^\s*\{\s*"/.test(textOf(sample)) && !accepts(yaml, [...sample, undefined]));
}

function textOf(lines: readonly Line[]): string {
  return lines.map(({ text }) => text).join('');
}

async function* linesOf(chunks: AsyncIterable<string>): AsyncGenerator<Line[]> {
  let number = 1;
  for await (const chunk of chunks) {
    yield (chunk.match(/[^\n]*\n|[^\n]+/g) ?? []).map((text) => {
      if (text.includes('\uFFFD')) throw new Error(`line ${number}: it is neither UTF-8 nor UTF-16; save it as one`);
      return { text, number: text.endsWith('\n') ? number++ : number };
    });
  }
}

function classifier(parts: Part[]): (role: PartRole, value: unknown, line: number) => void {
  /** The items of a list that the API itself sent have no kind of their own. */
  let listed: TypeMeta | undefined;
  return function found(role, value, line): void {
    if (!isPlain(value))
      throw new Error(`line ${line}: expected a Kubernetes object, as kubectl get -o json or yaml prints`);
    const { apiVersion, kind } = value;
    const own = typeof apiVersion === 'string' && typeof kind === 'string' ? { apiVersion, kind } : undefined;
    if (role === 'open' || role === 'close') {
      listed = role === 'open' ? own && itemType(own) : undefined;
      parts.push({ role, value });
    } else if (role === 'object' && Array.isArray(value.items)) {
      const { items, ...rest } = value;
      found('open', rest, line);
      for (const item of items as unknown[]) found('item', item, line);
      found('close', {}, line);
    } else {
      const type = own ?? listed;
      if (!type) throw new Error(`line ${line}: the object has no apiVersion and kind`);
      parts.push({ role, value, type });
    }
  };
}
