import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { isIPv6 } from 'node:net';
import { networkInterfaces } from 'node:os';
import { promisify } from 'node:util';
import type { Log } from '../telemetry.ts';

const CHECK_MS = 10_000;

/**
 * Puts the hub's address for pods on an interface of its own, and makes that again if something deletes it.
 * The interface outlives the hub: without it, pods' connections would be routed off the node instead of refused.
 */
export async function keepInterface(name: string, address: string, log: Log): Promise<void> {
  const hasAddress = Object.values(networkInterfaces()).some((all) => all?.some((one) => one.address === address));
  if (hasAddress && !exists(name)) return;
  if (!hasAddress) await create(name, address, log);
  setInterval(async () => {
    try {
      if (!exists(name)) await create(name, address, log);
    } catch (error) {
      log.error({ error }, 'the interface for pods has gone');
    }
  }, CHECK_MS).unref();
}

function exists(name: string): boolean {
  return readFileSync('/proc/net/dev', 'latin1')
    .split('\n')
    .some((line) => line.trimStart().startsWith(`${name}:`));
}

async function create(name: string, address: string, log: Log): Promise<void> {
  try {
    if (!exists(name)) {
      // Some kernels are built without dummy links, and an empty bridge does as well.
      await ip('link', 'add', 'name', name, 'type', 'dummy').catch(() =>
        ip('link', 'add', 'name', name, 'type', 'bridge'),
      );
      log.info({ name, address }, 'made the interface for pods');
    }
    await ip('link', 'set', 'dev', name, 'up');
    // Until duplicate detection had run, an IPv6 address could not be listened on.
    await ip('address', 'replace', address, 'dev', name, ...(isIPv6(address) ? ['nodad'] : []));
  } catch (error) {
    const why = (error as { stderr?: string }).stderr?.trim() || 'the ip command of iproute2 is not on the PATH';
    throw new Error(`cannot put ${address} on ${name}: ${why}. Run as root, or set --enable-dummy-if=false`);
  }
}

function ip(...args: string[]): Promise<unknown> {
  return promisify(execFile)('ip', args);
}
