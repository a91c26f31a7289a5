import { spawnSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { cpus, totalmem } from 'node:os';
import { join } from 'node:path';
import { openRunDirectory } from '../support/run-directory.ts';

const suffix = '.bench.ts';
const all = readdirSync(import.meta.dirname)
  .filter((file) => file.endsWith(suffix))
  .map((file) => file.slice(0, -suffix.length));
const chosen = process.env.ONLY ? process.env.ONLY.split(',') : all;
const unknown = chosen.find((name) => !all.includes(name));
if (unknown !== undefined) {
  console.error(`There is no benchmark "${unknown}". ONLY takes any of: ${all.join(', ')}.`);
  process.exit(2);
}

openRunDirectory();
console.log(
  `${cpus().length} x ${cpus()[0]?.model}, ${Math.round(totalmem() / 2 ** 30)} GiB, Node.js ${process.version}`,
);
// A process each, so that no benchmark inherits another's heap or compiled code.
const failed = chosen.filter((name) => {
  console.log(`\n== ${name}`);
  const script = join(import.meta.dirname, name + suffix);
  return spawnSync(process.execPath, [...process.execArgv, script], { stdio: 'inherit' }).status !== 0;
});
if (failed.length > 0) {
  console.log(`\nFailed, or missed a target: ${failed.join(', ')}`);
  process.exitCode = 1;
}
