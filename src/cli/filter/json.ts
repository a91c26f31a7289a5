import { randomUUID } from 'node:crypto';
import { getManyValues, none } from 'stream-chain/defs.js';
import { Assembler } from 'stream-json/core/assembler.js';
import { jsonParser, type Token } from 'stream-json/core/parser.js';
import { isPlain, type Plain } from '../../wire/plain.ts';
import type { Line, Part, Syntax } from './syntax.ts';

const MAX_DEPTH = 100;
const INDENT = '    ';
const BIG = randomUUID();

/** An integer that a double cannot hold is a bigint. */
class ExactAssembler extends Assembler {
  override numberValue(text: string): void {
    const big = /^-?\d+$/.test(text) && !Number.isSafeInteger(Number(text));
    if (big) this.stringValue(BigInt(text) as never);
    else super.numberValue(text);
  }
}

function tokenizer(): (text?: string) => Token[] {
  const parse = jsonParser({ jsonStreaming: true, streamValues: false, maxDepth: MAX_DEPTH });
  return (text) => {
    const tokens = parse(text ?? (none as never));
    return tokens === none ? [] : getManyValues(tokens);
  };
}

export function fromJson(text: string): Plain {
  const assembler = new ExactAssembler();
  for (const token of tokenizer()(text)) assembler.consume(token);
  return assembler.current as Plain;
}

export function toJson(value: unknown, indent = ''): string {
  const text = JSON.stringify(value, (_, it) => (typeof it === 'bigint' ? `${BIG}${it}` : it), indent);
  return text.includes(BIG) ? text.replace(new RegExp(`"${BIG}(-?\\d+)"`, 'g'), '$1') : text;
}

export const json: Syntax = {
  reader(found): (line?: Line) => void {
    const tokensOf = tokenizer();
    const assembler = new ExactAssembler();
    let list: 'none' | 'open' | 'closed' = 'none';
    let [number, start] = [1, 1];

    function consume(token: Token): void {
      if (assembler.depth === (list === 'open' ? 2 : 0)) start = number;
      if (token.name === 'startArray' && assembler.depth === 1 && assembler.key === 'items' && list === 'none') {
        found('open', assembler.current, start);
        assembler.current = {};
        list = 'open';
      }
      assembler.consume(token);
      const { depth, current } = assembler;
      if (list === 'open' && depth === 1) list = 'closed';
      else if (list === 'open' && depth === 2)
        for (const item of (current as unknown[]).splice(0)) found('item', item, start);
      else if (depth === 0) {
        if (list === 'closed' && isPlain(current)) delete current.items;
        found(list === 'closed' ? 'close' : 'object', current, start);
        list = 'none';
      }
    }

    return (line) => {
      number = line?.number ?? number;
      let tokens: Token[];
      try {
        tokens = tokensOf(line?.text);
      } catch (error) {
        const why = line ? (error as Error).message.replace(/^.*: /, '') : 'it ends early';
        throw new Error(`line ${number}: not valid JSON: ${why}`);
      }
      for (const token of tokens) consume(token);
    };
  },

  printer(): (part: Part) => string {
    let items = 0;
    return ({ role, value }) => {
      const text = toJson(value, INDENT);
      if (role === 'object') return `${text}\n`;
      if (role === 'item') return `${items++ > 0 ? ',' : ''}${`\n${text}`.replaceAll('\n', `\n${INDENT}${INDENT}`)}`;
      const members = text.slice(1, -2);
      if (role === 'close') return `${items > 0 ? `\n${INDENT}` : ''}]${members && `,${members}`}\n}\n`;
      items = 0;
      return `{${members && `${members},`}\n${INDENT}"items": [`;
    };
  },
};
