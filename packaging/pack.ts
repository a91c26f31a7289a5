// `make dist` and `make image`: packs the built package in the working directory with a Node.js of its own.
import { mkdtemp, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { ARCHITECTURES, type Architecture, OWN_ARCHITECTURE } from './conda.ts';
import { writeImage } from './image.ts';
import type { NodeOptions } from './node.ts';
import { writeTarball } from './tarball.ts';

async function pack(target: string | undefined, work: string): Promise<string> {
  const { name, version, engines } = JSON.parse(await readFile('package.json', 'utf8'));
  const options: NodeOptions = {
    major: Number(/\d+/.exec(engines.node)?.[0]),
    architecture: choice('ARCH', Object.keys(ARCHITECTURES) as Architecture[]) ?? OWN_ARCHITECTURE,
    from: choice('NODE_FROM', ['official', 'conda-forge']),
    mirror: (process.env.NODEJS_ORG_MIRROR || 'https://nodejs.org/dist').replace(/\/$/, ''),
    work,
    say: (line) => console.error(line),
  };
  const file = `${name}-${version}-linux-${options.architecture}.${target === 'image' ? 'oci.tar' : 'tar.gz'}`;
  if (target === 'image')
    await writeImage(resolve(file), process.env.IMAGE || `localhost/${name}:${version}`, '.', options);
  else await writeTarball(resolve(file), '.', options);
  return file;
}

function choice<const T extends string>(variable: string, choices: readonly T[]): T | undefined {
  const value = (process.env[variable] || undefined) as T | undefined;
  if (value && !choices.includes(value)) throw new Error(`${variable} is ${choices.join(' or ')}, not ${value}`);
  return value;
}

const work = await mkdtemp(join(tmpdir(), 'outpost-pack-'));
try {
  console.log(await pack(process.argv[2], work));
} catch (error) {
  console.error((error as Error).message);
  process.exitCode = 1;
} finally {
  await rm(work, { recursive: true, force: true });
}
