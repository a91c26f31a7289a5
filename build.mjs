import { existsSync } from 'node:fs';
import { readFile, rm } from 'node:fs/promises';
import { build } from 'esbuild';

const { dependencies } = JSON.parse(await readFile('package.json', 'utf8'));
const entries = {
  outpost: 'src/cli/outpost.ts',
  filter: 'src/filtering/api.ts',
  'store-worker': 'src/cache/store/worker.ts',
  'pki-maker': 'src/node/pki/maker.ts',
};

await rm('dist', { recursive: true, force: true });
await build({
  entryPoints: Object.fromEntries(Object.entries(entries).filter(([, source]) => existsSync(source))),
  outdir: 'dist',
  bundle: true,
  splitting: true,
  external: Object.keys(dependencies),
  // The CommonJS libraries in the bundle require Node's own modules.
  banner: { js: "import{createRequire as requireFrom}from'node:module';const require=requireFrom(import.meta.url);" },
  format: 'esm',
  platform: 'node',
  target: 'node20',
  logLevel: 'warning',
});
