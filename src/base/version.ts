import { createRequire } from 'node:module';

/** This file and the bundles made from it all sit one directory below package.json. */
export const VERSION: string = createRequire(import.meta.url)('../package.json').version;
