import { createRequire } from 'node:module';
import type { Script } from 'node:vm';

// Importing Node's own modules would load every lazy export that they have.
const require = createRequire(import.meta.url);
const { existsSync, readFileSync }: typeof import('node:fs') = require('node:fs');
const vm: typeof import('node:vm') = require('node:vm');

const BUNDLE = require.resolve('./program.js');

/** What V8 has compiled the bundle to. It suits one Node.js on one kind of machine. */
export const COMPILED = `${BUNDLE}.${process.version}-${process.arch}.code`;

/**
 * Runs the bundled program, from its compiled code where there is any, which spares every start the parser's time and
 * memory. Node.js can be handed such a cache only for a script, so the bundle is one: a function of what a module would have.
 */
export function runProgram(): Script {
  const script = new vm.Script(readFileSync(BUNDLE, 'utf8'), {
    filename: BUNDLE,
    cachedData: existsSync(COMPILED) ? readFileSync(COMPILED) : undefined,
  });
  script.runInThisContext()(require, import.meta.url);
  return script;
}
