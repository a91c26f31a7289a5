import { createRequire } from 'node:module';

export const VERSION: string = createRequire(import.meta.url)('kube-outpost/package.json').version;
