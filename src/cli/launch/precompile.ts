import { rmSync, writeFileSync } from 'node:fs';
import { COMPILED, runProgram } from './script.ts';

// V8 compiles a function when it first runs. This loads the hub's modules, and starts nothing.
process.argv.splice(2, Infinity, 'serve', '--help');
rmSync(COMPILED, { force: true });
const script = runProgram();
process.once('beforeExit', () => writeFileSync(COMPILED, script.createCachedData()));
