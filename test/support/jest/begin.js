import { execFileSync } from 'node:child_process';
import { tsImport } from 'tsx/esm/api';

export default async function begin() {
  execFileSync(process.execPath, ['build.mjs'], { stdio: 'inherit' });
  // Jest starts its workers with these.
  process.execArgv.push(`--import=${new URL('exit-with-parent.js', import.meta.url)}`);
  (await tsImport('../run-directory.ts', import.meta.url)).openRunDirectory();
}
