import { randomBytes, randomInt } from 'node:crypto';
import { mkdtempSync } from 'node:fs';
import { createServer, type ListenOptions, type Server } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const projectRoot = fileURLToPath(new URL('../..', import.meta.url));

/** A name that no other test, or earlier run, has used. */
export function unique(prefix: string) {
  return `${prefix}-${randomBytes(4).toString('hex')}`;
}

/** A new directory, removed when the run ends. */
export function tempDir(prefix = 'dir') {
  return mkdtempSync(join(process.env.OUTPOST_TEST_RUN ?? tmpdir(), `${prefix}-`));
}

function tryListen(options: ListenOptions) {
  return new Promise<Server | undefined>((resolve) => {
    const server = createServer().unref();
    server.once('error', () => resolve(undefined)).listen(options, () => resolve(server));
  });
}

/**
 * A loopback port that stays ours across restarts of its server: it lies below the kernel's ephemeral range, and an
 * abstract socket named after it keeps other test processes off it.
 */
export async function freePort() {
  for (;;) {
    const port = randomInt(20_000, 30_000);
    if (!(await tryListen({ path: `\0outpost-test-port-${port}` }))) continue;
    const probe = await tryListen({ port, host: '127.0.0.1' });
    if (!probe) continue;
    await new Promise((resolve) => probe.close(resolve));
    return port;
  }
}
