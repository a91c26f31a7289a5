import { spawnSync } from 'node:child_process';
import { tsImport } from 'tsx/esm/api';

export default async function begin() {
  spawnSync(process.execPath, ['build.mjs'], { stdio: 'inherit' });
  (await tsImport('../run-directory.ts', import.meta.url)).openRunDirectory();
}
