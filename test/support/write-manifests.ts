import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { plainManifests } from './chart.ts';
import { openRunDirectory } from './run-directory.ts';
import { projectRoot } from './scratch.ts';

openRunDirectory();
for (const [name, text] of Object.entries(await plainManifests()))
  writeFileSync(join(projectRoot, 'config', name), text);
