import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { afterAll, beforeAll, beforeEach, describe, expect, jest, test } from '@jest/globals';
import { dump } from 'js-yaml';
import { binary, envtestArchive, envtestVersion, run, tempDir } from '../support/index.ts';

jest.spyOn(console, 'error').mockImplementation(() => {});

function directoryWith(name: string, script: string, dir = tempDir()) {
  mkdirSync(dir, { recursive: true });
  writeFileSync(join(dir, name), `#!/bin/sh\n${script}\n`, { mode: 0o755 });
  return dir;
}

test('KUBEBUILDER_ASSETS comes before PATH, which has what it lacks', async () => {
  const assets = directoryWith('etcd', '');
  const path = directoryWith('kubelet', '', directoryWith('etcd', ''));
  const sources = { env: { KUBEBUILDER_ASSETS: assets, PATH: path }, cache: tempDir() };
  expect(await binary('etcd', sources)).toBe(join(assets, 'etcd'));
  expect(await binary('kubelet', sources)).toBe(join(path, 'kubelet'));
});

test.each(['micromamba', 'conda'])('%s fetches from conda-forge, once', async (installer) => {
  const path = directoryWith(installer, 'mkdir -p "$4/bin"; touch "$4/bin/etcd"; echo "$@" >>"$0.calls"');
  const sources = { env: { PATH: path }, cache: tempDir() };
  const etcd = await binary('etcd', sources);
  expect(readFileSync(etcd, 'utf8')).toBe('');
  expect(await binary('etcd', sources)).toBe(etcd);
  expect(readFileSync(join(path, `${installer}.calls`), 'utf8')).toMatch(/^create .* -c conda-forge .* etcd\n$/);
});

describe('the envtest release', () => {
  const files = new Map<string, string | Buffer>();
  const server = createServer(({ url }, response) =>
    response.writeHead(files.has(url!) ? 200 : 404).end(files.get(url!)),
  );
  let base: string;
  let archive: Buffer;
  let sources: { env: Record<string, string>; cache: string; index: string };

  beforeAll(async () => {
    await once(server.listen(0, '127.0.0.1'), 'listening');
    base = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
    const dir = tempDir();
    directoryWith('etcd', 'echo from envtest', join(dir, 'controller-tools/envtest'));
    await run(['tar', '-czf', 'archive', 'controller-tools/envtest'], { cwd: dir });
    archive = readFileSync(join(dir, 'archive'));
  });
  beforeEach(() => {
    const release = { hash: createHash('sha512').update(archive).digest('hex'), selfLink: `${base}/archive` };
    files.set('/index', dump({ releases: { [envtestVersion]: { [envtestArchive]: release } } }));
    files.set('/archive', archive);
    sources = { env: {}, cache: tempDir(), index: `${base}/index` };
  });
  afterAll(() => void server.close());

  test('is the last resort, and is kept', async () => {
    const etcd = await binary('etcd', sources);
    expect(await run([etcd])).toBe('from envtest\n');
    files.clear();
    expect(await binary('etcd', sources)).toBe(etcd);
  });

  test('is refused with a wrong checksum, and leaves nothing behind', async () => {
    files.set('/archive', Buffer.concat([archive, Buffer.of(0)]));
    await expect(binary('etcd', sources)).rejects.toThrow('SHA-512');
    expect(readdirSync(sources.cache)).toEqual([]);
  });

  test('says what to do where it is out of reach or lacks the program', async () => {
    await expect(binary('kubelet', sources)).rejects.toThrow(/kubelet .* install micromamba/);
    files.delete('/archive');
    await expect(binary('etcd', sources)).rejects.toThrow(/404.*KUBEBUILDER_ASSETS/);
  });
});
