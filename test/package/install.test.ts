import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, jest, test } from '@jest/globals';
import {
  attempt,
  Client,
  Daemon,
  findIn,
  freePort,
  projectRoot,
  run,
  tempDir,
  toArguments,
  writeKubeconfig,
} from '../support/index.ts';

jest.setTimeout(400_000);

const { version } = JSON.parse(readFileSync(join(projectRoot, 'package.json'), 'utf8'));
const quiet = ['--no-audit', '--no-fund', '--prefer-offline'];
/** A repository of the working tree, since building in the real one would pull dist/ from under other tests. */
let repository: string;

/** Put before a command, leaves it these programs and no others, so no compiler. */
function only(...programs: string[]) {
  const dir = tempDir('path');
  for (const name of programs) symlinkSync(findIn(process.env.PATH, name)!, join(dir, name));
  return ['env', '--unset=NODE_OPTIONS', `PATH=${dir}`];
}

/** Builds in a copy that borrows this checkout's tools, and deletes the copy. Returns the archive. */
async function archiveFrom(command: string[]) {
  const [copy, out] = [tempDir('copy'), tempDir('archive')];
  cpSync(repository, copy, { recursive: true });
  symlinkSync(join(projectRoot, 'node_modules'), join(copy, 'node_modules'));
  await run(command, { cwd: copy });
  const name = readdirSync(copy).find((file) => /\.(tgz|tar\.gz)$/.test(file))!;
  cpSync(join(copy, name), join(out, name));
  rmSync(copy, { recursive: true });
  return join(out, name);
}

/** Starts a hub with no API server, which loads the store's worker and binary, and the maker of certificates. */
async function expectToServe(outpost: string, enter: string[]) {
  const cwd = tempDir('elsewhere');
  expect(await run([outpost, '--version'], { enter, cwd })).toBe(`${version}\n`);
  const flags = {
    kubeconfig: writeKubeconfig({ url: `https://127.0.0.1:${await freePort()}`, token: 'unused' }),
    'node-name': 'edge-1',
    'root-dir': cwd,
    'enable-dummy-if': false,
    'proxy-port': await freePort(),
    'proxy-secure-port': await freePort(),
    'serve-port': await freePort(),
  };
  const hub = new Daemon([outpost, 'serve', ...toArguments(flags)], { enter, cwd }).start();
  const admin = new Client({ url: `http://127.0.0.1:${flags['serve-port']}`, headers: { connection: 'close' } });
  const status = await hub.until(() => admin.get('/v1/status'));
  expect(status.cache).toMatchObject({ views: 0 });
  expect(status.cache.problem).toBeUndefined();
  expect((await admin.request('/metrics')).text).toContain('outpost_cache_saving 1');
  expect(existsSync(join(cwd, 'pki/ca.crt'))).toBe(true);
  expect(readFileSync(`/proc/${hub.pid}/environ`, 'utf8').split('\0')).toContain('MALLOC_ARENA_MAX=1');
  expect(await hub.stop('SIGTERM')).toBe(0);
}

beforeAll(async () => {
  repository = tempDir('repository');
  const files = await run(['git', 'ls-files', '-z', '--cached', '--others', '--exclude-standard'], {
    cwd: projectRoot,
  });
  for (const file of files.split('\0').filter((name) => name && existsSync(join(projectRoot, name)))) {
    cpSync(join(projectRoot, file), join(repository, file));
  }
  const commit = 'git init -q; git add -A; git -c user.name=test -c user.email=test@example.invalid commit -qm test';
  await run(['sh', '-ec', commit], { cwd: repository });
});

test("the packed package installs with no compiler, runs, and gives a filter's author the contract and its types", async () => {
  const archive = await archiveFrom(['npm', 'pack']);
  const [project, enter] = [tempDir('project'), only('node', 'npm', 'sh')];
  writeFileSync(join(project, 'package.json'), '{"type":"module"}');
  await run(['npm', 'install', ...quiet, archive], { enter, cwd: project });
  await expectToServe(join(project, 'node_modules/.bin/outpost'), enter);

  const source = (name: string) => `import { defineFilter, hidden } from 'kube-outpost/filter';
    const filter = defineFilter({ name: ${name}, summary: '', resources: [], agents: [], rewrite: () => hidden });
    console.log(filter.name);`;
  expect(await run([process.execPath, '--input-type=module', '-e', source('"mine"')], { cwd: project })).toBe('mine\n');
  writeFileSync(join(project, 'right.ts'), source('"mine"'));
  writeFileSync(join(project, 'wrong.ts'), source('1'));
  const tsc = [join(projectRoot, 'node_modules/.bin/tsc'), '--noEmit', '--strict', '--module', 'nodenext'];
  const { stdout } = await attempt([...tsc, 'right.ts', 'wrong.ts'], { cwd: project });
  expect(stdout).toMatch(/^wrong\.ts.*'number' is not assignable to type 'string'\.\n$/);
});

test('a git URL installs globally with no compiler, and runs', async () => {
  const [prefix, enter] = [tempDir('prefix'), only('node', 'npm', 'sh', 'git', 'sed', 'basename', 'uname')];
  const url = `git+file://${repository}`;
  await run(['npm', 'install', '--global', `--prefix=${prefix}`, ...quiet, url], { enter, cwd: prefix });
  await expectToServe(join(prefix, 'bin/outpost'), enter);
});

test('the tarball runs on a machine with no Node.js', async () => {
  const archive = await archiveFrom([process.execPath, 'build.mjs', '--tarball']);
  const prefix = join(tempDir(), 'usr local');
  mkdirSync(prefix);
  await run(['tar', '-xzf', archive, '-C', prefix]);
  await expectToServe(join(prefix, 'bin/outpost'), only('dirname', 'readlink'));
});
