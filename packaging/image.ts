import { hash } from 'node:crypto';
import { mkdir, readdir, readFile, writeFile } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { copyScripts } from '../src/install/program.ts';
import { ARCHITECTURES, fetchPackages, noticesFor } from './conda.ts';
import { copyPrograms, librariesOf, openPatchelf } from './elf.ts';
import { type NodeOptions, placeNode } from './node.ts';
import { writeTar } from './tar.ts';

const HOME = '/opt/outpost';
const OCI = 'application/vnd.oci.image';
/** It has the resolver built in. The hub does not run on it, but on the node's own. */
const GLIBC = '2.39';

interface Descriptor {
  readonly mediaType: string;
  readonly digest: string;
  readonly size: number;
}

/**
 * Packs the built package in `source` as an OCI archive. The program is a small layer of its own, so that is all that a
 * node downloads for an upgrade that keeps Node.js.
 */
export async function writeImage(file: string, name: string, source: string, options: NodeOptions): Promise<void> {
  const { work, architecture } = options;
  const [base, program, layout] = [join(work, 'base'), join(work, 'program'), join(work, 'layout')];
  await placeNode(join(base, HOME), options);
  await placeSystem(base, options);
  await copyScripts(source, join(program, HOME));

  await mkdir(join(layout, 'blobs/sha256'), { recursive: true });
  const addBlob = async (type: string, content: Buffer): Promise<Descriptor> => {
    const descriptor = { mediaType: `${OCI}.${type}`, digest: digestOf(content), size: content.length };
    await writeFile(join(layout, pathOf(descriptor)), content);
    return descriptor;
  };
  const [layers, unpacked]: [Descriptor[], string[]] = [[], []];
  for (const root of [base, program]) {
    await writeTar(`${root}.tar`, root, (await readdir(root)).sort());
    const layer = await readFile(`${root}.tar`);
    unpacked.push(digestOf(layer));
    layers.push(await addBlob('layer.v1.tar+gzip', gzipSync(layer)));
  }
  const platform = { architecture, os: 'linux' };
  const process = {
    User: '65532:65532',
    Env: ['PATH=/usr/bin', 'MALLOC_ARENA_MAX=1'],
    Entrypoint: [`${HOME}/bin/node`, '--max-semi-space-size=1', `${HOME}/dist/outpost.js`],
    Cmd: ['controller'],
  };
  const rootfs = { type: 'layers', diff_ids: unpacked };
  const config = await addBlob('config.v1+json', json({ ...platform, config: process, rootfs }));
  const manifest = await addBlob(
    'manifest.v1+json',
    json({ schemaVersion: 2, mediaType: `${OCI}.manifest.v1+json`, config, layers }),
  );
  const annotations = { 'io.containerd.image.name': name, 'org.opencontainers.image.ref.name': name };
  const files = {
    'oci-layout': { imageLayoutVersion: '1.0.0' },
    'index.json': { schemaVersion: 2, manifests: [{ ...manifest, platform, annotations }] },
    // For `docker load`.
    'manifest.json': [{ Config: pathOf(config), RepoTags: [name], Layers: layers.map(pathOf) }],
  };
  for (const [path, content] of Object.entries(files)) await writeFile(join(layout, path), json(content));
  await writeTar(file, layout, [...Object.keys(files), 'blobs']);
}

/** glibc, `nsenter` for the installer's way to the node, and `sleep` for its pod to do afterwards. There is no shell. */
async function placeSystem(root: string, { work, architecture }: NodeOptions): Promise<void> {
  const { conda, sysroot } = ARCHITECTURES[architecture];
  const packages = join(work, 'system-packages');
  const wanted = [`sysroot_${conda}=${GLIBC}`, 'util-linux', 'coreutils'];
  await fetchPackages(packages, architecture, wanted, { glibc: GLIBC, dependencies: false });
  const patchelf = await openPatchelf(work);

  const tools = ['nsenter', 'sleep'].map((name) => join(packages, 'bin', name));
  const node = join(root, HOME, 'bin/node');
  const ownLibraries = await librariesOf([node], join(root, HOME, 'lib'), patchelf);
  const glibcDir = join(packages, sysroot, 'sysroot/lib64');
  const glibc = await librariesOf([...tools, node, ...ownLibraries], glibcDir, patchelf);
  const loader = await patchelf('--print-interpreter', node);
  await copyPrograms(tools, join(root, 'usr/bin'));
  await copyPrograms(glibc, join(root, 'lib64'));
  await copyPrograms([join(glibcDir, basename(loader))], join(root, dirname(loader)));
  await writeFile(join(root, 'parts.txt'), noticesFor(packages, [...tools, ...glibc]).join('\n\n'));
}

function json(value: object): Buffer {
  return Buffer.from(JSON.stringify(value));
}

function digestOf(content: Buffer): string {
  return `sha256:${hash('sha256', content)}`;
}

function pathOf({ digest }: Descriptor): string {
  return `blobs/${digest.replace(':', '/')}`;
}
