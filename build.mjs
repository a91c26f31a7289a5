// Bundles the program into dist/. --package adds what a published copy needs. packaging/ packs that with Node.js.
import { execFileSync } from 'node:child_process';
import {
  chmodSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  realpathSync,
  renameSync,
  rmSync,
  unlinkSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { parseArgs } from 'node:util';

const { values: wanted } = parseArgs({ options: { package: { type: 'boolean' } } });
const { name, engines } = JSON.parse(readFileSync('package.json', 'utf8'));
const NODE = Number(/\d+/.exec(engines.node)[0]);
const FILTER_API = 'src/filtering/api.ts';
/**
 * glibc gives each thread a pool of memory that no other can reuse, which costs a loaded hub 40 MB. It also raises the
 * size from which it returns a freed buffer to the system, unless that is fixed. Once it is, glibc no longer adjusts
 * the trim threshold either, so that is set too.
 */
const MALLOC = 'MALLOC_ARENA_MAX=1 MALLOC_MMAP_THRESHOLD_=300000 MALLOC_TRIM_THRESHOLD_=4000000';
/** Both shell and JavaScript, for what a running process cannot change. V8's young generation would grow to 64 MB. */
const SHELL_START = `#!/bin/sh\n':' //; ${MALLOC} exec "\${OUTPOST_NODE:-node}" --max-semi-space-size=1 "$0" "$@"`;

if (wanted.package) mendGlobalGitInstall();
const { build } = await import('esbuild');
rmSync('dist', { recursive: true, force: true });
const builds = await Promise.all([
  bundle({ outpost: 'src/cli/launch/main.ts' }, { format: 'esm', banner: { js: SHELL_START } }),
  bundle({ precompile: 'src/cli/launch/precompile.ts', filter: FILTER_API }, { format: 'esm' }),
  bundle(
    { 'pki-maker': 'src/host/pki/maker.ts' },
    {
      format: 'esm',
      // Its CommonJS libraries require Node's own modules.
      banner: {
        js: "import{createRequire as requireFrom}from'node:module';const require=requireFrom(import.meta.url);",
      },
    },
  ),
  // A thread starts sooner without the loader of ES modules.
  bundle(
    { 'store-worker': 'src/store/worker.ts', 'import-module': 'src/filtering/import-module.ts' },
    { format: 'cjs', outExtension: { '.js': '.cjs' } },
  ),
  // In the form that src/cli/launch/script.ts runs.
  bundle(
    { program: 'src/cli/outpost.ts' },
    {
      format: 'cjs',
      banner: { js: '(function(require,importMetaUrl){"use strict";' },
      footer: { js: '})' },
      define: { 'import.meta.url': 'importMetaUrl' },
      supported: { 'dynamic-import': false },
      plugins: [builtApart(/\/import-module\.ts$/, './import-module.cjs')],
    },
  ),
]);
// V8 holds the source for as long as the hub runs, and at twice the size if one character of it is not Latin-1.
const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`;
writeFileSync('dist/program.js', readFileSync('dist/program.js', 'utf8').replace(/[\u0080-\uffff]/g, escaped));
chmodSync('dist/outpost.js', 0o755);
// An older Node.js can build the program, though not run it.
if (Number.parseInt(process.versions.node, 10) >= NODE)
  execFileSync(process.execPath, ['dist/precompile.js'], { env: {} });
if (wanted.package) {
  writeFilterTypes();
  writeLicences();
}

function bundle(entryPoints, options) {
  return build({
    entryPoints,
    outdir: 'dist',
    bundle: true,
    platform: 'node',
    target: `node${NODE}`,
    minify: true,
    legalComments: 'none',
    metafile: true,
    logLevel: 'warning',
    ...options,
  });
}

function builtApart(filter, path) {
  return { name: path, setup: (bundler) => bundler.onResolve({ filter }, () => ({ path, external: true })) };
}

/**
 * Under `npm install --global GIT_URL`, the install that should fetch the build tools into npm's temporary clone is
 * global too. It fetches none, and puts a link to the clone, which is about to go, in place of the package.
 */
function mendGlobalGitInstall() {
  const prefix = process.env.npm_config_global_prefix;
  if (!prefix || !process.cwd().includes('/_cacache/')) return;
  const target = join(prefix, 'lib/node_modules', name);
  if (!existsSync(target) || realpathSync(target) !== process.cwd()) return;
  unlinkSync(target);
  mkdirSync(target);
  execFileSync('npm', ['ci', '--include=dev', '--global=false', '--prefix=.', '--ignore-scripts', '--no-audit']);
}

function writeFilterTypes() {
  const flags = ['--ignoreConfig', '--declaration', '--emitDeclarationOnly', '--outDir', 'dist'];
  execFileSync('node_modules/.bin/tsc', [...flags, FILTER_API], { stdio: 'inherit' });
  renameSync('dist/api.d.ts', 'dist/filter.d.ts');
}

function writeLicences() {
  const inputs = builds.flatMap(({ metafile }) => Object.keys(metafile.inputs));
  const dirs = inputs.flatMap((file) => /^.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(file) ?? []);
  const notices = [...new Set(dirs)].sort().map((dir) => {
    const library = JSON.parse(readFileSync(join(dir, 'package.json'), 'utf8'));
    const files = readdirSync(dir).filter((file) => /^(licen[cs]e|notice)/i.test(file));
    const texts = files.map((file) => readFileSync(join(dir, file), 'utf8'));
    return [`# ${library.name} ${library.version} (${library.license})`, ...texts].join('\n\n');
  });
  writeFileSync('dist/bundled-licences.txt', notices.join('\n\n'));
}
