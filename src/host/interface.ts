import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { isIPv6, SocketAddress } from 'node:net';
import { networkInterfaces } from 'node:os';
import { promisify } from 'node:util';
import type { Log } from '../base/telemetry.ts';

const CHECK_MS = 5000;

/**
 * Puts the hub's address for pods on an interface of its own, and again whenever something takes either away.
 * The interface outlives the hub: without it, pods' connections would be routed off the node instead of refused.
 */
export async function keepInterface(name: string, address: string, log: Log): Promise<void> {
  if (!hasAddress(address)) await create(name, address, log);
  // The operator has put it on an interface of their own.
  else if (!exists(name)) return;
  let failing = false;
  setInterval(async () => {
    try {
      if (!hasAddress(address)) await create(name, address, log);
      failing = false;
    } catch (error) {
      if (!failing) log.error({ error }, 'the address for pods has gone');
      failing = true;
    }
  }, CHECK_MS).unref();
}

function hasAddress(address: string): boolean {
  const canonical = new SocketAddress({ address, family: isIPv6(address) ? 'ipv6' : 'ipv4' }).address;
  return Object.values(networkInterfaces()).some((all) => all?.some((one) => one.address === canonical));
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
