import { execFileSync } from 'node:child_process';
import { tsImport } from 'tsx/esm/api';

export default async function begin() {
  execFileSync(process.execPath, ['build.mjs'], { stdio: 'inherit' });
  (await tsImport('../run-directory.ts', import.meta.url)).openRunDirectory();
}
