import { hash } from 'node:crypto';
import { once } from 'node:events';
import { cpSync, existsSync, mkdirSync, readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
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
async function archiveFrom(command: string[], env = {}) {
  const [copy, out] = [tempDir('copy'), tempDir('archive')];
  cpSync(repository, copy, { recursive: true });
  symlinkSync(join(projectRoot, 'node_modules'), join(copy, 'node_modules'));
  await run(command, { cwd: copy, env });
  const name = readdirSync(copy).find((file) => /\.(tgz|tar\.gz)$/.test(file))!;
  cpSync(join(copy, name), join(out, name));
  rmSync(copy, { recursive: true });
  return join(out, name);
}

/** Starts a hub with no API server, which loads the store's worker and the maker of certificates. Returns its libraries. */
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
  const maps = readFileSync(`/proc/${hub.pid}/maps`, 'utf8');
  expect(await hub.stop('SIGTERM')).toBe(0);
  return [...new Set(maps.match(/\/.*\.so\b.*/g))];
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

/** The borrowed node_modules must not be installed again. */
const makeDist = ['make', '--old-file=node_modules', 'dist'];
const GLIBC = /\/(ld-[^/]*|lib(c|m|dl|rt|pthread)\b[^/]*)$/;

/** On a machine that has no Node.js, and no library but glibc. Returns the list of its parts. */
async function expectTarballToServe(archive: string) {
  const prefix = join(tempDir(), 'usr local');
  mkdirSync(prefix);
  await run(['tar', '-xzf', archive, '-C', prefix]);
  const libraries = await expectToServe(join(prefix, 'bin/outpost'), only('dirname', 'readlink'));
  expect(libraries.filter((path) => !path.startsWith(prefix) && !GLIBC.test(path))).toEqual([]);
  // OpenSSL would load settings from the directory that it was unpacked in.
  expect((await attempt(['grep', '-rl', '--exclude=*.code', 'outpost-pack-', prefix])).stdout).toBe('');
  return readFileSync(join(prefix, 'lib/kube-outpost/lib/parts.txt'), 'utf8');
}

/** Stands in for nodejs.org, with this archive as its one build. */
async function serveNodeDownload(name: string, archive: Buffer, checksum = hash('sha256', archive)) {
  const files: Record<string, string | Buffer> = {
    '/latest-v26.x/SHASUMS256.txt': `${checksum}  ${name}.tar.gz\n`,
    [`/v26.1.2/${name}.tar.gz`]: archive,
  };
  const port = await freePort();
  const server = createServer((request, response) => response.end(files[request.url!])).unref();
  await once(server.listen(port, '127.0.0.1'), 'listening');
  return { NODEJS_ORG_MIRROR: `http://127.0.0.1:${port}` };
}

const officialName = `node-v26.1.2-linux-${process.arch}`;

test("the tarball carries conda-forge's Node.js where the official one is out of reach", async () => {
  const archive = await archiveFrom(makeDist, { NODEJS_ORG_MIRROR: `http://127.0.0.1:${await freePort()}` });
  expect(await expectTarballToServe(archive)).toMatch(/^# nodejs 26\./m);
});

test('the tarball carries the official Node.js, with the libraries that it needs', async () => {
  const dir = tempDir('official');
  cpSync(process.execPath, join(dir, officialName, 'bin/node'));
  writeFileSync(join(dir, officialName, 'LICENSE'), 'its licence');
  await run(['tar', '-cf', 'node.tar.gz', '--use-compress-program=gzip -1', officialName], { cwd: dir });
  const archive = await archiveFrom(
    makeDist,
    await serveNodeDownload(officialName, readFileSync(join(dir, 'node.tar.gz'))),
  );
  expect(await expectTarballToServe(archive)).toMatch(/official build.*its licence.*# libgcc/s);
});

test('a download with another checksum, or an unknown architecture, makes no tarball', async () => {
  const env = await serveNodeDownload(officialName, Buffer.from('cut short'), '0'.repeat(64));
  await expect(archiveFrom(makeDist, env)).rejects.toThrow(/has the SHA-256 \w+, not 0{64}/);
  await expect(archiveFrom([...makeDist, 'ARCH=sparc'], env)).rejects.toThrow('ARCH is amd64 or arm64, not sparc');
});
